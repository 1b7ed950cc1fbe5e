"""A few grey pixels of each image, which resizing or a shift hardly changes."""

import contextlib

import numpy as np

from fullmatch_jax.data.cache import Cache
from fullmatch_jax.data.images import content_digest, load_images
from fullmatch_jax.features.encoder import Images
from fullmatch_jax.features.geometry import unit_length

_SHAPE = (16, 16, 1)


def sketch(images: Images, count: int) -> np.ndarray:
    """Returns `[count, pixels]`, whose products are the images' correlations."""
    keys = [f"{_SHAPE} {content_digest(images, row)}" for row in range(count)]
    with contextlib.closing(Cache()) as cache:
        known = {key: x for key in keys if (x := cache.get(key))}
        missing = [row for row, key in enumerate(keys) if key not in known]
        loaded = zip(missing, load_images(images, missing, _SHAPE), strict=True)
        cache.put(new := {keys[row]: x.tobytes() for row, x in loaded})
    known |= new
    levels = np.frombuffer(b"".join(known[key] for key in keys), np.uint8)
    pixels = levels.reshape(count, -1).astype(np.float32)
    return unit_length(pixels - pixels.mean(axis=1, keepdims=True))
