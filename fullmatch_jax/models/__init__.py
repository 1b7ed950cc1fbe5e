"""Image classifiers, from uint8 pixels to float32 logits."""

import re
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fullmatch_jax.errors import InputError
from fullmatch_jax.models.layers import Layers
from fullmatch_jax.models.resnet import ResNet
from fullmatch_jax.models.wide_resnet import WideResNet

# The blocks in each stage, and whether they are bottlenecks.
_RESNETS = {"resnet-18": ((2, 2, 2, 2), False), "resnet-50": ((3, 4, 6, 3), True)}


class Classifier(nn.Module):
    """Normalization, a backbone and a linear head.

    Attributes:
        backbone: Maps `(images, train)` to `[batch, features]`.
        num_classes: The number of logits.
        mean: The pixels' mean on a scale of 0 to 1; one value, or one per channel.
        std: Their standard deviation, likewise.
    """

    backbone: nn.Module
    num_classes: int
    mean: Sequence[float] = (0.5,)
    std: Sequence[float] = (0.25,)

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        """Maps uint8 `[batch, height, width, channels]` to `[batch, num_classes]`."""
        x = (images / 255 - jnp.array(self.mean)) / jnp.array(self.std)
        head = nn.Dense(
            self.num_classes, kernel_init=nn.initializers.glorot_normal(), name="head"
        )
        return head(self.backbone(x, train))


def create_backbone(name: str, layers: Layers) -> nn.Module:
    """Builds a network by name."""
    if name in _RESNETS:
        return ResNet(*_RESNETS[name], layers)
    if match := re.fullmatch(r"wrn-(\d+)-(\d+(?:\.\d+)?)", name):
        depth, factor = int(match[1]), float(match[2])
        widths = tuple(round(16 * factor * 2**stage) for stage in range(4))
        if depth == 37 and widths[0]:
            return WideResNet(widths, (2, 2, 2, 2), 4, layers)
        if depth % 6 == 4 and depth > 4 and widths[0]:
            return WideResNet(widths[:3], (1, 2, 2), depth // 6, layers)
    raise InputError(
        f"Unknown model {name!r}. Use {', '.join(_RESNETS)} or wrn-DEPTH-WIDTH, "
        "with a depth of 37 or of 10, 16, 22, 28 and so on, such as wrn-28-2."
    )
