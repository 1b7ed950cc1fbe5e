"""Batch norm, leaky ReLU, a 3x3 convolution and a residual sum in one pass over memory.

Narrow layers are bound by memory, and XLA gives each of these a pass of its own.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# Eight images occupy two multiprocessors, so fewer than these leave most of them idle.
_MIN_BATCH = 256


class Fused(NamedTuple):
    """The results of `fused_layer`."""

    output: Array
    sums: Array  # [2, channels]: of the output and of its square, for the next norm.
    # The input again, if there was no residual. A shortcut that starts from this copy
    # has its gradient added inside the kernel.
    shortcut: Array | None


def fits(shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    """Says whether the kernel takes `[batch, height, width, channels]` inputs."""
    from fullmatch_jax.runtime.gpu import kernel  # Late, as Pallas is slow to import.

    batch, height, width, channels = shape
    return (
        dtype == jnp.bfloat16
        and (width, channels) in kernel.ROW_SHAPES
        and height == width
        and batch % kernel.IMAGES == 0
        and batch >= _MIN_BATCH
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fused_layer(
    slope: float,
    x: Array,
    factor: Array,
    offset: Array,
    weights: Array,
    residual: Array | None,
) -> Fused:
    """Computes `convolution(leaky_relu(x * factor + offset)) + residual`.

    Args:
        slope: Leaky ReLU's, from 0 to 1.
        x: `[batch, height, width, channels]`, such that `fits` is true.
        factor: float32 `[channels]`.
        offset: float32 `[channels]`.
        weights: `[3, 3, channels, channels]`.
        residual: Like `x`, or None.
    """
    return _forward(slope, False, x, factor, offset, weights, residual)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))  # So that layers share one trace.
def _forward(
    slope: float,
    keep_activation: bool,
    x: Array,
    factor: Array,
    offset: Array,
    weights: Array,
    residual: Array | None,
) -> tuple[Fused, Array | None]:
    from fullmatch_jax.runtime.gpu import kernel

    def activate(factor: Array, offset: Array, x: Array) -> Array:
        return _leaky_relu(x * factor + offset, slope)

    def finish(y: Array, residual: Array | None = None) -> kernel.Tiles:
        y = y if residual is None else y + residual
        return kernel.Tiles(y, (y, y * y))

    results = kernel.convolve(
        kernel.Stage(activate, [factor, offset], [x]),
        weights,
        kernel.Stage(finish, [], [] if residual is None else [residual]),
        keep_operand=keep_activation,
    )
    shortcut = x if residual is None else None
    return Fused(results.output, results.sums, shortcut), results.operand


def _forward_and_save(slope: float, x: Array, *others: Any) -> tuple[Fused, Any]:
    # With 64 channels the weights' gradient does not fit the registers. cuDNN then
    # computes it, and needs the activation.
    fused, activation = _forward(slope, x.shape[-1] > 32, x, *others)
    return fused, (x, *others[:3], fused.output, activation)


@functools.partial(jax.jit, static_argnums=0)
def _backward(slope: float, saved: Any, cotangent: Fused) -> tuple[Any, ...]:
    from fullmatch_jax.runtime.gpu import kernel

    x, factor, offset, weights, y, activation = saved
    has_residual = cotangent.shortcut is None

    def through_sums(constant: Array, linear: Array, dy: Array, y: Array) -> Array:
        return dy + constant + linear * y

    def through_activation(
        factor: Array, offset: Array, da: Array, x: Array, shortcut: Array | None = None
    ) -> kernel.Tiles:
        z = x * factor + offset
        dz = jnp.where(z >= 0, da, slope * da)
        dx = dz * factor if shortcut is None else dz * factor + shortcut
        return kernel.Tiles(dx, (dz * x, dz), _leaky_relu(z, slope))

    d_sum, d_squares = cotangent.sums
    late_images = [x] if cotangent.shortcut is None else [x, cotangent.shortcut]
    dx, (d_factor, d_offset), dy, d_weights = kernel.convolve(
        kernel.Stage(through_sums, [d_sum, 2 * d_squares], [cotangent.output, y]),
        weights[::-1, ::-1].swapaxes(2, 3),
        kernel.Stage(through_activation, [factor, offset], late_images),
        keep_operand=has_residual or activation is not None,
        correlate=activation is None,
    )
    if activation is not None:
        convolve = functools.partial(_convolve, activation)
        (d_weights,) = jax.linear_transpose(convolve, weights)(dy)
    return dx, d_factor, d_offset, d_weights, dy if has_residual else None


fused_layer.defvjp(_forward_and_save, _backward)


def _leaky_relu(x: Array, slope: float) -> Array:
    return jnp.maximum(x, slope * x)


def _convolve(x: Array, weights: Array) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, weights.astype(x.dtype), (1, 1), "SAME", dimension_numbers=layout
    )
