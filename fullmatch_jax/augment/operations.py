"""RandAugment's 14 operations and Cutout, with Pillow's results.

Images are uint8 `[height, width, channels]`, with one channel or three. Pixels are
computed in integers, so that a host and an accelerator give the same ones.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FRACTION_BITS = 16


def identity(image: Array, _: Array) -> Array:
    return image


def autocontrast(image: Array, _: Array) -> Array:
    """Stretches each channel to span 0 to 255."""
    height, width = image.shape[:2]
    rows = image.reshape(height, -1)  # Three channels alone are too few to vectorize.
    low = rows.min(axis=0).reshape(width, -1).min(axis=0).astype(jnp.int32)
    span = rows.max(axis=0).reshape(width, -1).max(axis=0) - low
    # Rounded up, the gain is exact for every level.
    divisor = jnp.where(span > 0, span, 255)
    gain = ((255 << _FRACTION_BITS) + divisor - 1) // divisor
    shifted = rows - jnp.tile(jnp.where(span > 0, low, 0), width)
    stretched = shifted * jnp.tile(gain, width) >> _FRACTION_BITS
    return stretched.astype(jnp.uint8).reshape(image.shape)


def equalize(image: Array, _: Array) -> Array:
    """Flattens each channel's histogram."""
    height, width, num_channels = image.shape
    offsets = np.tile(256 * np.arange(num_channels, dtype=np.uint32), width)
    bins = image.reshape(height, -1) + offsets
    counts = jnp.zeros(256 * num_channels, jnp.int32)
    counts = counts.at[bins].add(1, mode="promise_in_bounds").reshape(-1, 256)
    darker = counts.cumsum(axis=1) - counts
    # The brightest level in use does not count toward the step.
    step = darker.max(axis=1, where=counts > 0, initial=0, keepdims=True) // 255
    table = jnp.minimum((step // 2 + darker) // jnp.maximum(step, 1), 255)
    table = jnp.where(step > 0, table, jnp.arange(256)).astype(jnp.uint8)
    return table.ravel().at[bins].get(mode="promise_in_bounds").reshape(image.shape)


def brightness(image: Array, factor: Array) -> Array:
    """Blends from black (0) to the image (1)."""
    return _blend(jnp.zeros((), jnp.int32), image, factor)


def color(image: Array, factor: Array) -> Array:
    """Blends from the image in grey (0) to the image (1)."""
    return _blend(_grey(image), image, factor)


def contrast(image: Array, factor: Array) -> Array:
    """Blends from the image's mean grey (0) to the image (1)."""
    grey = _grey(image)
    mean = (grey.sum(dtype=jnp.uint32) + grey.size // 2) // grey.size
    return _blend(mean.astype(jnp.int32), image, factor)


def sharpness(image: Array, factor: Array) -> Array:
    """Blends from a 3x3 blur that keeps the border (0) to the image (1)."""
    if min(image.shape[:2]) < 3:
        return image
    height, _, n = image.shape  # Within a row, neighbors are n channels apart.
    rows = image.reshape(height, -1)
    pixels = rows.astype(jnp.int32)
    columns = pixels[:-2] + pixels[1:-1] + pixels[2:]
    box = columns[:, : -2 * n] + columns[:, n:-n] + columns[:, 2 * n :]
    inner = pixels[1:-1, n:-n]
    blurred = (box + 4 * inner + 6) * math.ceil(2**18 / 13) >> 18  # A division by 13.
    return rows.at[1:-1, n:-n].set(_blend(blurred, inner, factor)).reshape(image.shape)


def posterize(image: Array, bits: Array) -> Array:
    """Keeps the top `floor(bits)` bits."""
    dropped = 8 - bits.astype(jnp.uint8)
    return image >> dropped << dropped


def solarize(image: Array, threshold: Array) -> Array:
    """Inverts the levels from `threshold` up."""
    return jnp.where(image >= threshold, 255 - image, image)


# A geometric operation is a [2, 3] matrix from an output's (x, y, 1) to its source.


def rotate(height: int, width: int, degrees: Array) -> Array:
    """Turns counterclockwise about the center."""
    cos, sin = jnp.cos(jnp.deg2rad(degrees)), jnp.sin(jnp.deg2rad(degrees))
    x, y = width / 2, height / 2
    return jnp.array(
        [[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]]
    )


def shear_x(height: int, width: int, slope: Array) -> Array:
    return jnp.array([[1, slope, 0], [0, 1, 0]])


def shear_y(height: int, width: int, slope: Array) -> Array:
    return jnp.array([[1, 0, 0], [slope, 1, 0]])


def translate_x(height: int, width: int, fraction: Array) -> Array:
    return jnp.array([[1, 0, fraction * width], [0, 1, 0]])


def translate_y(height: int, width: int, fraction: Array) -> Array:
    return jnp.array([[1, 0, 0], [0, 1, fraction * height]])


def warp(image: Array, matrix: Array) -> Array:
    """Resamples through a `[2, 3]` matrix, by nearest neighbor with black fill."""
    height, width, _ = image.shape
    rows, columns = jnp.ogrid[:height, :width]
    steps = _fixed_point(matrix[:, :2])
    # Pixel centers lie at half-integers.
    origin = _fixed_point(matrix[:, 2] + (matrix[:, 0] + matrix[:, 1]) / 2)
    x, y = (
        (origin[i] + steps[i, 0] * columns + steps[i, 1] * rows) >> _FRACTION_BITS
        for i in range(2)
    )
    return sample_pixels(image, y, x)


def sample_pixels(image: Array, rows: Array, columns: Array) -> Array:
    """Reads `image[rows, columns]`, with black outside the image."""
    height, width, num_channels = image.shape
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    flat = image.reshape(-1, num_channels)
    pixels = jnp.take(flat, rows * width + columns, axis=0, mode="clip")
    return jnp.where(inside[..., None], pixels, 0)


# Each operation with the range of its magnitude.
PHOTOMETRIC: dict[Callable[[Array, Array], Array], tuple[float, float]] = {
    identity: (0, 0),
    autocontrast: (0, 0),
    equalize: (0, 0),
    brightness: (0.05, 0.95),
    color: (0.05, 0.95),
    contrast: (0.05, 0.95),
    sharpness: (0.05, 0.95),
    posterize: (4, 8),
    solarize: (0, 256),
}
GEOMETRIC: dict[Callable[[int, int, Array], Array], tuple[float, float]] = {
    rotate: (-30, 30),
    shear_x: (-0.3, 0.3),
    shear_y: (-0.3, 0.3),
    translate_x: (-0.3, 0.3),
    translate_y: (-0.3, 0.3),
}
NAMES = tuple(operation.__name__ for operation in (*PHOTOMETRIC, *GEOMETRIC))


def apply_operation(image: Array, index: Array, level: Array) -> Array:
    """Applies the operation `NAMES[index]`.

    Args:
        image: uint8 `[height, width, channels]`.
        index: An integer scalar.
        level: A scalar in [0, 1), the magnitude's place within its range.
    """
    low, high = jnp.array([*PHOTOMETRIC.values(), *GEOMETRIC.values()])[index]
    # Under `vmap` every branch runs, so the five geometric ones share one gather.
    branches = list(PHOTOMETRIC)
    branches.append(functools.partial(_geometric, index - len(PHOTOMETRIC)))
    branch = jnp.minimum(index, len(PHOTOMETRIC))
    return lax.switch(branch, branches, image, low + level * (high - low))


def cutout(image: Array, center: Array, size: Array, fill: Sequence[int]) -> Array:
    """Paints a box that slides in at the top and left, and is cut off elsewhere.

    Args:
        image: uint8 `[height, width, channels]`.
        center: `[2]`, the row and column in pixels.
        size: `[2]`; the box covers `floor(size) + 1` rows and columns.
        fill: Red, green and blue. A grey image gets their grey.
    """
    height, width, num_channels = image.shape
    first = jnp.maximum(center - size / 2, 0).astype(jnp.int32)
    last = first + size.astype(jnp.int32)
    rows, columns = jnp.ogrid[:height, :width]
    box = (rows >= first[0]) & (rows <= last[0])
    box &= (columns >= first[1]) & (columns <= last[1])
    paint = jnp.array(fill, jnp.uint8)
    if num_channels == 1:
        paint = _grey(paint).astype(jnp.uint8)
    return jnp.where(box[..., None], paint, image)


def _geometric(index: Array, image: Array, magnitude: Array) -> Array:
    height, width, _ = image.shape
    matrices = jnp.stack([matrix(height, width, magnitude) for matrix in GEOMETRIC])
    return warp(image, matrices[index])


def _fixed_point(value: Array) -> Array:
    return jnp.round(value * 2**_FRACTION_BITS).astype(jnp.int32)


def _grey(image: Array) -> Array:
    """Returns ITU-R 601 luma as int32 `[..., 1]`."""
    pixels = image.astype(jnp.int32)
    if image.shape[-1] == 1:
        return pixels
    red, green, blue = jnp.split(pixels, 3, axis=-1)
    return (19595 * red + 38470 * green + 7471 * blue + 2**15) >> 16


def _blend(base: Array, image: Array, factor: Array) -> Array:
    change = _fixed_point(factor) * (image.astype(jnp.int32) - base)
    return (base + (change >> _FRACTION_BITS)).astype(jnp.uint8)
