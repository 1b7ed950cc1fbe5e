"""FreeMatch (Wang et al., 2023)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fullmatch_jax import losses
from fullmatch_jax.methods import objectives
from fullmatch_jax.methods.interface import (
    Definition,
    Method,
    Metrics,
    Options,
    Output,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict


def create_rule(task: Task, penalty_weight: float) -> Rule:
    """Thresholds from the model's mean confidence, and fairness."""

    def init() -> dict[str, Array]:
        uniform = jnp.ones(task.num_classes) / task.num_classes
        return {"confidence": uniform[0], "marginal": uniform, "histogram": uniform}

    def votes(logits: Array) -> Array:
        return jax.nn.one_hot(logits.argmax(axis=-1), task.num_classes)

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        observed = {
            "confidence": evidence.probabilities.max(axis=-1).mean(),
            "marginal": evidence.probabilities.mean(axis=0),
            "histogram": votes(evidence.logits).mean(axis=0),
        }
        state = task.average(state, observed)
        thresholds = state["confidence"] * state["marginal"] / state["marginal"].max()
        mask = losses.confidence_mask(
            evidence.logits, thresholds[evidence.logits.argmax(axis=-1)]
        )

        def fairness(strong: Sequence[Output]) -> tuple[Array, Metrics]:
            logits, accepted = strong[0].logits, mask[:, None]
            found = _per_vote(
                *(
                    x.sum(axis=0, where=accepted)
                    for x in (jax.nn.softmax(logits), votes(logits))
                )
            )
            wanted = _per_vote(state["marginal"], state["histogram"])
            value = mask.any() * jnp.sum(wanted * jnp.log(found + 1e-12))
            return 0.001 * penalty_weight * value, {"fairness": value}

        metrics: Metrics = {"threshold": state["confidence"]}
        return Verdict(mask, evidence.logits, None, metrics, fairness), state

    return Rule(init, select)


def _per_vote(mass: Array, votes: Array) -> Array:
    """Returns `mass / votes` scaled to sum to 1, with 0 for a class with no votes."""
    has_votes = votes > 1e-30
    ratio = has_votes * mass / jnp.where(has_votes, votes, 1)
    return ratio / jnp.where(has_votes.any(), ratio.sum(), 1)


def _create(task: Task, options: Options) -> Method:
    rule = create_rule(task, options.penalty_weight)
    return objectives.from_rule(
        rule, task, options, threshold=objectives.DEFAULT_THRESHOLD
    )


FREEMATCH = Definition(_create)
