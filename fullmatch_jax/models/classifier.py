"""An image classifier, from uint8 pixels to float32 logits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from fullmatch_jax.models.layers import unit_length

# The length to which a frozen backbone's features are scaled, so that one learning
# rate and one threshold suit every backbone.
FEATURE_LENGTH = 10


class Output(NamedTuple):
    """What the network makes of a batch of images."""

    logits: Array  # [count, classes]
    projection: Any = None  # From the method's projector, if it has one.
    features: Any = None  # [count, features]: the backbone's.


# Maps a method's state, the output and the head, bound to its weights, to logits.
Predict = Callable[[Any, Output, nn.Module], Array]


class Classifier(nn.Module):
    """Normalization, a backbone and a head.

    Attributes:
        backbone: Maps `(images, train)` to `[batch, features]`. With None, the input
            is those features.
        head: Maps the features to `[batch, classes]` logits.
        mean: The pixels' mean on a scale of 0 to 1; one value, or one per channel.
        std: Their standard deviation, in the same form.
        fixed_length: Whether the head reads only the features' direction.
        projector: A method's own layers, which read the features beside the head.
        predict: A method's own prediction. Its state is the variable `method/state`.
    """

    backbone: nn.Module | None
    head: nn.Module
    mean: Sequence[float] = (0.5,)
    std: Sequence[float] = (0.25,)
    fixed_length: bool = False
    projector: nn.Module | None = None
    predict: Predict | None = None

    def __call__(self, images: Array, train: bool = False) -> Array:
        """Maps uint8 `[batch, height, width, channels]` to `[batch, classes]`."""
        return self.classify(images, train)[0]

    def classify(self, images: Array, train: bool = False) -> tuple[Array, Array]:
        """Returns the logits, and the features that the head read."""
        if self.predict is None:
            features = self.features(images, train)
            return self.head(features), features
        state: Any = self.get_variable("method", "state")
        output = self.outputs(images, train)
        return self.predict(state, output, self.head), output.features

    def outputs(self, images: Array, train: bool = False) -> Output:
        """Returns all that a method's loss may read."""
        features = self.features(images, train)
        logits = self.head(features)
        return Output(logits, self.projector and self.projector(features), features)

    def features(self, x: Array, train: bool = False) -> Array:
        """Returns the `[batch, features]` that the head reads."""
        if self.backbone:
            x = (x / 255 - jnp.array(self.mean)) / jnp.array(self.std)
            x = self.backbone(x, train)
        return FEATURE_LENGTH * unit_length(x) if self.fixed_length else x


def linear_head(num_classes: int, zeros: bool = False) -> nn.Module:
    """Returns the usual head, whose kernel starts at random or as `zeros`."""
    init = nn.initializers.zeros if zeros else nn.initializers.glorot_normal()
    return nn.Dense(num_classes, kernel_init=init)


def round_kernels(variables: Any, precision: str) -> Any:
    """Rounds the backbone's kernels to `precision` once, or else every batch would."""

    def round_kernel(path: Any, x: Array) -> Array:
        names = [getattr(part, "key", None) for part in path]
        is_kernel = names[:2] == ["params", "backbone"] and names[-1] == "kernel"
        return x.astype(jnp.dtype(precision)) if is_kernel else x

    if precision == "float32":
        return variables
    return jax.tree.map_with_path(round_kernel, variables)


def merge_variables(variables: Any, others: Any) -> dict[str, Any]:
    """Lays `others` over `variables` at any depth, and keeps what only one has."""
    merged = dict(variables)
    for kind in ("params", "batch_stats"):
        ours, theirs = (
            traverse_util.flatten_dict(x.get(kind, {})) for x in (variables, others)
        )
        merged[kind] = traverse_util.unflatten_dict(ours | theirs)
    return merged
