"""A Pallas kernel for Hopper GPUs: a 3x3 convolution between two pointwise functions.

A block takes eight images, and walks from their top or bottom edge to their middle, a
row at a time. Its two warpgroups each take half of a row. In shared memory a row is
`[pixels, 8 images, channels]`: the matrix units read eight matrix rows at a time, so
moving by one pixel is then an aligned slice, and no tap needs a copy of its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

IMAGES = 8
# The widths and channel counts whose rows fit the registers and the shared memory.
ROW_SHAPES = ((32, 32), (16, 64))

_WARPGROUPS = 2
_RING = 4  # Three rows are multiplied while the next is prepared.
_MATRIX_ROWS = 64  # Of one instruction of the matrix units.

Ref = Any


class Stage(NamedTuple):
    """A pointwise function, called on float32 tiles as `(*vectors, *images)`."""

    function: Callable[..., Any]
    vectors: Sequence[Array]  # Each float32 [channels].
    images: Sequence[Array]  # Each [batch, height, width, channels].


class Tiles(NamedTuple):
    """What an epilogue returns."""

    output: Array
    summands: tuple[Array, Array]
    partner: Array | None = None  # To correlate with the convolution's input.


class Results(NamedTuple):
    """What the kernel returns."""

    output: Array  # [batch, height, width, channels]
    sums: Array  # [2, channels]: each summand's, over all images and pixels.
    operand: Array | None  # The prologue's result.
    correlation: Array | None  # [3, 3, partner's channels, operand's channels]


class _Scratch(NamedTuple):
    """A block's shared memory."""

    kernel: Ref
    ring: Ref  # The prologue's latest rows, with a pixel of zeros at either end.
    inputs: Ref
    output: Ref
    partner: Ref
    kernel_loaded: Ref
    input_loaded: Ref
    row_ready: Ref
    partner_ready: Ref


def convolve(
    prologue: Stage,
    kernel: Array,
    epilogue: Stage,
    *,
    keep_operand: bool = False,
    correlate: bool = False,
) -> Results:
    """Computes `epilogue(convolution(prologue))`, reading each image once.

    Args:
        prologue: Gives the convolution's input, which is padded with zeros.
        kernel: `[3, 3, channels, channels]`.
        epilogue: Takes the convolution's output as its first image, and gives `Tiles`.
        keep_operand: Whether to return the prologue's result too.
        correlate: Whether to return the gradient of the kernel that convolves the
            epilogue's partner, with the prologue's result as cotangent. It needs 32
            channels.
    """
    images = [*prologue.images, *epilogue.images]
    batch, _, width, channels = images[0].shape
    dtype = images[0].dtype
    grid = (batch // IMAGES, 2)
    # A second buffer for each input hides more of its latency, where there is room.
    depth = 2 if len(images) * channels <= 64 else 1
    pixels, num_inputs = width // _WARPGROUPS, len(images) * depth * _WARPGROUPS
    buffer = functools.partial(_buffer, dtype, channels)
    scratch = _Scratch(
        kernel=buffer(9 * channels, channels),
        ring=buffer(_RING, width + 2, IMAGES, channels),
        inputs=buffer(num_inputs, pixels, IMAGES, channels),
        output=buffer(_WARPGROUPS, pixels, IMAGES, channels),
        partner=buffer((width + 3) * IMAGES, 2 * channels) if correlate else None,
        kernel_loaded=plgpu.Barrier(),
        input_loaded=plgpu.Barrier(num_barriers=num_inputs),
        row_ready=plgpu.Barrier(num_arrivals=_WARPGROUPS),
        partner_ready=plgpu.Barrier(num_arrivals=_WARPGROUPS),
    )

    def for_each_warpgroup(*shape: int) -> Any:
        return jax.ShapeDtypeStruct((*grid, _WARPGROUPS, *shape), jnp.float32)

    whole = jax.ShapeDtypeStruct(images[0].shape, dtype)
    shapes = Results(
        whole,  # type: ignore[arg-type]
        for_each_warpgroup(2, channels),
        whole if keep_operand else None,  # type: ignore[arg-type]
        for_each_warpgroup(3, 2 * channels, channels) if correlate else None,
    )
    # The blocks that walk upward see the kernel upside down.
    kernels = jnp.stack([kernel, kernel[::-1]]).astype(dtype).reshape(2, -1, channels)
    # One array, since XLA leaves a kernel with a sliced operand out of its CUDA graph.
    vectors = jnp.stack([*prologue.vectors, *epilogue.vectors])
    (results,) = plgpu.kernel(
        functools.partial(_block, prologue, epilogue, depth),
        out_type=[shapes],
        scratch_types=[scratch],
        grid=grid,
        grid_names=("images", "upward"),
        num_threads=_WARPGROUPS,
        thread_name="warpgroup",
    )(images, vectors, kernels)

    results = results._replace(sums=results.sums.sum(axis=(0, 1, 2)))
    if not correlate:
        return results
    downward, upward = results.correlation.sum(axis=0).swapaxes(1, 2)
    taps = (downward[::-1] + upward).reshape(3, 4, channels, channels)
    return results._replace(correlation=taps[:, :3])


def _block(
    prologue: Stage,
    epilogue: Stage,
    depth: int,
    images: Sequence[Ref],
    vectors: Ref,
    kernels: Ref,
    results: Any,
    scratch: _Scratch,
) -> None:
    """Runs one warpgroup. Rows count from the edge at which its block starts."""
    group, upward, warpgroup = map(lax.axis_index, ("images", "upward", "warpgroup"))
    _, height, width, channels = images[0].shape
    dtype, num_rows, pixels = images[0].dtype, height // 2, width // _WARPGROUPS
    first_pixel, tile_shape = warpgroup * pixels, (pixels * IMAGES, channels)
    early = range(len(prologue.images))
    late = range(len(early), len(images))

    def tile(image: Ref, row: Any) -> Ref:
        row += upward * (height - 1 - 2 * row)
        return image.at[pl.ds(group * IMAGES, IMAGES), row, pl.ds(first_pixel, pixels)]

    def slot(index: int, row: Any) -> tuple[Ref, Ref]:
        place = (index * depth + row % depth) * _WARPGROUPS + warpgroup
        return scratch.inputs.at[place], scratch.input_loaded.at[place]

    def fetch(indices: range, row: Any, end: int) -> None:
        @pl.when(row < end)
        def _() -> None:
            for index in indices:
                _load(tile(images[index], row), *slot(index, row))

    def read(index: int, row: Any) -> Array:
        buffer, loaded = slot(index, row)
        plgpu.barrier_wait(loaded)
        return _matrix(buffer)[...].astype(jnp.float32)

    def ring(row: Any, start: Any, count: int) -> Ref:
        return _pixels(scratch.ring.at[(row + 1) % _RING], start + 1, count)

    def meet(barrier: Ref) -> None:
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)

    for row in range(depth):
        fetch(early, row, num_rows + 1)
        fetch(late, row, num_rows)

    @pl.when(warpgroup == 0)
    def fetch_kernel() -> None:
        plgpu.copy_gmem_to_smem(
            kernels.at[upward], scratch.kernel, scratch.kernel_loaded
        )

    pl.when(warpgroup == 1)(lambda: _clear_padding(scratch, width, channels))
    by_channel = plgpu.Layout.WGMMA.reduce(0)
    loaded = [
        plgpu.load(vectors.at[i], layout=by_channel, optimized=False)
        for i in range(vectors.shape[0])
    ]
    meet(scratch.row_ready)

    def call(stage: Stage, vectors: Sequence[Array], *tiles: Array) -> Any:
        spread = (lax.broadcast_in_dim(x, tile_shape, (1,)) for x in vectors)
        return stage.function(*spread, *tiles)

    def prepare(row: Any) -> None:
        tiles = (read(index, row) for index in early)
        operand = call(prologue, loaded[: len(prologue.vectors)], *tiles)
        own = ring(row, first_pixel, pixels)
        _matrix(own)[...] = operand.astype(dtype)
        plgpu.commit_smem()
        fetch(early, row + depth, num_rows + 1)
        if results.operand is not None:
            pl.when(row < num_rows)(lambda: _store(own, tile(results.operand, row)))

    def multiply(row: Array, accumulator: Ref) -> Array:
        for tap in range(9):
            shifted = ring(row + tap // 3 - 1, first_pixel + tap % 3 - 1, pixels)
            weights = scratch.kernel.at[pl.ds(tap * channels, channels)]
            plgpu.wgmma(accumulator, _matrix(shifted), weights)
        pl.when(row + 2 <= num_rows)(lambda: prepare(row + 2))
        return accumulator[...]

    def advance(correlations: Sequence[Ref], row: Array, sums: Any) -> Any:
        plgpu.barrier_wait(scratch.row_ready)
        product = pl.run_scoped(
            functools.partial(multiply, row), plgpu.ACC(tile_shape, jnp.float32)
        )
        if not correlations:
            plgpu.barrier_arrive(scratch.row_ready)
        tiles = (read(index, row) for index in late)
        made = call(epilogue, loaded[len(prologue.vectors) :], product, *tiles)
        if correlations:
            # One instruction covers 64 channels, so two taps lie side by side.
            for tap in range(2):
                rows = pl.ds((first_pixel + 2 - tap) * IMAGES, pixels * IMAGES)
                columns = pl.ds(tap * channels, channels)
                scratch.partner[rows, columns] = made.partner.astype(dtype)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        _matrix(scratch.output.at[warpgroup])[...] = made.output.astype(dtype)
        plgpu.commit_smem()
        _store(scratch.output.at[warpgroup], tile(results.output, row))
        fetch(late, row + depth, num_rows)
        if correlations:
            meet(scratch.partner_ready)
            # The first warpgroup takes two columns of taps, and the second the third.
            rows = pl.ds((1 + 2 * warpgroup) * IMAGES, width * IMAGES)
            partner = scratch.partner.at[rows].transpose((1, 0))
            for offset, total in enumerate(correlations, -1):
                plgpu.wgmma(total, partner, _matrix(ring(row + offset, 0, width)))
        sums = tuple(map(_add_rows, sums, made.summands))
        if correlations:
            plgpu.wgmma_wait(0)
            plgpu.barrier_arrive(scratch.row_ready)
        return sums

    def walk(*correlations: Ref) -> None:
        zeros = jnp.zeros((_MATRIX_ROWS, channels), jnp.float32)
        zeros = plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)
        step = functools.partial(advance, correlations)
        sums = lax.fori_loop(0, num_rows, step, (zeros, zeros))
        plgpu.barrier_wait(scratch.row_ready)

        def add_up() -> None:
            for i, total in enumerate(sums):
                results.sums[group, upward, warpgroup, i] = total.sum(axis=0)

        # Pallas gives all warpgroups one scratch space for sums, so they take turns.
        pl.when(warpgroup == 0)(add_up)
        meet(scratch.partner_ready)
        pl.when(warpgroup == 1)(add_up)
        for i, total in enumerate(correlations):
            results.correlation[group, upward, warpgroup, i] = total[...]

    prepare(0)
    prepare(1)
    plgpu.barrier_arrive(scratch.row_ready)
    plgpu.barrier_wait(scratch.kernel_loaded)
    if results.correlation is None:
        walk()
    else:
        pl.run_scoped(walk, *[plgpu.ACC((2 * channels, channels), jnp.float32)] * 3)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _clear_padding(scratch: _Scratch, width: int, channels: int) -> None:
    """Zeroes the row before the first, and more than the margins of the others."""
    count, dtype = _MATRIX_ROWS // IMAGES, scratch.ring.dtype
    for row in range(_RING):
        starts = range(0, width, count) if row == 0 else [0]
        for start in (*starts, width + 2 - count):
            part = _matrix(_pixels(scratch.ring.at[row], start, count))
            part[...] = jnp.zeros((_MATRIX_ROWS, channels), dtype)
    if scratch.partner is not None:
        for start in (0, scratch.partner.shape[0] - _MATRIX_ROWS):
            part = scratch.partner.at[pl.ds(start, _MATRIX_ROWS)]
            part[...] = jnp.zeros(part.shape, dtype)
    plgpu.commit_smem()


def _add_rows(total: Array, tile: Array) -> Array:
    """Adds a tile's rows in runs of 64, which needs no exchange between threads."""
    for start in range(0, len(tile), _MATRIX_ROWS):
        total += tile[start : start + _MATRIX_ROWS]
    return total


def _buffer(dtype: Any, channels: int, *shape: int) -> Any:
    """Declares shared memory in the tiled and swizzled form that `wgmma` reads."""
    tiling = (1, IMAGES, channels) if len(shape) == 4 else (IMAGES, channels)
    untyped: Any = plgpu  # JAX 0.11 declares these two as abstract.
    swizzle = untyped.SwizzleTransform(channels * jnp.dtype(dtype).itemsize)
    transforms = (untyped.TilingTransform(tiling), swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _pixels(row: Ref, start: Any, count: int) -> Ref:
    return row.at[pl.ds(start, count)]


def _matrix(row: Ref) -> Ref:
    return row.reshape(row.shape[0] * IMAGES, row.shape[2])


def _load(tile: Ref, row: Ref, barrier: Ref) -> None:
    plgpu.copy_gmem_to_smem(tile, row.transpose((1, 0, 2)), barrier)


def _store(row: Ref, tile: Ref) -> None:
    plgpu.copy_smem_to_gmem(row.transpose((1, 0, 2)), tile)
