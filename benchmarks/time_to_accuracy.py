"""Plots CIFAR-10's test accuracy against wall time: ours, the labels alone, and USB.

All three learn from the same labels. Time runs from the start of each process, and so
includes imports, compiling and each evaluation.
"""

import numpy as np
from matplotlib.figure import Figure

from benchmarks import race
from fullmatch_jax.data.images import load_images
from fullmatch_jax.data.sources import load_dataset
from fullmatch_jax.runs import layout

MINUTES, USB_MINUTES = 3, 15
# The best that we found for them, on held-out training images.
LABELS_ALONE = {
    "method": "supervised",
    "batch_size": 128,
    "crop_padding": 4,
    "learning_rate": 0.1,
    "weight_decay": 0.4,
}


def compare(suite):
    """Yields each side's curve, and draws those so far."""
    curves = {}

    def follow(name, command):
        curves[name] = race.follow(command, "top1")
        draw(curves).savefig(suite.output / "time_to_accuracy.png", dpi=100)
        return name, {f"top1 after {t:.0f} s": f"{x:.2f}" for t, x in curves[name]}

    ours, settings = next(suite.folders), {"dataset": suite.cifar10, "minutes": MINUTES}
    settings["eval_every"] = 500 if suite.on_cpu else 8000
    yield follow("cifar10_fast", race.trainer("cifar10_fast", ours, settings))
    alone = race.trainer("cifar10_fast", next(suite.folders), settings | LABELS_ALONE)
    yield follow("Labels alone", alone)
    if suite.peer_python:
        options = {
            "data": write_arrays(suite.cifar10, suite.scratch / "cifar10.npz"),
            "labeled": str(ours / layout.LABELED_INDICES),
        }
        usb = suite.task("usb_budget", "train", minutes=USB_MINUTES, **options)
        yield follow("Tuned USB, FreeMatch", usb)


def write_arrays(name, path):
    """Writes a dataset in the form that USB is given."""
    dataset, arrays = load_dataset(name), {}
    for split, x in {"train": dataset.train, "test": dataset.held_out["test"]}.items():
        images = load_images(x.images, range(len(x.labels)), (32, 32, 3))
        labels = x.labels.astype(np.int64)  # As PyTorch needs.
        arrays |= {f"{split}_images": images, f"{split}_labels": labels}
    np.savez(path, **arrays)
    return str(path)


def draw(curves):
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        seconds, scores = np.transpose(curve)
        axes.plot(seconds / 60, scores, marker=".", label=name)
    axes.set(xlabel="Minutes of wall time", ylabel="Top-1 on the test images, %")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure
