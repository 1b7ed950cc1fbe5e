"""The objectives: labels alone, or labels and a confidence rule's pseudo-labels."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax

from fullmatch_jax import losses
from fullmatch_jax.methods.interface import (
    Batch,
    Forward,
    Method,
    Metrics,
    Outcome,
    Ratio,
)
from fullmatch_jax.methods.rules import Evidence, Rule


def supervised() -> Method:
    """Learns from the labeled images alone."""

    def loss(
        forward: Forward, state: Any, batch: Batch, step: Array, key: Array
    ) -> Outcome:
        (labeled,) = forward([batch.labeled])
        value = _labeled_loss(labeled.logits, batch.labels)
        return value, state, {"supervised": value}

    return Method((), dict, loss)


def pseudo_labeling(
    rule: Rule,
    unlabeled_weight: float = 1.0,
    full_loss: Callable[..., losses.FullMatchLoss] | None = None,
) -> Method:
    """Also teaches the strong view what `rule` accepts of the weak view.

    Args:
        rule: Weighs each unlabeled image.
        unlabeled_weight: Scales the whole unlabeled loss.
        full_loss: `losses.fullmatch_loss` with its options bound, to add ANL and EML.
    """

    def loss(
        forward: Forward, state: Any, batch: Batch, step: Array, key: Array
    ) -> Outcome:
        outputs = forward(
            [batch.labeled, batch.views["strong"]], no_gradient=[batch.views["weak"]]
        )
        labeled, strong, weak = (output.logits for output in outputs)
        seen = Evidence(weak, labeled, batch.labels, batch.indices, step)
        (weights, weak, _, _), state = rule.select(state, lax.stop_gradient(seen))
        labeled_loss = _labeled_loss(labeled, batch.labels)
        metrics: Metrics = {"supervised": labeled_loss}
        if full_loss is None:
            unlabeled_loss = losses.consistency_loss(weak, strong, mask=weights).mean()
            metrics["consistency"] = unlabeled_loss
        else:
            out = full_loss(weak, strong, mask=weights)
            unlabeled_loss = out.total
            metrics |= {"consistency": out.consistency, "anl": out.anl, "eml": out.eml}
        metrics |= _label_quality(weak, strong, weights, batch.hidden_labels)
        return labeled_loss + unlabeled_weight * unlabeled_loss, state, metrics

    return Method(("weak", "strong"), rule.init, loss)


def _labeled_loss(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _label_quality(weak: Array, strong: Array, weights: Array, truth: Array) -> Metrics:
    """Measures how many pseudo-labels and negative labels there are, and how right."""
    known = truth >= 0
    rank = losses.class_rank(weak, jnp.maximum(truth, 0))
    accepted = weights * known
    k = losses.adaptive_k(weak, strong)
    num_negatives = (weak.shape[-1] - k) * known.sum()
    wrong_negatives = jnp.sum(known & (rank > k))
    return {
        "k": k,
        "accepted": weights.mean(),
        "pseudo_label_accuracy": Ratio(jnp.sum(accepted * (rank == 1)), accepted.sum()),
        "negative_label_accuracy": Ratio(
            num_negatives - wrong_negatives, num_negatives
        ),
    }
