"""CoMatch (Li et al., 2021)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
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
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict


def create_rule(
    task: Task, threshold: float, penalty_weight: float, width: int = 64
) -> Rule:
    """Pseudo-labels and embeddings that regularize each other.

    Its state is the embeddings and the labels of the last five batches.
    """
    num_batches, temperature = 5, 0.2
    warmup = max(task.warmup(1024), num_batches + 1)

    def init() -> dict[str, Array]:
        rows = (num_batches, task.batch_size + task.num_unlabeled)
        return {
            "embeddings": jnp.zeros((*rows, width)),
            "labels": jnp.zeros((*rows, task.num_classes)),
        }

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        memory = {name: x.reshape(-1, x.shape[-1]) for name, x in state.items()}
        similarity = evidence.weak.projection @ memory["embeddings"].T / temperature
        neighbors = jax.nn.softmax(similarity) @ memory["labels"]
        targets = embeddings.smooth(evidence, neighbors, evidence.step >= warmup)
        batch = {
            "embeddings": (evidence.weak.projection, evidence.labeled.projection),
            "labels": (
                evidence.probabilities,
                jax.nn.one_hot(evidence.labels, task.num_classes),
            ),
        }
        state = {
            name: x.at[evidence.step % num_batches].set(jnp.concatenate(batch[name]))
            for name, x in state.items()
        }

        def contrast(strong: Sequence[Output]) -> tuple[Array, Metrics]:
            graph = jnp.where(jnp.eye(len(targets), dtype=bool), 1, targets @ targets.T)
            graph *= graph >= 0.8
            graph /= graph.sum(axis=-1, keepdims=True)
            first, second = (output.projection for output in strong)
            matches = jax.nn.softmax(first @ second.T / temperature)
            value = -jnp.sum(graph * jnp.log(matches + 1e-7), axis=-1).mean()
            return penalty_weight * value, {"contrast": value}

        return embeddings.verdict(evidence, targets, threshold, contrast), state

    return Rule(init, select, ("strong", "second_strong"), Embedding(width))


def _create(task: Task, options: Options) -> Method:
    rule = create_rule(task, options.threshold, options.penalty_weight)
    return objectives.from_rule(rule, task, options, aligner=alignment.window)


COMATCH = Definition(_create)
