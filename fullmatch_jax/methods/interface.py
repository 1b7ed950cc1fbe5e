"""What a method is given and what it returns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import numpy as np
import optax
from jax import Array


class Task(NamedTuple):
    """What a method may know of a run before it starts."""

    num_classes: int
    num_images: int  # In the training set, all of which serve as unlabeled ones.
    labels: np.ndarray  # The class of each labeled image.
    num_steps: int
    batch_size: int  # Labeled images in a step,
    num_unlabeled: int  # and unlabeled ones.

    @property
    def label_frequencies(self) -> np.ndarray:
        """Each class's share of the labeled images."""
        return np.bincount(self.labels, minlength=self.num_classes) / len(self.labels)

    def average(self, average: Any, value: Any) -> Any:
        """Updates a moving average, by the papers' 0.999 or faster in a short run."""
        span = min(max(self.num_steps / 30, 10), 1000)
        return optax.incremental_update(value, average, 1 / span)

    def warmup(self, steps: int) -> int:
        """Scales a warm-up of a 2^20-step run. A short run gives it a sixteenth."""
        scaled = steps * self.num_steps // 2**20
        return max(scaled, min(steps, self.num_steps // 16), 1)


class Batch(NamedTuple):
    """One step's images, each uint8 `[count, height, width, channels]`."""

    labeled: Array  # The weak view of the labeled images.
    labels: Array
    views: dict[str, Array]  # The unlabeled images, in each view that the method named.
    indices: Array  # Where each unlabeled image stands in the training set.
    hidden_labels: Array  # Their true labels or -1; for metrics, never for a loss.
    slots: Array  # Where each labeled image stands in the labeled subset.


class Ratio(NamedTuple):
    """A metric whose two parts are each summed over steps before they are divided."""

    numerator: Array
    denominator: Array


Metrics = dict[str, Array | Ratio]
Outcome = tuple[Array, Any, Metrics]  # The loss, the next state and the metrics.


class Output(NamedTuple):
    """What the network makes of a batch of images."""

    logits: Array  # [count, classes]
    projection: Any = None  # From the method's projector, if it has one.


class Forward(Protocol):
    """Runs the network in training mode."""

    def __call__(
        self, images: Sequence[Array], no_gradient: Sequence[Array] = ()
    ) -> list[Output]:
        """Returns an output for each batch of `images`, then of `no_gradient`."""


class Method(NamedTuple):
    """A way to learn, as data and pure functions.

    Attributes:
        views: The views of unlabeled images that it needs, if any, out of "weak",
            "strong" and "second_strong".
        init: Returns its first state, a tree of arrays that checkpoints include.
        loss: Maps `(forward, state, batch, step, key)` to `(loss, state, metrics)`.
        projector: Layers on the backbone's features, which train with the network.
    """

    views: tuple[str, ...]
    init: Callable[[], Any]
    loss: Callable[[Forward, Any, Batch, Array, Array], Outcome]
    projector: nn.Module | None = None
