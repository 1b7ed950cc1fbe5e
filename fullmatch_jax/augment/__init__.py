"""Weak and strong views of uint8 images, in JAX."""

from fullmatch_jax.augment.views import (
    POLICIES,
    Augmenter,
    Policy,
    map_images,
    resized_crop,
)

__all__ = ["POLICIES", "Augmenter", "Policy", "map_images", "resized_crop"]
