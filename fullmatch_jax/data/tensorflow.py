"""Imports TensorFlow and TFDS, which are optional and slow to load."""

import importlib
from types import ModuleType

from fullmatch_jax.errors import InputError


def import_tensorflow(purpose: str) -> ModuleType:
    """Returns TensorFlow, kept off the GPU, whose memory it would take from JAX."""
    tf = import_optional("tensorflow", purpose)
    if tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")
    return tf


def import_optional(name: str, purpose: str) -> ModuleType:
    """Imports a module of the package's `tfds` extra, or says how to get it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}. Install the package with its [tfds] extra."
        ) from error
