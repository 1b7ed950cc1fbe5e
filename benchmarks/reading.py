"""The time and memory in which `fit` reads a folder, at one size and ten times that.

python -m benchmarks.reading [IMAGES]
"""

import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import data
from fullmatch_jax.data import photos
from fullmatch_jax.data.photos import collection


def write(root, count):
    """Writes 32 px JPEGs that all differ, so that each has to be stored."""
    generator, contents = np.random.default_rng(count), []
    for _ in range(count):
        pixels = generator.integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG")
        contents.append(content.getvalue())
    data.write_classes(root, {"train": count}, contents, num_classes=10)


def read(root):
    """Returns the seconds, and the process's peak bytes."""
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    start = time.perf_counter()
    found = collection.collect(photos.list_splits(root / "train")[0], 168)
    found.open()
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    print("| Images | First time | Cached | Peak memory |\n| --- | --- | --- | --- |")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for size in (count, 10 * count):
            with tempfile.TemporaryDirectory() as scratch:
                pool.apply(write, (Path(scratch), size))
                (first, peak), (again, _) = (
                    pool.apply(read, (Path(scratch),)) for _ in range(2)
                )
            print(f"| {size:,} | {first:.1f} s | {again:.1f} s | {peak / 1e9:.2f} GB |")
