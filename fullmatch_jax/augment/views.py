"""The weak and strong views of one image, each a pure function of a key."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fullmatch_jax.augment import operations


class Policy(NamedTuple):
    """The choices in which published versions of FixMatch's augmentation differ."""

    num_operations: int
    probability: float  # That a drawn operation is applied.
    cutout_range: tuple[float, float]  # As fractions of the side; (0, 0) for none.
    cutout_fill: tuple[int, int, int]
    reflect: bool  # Pad the crop by reflection instead of with black.
    crop_first: bool  # Flip and crop before RandAugment instead of after.


POLICIES = {
    "fullmatch": Policy(2, 0.5, (0.5, 0.5), (127,) * 3, reflect=False, crop_first=True),
    "torchssl": Policy(3, 1, (0, 0.5), (125, 123, 114), reflect=True, crop_first=False),
}
# In a run of a few passes over the images, Cutout only slows learning.
POLICIES["light"] = POLICIES["torchssl"]._replace(num_operations=2, cutout_range=(0, 0))


@dataclasses.dataclass(frozen=True)
class Augmenter:
    """Makes views of uint8 `[height, width, channels]` images.

    Attributes:
        policy: One of `POLICIES`, or your own.
        padding: Pixels added on each side before the random crop.
        flip: Whether to mirror half of the images.
        size: The views' height and width; the image's own if None.
    """

    policy: Policy = POLICIES["fullmatch"]
    padding: int = 4
    flip: bool = True
    size: tuple[int, int] | None = None

    def weak(self, key: Array, image: Array) -> Array:
        """Flips and crops at random."""
        return self._flip_and_crop(jax.random.uniform(key, (3,)), image)

    def strong(self, key: Array, image: Array) -> Array:
        """Flips and crops at random, and applies RandAugment and Cutout."""
        # One draw serves all choices: the generator costs more than most operations.
        draws = jax.random.uniform(key, (2 + self.policy.num_operations, 3))
        if self.policy.crop_first:
            return self._distort(draws[1:], self._flip_and_crop(draws[0], image))
        return self._flip_and_crop(draws[0], self._distort(draws[1:], image))

    def _flip_and_crop(self, draws: Array, image: Array) -> Array:
        height, width, _ = image.shape
        size = self.size or (height, width)
        rows = self._window(draws[0], height, size[0])
        columns = self._window(draws[1], width, size[1])
        if self.flip:
            columns = jnp.where(draws[2] < 0.5, width - 1 - columns, columns)
        return operations.sample_pixels(image, rows[:, None], columns)

    def _window(self, draw: Array, length: int, size: int) -> Array:
        """Returns the `[size]` source coordinates of a crop along one axis."""
        num_offsets = length + 2 * self.padding - size + 1
        offset = (draw * num_offsets).astype(jnp.int32) - self.padding
        window = offset + jnp.arange(size)
        if self.policy.reflect:
            period = max(2 * (length - 1), 1)
            return jnp.minimum(window % period, -window % period)
        return window

    def _distort(self, draws: Array, image: Array) -> Array:
        def apply_one(image: Array, draw: Array) -> tuple[Array, None]:
            index = (draw[0] * len(operations.NAMES)).astype(jnp.int32)
            skip = draw[1] >= self.policy.probability
            index = jnp.where(skip, operations.NAMES.index("identity"), index)
            return operations.apply_operation(image, index, draw[2]), None

        image, _ = lax.scan(apply_one, image, draws[1:])
        sides = jnp.array(image.shape[:2], jnp.float32)
        smallest, largest = self.policy.cutout_range
        if not largest:
            return image
        size = (smallest + draws[0, 2] * (largest - smallest)) * sides
        center = 1 + draws[0, :2] * (sides - 1)
        return operations.cutout(image, center, size, self.policy.cutout_fill)


def resized_crop(key: Array, image: Array, side: int, low: Array, high: Array) -> Array:
    """Resizes a random part whose sides are `low` to `high` of the image's."""
    size_draw, place_draw = jax.random.uniform(key, (2, 2))
    fraction = low + size_draw * (high - low)
    resized = jax.image.scale_and_translate(
        image.astype(jnp.float32),
        (side, side, image.shape[2]),
        spatial_dims=(0, 1),
        scale=side / (fraction * jnp.array(image.shape[:2])),
        translation=-place_draw * (1 / fraction - 1) * side,
        method="linear",
    )
    return resized.round().clip(0, 255).astype(jnp.uint8)


def map_images(
    view: Callable[[Array, Array], Array], keys: Array, images: Array
) -> Array:
    """Applies a view to `[batch, height, width, channels]` images, a key for each.

    An accelerator is fastest running every operation on the whole batch and selecting;
    a CPU, taking one image at a time and running only the operations drawn for it.
    """
    return lax.platform_dependent(
        keys,
        images,
        cpu=lambda *inputs: lax.map(lambda pair: view(*pair), inputs),
        default=jax.vmap(view),
    )
