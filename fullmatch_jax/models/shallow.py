"""A shallow, wide network for short runs on small images.

It follows the CIFAR-10 speed records (Jordan, "94% on CIFAR-10 in 3.29 Seconds on a
Single GPU", 2024).
"""

import re
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fullmatch_jax.models.family import Architecture, Family
from fullmatch_jax.models.layers import BatchNorm, Layers


class Block(nn.Module):
    """A convolution that halves the image, and then one more."""

    width: int
    train: bool
    layers: Layers

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def layer(x: Array, number: int) -> Array:
            x = self.layers.convolution(self.width, 3, name=f"conv{number}")(x)
            x = _max_pool(x) if number == 1 else x
            return nn.silu(BatchNorm(self.train, 1e-5, name=f"norm{number}")(x))

        return layer(layer(x, 1), 2)


class ShallowNet(nn.Module):
    """Maps normalized `[batch, height, width, channels]` images to pooled features."""

    widths: Sequence[int]
    layers: Layers

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = nn.silu(nn.Conv(24, (2, 2), dtype=self.layers.dtype, name="stem")(x))
        block = self.layers.block(Block)
        for i, width in enumerate(self.widths, 1):
            x = block(width, train, self.layers, name=f"block{i}")(x)
        return x.mean(axis=(1, 2), dtype=jnp.float32)


def _max_pool(x: Array) -> Array:
    """Takes the maximum of each 2x2 window. An odd side ends in a smaller one."""
    batch, height, width, channels = x.shape
    padding = (0, 0), (0, height % 2), (0, width % 2), (0, 0)
    x = jnp.pad(x, padding, constant_values=-jnp.inf)
    # Unlike that of `nn.max_pool`, this form's gradient needs no scatter.
    return x.reshape(batch, x.shape[1] // 2, 2, -1, 2, channels).max(axis=(2, 4))


def _from_name(name: str) -> Architecture | None:
    if not re.fullmatch(r"shallow(-[1-9]\d*)+", name):
        return None
    widths = tuple(map(int, name.split("-")[1:]))
    blocks = tuple(f"block{i + 1}" for i in range(len(widths)))
    return Architecture(lambda layers, _: ShallowNet(widths, layers), blocks)


FAMILY = Family("shallow-WIDTH-WIDTH-WIDTH", _from_name)
