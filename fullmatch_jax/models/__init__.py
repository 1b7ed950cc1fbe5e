"""Image classifiers, from uint8 pixels to float32 logits."""

import re
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fullmatch_jax.errors import InputError
from fullmatch_jax.models.layers import Layers, unit_length
from fullmatch_jax.models.resnet import SIZES, ResNet
from fullmatch_jax.models.shallow import ShallowNet
from fullmatch_jax.models.wide_resnet import WideResNet

# The length to which a frozen backbone's features are scaled, so that one learning
# rate and one threshold suit every backbone.
_FEATURE_LENGTH = 10
_GLOROT = nn.initializers.glorot_normal()


class Classifier(nn.Module):
    """Normalization, a backbone and a linear head.

    Attributes:
        backbone: Maps `(images, train)` to `[batch, features]`. With None, the input
            is those features.
        num_classes: The number of logits.
        mean: The pixels' mean on a scale of 0 to 1; one value, or one per channel.
        std: Their standard deviation, likewise.
        head_init: Draws the head's first kernel.
        fixed_length: Whether the head reads only the features' direction.
        projector: A method's own layers, which read the features beside the head.
    """

    backbone: nn.Module | None
    num_classes: int
    mean: Sequence[float] = (0.5,)
    std: Sequence[float] = (0.25,)
    head_init: nn.initializers.Initializer = _GLOROT
    fixed_length: bool = False
    projector: nn.Module | None = None

    def setup(self) -> None:
        self.head = nn.Dense(self.num_classes, kernel_init=self.head_init)

    def __call__(self, images: Array, train: bool = False) -> Array:
        """Maps uint8 `[batch, height, width, channels]` to `[batch, num_classes]`."""
        return self.head(self.features(images, train))

    def outputs(self, images: Array, train: bool = False) -> tuple[Array, Any]:
        """Returns the logits, and the projector's output or None."""
        features = self.features(images, train)
        return self.head(features), self.projector and self.projector(features)

    def features(self, x: Array, train: bool = False) -> Array:
        """Returns the `[batch, features]` that the head reads."""
        if self.backbone:
            x = (x / 255 - jnp.array(self.mean)) / jnp.array(self.std)
            x = self.backbone(x, train)
        return _FEATURE_LENGTH * unit_length(x) if self.fixed_length else x


def create_backbone(name: str, layers: Layers) -> nn.Module:
    """Builds a network by name, to train from scratch."""
    if name.startswith("resnet-") and (sizes := SIZES.get(name.replace("-", ""))):
        return ResNet(*sizes, layers)
    if match := re.fullmatch(r"wrn-(\d+)-(\d+(?:\.\d+)?)", name):
        depth, factor = int(match[1]), float(match[2])
        widths = tuple(round(16 * factor * 2**stage) for stage in range(4))
        if depth == 37 and widths[0]:
            return WideResNet(widths, (2, 2, 2, 2), 4, layers)
        if depth % 6 == 4 and depth > 4 and widths[0]:
            return WideResNet(widths[:3], (1, 2, 2), depth // 6, layers)
    if re.fullmatch(r"shallow(-[1-9]\d*)+", name):
        return ShallowNet(tuple(map(int, name.split("-")[1:])), layers)
    raise InputError(
        f"Unknown model {name!r}. Use pretrained:NAME, resnet-18, -34, -50, -101 or "
        "-152, shallow-WIDTH-WIDTH-WIDTH, or wrn-DEPTH-WIDTH with a depth of 37 or of "
        "10, 16, 22, 28 and so on."
    )
