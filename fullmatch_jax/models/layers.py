"""The layers that all the networks share."""

import dataclasses
import functools
import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from fullmatch_jax.runtime.cpu import bfloat16, convolution, pooling
from fullmatch_jax.runtime.gpu.convolution import Fused, fused_layer

_HE_NORMAL = nn.initializers.variance_scaling(2, "fan_out", "normal")


def unit_length(x: Array) -> Array:
    """Scales each row to length 1. A row of zeros stays, with a finite gradient."""
    return x * lax.rsqrt(jnp.sum(x**2, axis=-1, keepdims=True) + 1e-12)


class BatchNorm(nn.Module):
    """Batch norm that in training stores the batch's own statistics.

    The training step keeps the running average, as its decay depends on the step.
    """

    train: bool
    epsilon: float

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        factor, offset = self.coefficients(wide)
        return (wide * factor + offset).astype(x.dtype)

    @nn.compact
    def coefficients(self, x: Array, sums: Array | None = None) -> tuple[Array, Array]:
        """Returns the `[channels]` factor and offset that normalize `x`.

        `sums` are those of `x` and of its square for each channel, if they are known.
        """
        shape = x.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "var", jnp.ones, shape)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        if self.train:
            if sums is None:
                wide, axes = x.astype(jnp.float32), tuple(range(x.ndim - 1))
                mean.value, mean_square = wide.mean(axes), jnp.square(wide).mean(axes)
            else:
                mean.value, mean_square = sums / math.prod(x.shape[:-1])
            variance.value = nn.relu(mean_square - mean.value**2)
        # With the mean folded into the offset, the gradient needs no centered copy.
        factor = scale * lax.rsqrt(variance.value + self.epsilon)
        return factor, bias - mean.value * factor


class FusedConvolution(nn.Module):
    """`gpu.convolution.fused_layer`, with a plain 3x3 convolution's parameters."""

    slope: float

    @nn.compact
    def __call__(
        self, x: Array, factor: Array, offset: Array, residual: Array | None = None
    ) -> Fused:
        kernel = self.param("kernel", _HE_NORMAL, (3, 3, x.shape[-1], x.shape[-1]))
        return fused_layer(self.slope, x, factor, offset, kernel, residual)


@dataclasses.dataclass(frozen=True)
class Layers:
    """Makes a network's layers. No choice here changes its parameters.

    Attributes:
        dtype: What they compute in. Parameters stay float32.
        rematerialize: Whether the backward pass keeps only each block's input, and
            computes the rest again.
        cpu_mesh: The CPU devices over which batches are split, to use this
            package's convolutions there. None leaves the convolutions to XLA.
        fuse: Whether to use this package's GPU kernel for the layers that it fits.
        round_factors: Whether, on `cpu_mesh`, products round their factors to
            bfloat16.
    """

    dtype: DTypeLike = jnp.float32
    rematerialize: bool = False
    cpu_mesh: Mesh | None = None
    fuse: bool = False
    round_factors: bool = False

    def dense(self, width: int, *, name: str) -> nn.Module:
        """Returns a dense layer, with a bias."""
        dot_general = bfloat16.dot_general if self.round_factors else None
        return nn.Dense(width, dtype=self.dtype, dot_general=dot_general, name=name)

    def convolution(
        self, width: int, kernel_size: int, stride: int = 1, *, name: str
    ) -> nn.Module:
        """Returns a square convolution with no bias, which batch norm would cancel."""
        on_cpu = self.cpu_mesh and functools.partial(
            convolution.convolve, self.cpu_mesh, self.round_factors
        )
        return nn.Conv(
            width,
            (kernel_size, kernel_size),
            stride,
            padding=kernel_size // 2,  # At stride 2, "SAME" would pad one side only.
            use_bias=False,
            kernel_init=_HE_NORMAL,
            dtype=self.dtype,
            conv_general_dilated=on_cpu,
            name=name,
        )

    def max_pool(self, x: Array) -> Array:
        """Takes the maximum of 3x3 windows at a stride of 2."""
        if self.cpu_mesh:
            return pooling.max_pool(x)
        return nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))

    def store(self, x: Array) -> Array:
        """Marks a residual sum, which a CPU would add up anew for each later block."""
        return lax.optimization_barrier(x) if self.cpu_mesh else x

    def block[Block: nn.Module](self, module: type[Block]) -> type[Block]:
        """Marks a module as the unit of rematerialization."""
        return nn.remat(module) if self.rematerialize else module
