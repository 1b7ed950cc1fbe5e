"""Picks the images whose labels would tell most, as a pure function of their features.

An image covers another by a Gaussian kernel of their distance. Each pick is the one
that adds most to the images' total coverage (MaxHerding, Bae et al., 2024), in which
an image weighs as much as the model doubts it (UHerding, Bae et al., 2025).
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

GAMMA = 2  # The kernel is exp(-GAMMA * squared distance).
# A model can be sure of a class that it has never seen, so no image weighs nothing.
_LEAST_WEIGHT = 0.1
_BLOCK_VALUES = 2**21


def weigh(probabilities: np.ndarray) -> np.ndarray:
    """Maps `[images, classes]` to `[images]` weights, which fall with the margin."""
    second, first = np.partition(probabilities, -2)[:, -2:].T
    return 1 + _LEAST_WEIGHT - (first - second)


def select(
    points: np.ndarray,
    weights: np.ndarray,
    taken: Sequence[int],
    accept: Callable[[int, list[int]], bool] = lambda row, taken: True,
) -> Iterator[int]:
    """Yields rows, the most useful first, until none is left.

    Args:
        points: `[images, width]`, each of length 1.
        weights: `[images]`: how much it matters that each is covered.
        taken: The rows that cover already, and so are not yielded.
        accept: Says whether a row may join those that are taken.
    """
    taken, weights = list(taken), weights.astype(np.float32)
    coverage, gains = np.zeros(len(points), np.float32), np.zeros(len(points))
    for _, kernel in _kernel_rows(points, np.array(taken, int)):
        coverage = np.maximum(coverage, kernel.max(axis=0))
    for rows, kernel in _kernel_rows(points, np.arange(len(points))):
        kernel -= coverage[rows, None]
        gains += weights[rows] @ np.maximum(kernel, 0, out=kernel)
    gains[taken] = -np.inf
    while gains[best := int(gains.argmax())] > -np.inf:
        gains[best] = -np.inf
        if not accept(best, taken):
            continue
        yield best
        taken.append(best)
        _, (nearness,) = next(_kernel_rows(points, np.array([best])))
        # Only the images that the pick covers better change the others' gains.
        rise = nearness - coverage
        for rows, kernel in _kernel_rows(points, np.flatnonzero(rise > 0)):
            kernel -= coverage[rows, None]
            gains -= weights[rows] @ kernel.clip(0, rise[rows, None], out=kernel)
        coverage = np.maximum(coverage, nearness)


def _kernel_rows(
    points: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields some of `rows` at a time, and their `[some, images]` kernel."""
    size = max(_BLOCK_VALUES // len(points), 1)
    for start in range(0, len(rows), size):
        some = rows[start : start + size]
        exponents = 2 * GAMMA * points[some] @ points.T
        exponents -= 2 * GAMMA
        yield some, np.exp(exponents, out=exponents)
