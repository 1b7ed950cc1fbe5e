"""What the images' features show with no label: a metric, and a graph of neighbors."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from fullmatch_jax.features import geometry
from fullmatch_jax.features.geometry import Affine, unit_length

_COMPONENTS, _MAX_COMPONENTS = 256, 768
_VARIANCE_FLOOR = 0.01  # As a fraction of the mean variance.
_WHITENING_NEIGHBORS = 5
_NEIGHBORS = 10
_ONE_SIDED_WEIGHT = 0.1  # Of an edge that only one of its ends has among its nearest.
_DIFFUSION, _DIFFUSION_STEPS = 0.5, 6


class Graph(NamedTuple):
    """The training images, in a space that suits them.

    Attributes:
        projection: Maps features into that space.
        points: `[images, components]`: the images there, of about unit length.
        transitions: `[images, images]`, sparse: each row's weights sum to 1.
        smoothed: The points, diffused over the graph.
    """

    projection: Affine
    points: np.ndarray
    transitions: scipy.sparse.csr_array
    smoothed: np.ndarray


def build_graph(features: np.ndarray, projection: Affine) -> Graph:
    """Returns the graph of `[images, width]` features, given their `standardize`."""
    points = projection(features)
    whitening = _whiten(points)
    points = whitening(points)
    transitions = _connect(unit_length(points))
    smoothed = unit_length(diffuse(transitions, unit_length(points)))
    return Graph(projection.then(whitening), points, transitions, smoothed)


def standardize(sample: np.ndarray, own_width: int, num_classes: int) -> Affine:
    """Returns the map to the principal components of a standardized sample.

    Its first `own_width` features, the backbone's own, weigh as much as all others.
    """
    mean = sample.mean(axis=0)
    sample = sample - mean
    variances, scales = np.einsum("ij,ij->j", sample, sample) / len(sample), []
    for part in filter(len, np.split(variances, [own_width])):
        # The variances of a few images are noisy, and so shrink toward their mean.
        floor = (_VARIANCE_FLOOR + 1 / len(sample)) * part.mean() + 1e-20
        scales.append((2 * len(part) * (part + floor)) ** -0.5)
    scale = np.concatenate(scales)
    sample *= scale
    count = min(_COMPONENTS + 2 * num_classes, _MAX_COMPONENTS)
    kernel = scale[:, None] * geometry.principal_axes(sample, count)
    return Affine(kernel, -mean @ kernel)


def diffuse(transitions: scipy.sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """Averages each image's values with those that a short random walk reaches."""
    result = values
    for _ in range(_DIFFUSION_STEPS):
        result = (1 - _DIFFUSION) * values + _DIFFUSION * (transitions @ result)
    return result


def _whiten(points: np.ndarray) -> Affine:
    """Shrinks the directions in which neighbors differ, as most share their class."""
    directions, rows = unit_length(points), geometry.sample_rows(len(points))
    _, near = geometry.nearest(directions[rows], directions, 1 + _WHITENING_NEIGHBORS)
    differences = np.concatenate(directions[near.T[1:]] - directions[rows])
    variances, axes = np.linalg.eigh(differences.T @ differences)
    kernel = axes / np.sqrt(variances + variances.mean() + 1e-12)
    kernel /= np.sqrt(np.square(points[rows] @ kernel).sum(axis=1).mean()) + 1e-12
    return Affine(kernel, np.zeros(len(kernel), np.float32))


def _connect(directions: np.ndarray) -> scipy.sparse.csr_array:
    cosines, near = geometry.nearest(directions, directions, 1 + _NEIGHBORS)
    count, weights = len(near), cosines[:, 1:].clip(1e-3) ** 3
    starts = np.arange(count + 1) * weights.shape[1]
    edges = scipy.sparse.csr_array(
        (weights.ravel(), near[:, 1:].ravel(), starts), (count, count)
    )
    mutual = edges.minimum(edges.T)
    edges = mutual + _ONE_SIDED_WEIGHT * (edges.maximum(edges.T) - mutual)
    return (scipy.sparse.diags_array(1 / edges.sum(axis=1)) @ edges).astype(np.float32)
