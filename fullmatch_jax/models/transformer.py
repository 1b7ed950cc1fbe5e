"""The transformer block that ViT, DINOv2 and both of SigLIP's towers share."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fullmatch_jax.models.layers import Layers

MLP_IN, MLP_OUT = "widen", "narrow"  # Their names in released checkpoints.


class Sizes(NamedTuple):
    """What tells one transformer from another."""

    patch: int
    width: int
    depth: int
    num_heads: int
    hidden_width: int
    epsilon: float
    layer_scale: bool  # DINOv2 scales each residual branch by a learned vector.


# These three are compiled only to have a name, by which an export to ONNX knows them.
@jax.jit
def exact_gelu(x: Array) -> Array:
    """JAX's goes through erfc, which costs several times as much."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


@jax.jit
def tanh_gelu(x: Array) -> Array:
    return nn.gelu(x, approximate=True)


@jax.jit
def attention_softmax(scores: Array) -> Array:
    return nn.softmax(scores)


class Block(nn.Module):
    """Attention and an MLP, each with a residual connection.

    Attributes:
        sizes: The architecture.
        layers: The precision.
        drop_rate: The chance that an image skips a branch (stochastic depth).
        first_token_only: Whether to return `[batch, 1, width]`, for less work.
        activation: The MLP's.
    """

    sizes: Sizes
    layers: Layers
    drop_rate: float = 0.0
    first_token_only: bool = False
    activation: Callable[[Array], Array] = exact_gelu

    @nn.compact
    def __call__(self, x: Array) -> Array:
        sizes = self.sizes
        norm = functools.partial(nn.LayerNorm, sizes.epsilon, self.layers.dtype)

        def branch(y: Array, name: str) -> Array:
            if sizes.layer_scale:
                y *= self.param(name, nn.initializers.ones, (sizes.width,))
            return nn.Dropout(self.drop_rate, (1, 2), deterministic=False)(y)

        queries = tokens = norm(name="norm1")(x)
        if self.first_token_only:
            x, queries = x[:, :1], queries[:, :1]
        x += branch(attention(queries, tokens, sizes, self.layers), "scale1")
        y = mlp(norm(name="norm2")(x), sizes, self.layers, self.activation)
        return x + branch(y, "scale2")


def attention(queries: Array, tokens: Array, sizes: Sizes, layers: Layers) -> Array:
    """Lets `[batch, count, width]` queries read the tokens, in the calling module."""

    def heads(x: Array, name: str) -> Array:
        # `[batch, heads, count, width]` is a CPU's fastest layout.
        x = layers.dense(sizes.width, name=name)(x)
        return x.reshape(*x.shape[:2], sizes.num_heads, -1).swapaxes(1, 2)

    keys, values = heads(tokens, "key"), heads(tokens, "value")
    scores = (heads(queries, "query") * keys.shape[-1] ** -0.5) @ keys.swapaxes(2, 3)
    mixed = attention_softmax(scores.astype(jnp.float32)).astype(values.dtype) @ values
    output = layers.dense(sizes.width, name="output")
    return output(mixed.swapaxes(1, 2).reshape(queries.shape))


def mlp(
    x: Array, sizes: Sizes, layers: Layers, activation: Callable[[Array], Array]
) -> Array:
    """Applies two dense layers, in the calling module."""
    x = layers.dense(sizes.hidden_width, name=MLP_IN)(x)
    return layers.dense(sizes.width, name=MLP_OUT)(activation(x))


def embed_patches(images: Array, sizes: Sizes, layers: Layers) -> Array:
    """Maps images to `[batch, patches, width]`, in the calling module."""
    patch, (batch, height, width, _) = sizes.patch, images.shape
    rows, columns = height // patch, width // patch
    x = images[:, : rows * patch, : columns * patch]
    x = x.reshape(batch, rows, patch, columns, -1).swapaxes(2, 3)
    embed = layers.dense(sizes.width, name="stem")
    return embed(x.reshape(batch, rows * columns, -1)).astype(jnp.float32)
