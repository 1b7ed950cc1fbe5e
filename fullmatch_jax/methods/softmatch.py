"""SoftMatch (Chen et al., 2023), and FullSoft: SoftMatch with ANL and EML."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from fullmatch_jax.methods import alignment, objectives
from fullmatch_jax.methods.interface import (
    Definition,
    Method,
    Options,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict


def create_rule(task: Task) -> Rule:
    """A weight that falls smoothly below the mean confidence."""

    def init() -> dict[str, Array]:
        return {"mean": jnp.ones(()) / task.num_classes, "variance": jnp.ones(())}

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        confidence = evidence.probabilities.max(axis=-1)
        variance = confidence.var(ddof=min(len(confidence) - 1, 1))
        state = task.average(state, {"mean": confidence.mean(), "variance": variance})
        shortfall = jnp.minimum(confidence - state["mean"], 0)
        weights = jnp.exp(-2 * shortfall**2 / jnp.maximum(state["variance"], 1e-12))
        # Alignment changes the weights only, and not the pseudo-labels.
        return Verdict(
            weights, evidence.weak.logits, None, {"threshold": state["mean"]}
        ), state

    return Rule(init, select)


def _create(task: Task, options: Options, full: bool) -> Method:
    rule = create_rule(task)
    return objectives.from_rule(
        rule,
        task,
        options,
        threshold=objectives.DEFAULT_THRESHOLD,
        aligner=alignment.moving,
        full=full,
    )


SOFTMATCH = Definition(functools.partial(_create, full=False))
FULLSOFT = Definition(functools.partial(_create, full=True))
