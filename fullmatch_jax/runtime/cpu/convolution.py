"""Convolutions for the CPU, where XLA's own are several times slower than they need be.

A 3x3 convolution uses Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), which takes a
quarter of the multiplications. The gradients of the others are matrix products over
patches. Both work through a few images at a time, so that their large intermediates
stay in cache. With `rounds`, each product's factors are rounded to bfloat16.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from fullmatch_jax.runtime.cpu import bfloat16
from fullmatch_jax.runtime.cpu.bfloat16 import einsum

# Where Winograd's polynomials are evaluated, beside infinity. The usual 0, 1 and 2
# amplify rounding errors over twice as much.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])


def _evaluation(num_coefficients: int) -> np.ndarray:
    powers = np.vander(_POINTS, num_coefficients, increasing=True)
    return np.vstack([powers, np.eye(num_coefficients)[-1]])


# For six pixels d and three weights g, the four outputs are _OUT (_KERNEL g * _IN d).
_IN = np.linalg.inv(_evaluation(6)).T.round(12).astype(np.float32)
_KERNEL = _evaluation(3).astype(np.float32)
_OUT = _evaluation(4).T.astype(np.float32)

# A chunk of images should fit a core's cache, and yet have enough pixels to be worth
# reading the kernel for.
_CHUNK_PIXELS = 4096
# Below this many multiplications per tap, a layer gains less than its compiling costs.
_MIN_WORK = 2**23
# With fewer inputs, as in a stem, XLA's own convolution is faster.
_MIN_CHANNELS = 16
# With fewer pixels, patches in bfloat16 cost less than transforming the kernel.
_MIN_WINOGRAD_PIXELS = 1024

_LAYOUTS = ("NHWC", "HWIO", "NHWC")

Pair = tuple[Array, Array]


def convolve(
    mesh: Mesh,
    rounds: bool,
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    *_: Any,
    **__: Any,
) -> Array:
    """Stands in for `lax.conv_general_dilated` in `nn.Conv`.

    Args:
        mesh: The devices over which the batch is split.
        rounds: Whether a layer that is large enough multiplies in bfloat16.
        x: `[batch, height, width, inputs]`, which is padded by `size // 2`.
        kernel: `[size, size, inputs, outputs]`, of an odd size.
        strides: Two equal numbers.
    """
    inputs, outputs = kernel.shape[2:]
    if inputs < _MIN_CHANNELS or x.size * outputs < _MIN_WORK or len(x) % mesh.size:
        return _plain(strides[0], x, kernel)
    local = functools.partial(_convolve, rounds, strides[0])
    spec = PartitionSpec(*mesh.axis_names)
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(spec, PartitionSpec()),
        out_specs=spec,
        check_vma=False,
    )(x, kernel)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
@functools.partial(jax.jit, static_argnums=(0, 1))  # Equal layers are traced once.
def _convolve(rounds: bool, stride: int, x: Array, kernel: Array) -> Array:
    if _suits_winograd(rounds, stride, x, kernel):
        weights = _factor(rounds, _transform_kernel(_KERNEL, kernel))

        def convolve_chunk(x: Array) -> tuple[Array, None]:
            tiles = _factor(rounds, _to_tiles(x, _IN))
            return _to_pixels(einsum("pti,pio->pto", tiles, weights), x.shape), None

        return _by_chunks(convolve_chunk, x)[0]
    if len(kernel) > 1 and not rounds:
        return _xla(stride, x, kernel)
    patches = _patches_factor(rounds, stride, x, len(kernel))
    return einsum("nhwi,io->nhwo", patches, _kernel_factor(rounds, kernel))


def _xla(
    stride: int, x: Array, kernel: Array, layouts: tuple[str, str, str] = _LAYOUTS
) -> Array:
    padding = [(kernel.shape[1] // 2,) * 2] * 2
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layouts
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _plain(stride: int, x: Array, kernel: Array) -> Array:
    return _xla(stride, x, kernel)


def _plain_gradients(stride: int, inputs: Pair, dy: Array) -> Pair:
    """Are XLA's, with axes in the order of its fast convolution.

    XLA itself rearranges them only outside a loop, and inside one is far slower.
    """
    x, kernel = inputs
    # The barriers keep XLA from folding the transposes back in.
    keep = lax.optimization_barrier
    swapped, by_channel = keep(kernel.swapaxes(2, 3)), keep(x.swapaxes(0, 3))
    (dx,) = jax.linear_transpose(
        lambda x: _xla(stride, x, swapped, ("NHWC", "HWOI", "NHWC")), x
    )(dy)
    (dkernel,) = jax.linear_transpose(
        lambda kernel: _xla(stride, by_channel, kernel, ("CHWN", "IHWO", "HWNC")),
        jnp.moveaxis(kernel, 2, 0),
    )(keep(jnp.moveaxis(dy, 0, 2)))
    return dx, jnp.moveaxis(keep(dkernel), 0, 2)


_plain.defvjp(lambda stride, *x: (_xla(stride, *x), x), _plain_gradients)


def _forward(rounds: bool, stride: int, x: Array, kernel: Array) -> tuple[Array, Pair]:
    return _convolve(rounds, stride, x, kernel), (x, kernel)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(rounds: bool, stride: int, inputs: Pair, dy: Array) -> Pair:
    if _suits_winograd(rounds, stride, *inputs):
        return _winograd_gradients(rounds, *inputs, dy)
    return _patch_gradients(rounds, stride, *inputs, dy)


_convolve.defvjp(_forward, _backward)


def _winograd_gradients(rounds: bool, x: Array, kernel: Array, dy: Array) -> Pair:
    """Both gradients are convolutions of `dy`, and so they share its tiles."""
    mirrored = _KERNEL[:, ::-1]
    weights = _factor(rounds, _transform_kernel(mirrored, kernel))

    def gradients(x: Array, dy: Array) -> Pair:
        tiles = _factor(rounds, _to_tiles(dy, _IN))
        dx = _to_pixels(einsum("pto,pio->pti", tiles, weights), x.shape)
        # Left to transpose a factor itself, XLA would take its slow float32 product.
        by_channel = _factor(rounds, _to_tiles(x, _OUT.T).swapaxes(1, 2))
        return dx, einsum("pit,pto->pio", lax.optimization_barrier(by_channel), tiles)

    dx, dweights = _by_chunks(gradients, x, dy)
    return dx, _transform_kernel(mirrored.T, dweights).reshape(kernel.shape)


def _patch_gradients(
    rounds: bool, stride: int, x: Array, kernel: Array, dy: Array
) -> Pair:
    matrix = _kernel_factor(rounds, kernel)

    def input_gradient(dy: Array) -> tuple[Array, None]:
        like = jax.ShapeDtypeStruct((len(dy), *x.shape[1:]), x.dtype)
        patches = functools.partial(_to_patches, size=len(kernel), stride=stride)
        dpatches = einsum("nhwo,io->nhwi", _factor(rounds, dy), matrix)
        return jax.linear_transpose(patches, like)(dpatches)[0], None

    def kernel_gradient(x: Array, dy: Array) -> tuple[None, Array]:
        patches = _patches_factor(rounds, stride, x, len(kernel))
        if len(matrix) > dy.shape[-1]:  # XLA copies the first factor to transpose it.
            return None, _sum_over_pixels(_factor(rounds, dy), patches).T
        return None, _sum_over_pixels(patches, _factor(rounds, dy))

    dx, _ = input_gradient(dy) if stride == 1 else _by_chunks(input_gradient, dy)
    return dx, _by_chunks(kernel_gradient, x, dy)[1].reshape(kernel.shape)


def _sum_over_pixels(x: Array, y: Array) -> Array:
    # The barrier keeps XLA from swapping the factors to save a later transpose.
    return lax.optimization_barrier(einsum("nhwi,nhwj->ij", x, y))


def _suits_winograd(rounds: bool, stride: int, x: Array, kernel: Array) -> bool:
    is_small = rounds and math.prod(x.shape[:3]) < _MIN_WINOGRAD_PIXELS
    return len(kernel) == 3 and stride == 1 and not is_small


def _factor(rounds: bool, x: Array) -> Array:
    return bfloat16.rounded(x) if rounds else x


def _kernel_factor(rounds: bool, kernel: Array) -> Array:
    matrix = kernel.reshape(-1, kernel.shape[-1])
    return matrix.astype(jnp.bfloat16) if rounds else matrix


def _patches_factor(rounds: bool, stride: int, x: Array, size: int) -> Array:
    if size == 1:
        return _factor(rounds, x[:, ::stride, ::stride])
    patches = functools.partial(_to_patches, size=size, stride=stride)
    return bfloat16.rounded(x, patches) if rounds else patches(x)


def _by_chunks(function: Callable[..., Any], *batches: Array) -> tuple[Any, Any]:
    """Maps chunks to `(rows, part)`, and returns the rows joined and the parts summed.

    Either of the two may be None.
    """
    count, height, width, _ = batches[0].shape
    ideal = _CHUNK_PIXELS / (height * width)
    divisors = [n for n in range(1, count + 1) if count % n == 0]
    size = min(divisors, key=lambda n: abs(math.log(n / ideal)))
    if size == count:
        return function(*batches)

    function = jax.jit(function)  # So that `eval_shape` and the loop share one trace.
    _, part = jax.eval_shape(function, *(x[:size] for x in batches))

    def add_chunk(total: Any, chunks: list[Array]) -> tuple[Any, Any]:
        rows, part = function(*chunks)
        return jax.tree.map(jnp.add, total, part), rows

    chunked = [x.reshape(-1, size, *x.shape[1:]) for x in batches]
    total, rows = lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, part), chunked)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), rows), total


def _to_patches(x: Array, size: int, stride: int) -> Array:
    """Returns `[batch, rows, columns, size * size * channels]`."""
    count, *sides, channels = x.shape
    rows, columns = (math.ceil(side / stride) for side in sides)
    reach = (size - 1) // stride
    before = size // 2
    after = [
        stride * (n + reach) - side - before
        for n, side in zip((rows, columns), sides, strict=True)
    ]
    x = lax.pad(
        x,
        np.zeros((), x.dtype),
        [(0, 0, 0), (before, after[0], 0), (before, after[1], 0), (0, 0, 0)],
    )
    # With the stride as axes of its own, no slice or its gradient has to skip.
    x = x.reshape(count, rows + reach, stride, columns + reach, stride, channels)
    offsets = [divmod(i, stride) for i in range(size)]
    return jnp.concatenate(
        [
            x[:, i : i + rows, a, j : j + columns, b]
            for i, a in offsets
            for j, b in offsets
        ],
        axis=-1,
    )


def _transform_kernel(matrix: np.ndarray, kernel: Array) -> Array:
    """Applies `matrix` down and across a kernel, giving `[taps, inputs, outputs]`."""
    both = jnp.asarray(np.kron(matrix, matrix))
    return (both @ kernel.reshape(both.shape[1], -1)).reshape(-1, *kernel.shape[-2:])


def _to_tiles(x: Array, matrix: np.ndarray) -> Array:
    """Transforms each 4x4 tile, and any margin that `matrix` reads, to `[36, ...]`."""
    _, height, width, channels = x.shape
    span = matrix.shape[1]
    margin = (span - 4) // 2
    edges = [(margin, margin + -side % 4) for side in (height, width)]
    x = jnp.pad(x, [(0, 0), *edges, (0, 0)])

    def taps(x: Array, axis: int) -> list[Array]:
        stop = x.shape[axis] - span + 1
        return [lax.slice_in_dim(x, i, stop + i, 4, axis) for i in range(span)]

    rows = _stack_sums(matrix, taps(x, 1))
    return _broadcast_sums(matrix, taps(rows, 3), 1).reshape(36, -1, channels)


def _to_pixels(tiles: Array, shape: Sequence[int]) -> Array:
    """Maps `[36, tiles, channels]` to images with the first three sizes of `shape`."""
    count, height, width, _ = shape
    rows, columns = math.ceil(height / 4), math.ceil(width / 4)
    tiles = tiles.reshape(6, 6, count, rows, columns, -1)
    halves = _stack_sums(_OUT, list(tiles)).transpose(1, 2, 3, 0, 4, 5)
    pixels = _broadcast_sums(_OUT, list(halves), 4)
    return pixels.reshape(count, 4 * rows, 4 * columns, -1)[:, :height, :width]


# Two ways to multiply `parts` by a matrix. The second is faster, but XLA would fuse two
# of it in a row and so do the first one's work six times.


def _stack_sums(matrix: np.ndarray, parts: Sequence[Array]) -> Array:
    def combine(row: np.ndarray) -> Array:
        terms = (w * part for w, part in zip(row, parts, strict=True) if w)
        return functools.reduce(lax.add, terms)

    return jnp.stack([combine(row) for row in matrix])


def _broadcast_sums(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    columns = matrix.T.reshape(len(parts), -1, *[1] * (parts[0].ndim - axis))
    terms = (w * jnp.expand_dims(x, axis) for w, x in zip(columns, parts, strict=True))
    return functools.reduce(lax.add, terms)
