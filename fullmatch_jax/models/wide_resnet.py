"""WideResNet (Zagoruyko and Komodakis, 2016), as FixMatch's PyTorch ports build it."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fullmatch_jax.models import layers

_activation = functools.partial(nn.leaky_relu, negative_slope=0.1)


class Block(nn.Module):
    """Two 3x3 convolutions beside a shortcut."""

    width: int
    stride: int
    follows_stem: bool
    train: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = functools.partial(layers.convolution, self.width, dtype=self.dtype)
        norm = functools.partial(layers.batch_norm, self.train, 1e-3, self.dtype)
        projects = x.shape[-1] != self.width or self.stride != 1

        # At the start of a later stage the ports compute this and throw it away.
        # Leaving it out gives their function without their unused parameters.
        y = x
        if self.follows_stem or not projects:
            y = _activation(norm(name="norm1")(x))
        shortcut = conv(1, self.stride, name="shortcut")(y) if projects else x
        y = conv(3, self.stride, name="conv1")(y)
        y = _activation(norm(name="norm2")(y))
        return shortcut + conv(3, name="conv2")(y)


class WideResNet(nn.Module):
    """Maps normalized `[batch, height, width, channels]` images to pooled features."""

    widths: Sequence[int]
    strides: Sequence[int]
    blocks_per_stage: int
    dtype: DTypeLike = jnp.float32
    rematerialize: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        block = nn.remat(Block) if self.rematerialize else Block
        x = layers.convolution(16, 3, dtype=self.dtype, name="stem")(x)
        for i, (width, stride) in enumerate(
            zip(self.widths, self.strides, strict=True)
        ):
            for j in range(self.blocks_per_stage):
                x = block(
                    width,
                    stride=stride if j == 0 else 1,
                    follows_stem=i == j == 0,
                    train=train,
                    dtype=self.dtype,
                    name=f"stage{i + 1}_block{j + 1}",
                )(x)
        x = _activation(layers.batch_norm(train, 1e-3, self.dtype, name="norm")(x))
        return x.mean(axis=(1, 2), dtype=jnp.float32)
