"""Times a first `fit`, a fit with one label more, and fits of many rows or classes.

python -m benchmarks.refitting [--backbone NAME]
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import fullmatch_jax
from benchmarks import commands, data
from fullmatch_jax.features.encoder import Encoder

NUM_PHOTOS = 1500
SIZES = ((10_000, 10), (100_000, 10), (20_000, 1000))  # Rows and classes.


def timed_fit(*arguments, **settings):
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        fullmatch_jax.fit(*arguments, **settings)
    return time.perf_counter() - start


def add_a_label(photos):
    path = min(photos.glob("unlabeled/*"))
    path.rename(photos / str(int(path.stem) % 5) / path.name)


def fit_rows(count, num_classes, folder):
    """Fits tiny images, with random features in place of the backbone's."""
    generator = np.random.default_rng(0)

    def encode(encoder, images, rows):
        centers = generator.standard_normal((num_classes, encoder.width), np.float32)
        features = generator.standard_normal((len(rows), encoder.width), np.float32)
        for row in rows:  # An image's name ends in its place among those given.
            features[row] += centers[int(images.name(row)[8:-1]) % num_classes] / 4
        features /= encoder.width**0.5
        return features[None]

    images = generator.integers(0, 256, (count, 8, 8, 3), np.uint8)
    labels = np.where(
        np.arange(count) < 4 * num_classes, np.arange(count) % num_classes, -1
    )
    with mock.patch.object(Encoder, "encode", encode):
        seconds = timed_fit((images, labels), workdir=folder)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone")
    backbone = parser.parse_args().backbone
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.update(commands.caches_in(folder / "cache"))
        # First, since a child's peak memory starts at its parent's.
        for count, num_classes in () if backbone else SIZES:
            with multiprocessing.get_context("spawn").Pool(1) as child:
                run = folder / f"run-{count}"
                seconds, peak = child.apply(fit_rows, (count, num_classes, run))
            print(
                f"{count} rows, {num_classes} classes: {seconds:.0f} s, {peak:.1f} GB"
            )
        photos = data.distinct_photos(folder / "photos", NUM_PHOTOS)
        line = [
            "fit",
            photos,
            "--workdir=run",
            *([f"--backbone={backbone}"] if backbone else []),
        ]
        print(f"A first fit: {commands.seconds(line, folder, {}):.1f} s")
        add_a_label(photos)
        print(f"A refit, as a command: {commands.seconds(line, folder, {}):.1f} s")
        for _ in range(3):
            add_a_label(photos)
            seconds = timed_fit(photos, workdir=folder / "run")
            print(f"A refit, in this process: {seconds:.1f} s")


if __name__ == "__main__":
    main()
