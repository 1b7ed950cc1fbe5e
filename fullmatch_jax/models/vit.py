"""The Vision Transformer (Dosovitskiy et al., 2021), also in DINOv2's form."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fullmatch_jax.errors import InputError
from fullmatch_jax.models.conversion import convert_layer, resize_positions
from fullmatch_jax.models.family import Family, PretrainedArchitecture, Tensors
from fullmatch_jax.models.layers import Layers

_MLP_IN, _MLP_OUT = "widen", "narrow"  # Their names in released checkpoints.
# Our name for each layer of a block, then ViT's and DINOv2's.
_TRANSFORMER_LAYERS = {
    "norm1": ("layernorm_before", "norm1"),
    "query": ("attention.attention.query",) * 2,
    "key": ("attention.attention.key",) * 2,
    "value": ("attention.attention.value",) * 2,
    "output": ("attention.output.dense",) * 2,
    "norm2": ("layernorm_after", "norm2"),
    _MLP_IN: ("intermediate.dense", "mlp.fc1"),
    _MLP_OUT: ("output.dense", "mlp.fc2"),
}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
# What transformers' image processors use where their file is silent.
_NORMALIZATION = {"dinov2": _IMAGENET, "vit": dict.fromkeys(_IMAGENET, (0.5,) * 3)}


class Sizes(NamedTuple):
    """What tells one Vision Transformer from another."""

    patch: int
    width: int
    depth: int
    num_heads: int
    hidden_width: int
    epsilon: float
    layer_scale: bool  # DINOv2 scales each residual branch by a learned vector.


class Block(nn.Module):
    """Attention and an MLP, each with a residual connection."""

    sizes: Sizes
    drop_rate: float
    is_last: bool
    layers: Layers

    @nn.compact
    def __call__(self, x: Array) -> Array:
        sizes, dense = self.sizes, self.layers.dense
        norm = functools.partial(nn.LayerNorm, sizes.epsilon, self.layers.dtype)

        def heads(y: Array, name: str) -> Array:
            y = dense(sizes.width, name=name)(y)
            return y.reshape(*y.shape[:2], sizes.num_heads, -1).swapaxes(1, 2)

        def branch(y: Array, name: str) -> Array:
            if sizes.layer_scale:
                y *= self.param(name, nn.initializers.ones, (sizes.width,))
            # Stochastic depth: each image skips the branch at random.
            return nn.Dropout(self.drop_rate, (1, 2), deterministic=False)(y)

        y = norm(name="norm1")(x)
        keys, values = heads(y, "key"), heads(y, "value")
        if self.is_last:  # Only the class token is read after this block.
            x, y = x[:, :1], y[:, :1]
        y = _attend(heads(y, "query"), keys, values).swapaxes(1, 2)
        x += branch(dense(sizes.width, name="output")(y.reshape(x.shape)), "scale1")

        y = dense(sizes.hidden_width, name=_MLP_IN)(norm(name="norm2")(x))
        y = dense(sizes.width, name=_MLP_OUT)(_gelu(y))
        return x + branch(y, "scale2")


class VisionTransformer(nn.Module):
    """Maps normalized `[batch, height, width, channels]` images to the class token.

    Attributes:
        sizes: The architecture.
        stochastic_depth: The chance that a training image skips a branch of the last
            block. It falls linearly to 0 at the first.
        layers: The precision, and whether to rematerialize.
    """

    sizes: Sizes
    stochastic_depth: float
    layers: Layers

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        patch, width, depth = self.sizes.patch, self.sizes.width, self.sizes.depth
        batch, rows, columns = x.shape[0], x.shape[1] // patch, x.shape[2] // patch
        x = x[:, : rows * patch, : columns * patch]
        x = x.reshape(batch, rows, patch, columns, -1).swapaxes(2, 3)
        embed = self.layers.dense(width, name="stem")
        x = embed(x.reshape(batch, rows * columns, -1)).astype(jnp.float32)

        small = nn.initializers.normal(0.02)
        token = self.param("stem_token", small, (width,))
        x = jnp.concatenate([jnp.broadcast_to(token, (batch, 1, width)), x], axis=1)
        x += self.param("stem_positions", small, x.shape[1:])
        for i in range(depth):
            x = self.layers.block(Block)(
                self.sizes,
                drop_rate=train * self.stochastic_depth * i / max(depth - 1, 1),
                is_last=i == depth - 1,
                layers=self.layers,
                name=f"block{i + 1}",
            )(x)
        return nn.LayerNorm(self.sizes.epsilon, name="norm")(x[:, 0])


def _attend(queries: Array, keys: Array, values: Array) -> Array:
    """Attends over `[batch, heads, tokens, width]`, a CPU's fastest layout."""
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.swapaxes(2, 3)
    return nn.softmax(scores.astype(jnp.float32)).astype(values.dtype) @ values


def _gelu(x: Array) -> Array:
    """The exact GELU. JAX's goes through erfc, which costs several times as much."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def _convert(sizes: Sizes, tensors: Tensors, image_size: int) -> dict[str, Any]:
    """Converts a ViT or DINOv2, with its positions resized for `image_size`."""
    if image_size < sizes.patch:
        raise InputError(f"image_size must be at least a patch, {sizes.patch} pixels.")
    tensors = {
        name.removeprefix("vit.").removeprefix("dinov2."): x
        for name, x in tensors.items()
    }
    stem = convert_layer(tensors, "embeddings.patch_embeddings.projection")
    params = {
        "stem": stem | {"kernel": stem["kernel"].reshape(-1, sizes.width)},
        "stem_token": tensors["embeddings.cls_token"].ravel(),
        "stem_positions": resize_positions(
            tensors["embeddings.position_embeddings"][0], image_size // sizes.patch
        ),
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
