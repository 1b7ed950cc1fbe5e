"""Compares each speed-up that changes the numbers with the plain path.

python -m benchmarks.accuracy digits
python -m benchmarks.accuracy fashion FOLDER_OF_FASHION_MNIST
python -m benchmarks.accuracy shallow CIFAR10_DATASET
python -m benchmarks.accuracy wide CIFAR10_DATASET

No test label is used. A run is scored on training images, nearly all of whose labels
were hidden from it. Finished runs are kept in runs/accuracy and are not repeated.
"""

import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fullmatch_jax
from fullmatch_jax.data.images import load_images
from fullmatch_jax.data.sources import load_dataset

# The plain path comes first.
WEAK_PASS = {"weak_pass": ("joint", "separate")}
PRECISION = {"precision": ("float32", "bfloat16")}
# Running statistics are those of the paper's recipes.
DIGITS = {"statistics": "running", "precision": "float32"}


class Comparison(NamedTuple):
    config: str
    dataset: str
    settings: dict
    choice: dict
    seeds: int = 3


def digits():
    return Comparison("digits", "digits", DIGITS, WEAK_PASS, seeds=8)


def fashion(folder):
    settings = {"num_labels": 250, "image_size": 20, "flip": True, "num_steps": 2000}
    return Comparison("digits", f"idx:{folder}", DIGITS | settings, WEAK_PASS)


def shallow(dataset):
    return Comparison("cifar10_fast", dataset, {"num_steps": 1000}, PRECISION)


def wide(dataset):
    """The paper's network and optimizer. Only labels teach it much in so few steps."""
    settings = {"method": "supervised", "num_labels": 4000, "batch_size": 32}
    settings |= {"num_steps": 1000, "average_decay": 0.99}
    return Comparison("cifar10", dataset, settings, PRECISION)


def write_dataset(name, path):
    """Writes a dataset whose test split is a sample of its training images."""
    dataset = load_dataset(name)
    images, labels = dataset.train.images, dataset.train.labels
    if not isinstance(images, np.ndarray):
        images = load_images(images, range(len(labels)), (32, 32, 3))
    is_sorted = (np.diff(labels) >= 0).all()  # As a folder for each class is.
    rows = slice(None, None, 5) if is_sorted else slice(10_000)
    scored = {"test_images": images[rows], "test_labels": labels[rows]}
    np.savez(path, train_images=images, train_labels=labels, **scored)
    return f"npz:{path}"


def main(name, *arguments):
    comparisons = {f.__name__: f for f in (digits, fashion, shallow, wide)}
    config, dataset, settings, choice, seeds = comparisons[name](*arguments)
    ((setting, values),) = choice.items()
    root = Path("runs/accuracy", name)
    root.mkdir(parents=True, exist_ok=True)
    settings = settings | {"dataset": write_dataset(dataset, root / "data.npz")}
    fullmatch_jax.tune_process()

    def score(value, seed):
        changes = {setting: value, "seed": seed, "eval_every": 10**6}
        loaded = fullmatch_jax.load_config(config, **settings, **changes)
        with contextlib.redirect_stdout(sys.stderr):
            return fullmatch_jax.train(loaded, root / f"{value}-{seed}")["top1"]

    scores = np.array([[score(x, seed) for x in values] for seed in range(seeds)]).T
    for value, row in zip(values, scores, strict=True):
        print(f"{setting}={value}: {row.mean():.2f}, from {row.round(2)}")
    gain = scores[1] - scores[0]
    print(f"Difference: {gain.mean():+.2f} ± {gain.std(ddof=1) / seeds**0.5:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
