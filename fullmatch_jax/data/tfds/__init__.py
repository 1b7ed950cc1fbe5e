"""Datasets that TensorFlow Datasets has prepared, read by index."""

from fullmatch_jax.data.tfds.loading import load_tfds

__all__ = ["load_tfds"]
