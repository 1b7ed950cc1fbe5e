"""The rules that also learn an embedding, and consult an image's neighbors in it."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from fullmatch_jax.methods.adaptive import last_writes
from fullmatch_jax.methods.alignment import total_variation
from fullmatch_jax.methods.interface import Metrics, Output, Task
from fullmatch_jax.methods.rules import Evidence, Penalty, Rule, Verdict
from fullmatch_jax.models.layers import unit_length

_NEIGHBORS_SHARE = 0.1


class Embedding(nn.Module):
    """Maps features to `[batch, width]` vectors of unit length."""

    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Dense(x.shape[-1])(x))
        return unit_length(nn.Dense(self.width)(x))


def comatch(
    task: Task, threshold: float, penalty_weight: float, width: int = 64
) -> Rule:
    """Pseudo-labels and embeddings that regularize each other (Li et al., 2021).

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

    def select(state: Any, seen: Evidence) -> tuple[Verdict, Any]:
        memory = {name: x.reshape(-1, x.shape[-1]) for name, x in state.items()}
        similarity = seen.weak.projection @ memory["embeddings"].T / temperature
        neighbors = jax.nn.softmax(similarity) @ memory["labels"]
        targets = _smooth(seen, neighbors, seen.step >= warmup)
        batch = {
            "embeddings": (seen.weak.projection, seen.labeled.projection),
            "labels": (
                seen.probabilities,
                jax.nn.one_hot(seen.labels, task.num_classes),
            ),
        }
        state = {
            name: x.at[seen.step % num_batches].set(jnp.concatenate(batch[name]))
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

        return _verdict(seen, targets, threshold, contrast), state

    return Rule(init, select, ("strong", "second_strong"), Embedding(width))


def simmatch(
    task: Task, threshold: float, penalty_weight: float, width: int = 128
) -> Rule:
    """Both views should resemble the same labeled images (Zheng et al., 2022).

    Its state is an embedding and the label of each labeled image.
    """
    size, temperature, warmup = len(task.labels), 0.1, task.warmup(1024)

    def init() -> dict[str, Array]:
        embeddings = unit_length(jax.random.normal(jax.random.key(0), (size, width)))
        return {"embeddings": embeddings, "labels": jnp.zeros(size, jnp.int32)}

    def select(state: Any, seen: Evidence) -> tuple[Verdict, Any]:
        bank, labels, active = state["embeddings"], state["labels"], seen.step >= warmup
        similarity = seen.weak.projection @ bank.T / temperature
        neighbors = jax.ops.segment_sum(
            jax.nn.softmax(similarity).T, labels, task.num_classes
        ).T
        teacher = jax.nn.softmax(
            similarity + jax.nn.log_softmax(seen.logits)[:, labels]
        )

        def instance(strong: Sequence[Output]) -> tuple[Array, Metrics]:
            student = strong[0].projection @ bank.T / temperature
            value = active * optax.softmax_cross_entropy(student, teacher).mean()
            return penalty_weight * value, {"instance": value}

        moved = unit_length(0.7 * bank[seen.slots] + 0.3 * seen.labeled.projection)
        slots, rows = last_writes(seen.slots, jnp.arange(len(moved)), size)
        state = {
            "embeddings": bank.at[slots].set(moved[rows], mode="drop"),
            "labels": labels.at[slots].set(seen.labels[rows], mode="drop"),
        }
        return _verdict(
            seen, _smooth(seen, neighbors, active), threshold, instance
        ), state

    return Rule(init, select, projector=Embedding(width))


def _smooth(seen: Evidence, neighbors: Array, active: Array) -> Array:
    own = seen.probabilities
    return own + active * _NEIGHBORS_SHARE * (neighbors - own)


def _verdict(
    seen: Evidence, targets: Array, threshold: float, penalty: Penalty
) -> Verdict:
    logits = jnp.log(jnp.maximum(targets, 1e-37))
    metrics: Metrics = {"smoothing": total_variation(targets, seen.probabilities)}
    return Verdict(targets.max(axis=-1) >= threshold, logits, targets, metrics, penalty)
