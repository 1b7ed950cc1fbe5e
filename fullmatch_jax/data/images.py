"""Turns a split's images into uint8 arrays of one size."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tqdm
from PIL import Image, ImageOps

from fullmatch_jax import hardware
from fullmatch_jax.data.dataset import EncodedImages
from fullmatch_jax.errors import InputError

Shape = tuple[int, int, int]  # Height, width, channels.

_TASK_IMAGES = 16


def load_images(
    images: np.ndarray | EncodedImages, rows: range, shape: Shape
) -> np.ndarray:
    """Returns consecutive images as `[len(rows), *shape]`, decoding on every core."""
    if isinstance(images, np.ndarray) and images.shape[1:] == shape:
        return images[rows.start : rows.stop]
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
    height, width, num_channels = shape
    if isinstance(images, np.ndarray):
        pixels = images[index]
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    else:
        content = images.read(index)
        try:
            image = _decode(content, max(height, width))
        except Exception as error:  # Pillow's decoders raise many kinds.
            unknown = isinstance(error, Image.UnidentifiedImageError)
            reason = "not an image in a known format" if unknown else error
            raise InputError(
                f"Cannot decode {images.name(index)}: {reason}."
            ) from error
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image.convert("L" if num_channels == 1 else "RGB")).reshape(shape)


def _decode(content: bytes, least_side: int) -> Image.Image:
    """Decodes to 8-bit grey or RGB."""
    image: Image.Image = Image.open(io.BytesIO(content))
    # A large JPEG decodes several times faster at a fraction of its size.
    image.draft(None, (2 * least_side, 2 * least_side))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("signed, 32-bit and floating-point pixels have no fixed range")
    if image.mode.startswith("I"):  # Converting 16 bits directly would clip to white.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
