"""What a confidence rule is: the part in which most methods differ."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from fullmatch_jax.methods.interface import Metrics, Output
from fullmatch_jax.models.classifier import Predict

# Maps the strong views' outputs to a further loss and its metrics.
Penalty = Callable[[Sequence[Output]], tuple[Array, Metrics]]


class Evidence(NamedTuple):
    """What a rule decides on. None of its arrays has a gradient."""

    logits: Array  # [batch, classes]: the weak view's, after any alignment.
    weak: Output  # The weak view's, as the network gave them.
    labeled: Output
    labels: Array
    indices: Array  # Where each unlabeled image stands in the pool.
    subset_indices: Array  # Where each labeled image stands in the labeled subset.
    step: Array
    key: Any = None  # A random key, new at each step.
    forward: Any = None  # The step's `Forward`, for its `head` and its `projector`.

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
    # Maps the labeled images' output to their loss. None is the cross-entropy.
    labeled_loss: Callable[[Output], Array] | None = None
    strong_offset: Array | None = None  # [classes]: added to the strong view's logits.
    # Maps the strong view's logits to a loss, in place of the weighted cross-entropy.
    consistency: Callable[[Array], Array] | None = None


class Rule(NamedTuple):
    """A confidence rule: what to teach the strong view of each unlabeled image.

    Attributes:
        init: Returns its first state.
        select: Maps `(state, evidence)` to `(verdict, next state)`.
        strong_views: Those that its penalty reads.
        projector: See `Method`.
        head: See `Method`.
        predict: See `Method`.
        num_taught: How many of those views, from the first, get the targets.
        labeled_views: Any over which the labeled loss is averaged, beside the weak one.
    """

    init: Callable[[], Any]
    select: Callable[[Any, Evidence], tuple[Verdict, Any]]
    strong_views: tuple[str, ...] = ("strong",)
    projector: nn.Module | None = None
    head: nn.Module | None = None
    predict: Predict | None = None
    num_taught: int = 1
    labeled_views: tuple[str, ...] = ()


def mean_where(values: Array, mask: Array) -> Array:
    """Averages the rows that a `[batch]` mask chooses, or gives 0 if there is none."""
    return jnp.tensordot(mask.astype(values.dtype), values, 1) / jnp.maximum(
        mask.sum(), 1
    )


def last_writes(indices: Array, values: Array, nowhere: int) -> tuple[Array, Array]:
    """Reorders writes, and sends to `nowhere` all but the last to each index.

    A scatter would leave open which of the repeated writes wins.
    """
    indices, values = lax.sort((indices, values), num_keys=1, is_stable=True)
    is_last = indices != jnp.append(indices[1:], nowhere)
    return jnp.where(is_last, indices, nowhere), values
