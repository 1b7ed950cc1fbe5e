"""SemCo (Nassar et al., 2021): a classifier and an embedding of the class names."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse import csgraph

from fullmatch_jax import files, losses
from fullmatch_jax.errors import InputError
from fullmatch_jax.methods import objectives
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
from fullmatch_jax.models import sentences
from fullmatch_jax.models.layers import unit_length
from fullmatch_jax.settings import setting

_EMBEDDING_WEIGHT, _EMBEDDING_THRESHOLD, _HIDDEN_WIDTH = 3, 0.7, 2048


class SemCoOptions(Options):
    semco_vectors: str = setting(
        "Xenova/all-MiniLM-L6-v2",
        "SemCo's class vectors: a .npy file with a row for each class, or the hub name "
        "or folder of an ONNX text model, to embed their names.",
    )


def find_vectors(source: str, task: Task) -> np.ndarray:
    """Returns a `[classes, width]` vector for each class."""
    if not source.lower().endswith(".npy"):
        names = tuple(name.replace("_", " ") for name in task.class_names)
        vectors = _unit_rows(sentences.embed(source, names))
        # Like names share a direction, which alone would pass the cosine's threshold.
        return vectors - vectors.mean(axis=0)
    vectors = files.read_array(files.absolute_path(source))
    if vectors.ndim != 2 or len(vectors) != task.num_classes:
        raise InputError(
            f"{source} must have a row for each of the {task.num_classes} classes, but "
            f"has the shape {vectors.shape}."
        )
    if vectors.dtype.kind not in "iuf" or not (
        np.isfinite(vectors).all() and vectors.any(axis=1).all()
    ):
        raise InputError(f"{source} must hold finite numbers, and no row of zeros.")
    return vectors.astype(np.float32)


def find_groups(vectors: np.ndarray) -> np.ndarray:
    """Numbers the classes so that those joined by near vectors share a number."""
    width, directions = vectors.shape[1], _unit_rows(vectors)
    distance = 0.15 if width < 100 else 0.2 if width < 256 else 0.28
    count, groups = csgraph.connected_components(
        1 - directions @ directions.T <= distance
    )
    return groups if count > 5 else np.arange(len(vectors))


def create_rule(vectors: np.ndarray, threshold: float, penalty_weight: float) -> Rule:
    """Two heads that teach each other.

    Its state is the vectors and their groups, so a resumed run keeps those it had.
    """

    def init() -> dict[str, Array]:
        return {
            "vectors": jnp.array(vectors),
            "groups": jnp.array(find_groups(vectors)),
        }

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        vectors, groups = state["vectors"], state["groups"]
        mask = losses.confidence_mask(evidence.logits, threshold)
        cosines = evidence.weak.projection @ unit_length(vectors).T
        together = groups[:, None] == groups
        scores = cosines @ together / together.sum(axis=0)
        is_near = scores.max(axis=-1) >= _EMBEDDING_THRESHOLD
        guess = jax.nn.softmax(cosines, where=together[scores.argmax(axis=-1)])

        def labeled_loss(output: Output) -> Array:
            distances = _distance(output, vectors[evidence.labels])
            value = objectives.labeled_loss(output.logits, evidence.labels)
            return value + _EMBEDDING_WEIGHT * distances.mean()

        def co_training(strong: Sequence[Output]) -> tuple[Array, Metrics]:
            (output,) = strong
            taught = losses.consistency_loss(guess, output.logits, mask=is_near).mean()
            embedding = jnp.mean(
                is_near * _distance(output, guess @ vectors)
                + mask * _distance(output, vectors[evidence.logits.argmax(axis=-1)])
            )
            value = taught + _EMBEDDING_WEIGHT * embedding
            return penalty_weight * value, {"embedding": embedding}

        metrics: Metrics = {"embedding_accepted": is_near.mean()}
        return Verdict(
            mask, evidence.logits, None, metrics, co_training, labeled_loss
        ), state

    return Rule(init, select, projector=Embedding(vectors.shape[1], _HIDDEN_WIDTH))


def _distance(output: Output, targets: Array) -> Array:
    return 1 - jnp.sum(output.projection * unit_length(targets), axis=-1)


def _unit_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def _create(task: Task, options: SemCoOptions) -> Method:
    vectors = find_vectors(options.semco_vectors, task)
    rule = create_rule(vectors, options.threshold, options.penalty_weight)
    return objectives.from_rule(rule, task, options)


SEMCO = Definition(_create, SemCoOptions)
