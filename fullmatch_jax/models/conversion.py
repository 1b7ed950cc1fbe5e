"""Reshapes PyTorch's tensors into Flax's variables."""

import math

import numpy as np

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


def resize_positions(positions: np.ndarray, side: int) -> np.ndarray:
    """Resizes the square grid that follows the class token's row, as PyTorch does.

    JAX's and Pillow's bicubic kernels have another shape than PyTorch's.
    """
    old = math.isqrt(len(positions) - 1)
    centers = (np.arange(side)[:, None] + 0.5) * old / side - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    x = np.abs(taps - centers)
    # Keys's cubic with a = -0.75.
    weights = np.where(
        x <= 1, (1.25 * x - 2.25) * x**2 + 1, -0.75 * (x - 1) * (x - 2) ** 2
    )
    matrix = np.einsum("it,itj->ij", weights, np.eye(old)[taps.clip(0, old - 1)])
    grid = positions[1:].reshape(old, old, -1)
    grid = np.einsum("ia,jb,abc->ijc", matrix, matrix, grid, optimize=True)
    return np.concatenate([positions[:1], grid.reshape(side**2, -1)], dtype=np.float32)
