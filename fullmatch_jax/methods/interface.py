"""What a method is given and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import flax.linen as nn
import numpy as np
import optax
from jax import Array

from fullmatch_jax.models.classifier import Output, Predict
from fullmatch_jax.settings import Settings, setting

# The options that add to any rule. None leaves each to the method.
SWITCHES = ("alignment", "anl", "eml")


class Options(Settings):
    """The settings that several methods read. A method's own go in a subclass."""

    threshold: float = setting(
        0.95, "The confidence that a pseudo-label needs.", high=1
    )
    unlabeled_weight: float = setting(1.0, "Multiplies the whole unlabeled loss.")
    penalty_weight: float = setting(
        1.0, "Multiplies a method's extra loss, such as CoMatch's contrast."
    )
    alignment: bool | None = setting(
        None, "Distribution alignment. None is the method's default."
    )
    anl: bool | None = setting(
        None, "Adaptive Negative Learning. None is the method's default."
    )
    eml: bool | None = setting(
        None, "The Entropy Meaning Loss. None is the method's default."
    )
    anl_weight: float = setting(1.0, "Multiplies ANL (the paper's alpha).")
    eml_weight: float = setting(1.0, "Multiplies EML (the paper's beta).")
    anl_images: Literal["all", "accepted", "rejected"] = setting(
        "all", "Apply ANL to all images, or to those with or without a pseudo-label."
    )
    anl_coverage: float = setting(
        1.0, "The fraction of a batch that ANL's k must hold. The paper's is 1.", high=1
    )
    eml_classes: Literal["top_k", "all"] = setting(
        "top_k", "Apply EML to the rest of ANL's top k classes, or to all the others."
    )
    eml_form: Literal["bce", "ce"] = setting(
        "bce", "EML as a binary or a categorical cross-entropy."
    )
    logit_adjustment: bool = setting(
        False, "For long tails: add the log of the labels' frequencies in their loss."
    )
    abc: bool = setting(
        False, "For long tails: predict with an Auxiliary Balanced Classifier."
    )


class Task(NamedTuple):
    """What a method may know of a run before it starts."""

    num_classes: int
    num_images: int  # In the unlabeled pool, which has the labeled images too.
    labels: np.ndarray  # The class of each labeled image.
    num_steps: int
    batch_size: int  # Labeled images in a step,
    num_unlabeled: int  # and unlabeled ones.
    class_names: tuple[str, ...] = ()

    @property
    def label_frequencies(self) -> np.ndarray:
        """Each class's fraction of the labeled images."""
        return np.bincount(self.labels, minlength=self.num_classes) / len(self.labels)

    @property
    def label_prior(self) -> np.ndarray:
        """Those fractions, with a class that has no label counted as having one."""
        return np.maximum(self.label_frequencies, 1 / len(self.labels))

    def average(self, average: Any, value: Any) -> Any:
        """Updates an EMA, with the papers' decay of 0.999 or less in a short run."""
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
    views: dict[str, Array]  # Each view that the method named.
    indices: Array  # Where each unlabeled image stands in the pool.
    hidden_labels: Array  # Their true labels or -1; for metrics, never for a loss.
    subset_indices: Array  # Where each labeled image stands in the labeled subset.


class Ratio(NamedTuple):
    """A metric whose two parts are each summed over steps before they are divided."""

    numerator: Array
    denominator: Array


Metrics = dict[str, Array | Ratio]
Outcome = tuple[Array, Any, Metrics]  # The loss, the next state and the metrics.


class Forward(Protocol):
    """Runs the network in training mode."""

    @property
    def head(self) -> nn.Module:
        """The head with its current weights, for a method that calls its own."""

    @property
    def projector(self) -> nn.Module:
        """The projector, likewise."""

    def __call__(
        self, images: Sequence[Array], no_gradient: Sequence[Array] = ()
    ) -> list[Output]:
        """Returns an output for each batch of `images`, then of `no_gradient`."""


class Method(NamedTuple):
    """A way to learn, as data and pure functions.

    Attributes:
        views: Those that it needs, if any: "weak", "strong" and "second_strong" of the
            unlabeled images, and "labeled_strong".
        init: Returns its first state, a tree of arrays that checkpoints include.
        loss: Maps `(forward, state, batch, step, key)` to `(loss, state, metrics)`.
        projector: Layers on the backbone's features, which train beside the head.
        head: Maps the features to logits, in place of the linear head.
        predict: Maps `(state, output, head)` to the logits that are scored, predicted
            and exported, in place of the head's. They come from the EMA weights.
        clip_norm: The gradients of the backbone, the head and the projector are each
            clipped to this norm.
    """

    views: tuple[str, ...]
    init: Callable[[], Any]
    loss: Callable[[Forward, Any, Batch, Array, Array], Outcome]
    projector: nn.Module | None = None
    head: nn.Module | None = None
    predict: Predict | None = None
    clip_norm: float | None = None


class Definition(NamedTuple):
    """A method that a config can name.

    Attributes:
        create: Builds it from a `Task` and an instance of `options`.
        options: The settings that it reads. Each becomes one of the config's, so start
            its name with the method's.
        needs_pixels: Whether it transforms images itself, and so cannot use features.
        refuses: The switches that make no sense with it, each with the reason.
    """

    create: Callable[[Task, Any], Method]
    options: type[Options] = Options
    needs_pixels: bool = False
    refuses: Mapping[str, str] = {}
