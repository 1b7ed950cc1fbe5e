"""What `fit` prints: the data and settings that it starts with, and its verdict."""

import textwrap
from typing import Any

import numpy as np

from fullmatch_jax import terminal
from fullmatch_jax.config import SETTINGS, Config
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.data.photos import collection
from fullmatch_jax.fitting.judging import LABELS_ONLY, SEMI_SUPERVISED
from fullmatch_jax.runs import layout

_MAX_LISTED = 20


def describe(found: collection.Collection, dataset: Dataset, config: Config) -> None:
    """Prints what was read and left out, and the settings that are not defaults."""
    for error in found.skipped[:_MAX_LISTED]:
        print(terminal.printable(f"Skipped {error.name}: {error.reason}"))
    unlabeled, *counts = np.bincount(dataset.train.labels + 1)
    names = map(terminal.printable, dataset.class_names)
    classes = [f"{name} ({n})" for name, n in zip(names, counts, strict=True)]
    notes = {
        f"unreadable images were skipped, and {layout.SKIPPED} lists them": len(
            found.skipped
        ),
        "repeated copies of an image were dropped": found.num_copies,
        "test or validation images were left out of training": found.num_left_out,
    }
    for note, count in notes.items():
        if count:
            print(f"{count} {note}.")
    shown = classes[:_MAX_LISTED] + (["..."] if len(classes) > _MAX_LISTED else [])
    print(
        f"{sum(counts)} labeled and {unlabeled} unlabeled images. {len(classes)} "
        f"classes: {', '.join(shown)}"
    )
    for name, split in dataset.held_out.items():
        print(f"{len(split.labels)} {name} images.")
    defaults = Config(dataset=config.dataset, num_labels=None)
    changed = [f"{x}={config[x]}" for x in SETTINGS if config[x] != defaults[x]]
    print(
        textwrap.fill(
            f"Settings: {' '.join(changed)}",
            88,
            break_on_hyphens=False,
            break_long_words=False,
        ),
        flush=True,
    )


def conclude(result: dict[str, Any]) -> None:
    """Prints both models' scores, and which is kept and why."""
    titles = {SEMI_SUPERVISED: "semi-supervised", LABELS_ONLY: "labels-only"}
    if result["scored_on"]:
        print(f"\nTop-1 accuracy by {result['scored_on']}, with 95% intervals:")
        for name, title in titles.items():
            low, high = result[f"{name}_interval"]
            print(
                f"  {title:16}{result[f'{name}_top1']:5.1f}% ({low:.1f} to {high:.1f})"
            )
    print(textwrap.fill(terminal.printable(result["reason"]), 88))
    calibrated = "" if result["temperature"] else ", uncalibrated,"
    print(f"Kept the {titles[result['kept']]} model{calibrated} in {result['workdir']}")
