"""SimMatch (Zheng et al., 2022)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fullmatch_jax.methods import alignment, embeddings, objectives
from fullmatch_jax.methods.embeddings import Embedding
from fullmatch_jax.methods.interface import (
    Definition,
    Method,
    Metrics,
    Options,
    Output,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict, last_writes
from fullmatch_jax.models.layers import unit_length


def create_rule(
    task: Task, threshold: float, penalty_weight: float, width: int = 128
) -> Rule:
    """Both views should resemble the same labeled images.

    Its state is an embedding and the label of each labeled image.
    """
    size, temperature, warmup = len(task.labels), 0.1, task.warmup(1024)

    def init() -> dict[str, Array]:
        bank = unit_length(jax.random.normal(jax.random.key(0), (size, width)))
        return {"embeddings": bank, "labels": jnp.zeros(size, jnp.int32)}

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        bank, labels, active = (
            state["embeddings"],
            state["labels"],
            evidence.step >= warmup,
        )
        similarity = evidence.weak.projection @ bank.T / temperature
        neighbors = jax.ops.segment_sum(
            jax.nn.softmax(similarity).T, labels, task.num_classes
        ).T
        teacher = jax.nn.softmax(
            similarity + jax.nn.log_softmax(evidence.logits)[:, labels]
        )

        def instance(strong: Sequence[Output]) -> tuple[Array, Metrics]:
            student = strong[0].projection @ bank.T / temperature
            value = active * optax.softmax_cross_entropy(student, teacher).mean()
            return penalty_weight * value, {"instance": value}

        moved = unit_length(
            0.7 * bank[evidence.subset_indices] + 0.3 * evidence.labeled.projection
        )
        subset_indices, rows = last_writes(
            evidence.subset_indices, jnp.arange(len(moved)), size
        )
        state = {
            "embeddings": bank.at[subset_indices].set(moved[rows], mode="drop"),
            "labels": labels.at[subset_indices].set(evidence.labels[rows], mode="drop"),
        }
        return embeddings.verdict(
            evidence,
            embeddings.smooth(evidence, neighbors, active),
            threshold,
            instance,
        ), state

    return Rule(init, select, projector=Embedding(width))


def _create(task: Task, options: Options) -> Method:
    rule = create_rule(task, options.threshold, options.penalty_weight)
    return objectives.from_rule(rule, task, options, aligner=alignment.window)


SIMMATCH = Definition(_create)
