"""What a method is given and what it returns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array


class Batch(NamedTuple):
    """One step's images, each uint8 `[count, height, width, channels]`."""

    labeled: Array  # The weak view of the labeled images.
    labels: Array
    views: dict[str, Array]  # The unlabeled images, in each view that the method named.
    indices: Array  # Where each unlabeled image stands in the training set.
    hidden_labels: Array  # Their true labels or -1; for metrics, never for a loss.


class Ratio(NamedTuple):
    """A metric whose two parts are each summed over steps before they are divided."""

    numerator: Array
    denominator: Array


Metrics = dict[str, Array | Ratio]


class Forward(Protocol):
    """Runs the network in training mode."""

    def __call__(
        self, images: Sequence[Array], no_gradient: Sequence[Array] = ()
    ) -> list[Array]:
        """Returns logits for each batch of `images`, then for each of `no_gradient`."""


class Method(NamedTuple):
    """A way to learn, as data and pure functions.

    Attributes:
        views: The views of unlabeled images that it needs: "weak", "strong" or none.
        init: Returns its first state, a tree of arrays that checkpoints include.
        loss: Maps `(forward, state, batch)` to `(loss, next state, metrics)`.
    """

    views: tuple[str, ...]
    init: Callable[[], Any]
    loss: Callable[[Forward, Any, Batch], tuple[Array, Any, Metrics]]
