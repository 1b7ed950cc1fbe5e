"""A shallow, wide network for short runs on small images.

It follows the CIFAR-10 speed records (Jordan, "94% on CIFAR-10 in 3.29 Seconds on a
Single GPU", 2024).
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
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
        stem = nn.Conv(
            24,
            (2, 2),
            dtype=self.layers.dtype,
            conv_general_dilated=self.layers.cpu_mesh and _convolve_by_product,
            name="stem",
        )
        x = nn.silu(stem(x))
        block = self.layers.block(Block)
        for i, width in enumerate(self.widths, 1):
            x = block(width, train, self.layers, name=f"block{i}")(x)
        return x.mean(axis=(1, 2), dtype=jnp.float32)


def _convolve_by_product(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """Is a 2x2 convolution. With so few channels, XLA's own is slow on a CPU."""
    height, width = x.shape[1:3]
    x = jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))
    corners = [x[:, i : i + height, j : j + width] for i, j in np.ndindex(2, 2)]
    return jnp.concatenate(corners, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])


def _max_pool(x: Array) -> Array:
    """Takes the maximum of each 2x2 window. An odd side ends in a smaller one."""
    batch, height, width, channels = x.shape
    padding = (0, 0), (0, height % 2), (0, width % 2), (0, 0)
    x = jnp.pad(x, padding, constant_values=-jnp.inf)
    return _window_maximum(x.reshape(batch, x.shape[1] // 2, 2, -1, 2, channels))


@jax.custom_jvp
def _window_maximum(windows: Array) -> Array:
    """Reduces `[batch, rows, 2, columns, 2, channels]` over its two short axes."""
    return functools.reduce(jnp.maximum, _corners(windows))


@_window_maximum.defjvp
def _follow_the_first_maximum(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Gives a gradient of one pass. JAX's own scatters, or counts the ties."""
    maximum, corners = _window_maximum(*primals), _corners(*primals)
    first = jnp.int8(3)
    for place in (2, 1, 0):
        first = jnp.where(corners[place] == maximum, jnp.int8(place), first)
    places = np.arange(4, dtype=np.int8).reshape(2, 1, 2, 1)
    is_first = first[:, :, None, :, None] == places
    return maximum, jnp.where(is_first, tangents[0], 0).sum(axis=(2, 4))


def _corners(windows: Array) -> list[Array]:
    return [windows[:, :, i, :, j] for i, j in np.ndindex(2, 2)]


def _from_name(name: str) -> Architecture | None:
    if not re.fullmatch(r"shallow(-[1-9]\d*)+", name):
        return None
    widths = tuple(map(int, name.split("-")[1:]))
    blocks = tuple(f"block{i + 1}" for i in range(len(widths)))
    return Architecture(lambda layers, _: ShallowNet(widths, layers), blocks)


FAMILY = Family("shallow-WIDTH-WIDTH-WIDTH", _from_name)
