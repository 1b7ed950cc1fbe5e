"""Turns a split's images into uint8 arrays of one size."""

import hashlib
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from fullmatch_jax.data.dataset import EncodedImages, fingerprint
from fullmatch_jax.data.decoding import TOP_8_BITS, open_image
from fullmatch_jax.runtime import hardware

Shape = tuple[int, ...]  # An image's is its height, width and channels.

_TASK_IMAGES = 16


def load_images(
    images: np.ndarray | EncodedImages,
    rows: Sequence[int],
    shape: Shape,
    num_threads: int | None = None,
) -> np.ndarray:
    """Returns some images as `[len(rows), *shape]`, by default on every core."""
    if isinstance(images, np.ndarray) and images.shape[1:] == shape:
        if isinstance(rows, range):
            return images[rows.start : rows.stop]  # A slice makes no copy.
        return images[rows, ...]  # Alone, a tuple would index several axes.
    pixels = np.empty((len(rows), *shape), np.uint8)

    def fill(start: int) -> None:
        for i, index in enumerate(rows[start : start + _TASK_IMAGES], start):
            pixels[i] = load_image(images, index, shape)

    with ThreadPoolExecutor(num_threads or hardware.num_cores()) as pool:
        list(pool.map(fill, range(0, len(rows), _TASK_IMAGES)))
    return pixels


def load_image(
    images: np.ndarray | EncodedImages, index: int, shape: Shape
) -> np.ndarray:
    """Returns one image, upright and squashed to `shape`."""
    if isinstance(images, np.ndarray):
        return to_pixels(open_image(images[index], "", 0, TOP_8_BITS), shape)
    recipe = getattr(images, "recipe", TOP_8_BITS)  # Only a folder chooses its own.
    image = open_image(images.read(index), images.name(index), max(shape[:2]), recipe)
    return to_pixels(image, shape)


def to_pixels(image: Image.Image, shape: Shape) -> np.ndarray:
    """Squashes an opened image to uint8 `shape`."""
    image = squash(image, *shape[:2]).convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(image).reshape(shape)


def thumbnail(image: Image.Image, side: int) -> bytes:
    """Returns a PPM file of at most `side` squared pixels."""
    if image.width * image.height > side**2:  # A small one is enlarged when it is used.
        image = squash(image, side, side)
    content = io.BytesIO()
    image.convert("RGB").save(content, "PPM")
    return content.getvalue()


def digest(content: bytes) -> str:
    """Returns a hash. Two images count as the same if their thumbnails' are equal."""
    return hashlib.sha256(content).hexdigest()[:32]


def content_digest(images: np.ndarray | EncodedImages, index: int) -> str:
    """Returns a hash of one image. `fit`'s photos know theirs without being read."""
    if isinstance(images, np.ndarray):
        return fingerprint(images[index])
    known = getattr(images, "digests", None)
    return known[index] if known else digest(images.read(index))


def squash(image: Image.Image, height: int, width: int) -> Image.Image:
    """Resizes the whole image, whatever that does to its proportions."""
    return image.resize((width, height), Image.Resampling.BILINEAR)
