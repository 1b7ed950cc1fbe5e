"""The weak and strong views from which a head learns, made of cached features."""

import jax
import numpy as np
from jax import Array

from fullmatch_jax.features import geometry

_NUM_WEAK = 2
_MAX_MIXUPS = 2  # Of each strong view.
_MIXUP_WEIGHT = 0.3
_MAX_NEIGHBORS, _NEIGHBOR_WEIGHT = 10, 0.6
_MAX_CANDIDATES = 20_000  # For neighbors, so that the search stays linear.


class CachedViews:
    """Picks among an image's `make_views`, where an `Augmenter` would make a view."""

    def weak(self, key: Array, views: Array) -> Array:
        return views[jax.random.randint(key, (), 0, min(_NUM_WEAK, len(views)))]

    def strong(self, key: Array, views: Array) -> Array:
        return views[jax.random.randint(key, (), _NUM_WEAK, len(views))]


def make_views(features: np.ndarray, num_classes: int, seed: int) -> np.ndarray:
    """Returns `[images, views, width]`: two weak views, and then the strong ones.

    Args:
        features: `[1 + strong views, images, width]`, with the plain view first. With
            no strong views, as for the labels alone, the result has only the plain one.
        num_classes: Limits how many neighbors an image has in a small pool.
        seed: For mixup.
    """
    plain, *strong_views = features
    if not strong_views:
        return plain[:, None]
    views = [plain, _move_toward_neighbors(plain, num_classes)]
    for number, strong in enumerate(strong_views, 1):
        # Mixup with a random image, which regularizes the head.
        generator = np.random.default_rng([seed, number])
        for _ in range(min(len(strong_views), _MAX_MIXUPS)):
            mixup_partner = strong[generator.permutation(len(strong))]
            views.append(strong + _MIXUP_WEIGHT * (mixup_partner - strong))
    return np.stack(views, axis=1)


def _move_toward_neighbors(features: np.ndarray, num_classes: int) -> np.ndarray:
    """Averages each image with its nearest neighbors, which are mostly of its class."""
    candidates = features[:: 1 + len(features) // _MAX_CANDIDATES]
    count = min(max(len(candidates) // (10 * num_classes), 1), _MAX_NEIGHBORS)
    moved = (1 - _NEIGHBOR_WEIGHT) * features
    for rows in geometry.nearest(features, candidates, count)[1].T:
        moved += _NEIGHBOR_WEIGHT / count * candidates[rows]
    return moved
