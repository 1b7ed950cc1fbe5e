"""Compares each speed-up that changes the numbers with the plain path.

python -m benchmarks.accuracy digits
python -m benchmarks.accuracy fashion FOLDER_OF_FASHION_MNIST

No test label is used. A run is scored on training images, nearly all of whose labels
were hidden from it. Finished runs are kept in runs/accuracy and are not repeated.
"""

import contextlib
import sys
from pathlib import Path

import numpy as np

import fullmatch_jax
from fullmatch_jax.data.sources import load_dataset

VARIANTS = {
    "plain": {"weak_pass": "joint", "precision": "float32"},
    "separate": {"weak_pass": "separate", "precision": "float32"},
    "separate-bfloat16": {"weak_pass": "separate", "precision": "bfloat16"},
}


def digits():
    train = load_dataset("digits").train
    return train.images, train.labels, 8, {}


def fashion(folder):
    settings = {"num_labels": 250, "image_size": 20, "flip": True, "num_steps": 2000}
    train = load_dataset(f"idx:{folder}").train
    return train.images, train.labels, 3, settings


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    images, labels, seeds, settings = {"digits": digits, "fashion": fashion}[name](
        *arguments
    )
    root = Path("runs/accuracy", name)
    root.mkdir(parents=True, exist_ok=True)
    scored = {"test_images": images[:10_000], "test_labels": labels[:10_000]}
    np.savez(root / "data.npz", train_images=images, train_labels=labels, **scored)
    settings |= {"dataset": f"npz:{root / 'data.npz'}", "eval_every": 10**6}
    settings["statistics"] = "running"  # As in the paper's recipes.
    fullmatch_jax.tune_process()

    scores = {}
    for variant, changes in VARIANTS.items():
        with contextlib.redirect_stdout(sys.stderr):
            scores[variant] = np.array(
                [
                    fullmatch_jax.train(
                        fullmatch_jax.load_config(
                            "digits", **settings, **changes, seed=seed
                        ),
                        root / f"{variant}-{seed}",
                    )["top1"]
                    for seed in range(seeds)
                ]
            )
        gain = scores[variant] - scores["plain"]
        print(
            f"{variant}: {scores[variant].mean():.2f}, {gain.mean():+.2f} ± "
            f"{gain.std(ddof=1) / seeds**0.5:.2f} on plain; {scores[variant].round(1)}",
            flush=True,
        )
