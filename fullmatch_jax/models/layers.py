"""The batch norm and convolution that all the networks share."""

import dataclasses
import functools
from typing import TypeVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from fullmatch_jax.cpu.convolution import convolve

Block = TypeVar("Block", bound=nn.Module)


def unit_length(x: Array) -> Array:
    """Scales each row to length 1. A row of zeros stays, with a finite gradient."""
    return x * lax.rsqrt(jnp.sum(x**2, axis=-1, keepdims=True) + 1e-12)


class BatchNorm(nn.Module):
    """Batch norm that in training stores the batch's own statistics.

    The training step keeps the running average, as its decay depends on the step.
    """

    train: bool
    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "var", jnp.ones, shape)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        wide = x.astype(jnp.float32)
        if self.train:
            axes = tuple(range(x.ndim - 1))
            mean.value = wide.mean(axes)
            variance.value = nn.relu(jnp.square(wide).mean(axes) - mean.value**2)
        # With the mean folded into the offset, the gradient needs no centered copy.
        factor = scale * lax.rsqrt(variance.value + self.epsilon)
        return (wide * factor + (bias - mean.value * factor)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Layers:
    """Makes a network's layers. No choice here changes its parameters.

    Attributes:
        dtype: What they compute in. Parameters stay float32.
        rematerialize: Whether the backward pass keeps only each block's input, and
            computes the rest again.
        cpu_mesh: The CPU devices over which batches are split, to use this
            package's convolutions there. None leaves the convolutions to XLA.
    """

    dtype: DTypeLike = jnp.float32
    rematerialize: bool = False
    cpu_mesh: Mesh | None = None

    def convolution(
        self, width: int, kernel_size: int, stride: int = 1, *, name: str
    ) -> nn.Module:
        """Returns a square convolution with no bias, which batch norm would cancel."""
        on_cpu = self.cpu_mesh and functools.partial(convolve, self.cpu_mesh)
        return nn.Conv(
            width,
            (kernel_size, kernel_size),
            stride,
            padding=kernel_size // 2,  # At stride 2, "SAME" would pad one side only.
            use_bias=False,
            kernel_init=nn.initializers.variance_scaling(2, "fan_out", "normal"),
            dtype=self.dtype,
            conv_general_dilated=on_cpu,
            name=name,
        )

    def block(self, module: type[Block]) -> type[Block]:
        """Marks a module as the unit of rematerialization."""
        return nn.remat(module) if self.rematerialize else module
