import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from fullmatch_jax.augment import POLICIES, Augmenter, map_images, operations


def affine(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def enhance(kind):
    return lambda image, x: kind(image).enhance(0.05 + 0.9 * x)


# Each takes an image and a level in [0, 1).
PILLOW = {
    "identity": lambda image, x: image,
    "autocontrast": lambda image, x: ImageOps.autocontrast(image),
    "equalize": lambda image, x: ImageOps.equalize(image),
    "brightness": enhance(ImageEnhance.Brightness),
    "color": enhance(ImageEnhance.Color),
    "contrast": enhance(ImageEnhance.Contrast),
    "sharpness": enhance(ImageEnhance.Sharpness),
    "posterize": lambda image, x: ImageOps.posterize(image, int(4 + 4 * x)),
    "solarize": lambda image, x: ImageOps.solarize(image, 256 * x),
    "rotate": lambda image, x: image.rotate(60 * x - 30),
    "shear_x": lambda image, x: affine(image, 1, 0.6 * x - 0.3, 0, 0, 1, 0),
    "shear_y": lambda image, x: affine(image, 1, 0, 0, 0.6 * x - 0.3, 1, 0),
    "translate_x": lambda image, x: affine(
        image, 1, 0, (0.6 * x - 0.3) * image.width, 0, 1, 0
    ),
    "translate_y": lambda image, x: affine(
        image, 1, 0, 0, 0, 1, (0.6 * x - 0.3) * image.height
    ),
}
GEOMETRIC = {operation.__name__ for operation in operations.GEOMETRIC}
apply_operation = jax.jit(operations.apply_operation)


def noise(shape, seed=0, low=0, high=255):
    return np.random.default_rng(seed).integers(
        low, high, shape, np.uint8, endpoint=True
    )


def to_pillow(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def views(view, image, count):
    keys = jax.random.split(jax.random.key(0), count)
    images = np.broadcast_to(image, (count, *image.shape))
    return np.asarray(jax.jit(functools.partial(map_images, view))(keys, images))


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 28, 1), (97, 224, 3), (2, 5, 3)])
@given(
    seed=st.integers(0, 1000),
    levels=st.lists(st.integers(0, 255), min_size=2, max_size=2).map(sorted),
)
def test_each_operation_matches_pillow(shape, seed, levels):
    assert sorted(operations.NAMES) == sorted(PILLOW)
    pixels = noise(shape, seed, *levels)
    level = np.random.default_rng(seed).random(dtype=np.float32)
    for index, name in enumerate(operations.NAMES):
        actual = np.asarray(apply_operation(pixels, index, level)).astype(int)
        expected = np.reshape(PILLOW[name](to_pillow(pixels), float(level)), shape)
        if name in GEOMETRIC:
            assert np.mean(actual != expected) < 0.002, name
        else:
            assert np.abs(actual - expected).max() <= 1, name


@pytest.mark.parametrize("channels", [1, 3])
@given(row=st.integers(4, 80), column=st.integers(4, 80), size=st.integers(0, 40))
def test_cutout_matches_pillow(channels, row, column, size):
    row, column, size = row / 4, column / 4, size / 4
    pixels = noise((20, 20, channels))
    expected = to_pillow(pixels).convert("RGB")
    left, top = int(max(0, column - size / 2)), int(max(0, row - size / 2))
    box = (left, top, left + size, top + size)
    ImageDraw.Draw(expected).rectangle(box, (125, 123, 114))
    expected = expected.convert(to_pillow(pixels).mode)
    actual = jax.jit(operations.cutout, static_argnums=3)(
        pixels, np.array([row, column]), np.array([size, size]), (125, 123, 114)
    )
    np.testing.assert_array_equal(actual, np.reshape(expected, pixels.shape))


@pytest.mark.parametrize(
    ("policy", "mode", "flip", "padding", "size"),
    [
        ("fullmatch", "constant", True, 1, (4, 5)),
        ("torchssl", "reflect", False, 5, (4, 5)),
        ("torchssl", "reflect", True, 1, (3, 3)),
    ],
)
def test_weak_views_are_exactly_the_padded_crops(policy, mode, flip, padding, size):
    pixels = noise((4, 5, 3), low=1)
    padded = np.pad(pixels, [(padding,) * 2] * 2 + [(0, 0)], mode)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (*size, 3))
    crops = list(windows.reshape(-1, *size, 3))
    crops += [crop[:, ::-1] for crop in crops if flip]
    made = views(Augmenter(POLICIES[policy], padding, flip, size).weak, pixels, 2000)
    assert {view.tobytes() for view in made} == {crop.tobytes() for crop in crops}


@pytest.mark.parametrize("name", POLICIES)
def test_strong_views_follow_the_policy(name):
    pixels, policy = noise((32, 32, 3), low=20, high=110), POLICIES[name]
    made = views(Augmenter(policy, padding=0, flip=False).strong, pixels, 2000)
    painted = (made == policy.cutout_fill).all(axis=-1)
    untouched = ((made == pixels).all(axis=-1) | painted).all(axis=(1, 2))
    areas = painted[untouched].sum(axis=(1, 2))
    if name == "fullmatch":
        # Each of two draws does nothing if it is skipped, or is the identity, or by
        # chance too weak to matter: about 0.57 of the time.
        assert 0.29 < untouched.mean() < 0.37
        assert (areas.min(), areas.max()) in {(64, 289), (72, 289), (81, 289)}
    elif name == "light":
        assert untouched.mean() < 0.05 and not painted.any()
    else:
        assert untouched.mean() < 0.02
        assert 60 < painted.sum(axis=(1, 2)).mean() < 100


@pytest.mark.parametrize("name", POLICIES)
def test_the_accelerators_form_gives_the_cpus_pixels(name):
    view = Augmenter(POLICIES[name]).strong
    images, keys = (
        noise((200, 20, 24, 3), high=200),
        jax.random.split(jax.random.key(1), 200),
    )
    np.testing.assert_array_equal(
        jax.jit(jax.vmap(view))(keys, images),
        jax.jit(functools.partial(map_images, view))(keys, images),
    )
