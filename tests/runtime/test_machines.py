"""What is chosen for a machine, with its signs set by hand."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from joblib.externals.loky.backend import context

from fullmatch_jax import Config
from fullmatch_jax.data.cache import Cache
from fullmatch_jax.data.sources import load_dataset
from fullmatch_jax.errors import InputError
from fullmatch_jax.runtime import hardware
from fullmatch_jax.training import inputs

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("answer", "extra"),
    [("echo 580.65.06, 9.0", "cuda"), ("echo 580.1, 7.0", "cuda12"), ("exit 9", None)],
)
def test_finds_a_gpu(tmp_path, monkeypatch, answer, extra):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert hardware.accelerator_extra(tmp_path) == extra


@pytest.mark.parametrize(
    ("device", "extra"),
    [("0x005e", "tpu"), ("0x007c", "tpu"), ("0x0083", "tpu"), ("0x0042", None)],
)
def test_tells_a_tpu_from_googles_network_card(tmp_path, monkeypatch, device, extra):
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot/vendor").write_text("0x1ae0\n")
    (tmp_path / "slot/device").write_text(f"{device}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert hardware.accelerator_extra(tmp_path) == extra


@pytest.mark.parametrize(("backend", "is_resident"), [("gpu", True), ("tpu", False)])
def test_a_tpus_host_makes_the_views(monkeypatch, backend, is_resident):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert inputs.is_resident(Config(), load_dataset("digits")) == is_resident


@pytest.mark.parametrize(("quota", "cores"), [("300000", 3), ("max", 64)])
def test_a_containers_quota_limits_the_cores(monkeypatch, quota, cores):
    limit, exists = "/sys/fs/cgroup/cpu.max", os.path.exists
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os.path, "exists", lambda path: path == limit or exists(path))
    files = {limit: io.StringIO(f"{quota} 100000")}
    monkeypatch.setattr(context, "open", files.get, raising=False)
    assert hardware.num_cores() == cores


def test_a_cache_that_cannot_be_made_says_how_to_move_it(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # Unlike a lack of permission, this stops root too.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    with pytest.raises(InputError, match="XDG_CACHE_HOME moves it"):
        Cache()


def test_a_login_node_with_an_old_python_gets_a_new_one_and_its_extra(tmp_path):
    """The old Python, its uv and the new Python are one script that logs its calls."""
    for name in ("run.sh", "requirements.txt", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    (stand_in := tmp_path / "python").write_text(f"""#!{sys.executable}
import pathlib, sys
print(*sys.argv[1:], file=open("{tmp_path}/calls", "a"))
if sys.argv[1] == "--version":
    print("Python 3.10.12")
if "--target" in sys.argv or sys.argv[1] == "venv":
    *_, target, last = sys.argv
    made = (target, "bin/uv") if last == "uv" else (last, "bin/python")
    pathlib.Path(*made).parent.mkdir(parents=True)
    pathlib.Path(*made).symlink_to("{stand_in}")
""")
    stand_in.chmod(0o755)
    choices = {"PYTHON": str(stand_in), "FULLMATCH_EXTRA": "cuda12"}
    subprocess.run([tmp_path / "run.sh", "setup"], env=os.environ | choices, check=True)
    *_, creation, _, installation = (tmp_path / "calls").read_text().splitlines()
    assert creation.startswith("venv") and "--python 3.14" in creation
    assert installation.endswith(f"--editable {tmp_path}[cuda12]")

    # An environment of an old Python may hold the user's own packages, so it stays.
    (pip := tmp_path / ".venv/bin/pip").touch(0o755)
    again = subprocess.run([tmp_path / "run.sh"], capture_output=True, text=True)
    assert again.returncode and "not of Python 3.14" in again.stderr and pip.exists()
