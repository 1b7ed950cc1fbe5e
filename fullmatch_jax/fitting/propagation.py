"""Linear heads that are solved for in memory, as pure functions of features and labels.

The labels-only head is ridge regression. The semi-supervised one is a student: it
learns from soft pseudo-labels that a teacher gives to the points diffused over the
graph, and then becomes the teacher. Both count every class equally.

`labels` has a class for each image, or `UNLABELED`, or `HELD_OUT`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special

from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.features.geometry import Affine
from fullmatch_jax.fitting.graph import Graph, diffuse

HELD_OUT = -2  # An image that gives neither a label nor a pseudo-label.

_RIDGE = 0.1
_ROUNDS = 3
_LABEL_WEIGHT = 4  # Where a pseudo-label's is 1.
_SHARPNESS = 3
_SINKHORN_STEPS = 10
# A weak teacher finds an even pool a little uneven, and an uneven one too even. So of
# the logarithms of its class fractions, a small deviation is dropped, and the rest
# is enlarged.
_NOISE, _GROWTH = 0.25, 1.5
# Between these values of the pool's evenness, the student takes over from the labels.
_UNEVEN, _EVEN = 0.2, 0.8
_POOL_PER_LABEL = 2
_NAME_WORTH = 3  # In labels.
_NAME_SCALE = 100  # From cosines to logits, about as SigLIP learned it.
_TYPICAL_LEAD = 0.5  # Of the best class in a regression on few labels.
_LOGIT_SCALE = 4.2  # At which a temperature of 1 is about right.


class Task(NamedTuple):
    """What a head is solved from, besides the labels and the graph.

    Attributes:
        num_classes: The number of logits.
        projection: Maps features to the labeled images' own principal components.
        points: `[images, components]`: all the training images in that space.
        names: Maps features to their cosine with each class's name.
        cosines: `[images, classes]`: what that gives for the training images.
    """

    num_classes: int
    projection: Affine
    points: np.ndarray
    names: Affine | None
    cosines: np.ndarray | None


def create_task(
    features: np.ndarray, num_classes: int, projection: Affine, names: Affine | None
) -> Task:
    """Returns the task of `[images, width]` features, with labels, names or both."""
    cosines = names(features) if names else None
    return Task(num_classes, projection, projection(features), names, cosines)


def labels_only_head(task: Task, labels: np.ndarray) -> Affine:
    """Returns the map from features to logits: by names, if a class has no label."""
    if task.names and not _count(labels, task.num_classes).all():
        return task.names.scaled(_NAME_SCALE)
    given = labels >= 0
    ridge = _ridge(task.points[given], _targets(labels[given], task.num_classes))
    return task.projection.then(ridge).scaled(_logit_scale(task))


def propagated_head(
    task: Task, get_graph: Callable[[], Graph], labels: np.ndarray
) -> Affine:
    """Returns the map from features to logits that the labels, names and pool give."""
    given, pool = labels >= 0, labels == UNLABELED
    # The names are a prior, which the labels correct where they disagree with it.
    names, prior = _weigh_names(task, labels)
    corrections = _targets(labels[given], task.num_classes, prior[given])
    alone = task.projection.then(_ridge(task.points[given], corrections)).plus(names)
    if pool.sum() < task.num_classes:
        return alone.scaled(_logit_scale(task))

    graph = get_graph()
    smoothed = graph.smoothed[pool]
    prior = diffuse(graph.transitions, prior) if task.names else prior
    corrections = _targets(labels[given], task.num_classes, prior[given])
    scores = prior[pool] + _ridge(graph.smoothed[given], corrections)(smoothed)
    fractions = _estimate_fractions(scores)
    targets = np.zeros((len(labels), task.num_classes), np.float32)
    targets[given] = _LABEL_WEIGHT * _targets(labels[given], task.num_classes)
    for _ in range(_ROUNDS):
        sharpness = _SHARPNESS * math.log(task.num_classes) / _lead(scores)
        soft = _align(sharpness * scores, fractions)
        targets[pool] = soft * np.minimum(np.median(fractions) / fractions, 1)
        student = _ridge(graph.points, targets)
        scores = student(smoothed)
    evenness = np.exp(scipy.special.entr(fractions).sum()) / task.num_classes
    trust = np.interp(evenness, (_UNEVEN, _EVEN), (0, 1))
    # As the labels grow in number, the pool has less to add to them.
    trust *= pool.sum() / (pool.sum() + _POOL_PER_LABEL * given.sum())
    head = graph.projection.then(student).scaled(trust)
    return head.plus(alone.scaled(1 - trust)).scaled(_logit_scale(task))


def _weigh_names(task: Task, labels: np.ndarray) -> tuple[Affine, np.ndarray]:
    """Returns the names' part of the head, and its `[images, classes]` scores."""
    if task.names is None or task.cosines is None:
        zeros = np.zeros(task.num_classes, np.float32)
        return Affine(zeros, zeros), np.broadcast_to(zeros, (len(labels), len(zeros)))
    mean = task.cosines.mean(axis=0)  # Some names are closer than others to any image.
    share = _NAME_WORTH / (_NAME_WORTH + _count(labels, task.num_classes))
    factors = share * _TYPICAL_LEAD / _lead(task.cosines - mean)
    head = Affine(task.names.kernel, -mean).scaled(factors)
    return head, factors * (task.cosines - mean)


def _logit_scale(task: Task) -> float:
    return _LOGIT_SCALE * math.log(task.num_classes + 1)


def _count(labels: np.ndarray, num_classes: int) -> np.ndarray:
    return np.bincount(labels[labels >= 0], minlength=num_classes).astype(np.float32)


def _targets(
    labels: np.ndarray, num_classes: int, prior: np.ndarray | None = None
) -> np.ndarray:
    """Returns one-hot rows less any `prior`, weighted to count the classes equally."""
    rows = np.eye(num_classes, dtype=np.float32)[labels]
    if prior is not None:
        rows -= prior - prior.mean(axis=1, keepdims=True)
    weights = len(labels) / num_classes / _count(labels, num_classes)[labels]
    return weights[:, None] * rows


def _ridge(points: np.ndarray, targets: np.ndarray) -> Affine:
    """Fits each row of `targets` divided by its sum, with that sum as its weight."""
    weights = targets.sum(axis=1)
    total = weights.sum() + 1e-12
    center = weights @ points / total
    points = points - center
    gram = points.T @ (weights[:, None] * points)
    gram[np.diag_indices_from(gram)] += _RIDGE
    kernel = np.linalg.solve(gram, points.T @ targets)
    bias = targets.sum(axis=0) / total - center @ kernel
    return Affine(kernel, bias - bias.mean())


def _lead(scores: np.ndarray) -> float:
    """Returns by how much an image's best score tops its mean, on average."""
    return float((scores.max(axis=1) - scores.mean(axis=1)).mean()) + 1e-12


def _estimate_fractions(scores: np.ndarray) -> np.ndarray:
    """Returns the `[classes]` fraction of the pool in each class."""
    counts = 1 + np.bincount(scores.argmax(axis=1), minlength=scores.shape[1])
    deviations = np.log(counts / np.median(counts))
    deviations -= deviations.clip(-_NOISE, _NOISE)
    return scipy.special.softmax(_GROWTH * deviations).astype(np.float32)


def _align(logits: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Returns probabilities whose mean is near `fractions`, by Sinkhorn's iteration."""
    odds = np.exp((logits - logits.max(axis=1, keepdims=True)).clip(-30))
    factors = np.ones_like(fractions)
    for _ in range(_SINKHORN_STEPS):
        factors = len(odds) * fractions / (1 / (odds @ factors) @ odds)
    return odds * factors / (odds @ factors)[:, None]
