"""Confidence rules: which unlabeled images get a pseudo-label."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fullmatch_jax import losses
from fullmatch_jax.methods.interface import Metrics


class Evidence(NamedTuple):
    """What a rule decides on. None of it has a gradient."""

    weak: Array  # [batch, classes]: the logits of the unlabeled images' weak view.
    labeled: Array  # [labeled batch, classes]: those of the labeled images.
    labels: Array  # [labeled batch]
    indices: Array  # [batch]: where each unlabeled image stands in the training set.
    step: Array


class Verdict(NamedTuple):
    """What a rule makes of a batch."""

    weights: Array  # [batch]: booleans, or weights in [0, 1].
    logits: Array  # [batch, classes]: its final ranking of each image's classes.
    targets: Array | None = None  # Probabilities; None is the best class alone.
    metrics: Metrics | None = None


class Rule(NamedTuple):
    """A confidence rule.

    Attributes:
        init: Returns its first state.
        select: Maps `(state, evidence)` to `(verdict, next state)`.
    """

    init: Callable[[], Any]
    select: Callable[[Any, Evidence], tuple[Verdict, Any]]


def fixed_threshold(threshold: float) -> Rule:
    """FixMatch's rule (Sohn et al., 2020): one threshold for every class."""

    def select(state: Any, seen: Evidence) -> tuple[Verdict, Any]:
        return Verdict(losses.confidence_mask(seen.weak, threshold), seen.weak), state

    return Rule(dict, select)


class Curriculum(NamedTuple):
    """FlexMatch's record of confident predictions."""

    table: Array  # [images]: each one's latest confident class, or -1.
    counts: Array  # [classes]: the table's histogram, so that no step reads it all.


def flexible_threshold(threshold: float, num_classes: int, num_images: int) -> Rule:
    """FlexMatch's rule (Zhang et al., 2021): lower thresholds for slower classes."""

    def init() -> Curriculum:
        return Curriculum(
            jnp.full(num_images, -1, jnp.int32), jnp.zeros(num_classes, jnp.int32)
        )

    def select(state: Curriculum, seen: Evidence) -> tuple[Verdict, Curriculum]:
        # Images never yet confident count as a class, which is the paper's warm-up.
        unused = num_images - state.counts.sum()
        progress = state.counts / jnp.maximum(state.counts.max(), unused)
        mask = curriculum_mask(seen.weak, progress, threshold)
        confident = losses.confidence_mask(seen.weak, threshold)
        state = _record(state, seen.indices, seen.weak.argmax(axis=-1), confident)
        return Verdict(mask, seen.weak), state

    return Rule(init, select)


def curriculum_mask(weak_logits: Array, progress: Array, threshold: float) -> Array:
    """Returns FlexMatch's `[batch]` mask, given each class's progress in [0, 1]."""
    thresholds = threshold * progress / (2 - progress)
    return losses.confidence_mask(weak_logits, thresholds[weak_logits.argmax(axis=-1)])


def _record(
    state: Curriculum, indices: Array, labels: Array, confident: Array
) -> Curriculum:
    """Writes confident labels to the table. Of two for one image, the later wins."""
    nowhere = len(state.table)
    indices = jnp.where(confident, indices, nowhere)
    # A scatter leaves the order of repeated writes open, so drop all but the last.
    indices, labels = lax.sort((indices, labels), num_keys=1, is_stable=True)
    written = indices != jnp.append(indices[1:], nowhere)
    indices = jnp.where(written, indices, nowhere)

    old = state.table.at[indices].get(mode="fill", fill_value=-1)
    counts = state.counts.at[labels].add(written.astype(jnp.int32))
    counts = counts.at[old].subtract((old >= 0).astype(jnp.int32))
    table = state.table.at[indices].set(labels.astype(jnp.int32), mode="drop")
    return Curriculum(table, counts)
