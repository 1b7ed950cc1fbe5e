"""Real processes: killed, interrupted, run twice at once, and installed."""

import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import fullmatch_jax
from fullmatch_jax.errors import InputError
from tests import helpers


@pytest.fixture(autouse=True)
def optimized(monkeypatch):
    """Compiles as a user's run does."""
    monkeypatch.delenv("XLA_FLAGS")


# Runs the trainer, which kills itself just before an operation on a matching path.
KILLED_AT = """
import os, re, signal, sys
from fullmatch_jax import cli
def hook(event, arguments):
    if event == {event!r} and re.search({pattern!r}, str(arguments[0])):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
cli.main(["train", *sys.argv[1:]])
"""


def test_a_broken_run_ends_bit_for_bit_like_an_unbroken_one(tiny, tmp_path):
    settings = tiny | {"num_steps": 400, "checkpoint_every": 20, "eval_every": 100}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    output = helpers.finish(helpers.start(settings, whole))
    assert "Devices: 1 x cpu" in output and "400/400" in output

    # First with an old checkpoint half deleted, then with a new one not yet committed.
    for event, pattern in [
        ("os.rmdir", "^state$"),
        ("os.rename", r"/100\.[^/]*tmp[^/]*$"),
    ]:
        program = KILLED_AT.format(event=event, pattern=pattern)
        helpers.finish(
            helpers.start(settings, broken, program=program), -signal.SIGKILL
        )
    assert helpers.saved_steps(broken)[-1] == 80

    for number, status in [
        (signal.SIGKILL, -9),
        (signal.SIGTERM, 143),
        (signal.SIGHUP, 129),
        (signal.SIGINT, 130),
    ]:
        before = helpers.saved_steps(broken)[-1]
        inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Even under nohup.
        process = helpers.start(settings, broken)
        signal.signal(signal.SIGHUP, inherited)
        helpers.wait_for(lambda: helpers.saved_steps(broken)[-1] > before, process)  # noqa: B023
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="in use"):
            fullmatch_jax.train(settings, broken)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        output = helpers.finish(process, status)
        assert f"Resuming from step {before}" in output and "Traceback" not in output
        if number != signal.SIGKILL:
            assert f"Saved step {helpers.saved_steps(broken)[-1]}." in output

    helpers.finish(helpers.start(settings, broken))
    helpers.assert_same_state(helpers.saved_state(broken), helpers.saved_state(whole))
    assert (broken / "result.json").read_text() == (whole / "result.json").read_text()
    assert helpers.logged(broken)[:20] == helpers.logged(whole)[:20]
    assert len(list((broken / "checkpoints").iterdir())) == 3


def test_a_wheel_trains_a_shipped_config_without_tensorflow(tmp_path):
    root = Path(__file__).parents[2]
    build = [
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        tmp_path,
        root,
    ]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    for path in root.glob("fullmatch_jax/labeling/static/*"):
        assert (tmp_path / "site" / path.relative_to(root)).exists()
    program = (
        "import sys; sys.modules['tensorflow'] = None; from fullmatch_jax import cli; "
        "cli.main(['train', '--config=digits', '--config.num_steps=100']); print(cli)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": str(tmp_path / "site"), "JAX_NUM_CPU_DEVICES": "1"},
        text=True,
    )
    assert str(tmp_path / "site") in output
    lines = helpers.logged(tmp_path / "runs/digits-fullmatch-40-0")
    assert lines[-1]["top1"] > 40


def test_a_save_that_fails_is_reported_in_one_line(tiny, tmp_path):
    program = """
import resource
from fullmatch_jax import cli
cli.memory.restart_with_huge_pages = lambda: None
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
cli.run("train")
"""
    no_cache = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    process = helpers.start(
        tiny, tmp_path / "run", program=program, environment=no_cache
    )
    output = helpers.finish(process, 1)
    assert "error: Cannot save a checkpoint" in output and "Traceback" not in output
