"""Did the unlabeled images help? Pure functions of two models' predictions."""

from typing import NamedTuple

import numpy as np
import scipy.stats

# The chance of so uneven a score between two equal models, below which it counts.
_SIGNIFICANCE = 0.1
_MANY_LABELS = 1000
_BINS = 15


class Choice(NamedTuple):
    """Which model to keep, and why in a sentence."""

    keep_labels_only: bool
    reason: str


def assign_folds(labels: np.ndarray, num_folds: int, seed: int) -> np.ndarray:
    """Deals each class's images out to the folds. A class's only image gets -1."""
    order = np.lexsort((np.random.RandomState(seed).random(len(labels)), labels))
    order = order[np.bincount(labels)[labels[order]] > 1]
    folds = np.full(len(labels), -1)
    if num_folds:
        folds[order] = np.arange(len(order)) % num_folds
    return folds


def choose(
    semi_right: np.ndarray,
    labels_only_right: np.ndarray,
    collapse: str | None,
    cause: str,
) -> Choice:
    """Decides by a sign test on the held-out images that just one model gets right."""
    wins = int(np.sum(semi_right & ~labels_only_right))
    losses = int(np.sum(labels_only_right & ~semi_right))
    score = (
        f"Of {len(semi_right)} held-out labels, the semi-supervised model alone gets "
        f"{wins} right and the labels-only model alone {losses}."
    )
    if not len(semi_right):
        score = "No label could be held out."
    if scipy.stats.binom.cdf(min(wins, losses), wins + losses, 0.5) <= _SIGNIFICANCE:
        effect = "hurt" if losses > wins else "helped"
        return Choice(losses > wins, f"{cause} {effect}. {score}")
    unsure = f"The labels are too few to tell whether {cause.lower()} helped. {score}"
    if len(semi_right) >= _MANY_LABELS:
        unsure = f"{cause} made no clear difference. {score}"
    if collapse:
        return Choice(True, f"{unsure} The semi-supervised model {collapse}.")
    return Choice(False, unsure)


def interval(top1: float, count: int) -> list[float]:
    """Returns Wilson's 95% interval for an accuracy on `count` images, in percent."""
    test = scipy.stats.binomtest(round(top1 * count / 100), count)
    return [100 * float(x) for x in test.proportion_ci(method="wilson")]


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Returns the expected calibration error over 15 equal bins of confidence."""
    confidence, right = (
        probabilities.max(axis=1),
        probabilities.argmax(axis=1) == labels,
    )
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(labels))
