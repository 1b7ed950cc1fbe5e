"""Renames and reshapes PyTorch's tensors into this package's variables."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from fullmatch_jax.errors import InputError
from fullmatch_jax.models import resnet, vit

Tensors = Mapping[str, np.ndarray]

# Our name for each layer of a block, then ViT's and DINOv2's.
_TRANSFORMER_LAYERS = {
    "norm1": ("layernorm_before", "norm1"),
    "query": ("attention.attention.query",) * 2,
    "key": ("attention.attention.key",) * 2,
    "value": ("attention.attention.value",) * 2,
    "output": ("attention.output.dense",) * 2,
    "norm2": ("layernorm_after", "norm2"),
    "widen": ("intermediate.dense", "mlp.fc1"),
    "narrow": ("output.dense", "mlp.fc2"),
}


def from_transformers(
    tensors: Tensors, sizes: vit.Sizes, image_size: int
) -> dict[str, Any]:
    """Converts a ViT or DINOv2, with its positions resized for `image_size`."""
    if image_size < sizes.patch:
        raise InputError(f"image_size must be at least a patch, {sizes.patch} pixels.")
    tensors = {
        name.removeprefix("vit.").removeprefix("dinov2."): x
        for name, x in tensors.items()
    }
    stem = _layer(tensors, "embeddings.patch_embeddings.projection")
    params = {
        "stem": stem | {"kernel": stem["kernel"].reshape(-1, sizes.width)},
        "stem_token": tensors["embeddings.cls_token"].ravel(),
        "stem_positions": _resize_positions(
            tensors["embeddings.position_embeddings"][0], image_size // sizes.patch
        ),
        "norm": _layer(tensors, "layernorm"),
    }
    for i in range(sizes.depth):
        prefix = f"encoder.layer.{i}"
        block: dict[str, Any] = {
            ours: _layer(tensors, f"{prefix}.{theirs[sizes.layer_scale]}")
            for ours, theirs in _TRANSFORMER_LAYERS.items()
        }
        for j in (1, 2) if sizes.layer_scale else ():
            block[f"scale{j}"] = tensors[f"{prefix}.layer_scale{j}.lambda1"]
        params[f"block{i + 1}"] = block
    return {"params": params}


def from_timm(tensors: Tensors, sizes: resnet.Sizes) -> dict[str, Any]:
    """Converts a ResNet."""
    names = {"stem": "conv1", "stem_norm": "bn1"}
    for i, num_blocks in enumerate(sizes.blocks_per_stage, 1):
        for j in range(num_blocks):
            ours, theirs = f"stage{i}_block{j + 1}", f"layer{i}.{j}"
            for n in range(1, 4 if sizes.bottleneck else 3):
                names[f"{ours}/conv{n}"] = f"{theirs}.conv{n}"
                names[f"{ours}/norm{n}"] = f"{theirs}.bn{n}"
            if f"{theirs}.downsample.0.weight" in tensors:
                names[f"{ours}/shortcut"] = f"{theirs}.downsample.0"
                names[f"{ours}/shortcut_norm"] = f"{theirs}.downsample.1"
    variables = {}
    for ours, theirs in names.items():
        variables[f"params/{ours}"] = _layer(tensors, theirs)
        if "norm" in ours:
            variables[f"batch_stats/{ours}"] = {
                name: tensors[f"{theirs}.running_{name}"] for name in ("mean", "var")
            }
    return traverse_util.unflatten_dict(variables, sep="/")


def _layer(tensors: Tensors, name: str) -> dict[str, np.ndarray]:
    """Converts a norm, or a dense or convolutional layer."""
    weight = tensors[f"{name}.weight"]
    layer = {"scale": weight}
    if weight.ndim > 1:  # PyTorch puts the output and input axes first.
        layer = {"kernel": np.ascontiguousarray(np.moveaxis(weight, (0, 1), (-1, -2)))}
    if f"{name}.bias" in tensors:
        layer["bias"] = tensors[f"{name}.bias"]
    return layer


def _resize_positions(positions: np.ndarray, side: int) -> np.ndarray:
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
