"""FlexMatch (Zhang et al., 2021), and FullFlex: FlexMatch with ANL and EML."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fullmatch_jax import losses
from fullmatch_jax.methods import objectives
from fullmatch_jax.methods.interface import (
    Definition,
    Method,
    Options,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict, last_writes


class Curriculum(NamedTuple):
    """FlexMatch's record of confident predictions."""

    table: Array  # [images]: each one's latest confident class, or -1.
    counts: Array  # [classes]: the table's histogram, so that no step reads it all.


def create_rule(
    task: Task,
    threshold: float,
    is_eligible: Callable[[Evidence], ArrayLike] = lambda _: True,
) -> Rule:
    """Lower thresholds for the slower classes. An image must be eligible too."""

    def init() -> Curriculum:
        return Curriculum(
            jnp.full(task.num_images, -1, jnp.int32),
            jnp.zeros(task.num_classes, jnp.int32),
        )

    def select(state: Curriculum, evidence: Evidence) -> tuple[Verdict, Curriculum]:
        # Images never yet confident count as a class, which is the paper's warm-up.
        unused = task.num_images - state.counts.sum()
        progress = state.counts / jnp.maximum(state.counts.max(), unused)
        thresholds = curriculum_thresholds(progress, threshold)
        labels, eligible = evidence.logits.argmax(axis=-1), is_eligible(evidence)
        mask = losses.confidence_mask(evidence.logits, thresholds[labels]) & eligible
        confident = losses.confidence_mask(evidence.logits, threshold) & eligible
        verdict = Verdict(
            mask, evidence.logits, metrics={"threshold": thresholds.mean()}
        )
        return verdict, _record(state, evidence.indices, labels, confident)

    return Rule(init, select)


def curriculum_thresholds(progress: Array, threshold: float) -> Array:
    """Returns FlexMatch's threshold for each class, given its progress in [0, 1]."""
    return threshold * progress / (2 - progress)


def _record(
    state: Curriculum, indices: Array, labels: Array, confident: Array
) -> Curriculum:
    """Writes confident labels to the table."""
    nowhere = len(state.table)
    indices, labels = last_writes(
        jnp.where(confident, indices, nowhere), labels, nowhere
    )
    old = state.table.at[indices].get(mode="fill", fill_value=-1)
    counts = state.counts.at[labels].add((indices != nowhere).astype(jnp.int32))
    counts = counts.at[old].subtract((old >= 0).astype(jnp.int32))
    table = state.table.at[indices].set(labels.astype(jnp.int32), mode="drop")
    return Curriculum(table, counts)


def _create(task: Task, options: Options, full: bool) -> Method:
    rule = create_rule(task, options.threshold)
    return objectives.from_rule(rule, task, options, full=full)


FLEXMATCH = Definition(functools.partial(_create, full=False))
FULLFLEX = Definition(functools.partial(_create, full=True))
