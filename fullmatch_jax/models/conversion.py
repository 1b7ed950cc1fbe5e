"""Reshapes PyTorch's tensors into Flax's variables."""

import math

import numpy as np

from fullmatch_jax.errors import InputError
from fullmatch_jax.models.family import Tensors


def convert_layer(tensors: Tensors, name: str) -> dict[str, np.ndarray]:
    """Converts a norm, or a dense or convolutional layer."""
    weight = tensors[f"{name}.weight"]
    layer = {"scale": weight}
    if weight.ndim > 1:  # PyTorch puts the output and input axes first.
        layer = {"kernel": np.ascontiguousarray(np.moveaxis(weight, (0, 1), (-1, -2)))}
    if f"{name}.bias" in tensors:
        layer["bias"] = tensors[f"{name}.bias"]
    return layer


def convert_patches(tensors: Tensors, name: str) -> dict[str, np.ndarray]:
    """Converts the convolution that embeds patches to a dense layer."""
    layer = convert_layer(tensors, name)
    return layer | {"kernel": layer["kernel"].reshape(-1, len(layer["bias"]))}


def resize_positions(positions: np.ndarray, image_size: int, patch: int) -> np.ndarray:
    """Resizes a square grid of `[patches, width]` embeddings, as PyTorch does.

    JAX's and Pillow's bicubic kernels have another shape than PyTorch's.
    """
    if image_size < patch:
        raise InputError(f"image_size must be at least a patch, {patch} pixels.")
    old, side = math.isqrt(len(positions)), image_size // patch
    centers = (np.arange(side)[:, None] + 0.5) * old / side - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    x = np.abs(taps - centers)
    # Keys's cubic with a = -0.75.
    weights = np.where(
        x <= 1, (1.25 * x - 2.25) * x**2 + 1, -0.75 * (x - 1) * (x - 2) ** 2
    )
    matrix = np.einsum("it,itj->ij", weights, np.eye(old)[taps.clip(0, old - 1)])
    grid = positions.reshape(old, old, -1)
    grid = np.einsum("ia,jb,abc->ijc", matrix, matrix, grid, optimize=True)
    return grid.reshape(side**2, -1).astype(np.float32)
