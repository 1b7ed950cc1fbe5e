"""The streaming feed's memory and time to resume, at one size and at ten times that.

python -m benchmarks.scaling [IMAGES]
"""

import contextlib
import io
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import data, race
from tests import source_files

SETTINGS = {"model": "wrn-10-0.25", "num_labels": 30, "batch_size": 16}
SETTINGS |= {"feed": "streaming", "log_every": 1, "checkpoint_every": 100}


def write(kind, root, count):
    """Writes `count` training JPEGs in three classes, and returns their dataset."""
    contents = list(data.jpegs(100, 48, 64))
    sizes = {"train": count, "test": 10}
    if kind == "tfds":
        splits = {
            name: ((io.BytesIO(contents[i % 100]) for i in range(n)), np.arange(n) % 3)
            for name, n in sizes.items()
        }
        with contextlib.redirect_stdout(sys.stderr):
            source_files.store(root, splits)
        return {"dataset": "tfds:toy", "data_dir": root}
    data.write_classes(root, sizes, contents, num_classes=3)
    return {"dataset": f"folder:{root}"}


def measure(run, settings):
    """Returns the seconds from a resume's start to its first step, and peak bytes."""
    command = race.trainer("cifar10", run, SETTINGS | settings)
    with contextlib.closing(race.Runner(command)) as runner:
        while not (run / "checkpoints/100").exists():
            runner.wait_for(len(runner.lines()) + 1)
    results = []
    for _ in range(3):
        command.log.unlink()
        shutil.rmtree(run / "checkpoints/200", ignore_errors=True)
        start = time.perf_counter()
        with contextlib.closing(race.Runner(command)) as runner:
            assert runner.wait_for(1)[0]["step"] == 101
            seconds = time.perf_counter() - start
            runner.wait_for(90)
            results.append((seconds, runner.peak_bytes()))
    return map(statistics.median, zip(*results, strict=True))


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 20_000
    print("| Source | Images | Resume | Peak memory |\n| --- | --- | --- | --- |")
    for kind in ("tfds", "folder"):
        for size in (count, 10 * count):
            with tempfile.TemporaryDirectory() as scratch:
                settings = write(kind, Path(scratch, "data"), size)
                seconds, peak = measure(Path(scratch, "run"), settings)
            print(f"| {kind} | {size:,} | {seconds:.1f} s | {peak / 1e9:.2f} GB |")
