"""Detects collapse: a model that gives one class too many images, or drops classes."""

from collections.abc import Sequence

import numpy as np

# The fraction of all images that has to move before it counts.
_COLLAPSED_FRACTION = 0.3


def class_fractions(classes: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns the `[num_classes]` fraction of the images in each class."""
    return np.bincount(classes, minlength=num_classes) / len(classes)


def find_collapse(
    found: np.ndarray, expected: np.ndarray, class_names: Sequence[str], baseline: str
) -> str | None:
    """Describes a model's collapse, as the rest of a sentence, or returns None.

    Args:
        found: The model's `class_fractions`.
        expected: Those to compare them with.
        class_names: For the description.
        baseline: Introduces an expected fraction, as "the labels have" does.
    """
    top = int(np.argmax(found - expected))
    if found[top] - expected[top] > _COLLAPSED_FRACTION:
        return (
            f"shows signs of collapse: it gives {found[top]:.0%} of the images to "
            f"{class_names[top]!r}, where {baseline} {expected[top]:.0%}"
        )
    if (lost := expected[found < expected / 10].sum()) > _COLLAPSED_FRACTION:
        return (
            "shows signs of collapse: it has all but dropped some classes, where "
            f"{baseline} {lost:.0%}"
        )
    return None
