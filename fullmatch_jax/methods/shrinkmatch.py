"""ShrinkMatch (Yang et al., 2023)."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from fullmatch_jax import losses
from fullmatch_jax.methods import alignment, objectives
from fullmatch_jax.methods.interface import (
    Definition,
    Method,
    Metrics,
    Options,
    Output,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict


class AuxiliaryHead(nn.Module):
    """Maps features to the logits that learn from rejected images."""

    num_classes: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = max(x.shape[-1] // 4, 1)
        for _ in range(2):
            # This is batch norm. Since the head never predicts, it keeps no statistics.
            x = nn.LayerNorm(1e-5, reduction_axes=0)(nn.Dense(width)(x))
            x = nn.leaky_relu(x, 0.1)
        return nn.Dense(self.num_classes)(x)


def shrink(logits: Array, threshold: float) -> Array:
    """Drops the best class's nearest rivals until it is confident among the rest.

    Returns:
        `[batch, classes]` booleans: the rivals that remain.
    """
    order = jnp.argsort(-logits, axis=-1)
    ranked = jnp.take_along_axis(jax.nn.softmax(logits), order, axis=-1)
    best, tails = ranked[:, :1], lax.cumsum(ranked, axis=1, reverse=True)
    remains = (best / (best + tails) >= threshold).at[:, :2].set(False)
    return jnp.take_along_axis(remains, jnp.argsort(order, axis=-1), axis=-1)


def create_rule(task: Task, threshold: float, penalty_weight: float) -> Rule:
    """Soft targets, and for each rejected image a smaller set of classes.

    Its state is the EMA of the accepted fraction.
    """

    def select(average: Array, evidence: Evidence) -> tuple[Verdict, Any]:
        targets = evidence.probabilities
        mask = losses.confidence_mask(evidence.logits, threshold)
        accepted = mask.mean()
        average = jnp.where(
            evidence.step == 0, accepted, task.average(average, accepted)
        )

        def shrunk_loss(strong: Sequence[Output]) -> tuple[Array, Metrics]:
            # On the strong view alone, for the sake of its batch statistics.
            logits = evidence.forward.projector(strong[0].features)
            is_best = jax.nn.one_hot(
                targets.argmax(axis=-1), task.num_classes, dtype=bool
            )
            classes = is_best | shrink(evidence.logits, threshold)
            # With no rival left, this is 0.
            costs = jax.nn.logsumexp(jnp.where(classes, logits, -jnp.inf), axis=-1)
            costs -= logits.sum(axis=-1, where=is_best)
            value = jnp.mean(~mask * targets.max(axis=-1) * costs)
            return penalty_weight * average * value, {"shrunk": value}

        return Verdict(mask, evidence.logits, targets, penalty=shrunk_loss), average

    return Rule(
        lambda: jnp.zeros(()), select, projector=AuxiliaryHead(task.num_classes)
    )


def _create(task: Task, options: Options) -> Method:
    rule = create_rule(task, options.threshold, options.penalty_weight)
    return objectives.from_rule(rule, task, options, aligner=alignment.window)


SHRINKMATCH = Definition(_create)
