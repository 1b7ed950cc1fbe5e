"""Turns a split's images into uint8 arrays of one size."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import tqdm
from PIL import Image, ImageOps

from fullmatch_jax import hardware
from fullmatch_jax.data.dataset import EncodedImages
from fullmatch_jax.errors import InputError, UnreadableImageError

Shape = tuple[int, ...]  # An image's is its height, width and channels.
Content = bytes | np.ndarray | Image.Image  # A file's bytes, or an image in memory.

DRAFT_FACTOR = 2
_TASK_IMAGES = 16

pillow_heif.register_heif_opener()


def load_images(
    images: np.ndarray | EncodedImages, rows: Sequence[int], shape: Shape
) -> np.ndarray:
    """Returns some images as `[len(rows), *shape]`, decoding on every core."""
    if isinstance(images, np.ndarray) and images.shape[1:] == shape:
        # A slice makes no copy.
        return (
            images[rows.start : rows.stop] if isinstance(rows, range) else images[rows]
        )
    pixels = np.empty((len(rows), *shape), np.uint8)

    def fill(start: int) -> None:
        for i, index in enumerate(rows[start : start + _TASK_IMAGES], start):
            pixels[i] = load_image(images, index, shape)

    with ThreadPoolExecutor(hardware.num_cores()) as pool:
        list(pool.map(fill, range(0, len(rows), _TASK_IMAGES)))
    return pixels


def check_images(images: np.ndarray | EncodedImages, rows: range) -> None:
    """Decodes images only to find one that cannot be decoded."""
    for start in tqdm.trange(0, len(rows), 1024, desc="Checking images", delay=2):
        load_images(images, rows[start : start + 1024], (1, 1, 1))


def load_image(
    images: np.ndarray | EncodedImages, index: int, shape: Shape
) -> np.ndarray:
    """Returns one image, upright and squashed to `shape`."""
    if isinstance(images, np.ndarray):
        return to_pixels(open_image(images[index], "", 0), shape)
    return to_pixels(
        open_image(images.read(index), images.name(index), max(shape[:2])), shape
    )


def to_pixels(image: Image.Image, shape: Shape) -> np.ndarray:
    """Squashes an opened image to uint8 `shape`."""
    image = squash(image, *shape[:2]).convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(image).reshape(shape)


def squash(image: Image.Image, height: int, width: int) -> Image.Image:
    """Resizes the whole image, whatever that does to its proportions."""
    return image.resize((width, height), Image.Resampling.BILINEAR)


def open_image(content: Content, name: str, side: int) -> Image.Image:
    """Opens an image as upright 8-bit grey or RGB, for a network of `side` pixels."""
    if isinstance(content, np.ndarray):
        content = _from_array(content, name)
    try:
        if isinstance(content, Image.Image):
            return _to_8_bits(ImageOps.exif_transpose(content))
        image = Image.open(io.BytesIO(content))
        # A large JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (DRAFT_FACTOR * side, DRAFT_FACTOR * side))
        ImageOps.exif_transpose(image, in_place=True)
        return _to_8_bits(image)
    except Exception as error:  # Pillow's decoders raise many kinds.
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "not an image in a known format" if unknown else str(error)
        raise UnreadableImageError(name, reason) from error


def _from_array(pixels: np.ndarray, name: str) -> Image.Image:
    has_layout = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    if pixels.dtype != np.uint8 or not has_layout or not pixels.size:
        raise InputError(
            f"{name} must be uint8 [height, width] or [height, width, 1, 3 or 4], "
            f"not {pixels.dtype} {list(pixels.shape)}."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _to_8_bits(image: Image.Image) -> Image.Image:
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("signed, 32-bit and floating-point pixels have no fixed range")
    if image.mode.startswith("I"):  # Converting 16 bits directly would clip to white.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
