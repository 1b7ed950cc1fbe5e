"""Contrastive regularization (Lee et al., 2022), on FixMatch."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fullmatch_jax import losses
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
from fullmatch_jax.settings import setting


class CrOptions(Options):
    cr_width: int = setting(64, "The width of CR's embedding.", low=1, high=2**14)
    cr_temperature: float = setting(0.01, "Of CR's contrastive loss.", low=1e-4)


def create_rule(options: CrOptions) -> Rule:
    """Confident strong views attract all others with the same pseudo-label."""

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        mask = losses.confidence_mask(evidence.logits, options.threshold)

        def contrast(strong: Sequence[Output]) -> tuple[Array, Metrics]:
            rows = jnp.concatenate([output.projection for output in strong])
            labels = jnp.tile(evidence.logits.argmax(axis=-1), 2)
            others = ~jnp.eye(len(rows), dtype=bool)
            scores = rows @ rows.T / options.cr_temperature
            # An image's second view is always among its positives.
            positives = others & (labels[:, None] == labels)
            costs = jax.nn.logsumexp(jnp.where(others, scores, -jnp.inf), axis=-1)
            costs -= scores.mean(axis=-1, where=positives)
            value = jnp.mean(jnp.tile(mask, 2) * costs)
            return options.penalty_weight * value, {"contrast": value}

        return Verdict(mask, evidence.logits, penalty=contrast), state

    views = ("strong", "second_strong")
    return Rule(dict, select, views, Embedding(options.cr_width), num_taught=2)


def _create(task: Task, options: CrOptions) -> Method:
    return objectives.from_rule(create_rule(options), task, options)


CR = Definition(_create, CrOptions)
