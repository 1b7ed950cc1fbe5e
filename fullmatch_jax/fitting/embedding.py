"""`embed`: the features from which `fit` learns, for a program of your own."""

import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath

from fullmatch_jax.config import Precision, as_config
from fullmatch_jax.data import photos
from fullmatch_jax.data.photos import collection
from fullmatch_jax.errors import InputError
from fullmatch_jax.experiment.network import Network, choose_precision
from fullmatch_jax.fitting import settings
from fullmatch_jax.runtime import devices


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """Some images' features. NumPy and scikit-learn take it as that array.

    Attributes:
        paths: Each readable image's absolute path, or its place among those given.
        features: `[len(paths), width]`, each row of length 1.
        skipped: Why each other image could not be read, by its path.
    """

    paths: list[str]
    features: np.ndarray
    skipped: dict[str, str]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.features, dtype, copy=copy)


def embed(
    images: photos.Images,
    backbone: str | None = None,
    *,
    image_size: int | None = None,
    precision: Precision | None = None,
) -> Embeddings:
    """Computes a pretrained backbone's rich features, in the cache that `fit` uses.

    Args:
        images: A file, a folder, or a sequence of paths, uint8 arrays or Pillow images.
        backbone: As `fit` takes it, and with the same default.
        image_size: The side at which it runs; by default as in `fit`.
        precision: Of its products; by default as in `fit`.
    """
    network = create_network(
        backbone, {"image_size": image_size, "precision": precision}
    )
    decoded, skipped = decode(list(photos.list_images(images, "images")), network)
    paths = list(map(decoded.name, range(len(decoded.digests))))
    return Embeddings(paths, encode(decoded, network), skipped)


def create_network(
    backbone: str | None,
    given: Mapping[str, Any],
    related: Sequence[epath.Path] = (),
) -> Network:
    """Returns the frozen backbone of `fit`, by settings and any `related` runs."""
    devices.use_every_core()
    overrides = {name: x for name, x in given.items() if x is not None}
    chosen, source = settings.first_settings("head", backbone, overrides, related)
    config = as_config(chosen, **overrides)
    return Network(config, 0, 3, source=source, precision=choose_precision(config))


def decode(
    listed: Sequence[photos.Photo], network: Network
) -> tuple[collection.CachedImages, dict[str, str]]:
    """Returns the photos that can be read, and by name why the others cannot."""
    with ThreadPoolExecutor(1) as thread:
        # `encode` needs the hash of the weights, which takes most of a second.
        thread.submit(getattr, network.source, "fingerprint")
        decoded, skipped = collection.decode(listed, network.config.image_size)
    if not decoded.digests:
        reason = f" {skipped[0]}" if skipped else ""
        raise InputError(f"There is no image that can be read.{reason}")
    return decoded, {x.name: x.reason for x in skipped}


def encode(images: collection.CachedImages, network: Network) -> np.ndarray:
    """Returns their `[images, width]` features."""
    encoder = network.encoder(devices.create_mesh())
    assert encoder
    return encoder.encode(images, range(len(images.digests)))[0]
