"""What a confidence rule is, and the rules with no state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from jax import Array

from fullmatch_jax import losses
from fullmatch_jax.methods.interface import Metrics, Output

# Maps the strong views' outputs to a further loss and its metrics.
Penalty = Callable[[Sequence[Output]], tuple[Array, Metrics]]


class Evidence(NamedTuple):
    """What a rule decides on. None of it has a gradient."""

    logits: Array  # [batch, classes]: the weak view's, after any alignment.
    weak: Output  # The weak view's, as the network gave them.
    labeled: Output
    labels: Array
    indices: Array  # Where each unlabeled image stands in the training set.
    slots: Array  # Where each labeled image stands in the labeled subset.
    step: Array

    @property
    def probabilities(self) -> Array:
        return jax.nn.softmax(self.logits)


class Verdict(NamedTuple):
    """What a rule makes of a batch."""

    weights: Array  # [batch]: booleans, or weights in [0, 1].
    logits: Array  # [batch, classes]: its final ranking of each image's classes.
    targets: Array | None = None  # Probabilities; None is the best class alone.
    metrics: Metrics | None = None
    penalty: Penalty | None = None


class Rule(NamedTuple):
    """A confidence rule: what to teach the strong view of each unlabeled image.

    Attributes:
        init: Returns its first state.
        select: Maps `(state, evidence)` to `(verdict, next state)`.
        strong_views: Those that its penalty reads. The first gets the targets.
        projector: Layers on the backbone's features, if it needs any.
    """

    init: Callable[[], Any]
    select: Callable[[Any, Evidence], tuple[Verdict, Any]]
    strong_views: tuple[str, ...] = ("strong",)
    projector: nn.Module | None = None


def fixmatch(threshold: float) -> Rule:
    """One threshold for every class (Sohn et al., 2020)."""

    def select(state: Any, seen: Evidence) -> tuple[Verdict, Any]:
        mask = losses.confidence_mask(seen.logits, threshold)
        return Verdict(mask, seen.logits), state

    return Rule(dict, select)


def uda(threshold: float, temperature: float = 0.4) -> Rule:
    """One threshold, and sharpened probabilities as the target (Xie et al., 2020)."""

    def select(state: Any, seen: Evidence) -> tuple[Verdict, Any]:
        targets = jax.nn.softmax(seen.logits / temperature)
        gain = targets.max(axis=-1) - seen.probabilities.max(axis=-1)
        mask = losses.confidence_mask(seen.logits, threshold)
        return Verdict(mask, seen.logits, targets, {"sharpening": gain.mean()}), state

    return Rule(dict, select)


def adamatch(threshold: float) -> Rule:
    """A threshold relative to the labeled confidence (Berthelot et al., 2022)."""

    def select(state: Any, seen: Evidence) -> tuple[Verdict, Any]:
        needed = threshold * jax.nn.softmax(seen.labeled.logits).max(axis=-1).mean()
        mask = losses.confidence_mask(seen.logits, needed)
        return Verdict(mask, seen.logits, metrics={"threshold": needed}), state

    return Rule(dict, select)
