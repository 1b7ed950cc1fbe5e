"""Computes a frozen backbone's features for each view of an image, and caches them."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from fullmatch_jax import augment, progress
from fullmatch_jax.data.cache import Cache
from fullmatch_jax.data.dataset import EncodedImages, Split
from fullmatch_jax.data.images import Shape, content_digest, load_images
from fullmatch_jax.models.classifier import round_kernels
from fullmatch_jax.models.layers import unit_length
from fullmatch_jax.models.pretrained import Pretrained
from fullmatch_jax.runtime import batches, devices

Images = np.ndarray | EncodedImages

PLAIN = 0  # The view that is the image itself. Strong views count from 1.
_VERSION = 1  # Raise it when a view changes, so that no cache supplies the old one.
_STRONG_SCALE = 7 / 12  # A strong view is smaller, and so costs a third as much.
_CROP_SIDES = (0.45, 0.8)
_BATCHES_PER_CHUNK = 8


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Maps images to features of unit length.

    Attributes:
        model: A `Classifier` around the backbone.
        source: The backbone's weights.
        shape: Of the plain view.
        width: The number of features.
        policy: The name of the strong views' RandAugment policy.
        flip: Whether strong views are flipped at random.
        mesh: The devices to run on.
        precision: In which the model computes.
    """

    model: nn.Module
    source: Pretrained
    shape: Shape
    width: int
    policy: str
    flip: bool
    mesh: Mesh
    precision: str

    def encode(
        self, images: Images, rows: Sequence[int], views: Sequence[int] = (PLAIN,)
    ) -> np.ndarray:
        """Returns `[len(views), len(rows), features]`, from the cache where it can."""
        digests = [content_digest(images, row) for row in rows]
        keys = [[prefix + x for x in digests] for prefix in map(self._key, views)]
        features = np.empty((len(views), len(rows), self.width), np.float32)
        is_missing = np.ones(features.shape[:2], bool)
        variables = functools.cache(self._variables)
        with contextlib.closing(Cache()) as cache:
            for view, i in np.ndindex(is_missing.shape):
                if stored := cache.get(keys[view][i]):
                    features[view, i] = np.frombuffer(stored, np.float32)
                    is_missing[view, i] = False
            missing = np.flatnonzero(is_missing.any(axis=0))
            shown = progress.Bar("Features", missing)
            size = _BATCHES_PER_CHUNK * max(map(self._batch_size, views))
            for chunk in map(np.array, itertools.batched(shown, size)):
                pixels = load_images(images, [rows[i] for i in chunk], self.shape)
                # An image's strong views depend on its content alone.
                seeds = np.array([int(digests[i][:8], 16) for i in chunk])
                for place, view in enumerate(views):
                    if (needed := is_missing[place, chunk]).any():
                        inputs = self.make_view(view, seeds[needed], pixels[needed])
                        features[place, new := chunk[needed]] = self._apply(
                            variables(self._side(view)),
                            inputs,
                            size=self._batch_size(view),
                        )
                        cache.put(
                            {keys[place][i]: features[place, i].tobytes() for i in new}
                        )
        return features

    def encode_splits(self, splits: dict[str, Split]) -> dict[str, Split]:
        """Replaces each image by the features of its plain view."""
        return {
            name: x._replace(images=self.encode(x.images, range(len(x.labels)))[0])
            for name, x in splits.items()
        }

    def make_view(self, view: int, seeds: ArrayLike, pixels: np.ndarray) -> np.ndarray:
        """Returns one view of uint8 `[count, *shape]` images, given a seed for each."""
        if view == PLAIN:
            return pixels
        seeds = np.asarray(seeds, np.uint32)
        return self._augment(view, seeds, pixels, size=self._batch_size(view))

    def _key(self, view: int) -> str:
        """Returns what the cache keys of a view's features start with."""
        augmentation = None if view == PLAIN else (self.policy, self.flip)
        backbone = self.source.fingerprint, self.precision, self.width
        recipe = (_VERSION, backbone, self.shape, view, augmentation)
        return hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]

    def _side(self, view: int) -> int:
        side, stride = self.shape[0], self.source.architecture.stride
        if view == PLAIN:
            return side
        return stride * max(round(_STRONG_SCALE * side / stride), 1)

    def _batch_size(self, view: int) -> int:
        cpu_pixels = self.source.architecture.cpu_batch_pixels.get(self.precision)
        return batches.batch_size(self.mesh, self._side(view), cpu_pixels)

    def _variables(self, side: int) -> Any:
        variables = round_kernels(self.source.load_variables(side), self.precision)
        return devices.replicate(variables, self.mesh)

    @functools.cached_property
    def _apply(self) -> Callable[..., np.ndarray]:
        apply: Any = functools.partial(self.model.apply, method="features")
        return batches.batched(lambda *x: unit_length(apply(*x)), self.mesh)

    @functools.cached_property
    def _augment(self) -> Callable[..., np.ndarray]:
        return batches.batched(self._strong_views, self.mesh)

    def _strong_views(self, view: Array, seeds: Array, images: Array) -> Array:
        """Odd views are RandAugment on the whole image, and even ones a small crop."""
        side, policy = self._side(1), augment.POLICIES[self.policy]
        randaugment = augment.Augmenter(policy, side // 8, self.flip).strong
        flip = augment.Augmenter(policy, 0, self.flip).weak

        def make(seed: Array, image: Array) -> Array:
            key, crop_key = jax.random.split(
                jax.random.fold_in(jax.random.key(seed), view)
            )
            low, high = jnp.where(view % 2, jnp.ones(2), jnp.array(_CROP_SIDES))
            image = augment.resized_crop(crop_key, image, side, low, high)
            return jax.lax.cond(view % 2, randaugment, flip, key, image)

        make_all = functools.partial(augment.map_images, make)
        return devices.on_each_shard(make_all, self.mesh)(seeds, images)
