"""WideResNet (Zagoruyko and Komodakis, 2016), as FixMatch's PyTorch ports build it."""

import functools
import re
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fullmatch_jax.models.family import Architecture, Family, stage_blocks
from fullmatch_jax.models.layers import BatchNorm, FusedConvolution, Layers
from fullmatch_jax.runtime.gpu import convolution as gpu_convolution

_SLOPE = 0.1
_activation = functools.partial(nn.leaky_relu, negative_slope=_SLOPE)


class Block(nn.Module):
    """Two 3x3 convolutions beside a shortcut.

    It takes and returns images with their `BatchNorm` sums, which only a fused layer
    gives. Otherwise those are None.
    """

    width: int
    stride: int
    follows_stem: bool
    train: bool
    layers: Layers

    @nn.compact
    def __call__(self, x: Array, sums: Array | None) -> tuple[Array, Array | None]:
        conv = functools.partial(self.layers.convolution, self.width)
        norm1, norm2 = (BatchNorm(self.train, 1e-3, name=f"norm{i}") for i in (1, 2))

        def fuses(x: Array) -> bool:
            return self.layers.fuse and gpu_convolution.fits(x.shape, x.dtype)

        if x.shape[-1] != self.width or self.stride != 1:
            # At the start of a later stage the ports compute this and throw it away.
            # Leaving it out gives their function without their unused parameters.
            if self.follows_stem:
                x = _activation(norm1(x))
            shortcut = conv(1, self.stride, name="shortcut")(x)
            y, sums = conv(3, self.stride, name="conv1")(x), None
        elif fuses(x):
            first = FusedConvolution(_SLOPE, name="conv1")
            y, sums, shortcut = first(x, *norm1.coefficients(x, sums))
        else:
            y, shortcut = conv(3, name="conv1")(_activation(norm1(x))), x

        if fuses(y):
            second = FusedConvolution(_SLOPE, name="conv2")
            y, sums, _ = second(y, *norm2.coefficients(y, sums), shortcut)
            return y, sums
        y = conv(3, name="conv2")(_activation(norm2(y)))
        return self.layers.store(shortcut + y), None


class WideResNet(nn.Module):
    """Maps normalized `[batch, height, width, channels]` images to pooled features."""

    widths: Sequence[int]
    strides: Sequence[int]
    blocks_per_stage: int
    layers: Layers

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        block = self.layers.block(Block)
        x, sums = self.layers.convolution(16, 3, name="stem")(x), None
        for i, (width, stride) in enumerate(
            zip(self.widths, self.strides, strict=True)
        ):
            for j in range(self.blocks_per_stage):
                x, sums = block(
                    width,
                    stride=stride if j == 0 else 1,
                    follows_stem=i == j == 0,
                    train=train,
                    layers=self.layers,
                    name=f"stage{i + 1}_block{j + 1}",
                )(x, sums)
        x = _activation(BatchNorm(train, 1e-3, name="norm")(x))
        return x.mean(axis=(1, 2), dtype=jnp.float32)


def _from_name(name: str) -> Architecture | None:
    if not (match := re.fullmatch(r"wrn-(\d+)-(\d+(?:\.\d+)?)", name)):
        return None
    depth, factor = int(match[1]), float(match[2])
    strides, num_blocks = ([2, 2, 2, 2], 4) if depth == 37 else ([1, 2, 2], depth // 6)
    widths = tuple(round(16 * factor * 2**stage) for stage in range(len(strides)))
    if not (widths[0] and num_blocks and (depth == 37 or depth % 6 == 4)):
        return None
    return Architecture(
        lambda layers, _: WideResNet(widths, tuple(strides), num_blocks, layers),
        stage_blocks([num_blocks] * len(strides)),
    )


FAMILY = Family("wrn-DEPTH-WIDTH (a depth of 37, or 10, 16, 22, 28...)", _from_name)
