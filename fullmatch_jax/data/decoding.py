"""Turns an image file into upright 8-bit grey or RGB, by a run's own recipe."""

import contextlib
import io
import math
import re
import statistics
import threading
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin

from fullmatch_jax.errors import InputError, UnreadableImageError

Content = bytes | np.ndarray | Image.Image  # A file's bytes, or an image in memory.

DRAFT_FACTOR = 2
# Those of Pillow's that hold pictures. Among the others, EPS would run Ghostscript.
FORMATS = [
    *("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "AVIF", "HEIF"),
    *("PSD", "QOI", "ICO", "PCX", "SGI", "SUN", "DDS", "FITS", "DIB", "TGA"),
]
ENDINGS = re.compile(
    r"\.(a?png|avif|bmp|dds|dib|fits|gif|hei[cf]|hif|ico|j2[ck]|jfif|jp[2efx]|jpe?g|mpo"
    r"|p[bfgnp]m|pcx|psd|qoi|ras|sgi|tga|tiff?|webp)$",
    re.IGNORECASE,
)

# Of an image as it is decoded. A JPEG may have more, since it is decoded smaller.
_MAX_PIXELS = 178_000_000
_MAX_CONVERTED_PIXELS = 64_000_000  # Deep and transparent images need several copies.
_LARGE_PIXELS = 2**24
_one_large_image = threading.Lock()  # Several at once could fill the memory.
_one_jpeg_header = threading.Lock()  # Pillow's limit is the whole process's.
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_OUTLIERS = (
    0.001  # The fraction of an image's values, at either end, that may be clipped.
)
_NO_DATA = -9999  # Maps mark missing pixels with this, or with less.
_FAINT = 48  # The least difference in brightness at which a drawing shows well.

with contextlib.suppress(ModuleNotFoundError):
    import pillow_heif

    pillow_heif.register_heif_opener()


class PixelRecipe(NamedTuple):
    """The choices that turn a file into 8 bits.

    Attributes:
        low: In an image of more than 8 bits, the value that becomes black. An image
            takes its own range if this is None, or if the range would flatten it.
        high: The value that becomes white.
        background: The grey level behind a transparent image.
    """

    low: float | None = None
    high: float | None = None
    background: int = 255


TOP_8_BITS = PixelRecipe(0, 2**16)


class Survey(NamedTuple):
    """What one image asks of the recipe."""

    low: float | None = None
    high: float | None = None
    brightness: float | None = None  # Of what is drawn on transparency.


def open_image(
    content: Content, name: str, side: int, recipe: PixelRecipe
) -> Image.Image:
    """Opens an image as upright 8-bit grey or RGB, for a network of `side` pixels."""
    with _opened(content, name, side) as image:
        is_unsigned = image.mode != "F" and (image.mode, image.format) != ("I", "TIFF")
        if recipe == TOP_8_BITS and not is_unsigned:
            raise ValueError("the run has no range for signed or floating-point pixels")
        keeps_pillows = recipe == TOP_8_BITS and image.mode.startswith("RGB")
        values = None if keeps_pillows else _deep_values(image, content)
        orientation = _orientation(image)
        if values is not None:
            image = _to_8_bits(values, recipe)
        if image.has_transparency_data:
            image = image if image.mode == "RGBA" else image.convert("RGBA")
            backdrop = Image.new("RGBA", image.size, (recipe.background,) * 3)
            image = Image.alpha_composite(backdrop, image)
        image = image if image.mode in ("L", "RGB") else image.convert("RGB")
        return _upright(image, orientation)


def is_image(file: IO[bytes]) -> bool:
    """Says whether a file starts as an image does."""
    try:
        _identify(file)
    except Exception:  # Pillow's decoders raise many kinds.
        return False
    return True


def survey(content: Content, name: str) -> Survey | None:
    """Decodes a deep or transparent image. Gives None for one that needs no recipe."""
    with _opened(content, name, 1) as image:
        if (values := _deep_values(image, content)) is not None:
            return _survey_range(values)
        if image.has_transparency_data:
            grey, alpha = image.convert("RGBA").convert("LA").split()
            counts = np.array(grey.histogram(alpha.point(lambda x: 255 * (x > 16))))
            if 0 < counts.sum() < 0.995 * image.width * image.height:
                return Survey(brightness=float(np.average(range(256), weights=counts)))
            if alpha.getextrema() != (255, 255):
                return Survey()
    return None


def choose_recipe(surveys: Iterable[Survey | None]) -> PixelRecipe:
    """Finds the recipe under which all of some images keep their contrast."""
    lows, highs, drawings = (
        [x for x in values if x is not None]
        for values in zip(Survey(), *filter(None, surveys), strict=True)
    )
    visible = (x for x in (255, 0) if all(abs(x - y) >= _FAINT for y in drawings))
    recipe = PixelRecipe(background=next(visible, 128))
    if not lows:
        return recipe
    # One saturated frame, or a file of another kind, must not darken all the others.
    usual_low, usual_high = statistics.median_high(lows), statistics.median_low(highs)
    reach = 8 * statistics.median_low(
        b - a or math.inf for a, b in zip(lows, highs, strict=True)
    )
    low = min(x for x in lows if x >= usual_low - reach)
    high = max(x for x in highs if x <= usual_high + reach)
    # Data that fills much of some number of bits keeps that scale, and so its levels.
    full_scale = 2 ** math.ceil(math.log2(max(high, 1) + 1)) - 1
    if low >= high or (low >= 0 and high - low >= full_scale / 4):
        low, high = min(low, 0), full_scale
    return recipe._replace(low=low, high=high)


@contextlib.contextmanager
def _opened(content: Content, name: str, side: int) -> Iterator[Image.Image]:
    """Yields an image that is not decoded yet, and names it in any error."""
    if isinstance(content, np.ndarray):
        content = _from_array(content, name)
    try:
        if isinstance(content, Image.Image):
            yield content
            return
        if content.startswith(_JPEG_START) and not content.endswith(_JPEG_END):
            content = _with_end_marker(content, side)
        image = _draft(content, side)
        is_converted = image.has_transparency_data or _is_deep(image)
        limit = _MAX_CONVERTED_PIXELS if is_converted else _MAX_PIXELS
        if (count := image.width * image.height) > limit:
            raise ValueError(f"its {count:,} pixels exceed the limit of {limit:,}")
        with _one_large_image if count > _LARGE_PIXELS else contextlib.nullcontext():
            yield image
    except Exception as error:  # Pillow's decoders raise many kinds.
        reason = str(error)
        if isinstance(error, Image.UnidentifiedImageError):
            reason = "not an image in a known format"
            if "HEIF" not in Image.OPEN and content[4:8] == b"ftyp":  # type: ignore[index]
                reason = "HEIC needs this package's [heic] extra"
        raise UnreadableImageError(name, reason) from error


def _identify(file: IO[bytes]) -> Image.Image:
    """Reads an image's header."""
    is_jpeg = file.read(len(_JPEG_START)) == _JPEG_START
    file.seek(0)
    if is_jpeg:
        return _identify_jpeg(file)
    Image.init()
    # Photo editors write megabytes of XMP.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**26)
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


def _identify_jpeg(file: IO[bytes]) -> Image.Image:
    """Lifts Pillow's limit, which refuses a phone's 200 megapixels before the draft."""
    with _one_jpeg_header:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return JpegImagePlugin.JpegImageFile(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _draft(content: bytes, side: int) -> Image.Image:
    image = _identify(io.BytesIO(content))
    # A large JPEG decodes several times faster at a fraction of its size.
    image.draft(None, (DRAFT_FACTOR * side, DRAFT_FACTOR * side))
    return image


def _with_end_marker(jpeg: bytes, side: int) -> bytes:
    """Ends a JPEG, unless pixels are missing too: then what follows would matter."""
    ended, padded = jpeg + _JPEG_END, jpeg + b"U" * 64 + _JPEG_END
    if _draft(ended, side).tobytes() != _draft(padded, side).tobytes():
        raise ValueError("the file is cut off")
    return ended


def _orientation(image: Image.Image) -> int:
    """Decodes the image, and returns its EXIF orientation, or 1 if that is damaged."""
    image.load()
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's EXIF parser raises many kinds.
        return 1


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    # Pillow writes the rest of the EXIF block back, and fails if that is mistyped.
    bare = Image.frombytes(image.mode, image.size, image.tobytes())
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


def _is_deep(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None) or ()
    is_deep_color = any(
        re.match(r"(RGBA?|LA);16[BLN]", _raw_mode(tile))
        or (tile.codec_name, tile.args) == ("ppm", ("RGB", 2**16 - 1))
        for tile in tiles
    )
    return image.mode.startswith(("I", "F")) or is_deep_color


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _deep_values(image: Image.Image, content: Content) -> np.ndarray | None:
    """Returns the values of an image of more than 8 bits, or None for any other."""
    if not _is_deep(image):
        return None
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if not isinstance(content, bytes):
        return None
    again: Any = _identify(io.BytesIO(content))
    if image.format == "PPM":
        shape = (image.height, image.width, 3)
        values = np.frombuffer(content, ">u2", math.prod(shape), again.tile[0].offset)
        return values.reshape(shape)
    if _raw_mode(again.tile[0]) == "LA;16B":  # Its four bytes can pass for RGBA.
        again.tile = [tile._replace(args="RGBA") for tile in again.tile]
        return np.asarray(again).view(">u2")[..., [0, 0, 0, 1]]

    # Pillow keeps a 16-bit color's high byte. In the other order it keeps the low one.
    def swapped(tile: Any) -> Any:
        mode = _raw_mode(tile)
        mode = mode[:-1] + ("L" if mode.endswith("B") else "B")
        args = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        return tile._replace(args=args)

    again.tile = list(map(swapped, again.tile))
    return np.asarray(image, np.uint16) << 8 | np.asarray(again)


def _survey_range(values: np.ndarray) -> Survey:
    colors = values[..., :3] if values.ndim == 3 else values
    colors = colors[np.isfinite(colors) & (colors > _NO_DATA)]
    if not colors.size:
        raise ValueError("none of its pixels is a number")
    if colors.dtype.kind != "f" and colors.any() and not np.any(colors % np.int32(257)):
        return Survey(0, 2**16 - 1)  # It is 8 bits, widened to 16.
    low, high = np.quantile(colors, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    if low == high:  # The few other pixels are then the picture.
        low, high = colors.min(), colors.max()
    return Survey(float(low), float(high))


def _fits(image: Survey, recipe: PixelRecipe) -> bool:
    """Says whether the recipe's range leaves the image some contrast."""
    if (
        image.low is None
        or image.high is None
        or recipe.low is None
        or recipe.high is None
    ):
        return False
    own = image.high - image.low
    shown = min(image.high, recipe.high) - max(image.low, recipe.low)
    return own == 0 or shown >= max((recipe.high - recipe.low) / 256, own / 2)


def _to_8_bits(values: np.ndarray, recipe: PixelRecipe) -> Image.Image:
    low, high, _ = recipe
    if recipe != TOP_8_BITS and not _fits(own := _survey_range(values), recipe):
        low, high, _ = choose_recipe([own])
    assert low is not None and high is not None
    levels = np.nan_to_num(values.astype(np.float32), copy=False, nan=low)
    levels.clip(low, high, out=levels)
    levels -= low
    levels *= 256 / (high - low)
    pixels = levels.clip(0, 255, out=levels).astype(np.uint8)
    if pixels.shape[2:] == (4,):
        pixels[..., 3] = values[..., 3] >> 8
    return Image.fromarray(pixels)


def _from_array(pixels: np.ndarray, name: str) -> Image.Image:
    has_layout = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    if pixels.dtype != np.uint8 or not has_layout or not pixels.size:
        raise InputError(
            f"{name} must be uint8 [height, width] or [height, width, 1, 3 or 4], "
            f"not {pixels.dtype} {list(pixels.shape)}."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
