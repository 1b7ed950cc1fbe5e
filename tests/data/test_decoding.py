"""Image files as cameras, scanners and editors really write them."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from fullmatch_jax.data import decoding
from fullmatch_jax.errors import UnreadableImageError

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def encode(pixels, form, **options):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, form, **options)
    return content.getvalue()


def decode(content, *others, side=64):
    """Decodes by the recipe that the image and any others choose together."""
    surveys = [decoding.survey(x, "x") for x in (content, *others)]
    recipe = decoding.choose_recipe(surveys)
    return np.asarray(decoding.open_image(content, "x", side, recipe))


def png(width, height, bits, kind, rows=b""):
    def chunk(body):
        return (
            struct.pack(">I", len(body) - 4)
            + body
            + struct.pack(">I", zlib.crc32(body))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, kind, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@given(st.integers(8, 16), st.sampled_from(["PNG", "TIFF"]))
def test_any_number_of_bits_has_full_contrast(bits, form):
    content = encode(RAMP.astype(np.uint16) << bits - 8, form)
    np.testing.assert_array_equal(decode(content), RAMP)
    alone = decoding.open_image(content, "x", 16, decoding.PixelRecipe())
    np.testing.assert_array_equal(alone, RAMP)


@pytest.mark.parametrize(
    "values",
    [np.float32(RAMP / 255), np.int32(RAMP) * 8 - 1000, np.uint16(RAMP) + 30_000],
)
def test_float_signed_and_offset_values_have_full_contrast(values):
    np.testing.assert_array_equal(decode(encode(values, "TIFF")), RAMP)


def deep_files(values):
    """Returns 16-bit files of which Pillow keeps only 8, and their channels."""
    values = values.astype(">u2")
    with_alpha = np.dstack([values[..., 0], np.full((64, 64), 65535)]).astype(">u2")
    color, grey = (
        png(64, 64, 16, kind, b"".join(b"\0" + row.tobytes() for row in rows))
        for kind, rows in ((2, values), (4, with_alpha))
    )
    portable = b"P6 64 64 65535\n" + values.tobytes()
    return [(color, [0, 1, 2]), (grey, [0, 0, 0]), (portable, [0, 1, 2])]


@pytest.mark.parametrize(
    ("content", "channels"),
    deep_files(NOISE.astype(np.uint16) << 4),
    ids=["color PNG", "PNG with alpha", "color PPM"],
)
def test_twelve_bits_in_several_channels_have_full_contrast(content, channels):
    np.testing.assert_array_equal(decode(content), NOISE[..., channels])
    earlier = decoding.open_image(content, "x", 64, decoding.TOP_8_BITS)
    pillows = Image.open(io.BytesIO(content)).convert("RGB")
    np.testing.assert_array_equal(earlier, pillows)


def test_a_dark_image_stays_darker_than_the_others():
    dark, bright = (encode(np.uint16(RAMP) * gain, "PNG") for gain in (4, 16))
    np.testing.assert_array_equal(decode(dark, bright), RAMP // 4)


@pytest.mark.parametrize(
    "odd",
    [np.full((8, 8), 65535, np.uint16), np.uint16(RAMP) * 257, np.float32(RAMP / 255)],
)
def test_one_odd_file_flattens_neither_itself_nor_the_others(odd):
    usual, odd = encode(np.uint16(RAMP) * 16, "PNG"), encode(odd, "TIFF")
    np.testing.assert_array_equal(decode(usual, usual, odd), RAMP)
    np.testing.assert_array_equal(decode(odd, usual, usual), decode(odd))


def test_missing_pixels_are_no_part_of_the_range():
    values = np.where(RAMP > 0, np.float32(RAMP / 255), np.float32(-3.4e38))
    np.testing.assert_array_equal(decode(encode(values, "TIFF")), RAMP)


def test_earlier_formats_keep_the_top_eight_bits():
    values = np.random.default_rng(0).integers(0, 2**16, (64, 64), np.uint16)
    found = decoding.open_image(encode(values, "PNG"), "x", 64, decoding.TOP_8_BITS)
    np.testing.assert_array_equal(found, values >> 8)
    with pytest.raises(UnreadableImageError, match="no range"):
        decoding.open_image(
            encode(np.float32(values), "TIFF"), "x", 64, decoding.TOP_8_BITS
        )


@pytest.mark.parametrize(
    ("inks", "background"), [([0], 255), ([255], 0), ([0, 255], 128)]
)
def test_drawings_on_transparency_stay_visible(inks, background):
    alpha = 255 * np.eye(8, dtype=np.uint8)
    files = [encode(np.dstack([np.full_like(alpha, x), alpha]), "PNG") for x in inks]
    expected = np.where(alpha, inks[0], background)
    np.testing.assert_array_equal(decode(*files)[..., 0], expected)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_but_not_its_pixels(progressive):
    whole = encode(NOISE, "JPEG", progressive=progressive)
    for content in (whole[:-2], whole + b"a video"):
        np.testing.assert_array_equal(decode(content), Image.open(io.BytesIO(whole)))
    with pytest.raises(UnreadableImageError, match="cut off"):
        decode(whole[: len(whole) // 2])


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_a_damaged_exif_block_costs_no_image(form):
    clean = decode(encode(NOISE, form))
    np.testing.assert_array_equal(
        decode(encode(NOISE, form, exif=b"Exif\0\0" + bytes(40))), clean
    )
    # The orientation is 6, and the resolution is text where a fraction belongs.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x112, 3, 1, 6, 0x11A, 2, 3, b"72", 0)
    mistyped = encode(NOISE, form, exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    np.testing.assert_array_equal(decode(mistyped), np.rot90(clean, -1))


def test_a_png_may_hold_megabytes_of_text():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    np.testing.assert_array_equal(decode(encode(NOISE, "PNG", pnginfo=info)), NOISE)


def test_a_jpeg_of_200_megapixels_is_read():
    content = encode(np.full((12_240, 16_320), 77, np.uint8), "JPEG")
    limit = Image.MAX_IMAGE_PIXELS
    assert np.all(decode(content) == 77)
    assert limit and limit == Image.MAX_IMAGE_PIXELS


def test_a_huge_transparent_image_is_refused_by_its_header():
    with pytest.raises(UnreadableImageError, match="exceed the limit"):
        decode(png(13_370, 13_370, 8, 6))


def test_postscript_is_not_even_opened():
    with pytest.raises(UnreadableImageError, match="not an image in a known format"):
        decode(encode(NOISE, "EPS"))
