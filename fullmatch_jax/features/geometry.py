"""Principal components and nearest neighbors of features, a block of rows at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_BLOCK_VALUES = 2**24
_SAMPLE_ROWS = 5000


class Affine(NamedTuple):
    """Maps `[count, inputs]` to `[count, outputs]`."""

    kernel: np.ndarray
    bias: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.kernel + self.bias

    def then(self, other: "Affine") -> "Affine":
        """Returns the one map that applies both."""
        return Affine(self.kernel @ other.kernel, other(self.bias))

    def scaled(self, factor: float | np.ndarray) -> "Affine":
        """Multiplies all outputs by one factor, or each by its own."""
        return Affine(*(np.asarray(factor * x, np.float32) for x in self))

    def plus(self, other: "Affine") -> "Affine":
        """Returns the map to the sum of both outputs."""
        return Affine(self.kernel + other.kernel, self.bias + other.bias)


def unit_length(x: np.ndarray) -> np.ndarray:
    """Scales each row to length 1. A row of zeros stays."""
    return x / np.sqrt(np.einsum("ij,ij->i", x, x) + 1e-12)[:, None]


def sample_rows(count: int, limit: int = _SAMPLE_ROWS) -> np.ndarray:
    """Returns `range(count)`, or at most `limit` of it, in a fixed random order."""
    return np.random.RandomState(0).permutation(count)[:limit]


def principal_axes(x: np.ndarray, count: int) -> np.ndarray:
    """Returns `[width, count or fewer]` orthonormal columns that span most of `x`."""
    from sklearn.utils.extmath import randomized_svd  # Slow to import.

    return randomized_svd(x, min(count, *x.shape), n_iter=1, random_state=0)[2].T


def _similarities(queries: np.ndarray, points: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the rows of `queries @ points.T`, in blocks of a bounded size."""
    size = max(_BLOCK_VALUES // len(points), 1)
    for start in range(0, len(queries), size):
        yield queries[start : start + size] @ points.T


def nearest(
    queries: np.ndarray, points: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each query's largest products with the points, and those points' rows.

    Both are `[len(queries), count or fewer]`, with the largest first.
    """
    count, products, rows = min(count, len(points)), [], []
    if not count or not len(queries):
        return np.empty((len(queries), count)), np.empty((len(queries), count), int)
    for block in _similarities(queries, points):
        best = np.argpartition(block, -count)[:, -count:]
        order = np.argsort(-np.take_along_axis(block, best, axis=1))
        rows.append(np.take_along_axis(best, order, axis=1))
        products.append(np.take_along_axis(block, rows[-1], axis=1))
    return np.concatenate(products), np.concatenate(rows)
