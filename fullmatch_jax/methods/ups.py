"""UPS (Rizve et al., 2021), which here selects labels in each step, not in rounds."""

from collections.abc import Sequence
from typing import Any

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
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict, mean_where
from fullmatch_jax.settings import setting

_NUM_PASSES, _DROPOUT = 10, 0.3


class UpsOptions(Options):
    ups_threshold: float = setting(0.7, "UPS's confidence threshold.", high=1)


def create_rule(threshold: float, penalty_weight: float) -> Rule:
    """Positive and negative labels on which passes with dropout agree."""

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        features = evidence.weak.features
        dropped = features * draw(evidence.key, features.shape) / (1 - _DROPOUT)
        passes = lax.stop_gradient(jax.vmap(evidence.forward.head)(dropped))
        passes += evidence.logits - evidence.weak.logits  # Any alignment.

        mean, deviation = _moments(passes)
        is_best = jax.nn.one_hot(mean.argmax(axis=-1), mean.shape[-1], dtype=bool)
        is_positive = jnp.any(is_best & (mean >= threshold) & (deviation < 0.05), -1)
        soft_mean, soft_deviation = _moments(passes / 2)
        negatives = ~is_best & (soft_mean < 0.05) & (soft_deviation < 0.005)
        negatives &= ~is_positive[:, None]

        # The real labels and the positive ones share one mean.
        logits, num_labels = jnp.log(mean + 1e-37), len(evidence.labels)
        num_positives = num_labels + is_positive.sum()

        def labeled_loss(output: Output) -> Array:
            value = objectives.labeled_loss(output.logits, evidence.labels)
            return value * num_labels / num_positives

        def consistency(strong: Array) -> Array:
            costs = losses.consistency_loss(logits, strong, mask=is_positive)
            return costs.sum() / num_positives

        def negative_learning(strong: Sequence[Output]) -> tuple[Array, Metrics]:
            costs = -jnp.log(jnp.maximum(1 - jax.nn.softmax(strong[0].logits), 1e-7))
            counts = negatives.sum(axis=-1)
            each = costs.sum(axis=-1, where=negatives) / jnp.maximum(counts, 1)
            value = mean_where(each, counts > 0)
            return penalty_weight * value, {"negative": value}

        verdict = Verdict(
            is_positive,
            logits,
            penalty=negative_learning,
            labeled_loss=labeled_loss,
            consistency=consistency,
        )
        return verdict, state

    return Rule(dict, select)


def draw(key: Array, shape: tuple[int, ...]) -> Array:
    """Draws which features each pass keeps, as `[passes, *shape]` booleans."""
    return jax.random.bernoulli(key, 1 - _DROPOUT, (_NUM_PASSES, *shape))


def _moments(logits: Array) -> tuple[Array, Array]:
    probabilities = jax.nn.softmax(logits)
    return probabilities.mean(axis=0), probabilities.std(axis=0, ddof=1)


def _create(task: Task, options: UpsOptions) -> Method:
    rule = create_rule(options.ups_threshold, options.penalty_weight)
    # A batch is too small for the authors' balancing of classes, so alignment does it.
    return objectives.from_rule(
        rule, task, options, threshold=options.ups_threshold, aligner=alignment.moving
    )


UPS = Definition(_create, UpsOptions)
