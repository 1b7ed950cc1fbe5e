"""Jobs of two real processes on loopback, and how a job is found."""

import http.server
import json
import shutil
import signal
import socket
import sys
import threading

import psutil
import pytest
from jax._src.clusters import cloud_tpu_cluster

import fullmatch_jax
from fullmatch_jax import cli
from fullmatch_jax.runtime import hardware, hosts
from tests import helpers

# An address that the host's name does not resolve to, where the system has one.
ADDRESS = "127.0.0.2" if sys.platform == "linux" else "127.0.0.1"


@pytest.fixture
def start_job():
    started = []

    def start(settings, *workdirs, second=()):
        with socket.create_server((ADDRESS, 0)) as probe:
            flags = [f"--coordinator={ADDRESS}:{probe.getsockname()[1]}"]
        started.extend(
            helpers.start(
                settings,
                workdirs[-i],
                *flags,
                "--num_processes=2",
                f"--process_id={i}",
                *(second if i else ()),
                devices=2,
            )
            for i in range(2)
        )
        return started[-2:]

    yield start
    for process in started:
        process.kill()


def listening(process):
    sockets = psutil.Process(process.pid).net_connections()
    return {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}


def wait_for_a_line(run, process):
    path = run / "metrics.jsonl"
    helpers.wait_for(lambda: path.exists() and path.stat().st_size, process)


@pytest.mark.parametrize("feed", ["resident", "streaming"])
def test_two_hosts_match_one_and_resume_on_any_number(tiny, tmp_path, start_job, feed):
    settings = tiny | {"num_steps": 12, "checkpoint_every": 4, "feed": feed}
    one, two = tmp_path / "one", tmp_path / "two"
    expected = fullmatch_jax.train(settings, one)
    first, second = map(helpers.finish, start_job(settings, two))
    assert "Devices: 4 x cpu on 2 hosts" in first and "Top-1" not in second
    state = helpers.saved_state(two)
    helpers.assert_same_state(state, helpers.saved_state(one), 1e-4)
    assert json.loads((two / "result.json").read_text()) == pytest.approx(
        expected, 1e-3
    )
    assert len(helpers.logged(two)) == len(helpers.logged(one))

    for run in (one, two):
        shutil.rmtree(run / "checkpoints/12")
    assert "Resuming from step 8" in next(map(helpers.finish, start_job(settings, two)))
    helpers.assert_same_state(helpers.saved_state(two), state)

    shutil.rmtree(two / "checkpoints/12")
    if feed == "resident":  # From one host to two.
        list(map(helpers.finish, start_job(settings, one)))
        helpers.assert_same_state(helpers.saved_state(one), state, 1e-4)
    else:  # From two hosts and four devices to one of each.
        helpers.finish(helpers.start(settings, two))
        helpers.assert_same_state(helpers.saved_state(two), state, 1e-4)


def test_a_signal_to_one_host_saves_and_a_dead_host_ends_the_job(
    tiny, tmp_path, start_job
):
    never = dict.fromkeys(("num_steps", "eval_every", "checkpoint_every"), 10**7)
    run = tmp_path / "run"
    job = start_job(tiny | never, run)
    wait_for_a_line(run, job[0])
    assert listening(job[0]) == {ADDRESS} and listening(job[1]) == {"127.0.0.1"}
    job[1].send_signal(signal.SIGTERM)
    outputs = [helpers.finish(process, 143) for process in job]
    (step,) = helpers.saved_steps(run)
    assert all(f"Saved step {step}." in output for output in outputs)

    (run / "metrics.jsonl").unlink()
    job = start_job(tiny | never, run)
    wait_for_a_line(run, job[0])
    job[1].kill()
    output, _ = job[0].communicate(timeout=200)
    # The first if a collective fails, and the second if one waits out the heartbeat.
    messages = ("error: This host failed, or lost another", "another task died")
    assert job[0].returncode and any(message in output for message in messages)
    assert helpers.saved_steps(run) == [step]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([], "Host 1 does not see the run folder"),
        (["--config.seed=5"], "seed is 0 on host 0 and 5 on host 1"),
        (["--config.dataset=npz:missing.npz"], "There is no file"),
    ],
)
def test_hosts_that_differ_all_stop(tiny, tmp_path, start_job, second, message):
    job = start_job(tiny, tmp_path / "a", tmp_path / "b", second=second)
    assert all(message in helpers.finish(process, 2) for process in job)
    assert not list(tmp_path.glob("*/run.json"))


def test_a_plain_run_opens_no_port(tiny, tmp_path):
    process = helpers.start(tiny | {"num_steps": 10**7}, tmp_path / "run")
    try:
        wait_for_a_line(tmp_path / "run", process)
        assert not psutil.Process(process.pid).net_connections()
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--coordinator=127.0.0.1:1", "or none"),
        ("--coordinator=127.0.0.1 --num_processes=2 --process_id=0", "HOST:PORT"),
        ("--coordinator=127.0.0.1:1 --num_processes=2 --process_id=2", "from 0 to"),
        ("--coordinator=127.0.0.1:{} --num_processes=2 --process_id=0", "in use"),
    ],
)
def test_bad_flags(flags, message, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit):
        cli.main(["train", *flags.format(taken.getsockname()[1]).split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("environment", "method"),
    [
        ("", None),
        ("SLURM_JOB_ID=1 SLURM_NTASKS=8", None),
        ("SLURM_JOB_ID=1 SLURM_STEP_NUM_TASKS=1", None),
        ("SLURM_JOB_ID=1 SLURM_STEP_NUM_TASKS=8 PMI_SIZE=8", "slurm"),
        (
            "OMPI_COMM_WORLD_SIZE=4 OMPI_MCA_orte_hnp_uri=x SLURM_STEP_NUM_TASKS=2",
            "ompi",
        ),
        ("OMPI_COMM_WORLD_SIZE=4", "mpi4py"),
        ("PMI_SIZE=4", "mpi4py"),
    ],
)
def test_finds_a_job_in_the_environment(monkeypatch, environment, method):
    monkeypatch.setattr(hardware, "has_tpu", lambda: False)
    for assignment in environment.split():
        monkeypatch.setenv(*assignment.split("="))
    assert hosts.detect_cluster() == method


@pytest.mark.parametrize(("workers", "method"), [("a", None), ("a,b", "gcetpu")])
def test_tells_a_tpu_pod_from_one_tpu_machine(monkeypatch, workers, method):
    class Metadata(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(workers.encode() if "endpoints" in self.path else b"0")

    with http.server.HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("GCE_METADATA_IP", f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
        monkeypatch.setattr(hardware, "has_tpu", lambda: True)
        monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
        assert hosts.detect_cluster() == method
        server.shutdown()


@pytest.mark.parametrize(
    ("visible", "layout", "others", "expected"),
    [
        ("0,1,2,3", "1(x2)", {}, [0, 1, 2, 3]),
        ("0,1,2,3", "4(x2)", {"SLURM_LOCALID": "2"}, [2]),
        ("4,5,6,7", "4,2", {"SLURM_LOCALID": "1"}, [2, 3]),
        ("0", "4(x2)", {"SLURM_LOCALID": "3"}, [0]),
        ("2,3", "2(x2)", {"SLURM_LOCALID": "1", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("0,1", "1(x2)", {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ("", "1(x2)", {}, None),
    ],
)
def test_a_slurm_task_takes_its_share_of_the_gpus(visible, layout, others, expected):
    environment = {"SLURM_NODEID": "1", "SLURM_LOCALID": "0"}
    environment |= {
        "CUDA_VISIBLE_DEVICES": visible,
        "SLURM_STEP_TASKS_PER_NODE": layout,
    }
    assert hosts.slurm_gpus(environment | others) == expected


def test_two_hosts_agree_on_the_steps_that_fit_in_the_time(tiny, tmp_path, start_job):
    run = tmp_path / "run"
    first, _ = map(helpers.finish, start_job(tiny | {"minutes": 0.02}, run))
    num_steps = json.loads((run / "run.json").read_text())["config"]["num_steps"]
    assert f"{num_steps} steps fit in 0.02 minutes" in first
    assert helpers.saved_steps(run)[-1] == num_steps
