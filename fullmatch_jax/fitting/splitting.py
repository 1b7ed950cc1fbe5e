"""Keeps an object's images on one side of every split, so no score is inflated.

Two images show one object if the user gave them one group, or if they are
near-duplicates: far closer to each other than to most of their class, by both their
features and their pixels. Features alone would also join look-alikes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.features import geometry

NO_FOLD = NO_GROUP = -1

# A distance is a fraction of that to the image's class, and is the geometric mean of
# that of features and that of pixels. Among more images, more are close by chance.
_IMAGES_PER_CLASS, _NEAR = (25, 150), (0.35, 0.2)
_LOOSENESS = 1.3  # For folds, where a pair that is wrongly joined costs little.
_PIXEL_FLOOR = 0.05  # So that plain images do not all count as one.
_MAX_NEIGHBORS, _CANDIDATES = 100, 20
_WHITENING_FLOOR = 8  # In one image's part of the total variance.


class Separation(NamedTuple):
    """What must be kept apart.

    Attributes:
        groups: For each labeled image, a number that all of its object's have.
        withheld: Which unlabeled images show a held-out object, among all of training.
        twins: `[2, pairs]`: training rows of a labeled and an unlabeled image of one
            object.
        unscored: For each held-out split, the rows whose object the model learned.
    """

    groups: np.ndarray
    withheld: np.ndarray
    twins: np.ndarray
    unscored: dict[str, np.ndarray]


class _Images(NamedTuple):
    directions: np.ndarray  # [count, components]
    sketches: np.ndarray  # [count, pixels]
    reach: np.ndarray  # [count, 2]: the distance to its class, in each of those.
    groups: np.ndarray  # [count]: the user's.

    def take(self, rows: np.ndarray) -> "_Images":
        return _Images(*(x[rows] for x in self))


class Likeness:
    """Measures how alike images are, against the spread of the training images."""

    def __init__(
        self,
        points: np.ndarray,
        sketches: np.ndarray,
        groups: np.ndarray,
        num_classes: int,
    ) -> None:
        """Takes the training images' part of the arguments of `separate`."""
        variances = points.var(axis=0)
        # Whitened, a class's images share few components, and near-duplicates all.
        floor = _WHITENING_FLOOR * variances.sum() / len(points) + 1e-12
        self._spread, self._num_classes = np.sqrt(variances + floor), num_classes
        self._count = min(len(points) // (2 * num_classes) + 2, _MAX_NEIGHBORS)
        # Only the other side's reach is measured against these, which may be many.
        reach = np.full((len(points), 2), np.inf)
        self.train = _Images(self._direct(points), sketches, reach, groups)

    def describe(
        self, points: np.ndarray, sketches: np.ndarray, groups: np.ndarray
    ) -> _Images:
        """Places any images among the training images."""
        return self._with_reach(self._direct(points), sketches, groups)

    def has_twin(self, rows: Sequence[int], others: Sequence[int]) -> np.ndarray:
        """Says of some training rows whether one of `others` shows their object."""
        x = self.train.take(np.array(rows, int))
        queries = self._with_reach(x.directions, x.sketches, x.groups)
        against = self.train.take(np.array(others, int))
        found, _ = _same_object(queries, against, self._num_classes)
        return np.isin(np.arange(len(rows)), found)

    def _direct(self, points: np.ndarray) -> np.ndarray:
        return geometry.unit_length(points / self._spread)

    def _with_reach(
        self, directions: np.ndarray, sketches: np.ndarray, groups: np.ndarray
    ) -> _Images:
        cosines, near = geometry.nearest(directions, self.train.directions, self._count)
        far = _pixel_distances(
            sketches, self.train.sketches, near[:, near.shape[1] // 2 :]
        )
        reach = np.stack([1 - cosines[:, -1], far.mean(axis=1)], axis=1)
        return _Images(directions, sketches, reach + 1e-6, groups)


def separate(
    points: Mapping[str, np.ndarray],
    sketches: Mapping[str, np.ndarray],
    given_groups: Mapping[str, np.ndarray],
    labels: np.ndarray,
    num_classes: int,
    can_withhold: bool,
) -> Separation:
    """Finds the images that show one object.

    Args:
        points: For "train" and each held-out split, principal components of features.
        sketches: For each, its images' `sketch`.
        given_groups: For each, a number for each image's group, or `NO_GROUP`.
        labels: Of the training images.
        num_classes: Tells how many images a class has.
        can_withhold: Whether training can do without some of its unlabeled images.
            If not, their held-out twins are unscored.
    """
    parts = points, sketches, given_groups
    likeness = Likeness(
        points["train"], sketches["train"], given_groups["train"], num_classes
    )

    def describe(name: str, rows: np.ndarray | slice) -> _Images:
        return likeness.describe(*(x[name][rows] for x in parts))

    labeled, in_pool = describe("train", labels != UNLABELED), labels == UNLABELED
    pool, learned = likeness.train.take(in_pool), [labeled]
    withheld, unscored = np.zeros(len(labels), bool), {}
    for name in (x for x in ("val", "test") if x in points):
        held_out = describe(name, slice(None))
        seen = [_same_object(held_out, x, num_classes)[0] for x in learned]
        rows, pool_rows = _same_object(held_out, pool, num_classes)
        if can_withhold:
            withheld[np.flatnonzero(in_pool)[pool_rows]] = True
        else:
            seen.append(rows)
        unscored[name] = np.unique(np.concatenate(seen))
        learned.append(held_out)  # The validation images choose the model.
    pairs = _same_object(labeled, labeled, num_classes, _LOOSENESS)
    size = len(labeled.groups)
    links = scipy.sparse.coo_array((np.ones(len(pairs[0])), pairs), (size, size))
    groups = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    rows, pool_rows = _same_object(labeled, pool, num_classes)
    twins = np.stack(
        [np.flatnonzero(~in_pool)[rows], np.flatnonzero(in_pool)[pool_rows]]
    )
    return Separation(groups, withheld, twins, unscored)


def assign_folds(
    labels: np.ndarray, groups: np.ndarray, num_folds: int, seed: int
) -> np.ndarray:
    """Deals each class's groups out to the folds.

    A group gets `NO_FOLD` if its fold would otherwise take a class from training.
    """
    if not num_folds or not len(labels):
        return np.full(len(labels), NO_FOLD)
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    # With more, a fold would weaken some classes and not others, and so score too low.
    num_folds = min(num_folds, int(np.bincount(labels[first]).max()))
    order = np.lexsort((np.random.RandomState(seed).random(len(first)), labels[first]))
    folds = (np.argsort(order) % num_folds)[groups]
    for label in np.unique(labels):
        if np.ptp(folds[members := labels == label]) == 0:
            folds[groups == groups[members][0]] = NO_FOLD
    return folds


def _same_object(
    queries: _Images, others: _Images, num_classes: int, looseness: float = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Returns pairs of rows, in which each image with a twin on the other side is."""
    near = np.interp(len(others.groups) / num_classes, _IMAGES_PER_CLASS, _NEAR)
    cosines, rows = geometry.nearest(queries.directions, others.directions, _CANDIDATES)
    pixels = _pixel_distances(queries.sketches, others.sketches, rows)
    reach = np.minimum(queries.reach[:, None], others.reach[rows])
    squared = (1 - cosines) / reach[..., 0] * (pixels / reach[..., 1] + _PIXEL_FLOOR)
    close, places = np.nonzero(squared < (looseness * near) ** 2)
    forward = _first_of_group(queries.groups, others.groups)
    backward = _first_of_group(others.groups, queries.groups)
    return (
        np.concatenate([close, forward[0], backward[1]]),
        np.concatenate([rows[close, places], forward[1], backward[0]]),
    )


def _pixel_distances(
    sketches: np.ndarray, others: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Returns each sketch's squared distance to `[len(sketches), count]` others."""
    distances = np.empty(rows.shape, np.float32)
    for i, column in enumerate(rows.T):
        distances[:, i] = np.square(sketches - others[column]).sum(axis=1)
    return distances


def _first_of_group(
    groups: np.ndarray, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs each row with the first of `others` in its group, if there is one."""
    known, first = np.unique(others, return_index=True)
    rows = np.flatnonzero(np.isin(groups, known) & (groups != NO_GROUP))
    return rows, first[np.searchsorted(known, groups[rows])]
