"""Tells an image that is unlike all the training images, by its features.

Standardized features of familiar images lie near a few principal components, and
what those leave over is large for the others.
"""

from typing import Any, NamedTuple

import numpy as np

from fullmatch_jax.features import geometry

MAX_IMAGES = 3000  # More would change little.
_MIN_IMAGES = 40
_COMPONENTS = 64
_VARIANCE_FLOOR = 0.01  # As a fraction of the mean variance.
_FALSE_ALARMS = 0.02


class Novelty(NamedTuple):
    """The training images' subspace, and the largest residual that is familiar."""

    mean: Any  # [width]
    scale: Any  # [width]
    axes: Any  # [width, components]
    threshold: Any

    def score(self, features: Any) -> Any:
        """Maps unit `[count, width]` features to `[count]`: above 1 is unknown."""
        x = (features - self.mean) * self.scale
        return (
            (x**2).sum(axis=1) - ((x @ self.axes) ** 2).sum(axis=1)
        ) / self.threshold


def fit_novelty(features: np.ndarray) -> Novelty | None:
    """Learns from unit features in a random order, unless they are too few."""
    if len(features) < _MIN_IMAGES:
        return None
    # The residuals of the images that chose the axes are too small to judge others by.
    fitted, held_out = np.array_split(features, 2)
    mean, variance = fitted.mean(axis=0), fitted.var(axis=0)
    scale = (variance + _VARIANCE_FLOOR * variance.mean() + 1e-12) ** -0.5
    count = min(_COMPONENTS, len(fitted) // 4, max(len(mean) // 4, 1))
    axes = geometry.principal_axes((fitted - mean) * scale, count)
    residuals = Novelty(mean, scale, axes, 1).score(held_out)
    threshold = np.quantile(residuals, 1 - _FALSE_ALARMS, method="weibull")
    return Novelty(mean, scale, axes, np.float32(max(threshold, 1e-3)))
