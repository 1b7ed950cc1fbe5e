"""WideResNet (Zagoruyko and Komodakis, 2016), as FixMatch's PyTorch ports build it."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fullmatch_jax.models.layers import BatchNorm, Layers

_activation = functools.partial(nn.leaky_relu, negative_slope=0.1)


class Block(nn.Module):
    """Two 3x3 convolutions beside a shortcut."""

    width: int
    stride: int
    follows_stem: bool
    train: bool
    layers: Layers

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = functools.partial(self.layers.convolution, self.width)
        norm = functools.partial(BatchNorm, self.train, 1e-3)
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
    layers: Layers

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        block = self.layers.block(Block)
        x = self.layers.convolution(16, 3, name="stem")(x)
        for i, (width, stride) in enumerate(
            zip(self.widths, self.strides, strict=True)
        ):
            for j in range(self.blocks_per_stage):
                x = block(
                    width,
                    stride=stride if j == 0 else 1,
                    follows_stem=i == j == 0,
                    train=train,
                    layers=self.layers,
                    name=f"stage{i + 1}_block{j + 1}",
                )(x)
        x = _activation(BatchNorm(train, 1e-3, name="norm")(x))
        return x.mean(axis=(1, 2), dtype=jnp.float32)
