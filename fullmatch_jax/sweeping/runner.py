"""Runs a sweep's runs in turn, each in a process of its own, which may crash."""

import contextlib
import functools
import signal
import subprocess
import sys
from collections.abc import Sequence

from fullmatch_jax.data import sources
from fullmatch_jax.experiment.data import check_unchanged, load_data
from fullmatch_jax.runs import records
from fullmatch_jax.runtime import signals
from fullmatch_jax.sweeping.plan import Run


def run_all(runs: Sequence[Run]) -> list[Run]:
    """Starts or resumes each unfinished run, and returns those that failed."""
    _check_data([run for run in runs if run.is_finished])
    failed = []
    for number, run in enumerate(runs, 1):
        if not run.is_finished:
            print(f"Run {number} of {len(runs)}: {run.folder.name}", file=sys.stderr)
            if _train(run):
                failed.append(run)
    return failed


def _check_data(finished: Sequence[Run]) -> None:
    """Refuses results of data that has since changed. TFDS's data never does."""
    load_dataset = functools.lru_cache(maxsize=1)(sources.load_dataset)
    for config, folder in finished:
        if not config.dataset.startswith("tfds:"):
            record = records.read_record(folder)
            dataset = load_dataset(config.dataset, config.data_dir, record.reading)
            check_unchanged(folder, record, load_data(config, dataset))


def _train(run: Run) -> int:
    command = [sys.executable, "-m", "fullmatch_jax.main", f"--workdir={run.folder}"]
    unused = run.config.unused_length
    command += [f"--config.{k}={v}" for k, v in dict(run.config).items() if k != unused]
    # Its output goes to the error stream, so that only the table is left to redirect.
    with signals.deferred() as received, subprocess.Popen(command, stdout=2) as process:
        while process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
            if received:  # Have it save. It defers this signal, and any further one.
                process.send_signal(signal.SIGTERM)
                process.wait()
    if received:
        raise signals.as_exception(received[0])
    return process.returncode
