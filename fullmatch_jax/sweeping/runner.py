"""Runs a sweep's runs in turn, each in a process of its own, which may crash."""

import contextlib
import dataclasses
import signal
import subprocess
import sys
from collections.abc import Sequence

from fullmatch_jax.sweeping.plan import Run
from fullmatch_jax.training import signals


def run_all(runs: Sequence[Run]) -> list[Run]:
    """Starts or resumes each unfinished run, and returns those that failed."""
    failed = []
    for number, run in enumerate(runs, 1):
        if not run.is_finished:
            print(f"Run {number} of {len(runs)}: {run.folder.name}", file=sys.stderr)
            if _train(run):
                failed.append(run)
    return failed


def _train(run: Run) -> int:
    command = [sys.executable, "-m", "fullmatch_jax.main", f"--workdir={run.folder}"]
    command += [f"--config.{k}={v}" for k, v in dataclasses.asdict(run.config).items()]
    # Its output goes to the error stream, so that only the table is left to redirect.
    with signals.deferred() as received, subprocess.Popen(command, stdout=2) as process:
        while process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
            if (
                received
            ):  # Have it save. It holds this signal back, and any further one.
                process.send_signal(signal.SIGTERM)
                process.wait()
    if received:
        raise signals.as_exception(received[0])
    return process.returncode
