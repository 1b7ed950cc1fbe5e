"""A frozen backbone's features, which stand in for images so that a head trains fast.

Each training image becomes `[views, features]`: two weak views, then the strong ones.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from fullmatch_jax import augment
from fullmatch_jax.data.cache import Cache
from fullmatch_jax.data.dataset import Dataset, EncodedImages, Split, fingerprint
from fullmatch_jax.data.images import load_images
from fullmatch_jax.models.layers import unit_length
from fullmatch_jax.training import batches, devices
from fullmatch_jax.training.network import Network

Images = np.ndarray | EncodedImages

_RECIPE = 1  # Raise it when a view changes, so that no cache supplies the old one.
_NUM_WEAK = 2
_STRONG_SCALE = 7 / 12  # A strong view is smaller, and so costs a third as much.
_CROP_SIDES = (0.45, 0.8)
_NEIGHBORS, _NEIGHBORS_SHARE = 10, 0.6
_MOST_CANDIDATES = 20_000  # For neighbors, so that the search stays linear.
_STRANGER_SHARE = 0.3


class CachedViews:
    """Picks among an image's cached views, as an `Augmenter` would make them."""

    def weak(self, key: Array, views: Array) -> Array:
        return views[jax.random.randint(key, (), 0, min(_NUM_WEAK, len(views)))]

    def strong(self, key: Array, views: Array) -> Array:
        return views[jax.random.randint(key, (), _NUM_WEAK, len(views))]


@dataclasses.dataclass
class Encoder:
    """Computes features of unit length, or finds them in the cache on disk."""

    network: Network
    mesh: Mesh

    def __post_init__(self) -> None:
        model = self.network.whole(self.mesh).clone(fixed_length=False)
        apply: Any = functools.partial(model.apply, method="features")
        self._encode = batches.batched(lambda *x: unit_length(apply(*x)), self.mesh)
        self._distort = batches.batched(self._strong_views, self.mesh)

    def encode_dataset(self, dataset: Dataset, with_unlabeled: bool) -> Dataset:
        """Replaces the images by features. The labels alone get only the plain view."""
        config, train = self.network.config, dataset.train
        rows = range(len(train.labels))
        plain = self.encode(train.images, rows)
        views = plain[:, None]
        if with_unlabeled:
            blends = min(config.cached_views, 2)
            count = _NUM_WEAK + blends * config.cached_views
            views = np.repeat(views, count, axis=1)
            views[:, 1] = _with_neighbors(plain, len(dataset.class_names))
            places = iter(range(_NUM_WEAK, count))
            for view in range(1, config.cached_views + 1):
                strong = self.encode(train.images, rows, view)
                # A part of a random other image asks for a margin around this one.
                generator = np.random.default_rng([config.seed, view])
                for place in itertools.islice(places, blends):
                    stranger = strong[generator.permutation(len(strong))]
                    views[:, place] = strong + _STRANGER_SHARE * (stranger - strong)
        return dataset._replace(
            train=train._replace(images=views),
            held_out=self.encode_held_out(dataset.held_out),
        )

    def encode_held_out(self, splits: dict[str, Split]) -> dict[str, Split]:
        """Replaces each image by the features of its plain view."""
        return {
            name: x._replace(images=self.encode(x.images, range(len(x.labels))))
            for name, x in splits.items()
        }

    def encode(self, images: Images, rows: Sequence[int], view: int = 0) -> np.ndarray:
        """Returns `[len(rows), features]` for the plain view, 0, or a strong one."""
        source, shape = self.network.source, self.network.image_shape
        assert source
        side = self._strong_side if view else shape[0]
        size = batches.batch_size(self.network, self.mesh, side)
        policy = view and (self.network.config.augmentation, self.network.config.flip)
        recipe = repr((_RECIPE, source.fingerprint, shape, view, policy)).encode()
        features, variables = np.empty((len(rows), source.width), np.float32), None
        name = f"Features, strong view {view}" if view else "Features"
        bar = tqdm.tqdm(desc=name, total=len(rows), unit="image", delay=2)
        with contextlib.closing(Cache()) as cache, bar:
            contents = [_hash(images, row) for row in rows]
            keys = [hashlib.sha256(recipe + x).hexdigest() for x in contents]
            missing = []
            for i, key in enumerate(keys):
                if (stored := cache.get(key)) is None:
                    missing.append(i)
                else:
                    features[i] = np.frombuffer(stored, np.float32)
            bar.update(len(rows) - len(missing))
            for chunk in batches.chunks(missing, 8 * size):
                variables = variables or devices.replicate(
                    self.network.pretrained_variables(side), self.mesh
                )
                pixels = load_images(images, [rows[i] for i in chunk], shape)
                if view:  # An image's views depend on its content alone.
                    seeds = [int.from_bytes(contents[i][:4]) for i in chunk]
                    pixels = self.distort(view, seeds, pixels)
                features[chunk] = self._encode(variables, pixels, size=size)
                cache.put({keys[i]: features[i].tobytes() for i in chunk})
                bar.update(len(chunk))
        return features

    def distort(self, view: int, seeds: ArrayLike, pixels: np.ndarray) -> np.ndarray:
        """Makes a strong view, numbered from 1, of each image."""
        size = batches.batch_size(self.network, self.mesh, self._strong_side)
        return self._distort(view, np.asarray(seeds, np.uint32), pixels, size=size)

    @property
    def _strong_side(self) -> int:
        assert self.network.source
        stride, side = self.network.source.stride, self.network.config.image_size
        return stride * max(round(_STRONG_SCALE * side / stride), 1)

    def _strong_views(self, view: Array, seeds: Array, images: Array) -> Array:
        """Odd views are RandAugment on the whole image, and even ones a small crop."""
        config, side = self.network.config, self._strong_side
        policy = augment.POLICIES[config.augmentation]
        distort = augment.Augmenter(policy, side // 8, config.flip).strong
        mirror = augment.Augmenter(policy, 0, config.flip).weak

        def make(seed: Array, image: Array) -> Array:
            key, crop_key = jax.random.split(
                jax.random.fold_in(jax.random.key(seed), view)
            )
            least, most = jnp.where(view % 2, jnp.ones(2), jnp.array(_CROP_SIDES))
            image = augment.resized_crop(crop_key, image, side, least, most)
            return jax.lax.cond(view % 2, distort, mirror, key, image)

        make_all = functools.partial(augment.map_images, make)
        return devices.on_each_share(make_all, self.mesh)(seeds, images)


def _hash(images: Images, row: int) -> bytes:
    if isinstance(images, np.ndarray):
        return bytes.fromhex(fingerprint(images[row]))
    return hashlib.sha256(images.read(row)).digest()


def _with_neighbors(features: np.ndarray, num_classes: int) -> np.ndarray:
    """Moves each image toward its nearest neighbors, which are mostly of its class."""
    candidates = features[:: 1 + len(features) // _MOST_CANDIDATES]
    # In a small pool, a class has too few images for many neighbors.
    count = min(max(len(candidates) // (10 * num_classes), 1), _NEIGHBORS)
    moved = (1 - _NEIGHBORS_SHARE) * features
    for start in range(0, len(features), 512):
        distances = -features[start : start + 512] @ candidates.T
        nearest = np.argpartition(distances, count - 1)[:, :count]
        moved[start : start + 512] += _NEIGHBORS_SHARE * candidates[nearest].mean(
            axis=1
        )
    return moved
