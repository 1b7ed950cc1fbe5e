"""What `fit` prints: the data and settings that it starts with, and its verdict."""

import math
import textwrap
from typing import Any

import numpy as np

from fullmatch_jax import terminal
from fullmatch_jax.config import SETTINGS, Config
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.data.photos import collection
from fullmatch_jax.fitting import settings
from fullmatch_jax.fitting.judging import CROSS_VALIDATION, LABELS_ONLY, SEMI_SUPERVISED
from fullmatch_jax.fitting.problem import Problem
from fullmatch_jax.runs import layout

_MAX_LISTED = 20
# Of SigLIP's features on two cores with bfloat16, at its own size.
_STRONGEST_SIZE, _STRONGEST_IMAGES_PER_SECOND = 224, 18


def describe(found: collection.Collection, dataset: Dataset, config: Config) -> None:
    """Prints what was read and left out, and the settings that are not defaults."""
    for error in found.skipped[:_MAX_LISTED]:
        print(terminal.printable(f"Skipped {error.name}: {error.reason}"))
    unlabeled, *counts = np.bincount(
        dataset.train.labels + 1, minlength=len(dataset.class_names) + 1
    )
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
    _say(f"Settings: {' '.join(changed)}")


def describe_separation(problem: Problem) -> None:
    """Prints how many images are near-duplicates of others, or share their group."""
    groups, withheld, _, unscored = problem.separation
    twin = "are near-duplicates of another or share its group"
    if count := int(np.sum(np.bincount(groups)[groups] > 1)):
        _say(f"{count} labeled images {twin}, and are held out with it.")
    if count := int(withheld.sum()):
        _say(f"{count} unlabeled images resemble held-out ones, and are not learned.")
    for name, rows in unscored.items():
        if len(rows):
            _say(
                f"{len(rows)} {name} images are not scored, since the model learned "
                "from a near-duplicate or from their group."
            )


def conclude(result: dict[str, Any]) -> None:
    """Prints both models' scores, the verdict, and which is kept and why."""
    baseline = "labels-only" if result.get("has_every_class", True) else "names-only"
    titles = {SEMI_SUPERVISED: "semi-supervised", LABELS_ONLY: baseline}
    if result["scored_on"]:
        _print_table(result, titles)
    verdict = result.get("verdict", "")
    for text in filter(None, [verdict, *result.get("warnings", ())]):
        _say(text)
    calibrated = "" if result["temperature"] else ", uncalibrated,"
    kept = f"Kept the {titles[result['kept']]} model{calibrated}"
    print(terminal.printable(f"{kept} in {result['workdir']}"))
    reason = result["reason"].removeprefix(verdict).strip()
    if reason:
        is_blind = result["scored_on"] == "test"
        _say(f"The test images have no say in that. {reason}" if is_blind else reason)


def advise(config: Config, num_images: int) -> None:
    """Prints what a stronger backbone would cost, if there is one."""
    strongest = (
        config.model == settings.DEFAULT_MODEL and config.image_size >= _STRONGEST_SIZE
    )
    if config.freeze_backbone and not strongest:
        minutes = math.ceil(num_images / _STRONGEST_IMAGES_PER_SECOND / 60)
        _say(
            f"--backbone siglip, at {_STRONGEST_SIZE} pixels, is usually more "
            f"accurate. On two CPU cores these photos would take about {minutes} min."
        )


def _print_table(result: dict[str, Any], titles: dict[str, str]) -> None:
    print(f"\n{'By ' + result['scored_on']:22}Balanced accuracy (95% interval)   Top-1")
    for name, title in titles.items():
        score = ""  # The fits of earlier releases have none.
        if interval := result.get(f"{name}_balanced_interval"):
            low, high = interval
            score = (
                f"{result[f'{name}_balanced_accuracy']:5.1f}% ({low:.1f} to {high:.1f})"
            )
        print(f"  {title:20}{score:34}{result[f'{name}_top1']:5.1f}%")
    if worst := result.get("worst_class"):
        score = f"{result['majority_balanced_accuracy']:5.1f}%"
        print(f"  {'majority baseline':20}{score:34}{result['majority_top1']:5.1f}%")
        if (recall := result["recalls"][worst]) < 100:
            _say(f"The worst class is {worst!r}, with a recall of {recall:.0f}%.")
    if result["scored_on"] == CROSS_VALIDATION:
        _say(
            "That holds for photos like the labeled ones. Suggested ones are harder "
            "than most, so then score random ones with --val or evaluate --test."
        )


def _say(text: str) -> None:
    text = terminal.printable(text)
    print(
        textwrap.fill(text, 88, break_on_hyphens=False, break_long_words=False),
        flush=True,
    )
