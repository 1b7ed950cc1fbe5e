"""The Vision Transformer (Dosovitskiy et al., 2021), also in DINOv2's form."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from fullmatch_jax.models import rich, transformer
from fullmatch_jax.models.conversion import (
    convert_layer,
    convert_patches,
    resize_positions,
)
from fullmatch_jax.models.family import Family, PretrainedArchitecture, Tensors
from fullmatch_jax.models.layers import Layers
from fullmatch_jax.models.transformer import MLP_IN, MLP_OUT, Block, Sizes

# Our name for each layer of a block, then ViT's and DINOv2's.
_TRANSFORMER_LAYERS = {
    "norm1": ("layernorm_before", "norm1"),
    "query": ("attention.attention.query",) * 2,
    "key": ("attention.attention.key",) * 2,
    "value": ("attention.attention.value",) * 2,
    "output": ("attention.output.dense",) * 2,
    "norm2": ("layernorm_after", "norm2"),
    MLP_IN: ("intermediate.dense", "mlp.fc1"),
    MLP_OUT: ("output.dense", "mlp.fc2"),
}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
# What transformers' image processors use where their file is silent.
_NORMALIZATION = {"dinov2": _IMAGENET, "vit": dict.fromkeys(_IMAGENET, (0.5,) * 3)}


class VisionTransformer(nn.Module):
    """Maps normalized `[batch, height, width, channels]` images to the class token.

    Attributes:
        sizes: The architecture.
        stochastic_depth: The chance that a training image skips a branch of the last
            block. It falls linearly to 0 at the first.
        layers: The precision, and whether to rematerialize.
        is_rich: Whether to return `rich.rich_features`.
    """

    sizes: Sizes
    stochastic_depth: float
    layers: Layers
    is_rich: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        width, depth = self.sizes.width, self.sizes.depth
        x = transformer.embed_patches(x, self.sizes, self.layers)
        small = nn.initializers.normal(0.02)
        token = self.param("stem_token", small, (width,))
        x = jnp.concatenate(
            [jnp.broadcast_to(token, (x.shape[0], 1, width)), x], axis=1
        )
        x += self.param("stem_positions", small, x.shape[1:])
        patches = []
        for i in range(depth):
            x = self.layers.block(Block)(
                self.sizes,
                self.layers,
                drop_rate=train * self.stochastic_depth * i / max(depth - 1, 1),
                first_token_only=i == depth - 1 and not self.is_rich,
                name=f"block{i + 1}",
            )(x)
            patches.append(x[:, 1:])
        own = nn.LayerNorm(self.sizes.epsilon, name="norm")(x[:, 0])
        return rich.rich_features(own, *rich.tapped(patches)) if self.is_rich else own


def _convert(sizes: Sizes, tensors: Tensors, image_size: int) -> dict[str, Any]:
    """Converts a ViT or DINOv2, with its positions resized for `image_size`."""
    tensors = {
        name.removeprefix("vit.").removeprefix("dinov2."): x
        for name, x in tensors.items()
    }
    positions = tensors["embeddings.position_embeddings"][0]
    grid = resize_positions(positions[1:], image_size, sizes.patch)
    params = {
        "stem": convert_patches(tensors, "embeddings.patch_embeddings.projection"),
        "stem_token": tensors["embeddings.cls_token"].ravel(),
        "stem_positions": np.concatenate([positions[:1], grid]),
        "norm": convert_layer(tensors, "layernorm"),
    }
    for i in range(sizes.depth):
        prefix = f"encoder.layer.{i}"
        block: dict[str, Any] = {
            ours: convert_layer(tensors, f"{prefix}.{theirs[sizes.layer_scale]}")
            for ours, theirs in _TRANSFORMER_LAYERS.items()
        }
        for j in (1, 2) if sizes.layer_scale else ():
            block[f"scale{j}"] = tensors[f"{prefix}.layer_scale{j}.lambda1"]
        params[f"block{i + 1}"] = block
    return {"params": params}


def _from_hub(settings: Mapping[str, Any]) -> PretrainedArchitecture | None:
    kind = settings.get("model_type")
    if kind not in _NORMALIZATION:
        return None
    if settings.get("use_swiglu_ffn") or settings["hidden_act"] != "gelu":
        raise ValueError("its activation is not GELU")
    width, is_dino = settings["hidden_size"], kind == "dinov2"
    sizes = Sizes(
        patch=settings["patch_size"],
        width=width,
        depth=settings["num_hidden_layers"],
        num_heads=settings["num_attention_heads"],
        hidden_width=math.floor(width * settings["mlp_ratio"])
        if is_dino
        else settings["intermediate_size"],
        epsilon=settings["layer_norm_eps"],
        layer_scale=is_dino,
    )
    pixels = _NORMALIZATION[kind] | dict(settings)
    if not settings.get("do_normalize", True):
        pixels = {"image_mean": (0.0,) * 3, "image_std": (1.0,) * 3}
    return PretrainedArchitecture(
        build=lambda layers, drop_rate: VisionTransformer(sizes, drop_rate, layers),
        layer_order=tuple(f"block{i + 1}" for i in range(sizes.depth)),
        convert=functools.partial(_convert, sizes),
        sizes=tuple(sizes),
        width=width,
        rich_width=rich.rich_width(*[width] * 4),
        stride=sizes.patch,
        mean=tuple(pixels["image_mean"]),
        std=tuple(pixels["image_std"]),
        # DINOv2 learned at several sizes, and at 224 pixels it costs twice as much.
        image_size=168 if sizes.patch == 14 else 224,
        backbone_rate=0.01,  # At the head's rate, DINOv2's features are lost.
        # It is fastest while its activations stay in cache.
        cpu_batch_pixels={"float32": 2**17, "bfloat16": 2**17},
    )


FAMILY = Family(hub_names="a DINOv2 or ViT of transformers", from_hub=_from_hub)
