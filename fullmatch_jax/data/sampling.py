"""Makes each batch a pure function of the seed and the step.

Labeled and unlabeled images each form an endless sequence of shuffled passes. A
position in a sequence fixes both the image and how it is augmented, so any device or
host can make any part of any batch with no state.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from fullmatch_jax.augment import map_images
from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.methods.interface import Batch

# Two images take the same path through every round with a chance of 2^-32.
_SHUFFLE_ROUNDS = 32
# Each use of the seed folds in its place here. Only append, or stored runs change.
_PURPOSES = (
    "labeled order",
    "unlabeled order",
    "labeled",
    "weak",
    "strong",
    "second_strong",
    "labeled_strong",
)


class Pool(NamedTuple):
    """What batches are drawn from, apart from the pixels."""

    seed: Any  # An integer scalar.
    labels: Any  # [images], or -1.
    labeled_indices: Any  # [labeled images]
    unlabeled_indices: Any = None  # None is all of the images.


class Draw(NamedTuple):
    """Some images of one step, each field `[count]`."""

    positions: Array
    indices: Array
    labels: Array
    subset_indices: Array  # Where they stand in the set that they were drawn from.


class Views(Protocol):
    """Makes the views of one image, or of what stands for it."""

    def weak(self, key: Array, image: Array) -> Array: ...

    def strong(self, key: Array, image: Array) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Chooses and augments a step's images.

    Attributes:
        num_labeled: Labeled images per step, over all devices.
        num_unlabeled: Unlabeled images, likewise.
        views: The names of those to make, beside the labeled images' weak view.
        augmenter: Makes them.
        hides_labels: Whether the run keeps some labels from the model. If not,
            metrics get none, since learned labels say nothing of pseudo-labels.
    """

    num_labeled: int
    num_unlabeled: int
    views: tuple[str, ...]
    augmenter: Views
    hides_labels: bool = True

    def draw(
        self, pool: Pool, step: ArrayLike, shard: ArrayLike = 0, num_shards: int = 1
    ) -> tuple[Draw, Draw]:
        """Chooses one of `num_shards` equal parts of a step's two sets of images."""

        def choose(count: int, purpose: str, subset: Array | None) -> Draw:
            rows = count // num_shards
            start = jnp.uint32(step) * count + jnp.uint32(shard) * rows
            positions = start + jnp.arange(rows, dtype=jnp.uint32)
            size = len(pool.labels if subset is None else subset)
            places = shuffle(_key_for(pool.seed, purpose), positions, size)
            indices = places if subset is None else subset[places]
            return Draw(positions, indices, pool.labels[indices], places)

        return (
            choose(self.num_labeled, "labeled order", pool.labeled_indices),
            choose(self.num_unlabeled, "unlabeled order", pool.unlabeled_indices),
        )

    def augment(
        self, seed: ArrayLike, draws: tuple[Draw, Draw], images: tuple[Array, Array]
    ) -> Batch:
        """Makes a batch from `draw`'s result and the uint8 images that it chose."""

        def make(name: str) -> Array:
            which = 0 if name.startswith("labeled") else 1
            fold_in = jax.vmap(jax.random.fold_in, in_axes=(None, 0))
            keys = fold_in(_key_for(seed, name), draws[which].positions)
            view = self.augmenter.strong if "strong" in name else self.augmenter.weak
            return map_images(view, keys, images[which])

        labeled, unlabeled = draws
        return Batch(
            labeled=make("labeled"),
            labels=labeled.labels,
            views={name: make(name) for name in self.views},
            indices=unlabeled.subset_indices,
            hidden_labels=jnp.where(self.hides_labels, unlabeled.labels, UNLABELED),
            subset_indices=labeled.subset_indices,
        )


def shuffle(key: Array, positions: Array, size: int) -> Array:
    """Reads uint32 `positions` of a chain of random permutations of `range(size)`.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). It finds each
    element alone and in a fixed number of rounds, so no permutation is ever stored.
    """
    seed = _hash(_hash(positions // size) ^ jax.random.bits(key, dtype=jnp.uint32))

    def swap_or_not(index: Array, round_number: Array) -> tuple[Array, None]:
        round_seed = _hash(seed + round_number * jnp.uint32(0x9E3779B9))
        partner = (round_seed % size + size - index) % size
        # Both of a pair see the same coin, which makes the round a permutation.
        coin = _hash(_hash(round_seed) ^ jnp.maximum(index, partner)) & 1
        return jnp.where(coin, partner, index), None

    rounds = jnp.arange(_SHUFFLE_ROUNDS, dtype=jnp.uint32)
    indices, _ = lax.scan(swap_or_not, positions % size, rounds, unroll=4)
    return indices.astype(jnp.int32)


def _hash(x: Array) -> Array:
    """Mixes the bits of uint32 values, with MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _key_for(seed: ArrayLike, purpose: str) -> Array:
    return jax.random.fold_in(jax.random.key(seed), _PURPOSES.index(purpose))
