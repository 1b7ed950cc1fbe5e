"""Scores that count every class equally. A class with no image is left out."""

import numpy as np
import scipy.special

_BINS = 15
# The error of a model falls with about this power of its number of labels.
_LEARNING_EXPONENT = 0.45


def class_weights(labels: np.ndarray) -> np.ndarray:
    """Returns a weight for each image. They sum to 1, and equally in each class."""
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.sum()


def accuracy(right: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean of the classes' recalls, in percent."""
    return round(100 * float(class_weights(labels) @ right), 9)


def effective_count(labels: np.ndarray, groups: np.ndarray) -> float:
    """Returns how many independent images would tell as much, by Kish's formula."""
    return 1 / float(np.square(np.bincount(groups, class_weights(labels))).sum())


def interval(percent: float, count: float, learned: float = 1) -> list[float]:
    """Returns Jeffreys's 95% interval for an accuracy, in percent.

    Args:
        percent: The accuracy that was measured.
        count: On how many independent images.
        learned: The fraction of the labels that the measured models had. The interval
            is for one that has them all, and so lies a little higher.
    """
    wrong = count * (1 - percent / 100) * learned**_LEARNING_EXPONENT
    ends = scipy.special.betaincinv(count - wrong + 0.5, wrong + 0.5, [0.025, 0.975])
    return [min(100 * float(ends[0]), percent), max(100 * float(ends[1]), percent)]


def calibration_error(
    probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> float:
    """Returns the expected calibration error over 15 equal bins of confidence."""
    confidence = probabilities.max(axis=1)
    excess = weights * (confidence - (probabilities.argmax(axis=1) == labels))
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, excess)).sum() / weights.sum())
