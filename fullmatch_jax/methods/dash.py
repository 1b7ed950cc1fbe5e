"""Dash (Xu et al., 2021)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fullmatch_jax.methods import objectives
from fullmatch_jax.methods.interface import (
    Definition,
    Method,
    Metrics,
    Options,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict


def create_rule(task: Task) -> Rule:
    """A limit on each image's own loss, which falls over the run.

    Its state is the labeled loss at the end of a warm-up on the labels alone.
    """
    warmup, floor = task.warmup(2048), 0.05
    measured = max(warmup // 4, 1)
    period = max(task.num_steps * 10 // 1024, 1)

    def select(first_limit: Array, evidence: Evidence) -> tuple[Verdict, Array]:
        since = evidence.step - warmup
        loss = optax.softmax_cross_entropy_with_integer_labels(
            evidence.labeled.logits, evidence.labels
        )
        first_limit += ((-measured <= since) & (since < 0)) * loss.mean() / measured
        falls = jnp.maximum(since, 0) // period
        limit = jnp.maximum(1.0001 * 1.27**-falls * first_limit, floor)
        hard = jax.nn.one_hot(evidence.logits.argmax(axis=-1), task.num_classes)
        targets = jnp.where(limit > floor, jax.nn.softmax(evidence.logits / 0.5), hard)
        mask = (since >= 0) & (
            optax.softmax_cross_entropy(evidence.logits, targets) <= limit
        )
        metrics: Metrics = {"loss_limit": (since >= 0) * limit}
        return Verdict(mask, evidence.logits, targets, metrics), first_limit

    return Rule(lambda: jnp.zeros(()), select)


def _create(task: Task, options: Options) -> Method:
    rule = create_rule(task)
    return objectives.from_rule(
        rule, task, options, threshold=objectives.DEFAULT_THRESHOLD
    )


DASH = Definition(_create)
