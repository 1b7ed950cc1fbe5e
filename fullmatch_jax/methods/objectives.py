"""The objectives: labels alone, or labels and a confidence rule's pseudo-labels."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from fullmatch_jax import losses
from fullmatch_jax.methods import alignment
from fullmatch_jax.methods.interface import (
    SWITCHES,
    Batch,
    Definition,
    Forward,
    Method,
    Metrics,
    Options,
    Outcome,
    Output,
    Ratio,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict

# The k for which metrics say how often the hidden label is in the weak view's top k.
TOP_KS = (1, 3, 5, 9)
# What ANL and EML take as the threshold of a rule that has no fixed one.
DEFAULT_THRESHOLD = 0.95


@dataclasses.dataclass(frozen=True)
class Terms:
    """Which of FullMatch's terms to add to a rule's consistency loss."""

    anl: bool
    eml: bool
    threshold: float  # They leave out probabilities above its square.
    options: Options

    def loss(self, verdict: Verdict, strong: Array) -> tuple[Array, Metrics]:
        """Returns the strong view's loss under a verdict, with the chosen terms."""
        options = self.options
        if verdict.strong_offset is not None:
            strong = strong + verdict.strong_offset
        out = losses.fullmatch_loss(
            verdict.logits,
            strong,
            self.threshold,
            mask=verdict.weights,
            anl_images=options.anl_images,
            anl_coverage=options.anl_coverage,
            eml_classes=options.eml_classes if self.anl else "all",  # ANL finds the k.
            eml_form=options.eml_form,
        )
        total = out.consistency
        if verdict.consistency:
            total = verdict.consistency(strong)
        elif verdict.targets is not None:
            costs = optax.softmax_cross_entropy(strong, verdict.targets)
            total = jnp.mean(verdict.weights * costs)
        metrics: Metrics = {"consistency": total, "k": out.k}
        if self.anl:
            total, metrics["anl"] = total + options.anl_weight * out.anl, out.anl
        if self.eml:
            total, metrics["eml"] = total + options.eml_weight * out.eml, out.eml
        return total, metrics


def _supervised(task: Task, options: Options) -> Method:
    """Learns from the labeled images alone."""

    def loss(
        forward: Forward, state: Any, batch: Batch, step: Array, key: Array
    ) -> Outcome:
        (labeled,) = forward([batch.labeled])
        value = labeled_loss(adjust(labeled.logits, task, options), batch.labels)
        return value, state, {"supervised": value}

    return Method((), dict, loss)


SUPERVISED = Definition(
    _supervised, refuses=dict.fromkeys(SWITCHES, "it uses no unlabeled images")
)


def apply_switches(
    rule: Rule,
    task: Task,
    options: Options,
    *,
    threshold: float | None = None,
    aligner: Callable[[Task], alignment.Aligner] | None = None,
    full: bool = False,
) -> tuple[Rule, Terms]:
    """Adds alignment, ANL and EML to a rule, where the options or its defaults say so.

    Args:
        rule: The method's own.
        task: The run.
        options: A switch that is not None overrides the default.
        threshold: The rule's, for ANL and EML, if it is not `options.threshold`.
        aligner: If there is one, the rule is aligned by default, and with this.
        full: Whether ANL and EML are on by default.
    """

    def is_on(switch: bool | None, default: bool) -> bool:
        return default if switch is None else switch

    if is_on(options.alignment, aligner is not None):
        rule = alignment.in_front_of(rule, (aligner or alignment.moving)(task))
    threshold = options.threshold if threshold is None else threshold
    anl, eml = is_on(options.anl, full), is_on(options.eml, full)
    return rule, Terms(anl, eml, threshold, options)


def from_rule(rule: Rule, task: Task, options: Options, **defaults: Any) -> Method:
    """Teaches the strong view what `rule` makes of the weak view, beside the labels.

    `defaults` are the keyword arguments of `apply_switches`.
    """
    rule, terms = apply_switches(rule, task, options, **defaults)

    def loss(*arguments: Any) -> Outcome:
        return teach(rule, terms, task, *arguments)[1]

    views = ("weak", *rule.strong_views, *rule.labeled_views)
    return Method(views, rule.init, loss, rule.projector, rule.head, rule.predict)


def teach(
    rule: Rule,
    terms: Terms,
    task: Task,
    forward: Forward,
    state: Any,
    batch: Batch,
    step: Array,
    key: Array,
) -> tuple[Verdict, Outcome]:
    """Is the loss of `from_rule`, with the verdict for a method that adds to it."""
    views = [batch.views[name] for name in (*rule.labeled_views, *rule.strong_views)]
    *outputs, weak = forward([batch.labeled, *views], [batch.views["weak"]])
    count = 1 + len(rule.labeled_views)
    labeled, strong = outputs[:count], outputs[count:]
    evidence = gather_evidence(weak, labeled[0], batch, step, key)
    verdict, state = rule.select(state, evidence._replace(forward=forward))

    taught = [
        terms.loss(verdict, output.logits) for output in strong[: rule.num_taught]
    ]
    unlabeled, metrics = jax.tree.map(lambda *each: sum(each) / len(each), *taught)
    if verdict.penalty:
        penalty, own_metrics = verdict.penalty(strong)
        unlabeled, metrics = unlabeled + penalty, metrics | own_metrics

    def cost(output: Output) -> Array:
        logits = adjust(output.logits, task, terms.options)
        if verdict.labeled_loss:
            return verdict.labeled_loss(output._replace(logits=logits))
        return labeled_loss(logits, batch.labels)

    metrics["supervised"] = supervised = sum(map(cost, labeled)) / count
    metrics |= describe_verdict(verdict, metrics["k"], batch.hidden_labels)
    total = supervised + terms.options.unlabeled_weight * unlabeled
    return verdict, (total, state, metrics)


def gather_evidence(
    weak: Output, labeled: Any, batch: Batch, step: Array, key: Array
) -> Evidence:
    """Returns what a rule may see, which leaves out the hidden labels."""
    evidence = Evidence(
        weak.logits,
        weak,
        labeled,
        batch.labels,
        batch.indices,
        batch.subset_indices,
        step,
    )
    return lax.stop_gradient(evidence)._replace(key=key)


def describe_verdict(verdict: Verdict, k: Any, truth: Array) -> Metrics:
    """Measures how many pseudo-labels and negative labels there are, and how right."""
    known, num_classes = truth >= 0, verdict.logits.shape[-1]
    rank = losses.class_rank(verdict.logits, jnp.maximum(truth, 0))
    accepted = verdict.weights * known
    num_negatives = (num_classes - k) * known.sum()
    wrong_negatives = jnp.sum(known & (rank > k))
    return {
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


def adjust(logits: Array, task: Task, options: Options) -> Array:
    """Applies any logit adjustment (Menon et al., 2021) to labeled images' logits."""
    return logits + np.log(task.label_prior) if options.logit_adjustment else logits


def labeled_loss(logits: Array, labels: Array) -> Array:
    """Returns the mean cross-entropy."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
