"""The objectives: labels alone, or labels and a confidence rule's pseudo-labels."""

import dataclasses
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
    Output,
    Ratio,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict

# The k for which metrics say how often the hidden label is in the weak view's top k.
TOP_KS = (1, 3, 5, 9)


@dataclasses.dataclass(frozen=True)
class Terms:
    """Which of FullMatch's terms to add to a rule, and `fullmatch_loss`'s options."""

    anl: bool = False
    eml: bool = False
    threshold: float = 0.95
    anl_weight: float = 1.0
    eml_weight: float = 1.0
    anl_images: losses.AnlImages = "all"
    eml_classes: losses.EmlClasses = "top_k"
    eml_form: losses.EmlForm = "bce"

    def loss(self, verdict: Verdict, strong: Array) -> tuple[Array, Metrics]:
        """Returns the strong view's loss under a verdict, with the chosen terms."""
        out = losses.fullmatch_loss(
            verdict.logits,
            strong,
            self.threshold,
            mask=verdict.weights,
            anl_images=self.anl_images,
            eml_classes=self.eml_classes if self.anl else "all",  # Only ANL finds a k.
            eml_form=self.eml_form,
        )
        total = out.consistency
        if verdict.targets is not None:
            costs = optax.softmax_cross_entropy(strong, verdict.targets)
            total = jnp.mean(verdict.weights * costs)
        metrics: Metrics = {"consistency": total}
        if self.anl:
            total, metrics["anl"] = total + self.anl_weight * out.anl, out.anl
        if self.eml:
            total, metrics["eml"] = total + self.eml_weight * out.eml, out.eml
        return total, metrics


def supervised() -> Method:
    """Learns from the labeled images alone."""

    def loss(
        forward: Forward, state: Any, batch: Batch, step: Array, key: Array
    ) -> Outcome:
        (labeled,) = forward([batch.labeled])
        value = _labeled_loss(labeled.logits, batch.labels)
        return value, state, {"supervised": value}

    return Method((), dict, loss)


def pseudo_labeling(rule: Rule, terms: Terms, unlabeled_weight: float = 1.0) -> Method:
    """Also teaches the strong view what `rule` makes of the weak view."""

    def loss(
        forward: Forward, state: Any, batch: Batch, step: Array, key: Array
    ) -> Outcome:
        views = [batch.views[name] for name in rule.strong_views]
        labeled, *strong, weak = forward(
            [batch.labeled, *views], no_gradient=[batch.views["weak"]]
        )
        verdict, state = rule.select(state, gather_evidence(weak, labeled, batch, step))
        unlabeled, metrics = terms.loss(verdict, strong[0].logits)
        if verdict.penalty:
            penalty, own_metrics = verdict.penalty(strong)
            unlabeled, metrics = unlabeled + penalty, metrics | own_metrics
        metrics["supervised"] = supervised = _labeled_loss(labeled.logits, batch.labels)
        metrics |= describe_verdict(verdict, strong[0].logits, batch.hidden_labels)
        return supervised + unlabeled_weight * unlabeled, state, metrics

    return Method(("weak", *rule.strong_views), rule.init, loss, rule.projector)


def gather_evidence(weak: Output, labeled: Any, batch: Batch, step: Array) -> Evidence:
    """Returns what a rule may see, which leaves out the hidden labels."""
    seen = Evidence(
        weak.logits, weak, labeled, batch.labels, batch.indices, batch.slots, step
    )
    return lax.stop_gradient(seen)


def describe_verdict(verdict: Verdict, strong: Array, truth: Array) -> Metrics:
    """Measures how many pseudo-labels and negative labels there are, and how right."""
    known, num_classes = truth >= 0, strong.shape[-1]
    rank = losses.class_rank(verdict.logits, jnp.maximum(truth, 0))
    accepted = verdict.weights * known
    k = losses.adaptive_k(verdict.logits, strong)
    num_negatives = (num_classes - k) * known.sum()
    wrong_negatives = jnp.sum(known & (rank > k))
    return {
        "k": k,
        "accepted": verdict.weights.mean(),
        "pseudo_label_accuracy": Ratio(jnp.sum(accepted * (rank == 1)), accepted.sum()),
        "negative_label_accuracy": Ratio(
            num_negatives - wrong_negatives, num_negatives
        ),
        **{
            f"unlabeled_top{n}": Ratio(jnp.sum(known & (rank <= n)), known.sum())
            for n in TOP_KS
            if n < num_classes
        },
        **(verdict.metrics or {}),
    }


def _labeled_loss(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
