"""Times processes in turn: while one runs, the others are frozen by SIGSTOP.

Each process appends lines with `step` and `steps_per_second` to a log, as the trainer
does. Its loader is frozen with it, so it neither disturbs another's turn nor gains a
head start.
"""

import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

_PATHS = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, _PATHS)),
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Leave the peer room on the GPU.
}


class Command(NamedTuple):
    arguments: list[str]
    log: Path  # In a folder of its own, which is also the working directory.
    environment: dict[str, str] | None = None
    one_core: bool = False


def trainer(config, run, settings):
    """Returns the real training command."""
    arguments = [f"--config={config}", f"--workdir={run}"]
    arguments += [f"--config.{name}={value}" for name, value in settings.items()]
    program = [sys.executable, "-m", "fullmatch_jax.main"]
    return Command(program + arguments, run / "metrics.jsonl")


def python_trainer(config, run, settings):
    """Returns a program that only calls `train`."""
    loaded = f"load_config({config!r}, **{settings!r})"
    program = f"from fullmatch_jax import *; train({loaded}, {str(run)!r})"
    return Command([sys.executable, "-c", program], run / "metrics.jsonl")


class Timing(NamedTuple):
    seconds: float  # For a step: the median of the turns.
    spread: float  # The range of the turns, over their median.
    peak_bytes: int  # On the accelerator if there is one, or else on the host.


class Runner:
    """A process and its children."""

    def __init__(self, command):
        self.log = command.log
        self.output = command.log.parent.with_suffix(".txt")
        command.log.parent.mkdir(parents=True, exist_ok=True)
        core = {min(os.sched_getaffinity(0))}
        with self.output.open("w") as output:
            self.process = psutil.Popen(
                command.arguments,
                cwd=command.log.parent,
                env=os.environ | ENVIRONMENT | (command.environment or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=(lambda: os.sched_setaffinity(0, core))
                if command.one_core
                else None,
            )

    def lines(self):
        text = self.log.read_text() if self.log.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def wait_for(self, count):
        """Returns the log's lines once there are `count`."""
        while len(lines := self.lines()) < count:
            if self.process.poll() is not None:
                raise RuntimeError(f"A process failed:\n{self.output.read_text()}")
            time.sleep(0.05)
        return lines

    def turn(self, seconds):
        """Lets it run, and returns the time of a step."""
        first = len(self.lines()) + 1  # The next line counts the time spent frozen.
        self.signal(signal.SIGCONT)
        self.wait_for(first)
        time.sleep(seconds)
        lines = self.wait_for(first + 1)[first - 1 :]
        self.signal(signal.SIGSTOP)
        counts = [b["step"] - a["step"] for a, b in itertools.pairwise(lines)]
        return statistics.fmean([1 / x["steps_per_second"] for x in lines[1:]], counts)

    def peak_bytes(self):
        """Returns its peak, with what only its children hold at present."""
        if on_device := self.lines()[-1].get("peak_device_bytes"):
            return on_device
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        own = 1024 * int(status.split("VmHWM:")[1].split()[0])
        return own + sum(c.memory_full_info().uss for c in self.process.children(True))

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def close(self):
        self.signal(signal.SIGKILL)
        self.process.wait()


def follow(command, name):
    """Runs a command to its end. Returns `(seconds, value)` for each `name` it logs."""
    start, curve = time.perf_counter(), []
    with contextlib.closing(Runner(command)) as runner:
        while True:
            status = runner.process.poll()
            values = [line[name] for line in runner.lines() if name in line]
            curve += [(time.perf_counter() - start, x) for x in values[len(curve) :]]
            if status:
                raise RuntimeError(f"A process failed:\n{runner.output.read_text()}")
            if status is not None:
                return curve
            time.sleep(0.5)


def race(commands, turns, seconds=2.0):
    """Warms each of `{name: Command}` up alone, and returns `{name: Timing}`."""
    with contextlib.ExitStack() as stack:
        runners = {}
        for name, command in commands.items():
            runners[name] = stack.enter_context(contextlib.closing(Runner(command)))
            runners[name].wait_for(2)
            runners[name].signal(signal.SIGSTOP)
        rounds = [[r.turn(seconds) for r in runners.values()] for _ in range(turns)]
        timings = {}
        for name, *times in zip(runners, *rounds, strict=True):
            median = statistics.median(times)
            spread = (max(times) - min(times)) / median
            timings[name] = Timing(median, spread, runners[name].peak_bytes())
        return timings
