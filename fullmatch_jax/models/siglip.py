"""SigLIP (Zhai et al., 2023): an image tower and a text tower with one output space."""

import functools
import string
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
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
from fullmatch_jax.models.transformer import MLP_IN, MLP_OUT, Block, Sizes, tanh_gelu

# Our name for each layer of a block, and transformers'.
_BLOCK_LAYERS = {
    "norm1": "layer_norm1",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.out_proj",
    "norm2": "layer_norm2",
    MLP_IN: "mlp.fc1",
    MLP_OUT: "mlp.fc2",
}
_TEXTS_AT_ONCE = 32
# What transformers uses where a tower's settings are silent.
_DEFAULTS = {
    "patch_size": 16,
    "image_size": 224,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


class AttentionPooling(nn.Module):
    """Maps `[batch, patches, width]` to `[batch, width]`, with a learned query."""

    sizes: Sizes
    layers: Layers

    @nn.compact
    def __call__(self, patches: Array) -> Array:
        sizes = self.sizes
        probe = self.param("probe", nn.initializers.normal(0.02), (sizes.width,))
        query = jnp.broadcast_to(probe, (patches.shape[0], 1, sizes.width))
        x = transformer.attention(query, patches, sizes, self.layers)[:, 0]
        y = nn.LayerNorm(sizes.epsilon, name="norm")(x)
        return x.astype(jnp.float32) + transformer.mlp(y, sizes, self.layers, tanh_gelu)


class ImageTower(nn.Module):
    """Maps normalized `[batch, height, width, channels]` images to `[batch, width]`.

    Its attributes are those of `vit.VisionTransformer`.
    """

    sizes: Sizes
    stochastic_depth: float
    layers: Layers
    is_rich: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        sizes = self.sizes
        x = transformer.embed_patches(x, sizes, self.layers)
        x += self.param("stem_positions", nn.initializers.normal(0.02), x.shape[1:])
        patches = []
        for i in range(sizes.depth):
            x = self.layers.block(Block)(
                sizes,
                self.layers,
                drop_rate=train * self.stochastic_depth * i / max(sizes.depth - 1, 1),
                activation=tanh_gelu,
                name=f"block{i + 1}",
            )(x)
            patches.append(x)
        x = nn.LayerNorm(sizes.epsilon, name="norm")(x)
        own = AttentionPooling(sizes, self.layers, name="pooling")(x)
        return rich.rich_features(own, *rich.tapped(patches)) if self.is_rich else own


class TextTower(nn.Module):
    """Maps `[batch, tokens, width]` embedded tokens to the image tower's space."""

    sizes: Sizes
    output_width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        sizes = self.sizes
        x += self.param("stem_positions", nn.initializers.normal(0.02), x.shape[1:])
        for i in range(sizes.depth):
            x = Block(sizes, Layers(), activation=tanh_gelu, name=f"block{i + 1}")(x)
        # It learned with no mask, and reads the last token even if that is padding.
        x = nn.LayerNorm(sizes.epsilon, name="norm")(x[:, -1])
        return nn.Dense(self.output_width, name="head")(x)


def _convert_blocks(tensors: Tensors, tower: str, depth: int) -> dict[str, Any]:
    return {
        f"block{i + 1}": {
            ours: convert_layer(tensors, f"{tower}.encoder.layers.{i}.{theirs}")
            for ours, theirs in _BLOCK_LAYERS.items()
        }
        for i in range(depth)
    }


def _convert(sizes: Sizes, tensors: Tensors, image_size: int) -> dict[str, Any]:
    """Converts the image tower, with its positions resized for `image_size`."""
    head = "vision_model.head"
    pooling: dict[str, Any] = {
        "probe": tensors[f"{head}.probe"].ravel(),
        "output": convert_layer(tensors, f"{head}.attention.out_proj"),
        "norm": convert_layer(tensors, f"{head}.layernorm"),
        MLP_IN: convert_layer(tensors, f"{head}.mlp.fc1"),
        MLP_OUT: convert_layer(tensors, f"{head}.mlp.fc2"),
    }
    kernels = np.split(tensors[f"{head}.attention.in_proj_weight"], 3)
    biases = np.split(tensors[f"{head}.attention.in_proj_bias"], 3)
    for i, name in enumerate(("query", "key", "value")):
        pooling[name] = {"kernel": kernels[i].T, "bias": biases[i]}
    positions = tensors["vision_model.embeddings.position_embedding.weight"]
    params = _convert_blocks(tensors, "vision_model", sizes.depth) | {
        "stem": convert_patches(tensors, "vision_model.embeddings.patch_embedding"),
        "stem_positions": resize_positions(positions, image_size, sizes.patch),
        "norm": convert_layer(tensors, "vision_model.post_layernorm"),
        "pooling": pooling,
    }
    return {"params": params}


def _embed_text(
    settings: Mapping[str, Any],
    tensors: Tensors,
    tokenizer: bytes,
    texts: Sequence[str],
) -> np.ndarray:
    sizes, tower = _sizes(settings), "text_model"
    positions = tensors[f"{tower}.embeddings.position_embedding.weight"]
    head = convert_layer(tensors, f"{tower}.head")
    params = _convert_blocks(tensors, tower, sizes.depth) | {
        "stem_positions": positions,
        "norm": convert_layer(tensors, f"{tower}.final_layer_norm"),
        "head": head,
    }
    tokens = _tokenize(tokenizer, texts, len(positions))
    table = tensors[f"{tower}.embeddings.token_embedding.weight"]
    apply = jax.jit(TextTower(sizes, len(head["bias"])).apply)
    variables = jax.device_put({"params": params})
    chunks = np.split(tokens, range(_TEXTS_AT_ONCE, len(tokens), _TEXTS_AT_ONCE))
    return np.concatenate([apply(variables, table[x]) for x in chunks])


def _tokenize(model: bytes, texts: Sequence[str], length: int) -> np.ndarray:
    """Returns `[texts, length]` tokens: lower case, unpunctuated, padded with ends."""
    import sentencepiece  # Needed only here.

    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    tokens = np.full((len(texts), length), pieces.eos_id())
    for row, text in zip(tokens, texts, strict=True):
        words = text.lower().translate(str.maketrans("", "", string.punctuation))
        encoded = pieces.encode(" ".join(words.split()))[: length - 1]
        row[: len(encoded)] = encoded
    return tokens


def _sizes(settings: Mapping[str, Any]) -> Sizes:
    if settings["hidden_act"] != _DEFAULTS["hidden_act"]:
        raise ValueError("its activation is not GELU")
    return Sizes(
        patch=settings["patch_size"],
        width=settings["hidden_size"],
        depth=settings["num_hidden_layers"],
        num_heads=settings["num_attention_heads"],
        hidden_width=settings["intermediate_size"],
        epsilon=settings["layer_norm_eps"],
        layer_scale=False,
    )


def _from_hub(settings: Mapping[str, Any]) -> PretrainedArchitecture | None:
    if settings.get("model_type") != "siglip":
        return None
    vision = _DEFAULTS | settings.get("vision_config", {})
    sizes = _sizes(vision)
    return PretrainedArchitecture(
        build=lambda layers, drop_rate: ImageTower(sizes, drop_rate, layers),
        layer_order=tuple(f"block{i + 1}" for i in range(sizes.depth)),
        convert=functools.partial(_convert, sizes),
        sizes=tuple(sizes),
        width=sizes.width,
        rich_width=rich.rich_width(*[sizes.width] * 4),
        stride=sizes.patch,
        mean=tuple(settings.get("image_mean", (0.5,) * 3)),
        std=tuple(settings.get("image_std", (0.5,) * 3)),
        image_size=vision["image_size"],
        backbone_rate=0.01,
        cpu_batch_pixels={"float32": 2**17, "bfloat16": 2**17},
        prefix="vision_model.",
        embed_text=functools.partial(
            _embed_text, _DEFAULTS | settings.get("text_config", {})
        ),
    )


FAMILY = Family(hub_names="SigLIP", from_hub=_from_hub)
