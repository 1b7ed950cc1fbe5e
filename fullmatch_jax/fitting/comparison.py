"""Did the unlabeled images help? Pure functions of two models' predictions."""

from typing import NamedTuple

import numpy as np

from fullmatch_jax.evaluation import balanced

# A lead of this many standard errors comes by chance one time in ten.
_SIGNIFICANT = 1.28
_MANY_IMAGES = 1000


class Comparison(NamedTuple):
    """The semi-supervised model against the other, on the same images."""

    gain: float  # In points of balanced accuracy.
    is_clear: bool
    num_images: int

    def describe(self, cause: str, images: str) -> str:
        """Says in a sentence what `cause` did, as far as those `images` tell."""
        if not self.num_images:
            return "No label could be held out to compare the two models on."
        change = f"{self.gain:+.1f} points on {self.num_images} {images}"
        if self.is_clear:
            return f"{cause} {'helped' if self.gain > 0 else 'hurt'}: {change}."
        if self.num_images >= _MANY_IMAGES or not self.gain:
            return f"{cause} made no clear difference: {change}."
        return f"{cause} gave {change}, which are too few to rule out chance."


def compare(
    semi_right: np.ndarray,
    labels_only_right: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
) -> Comparison:
    """Runs a one-sided sign test that counts every class equally, and a group once."""
    wins = semi_right.astype(int) - labels_only_right
    gains = np.bincount(groups, balanced.class_weights(labels) * wins)
    gains = gains[np.abs(gains) > 1e-12]
    # Less one group's worth, as the correction for continuity.
    lead = abs(gains.sum()) - np.abs(gains).sum() / max(len(gains), 1)
    is_clear = bool(lead > _SIGNIFICANT * np.linalg.norm(gains))
    return Comparison(round(100 * float(gains.sum()), 9), is_clear, len(labels))
