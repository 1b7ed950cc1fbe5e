"""The Vision Transformer (Dosovitskiy et al., 2021), also in DINOv2's form."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fullmatch_jax.models.layers import Layers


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
    """Attention and a two-layer network, each beside a shortcut."""

    sizes: Sizes
    drop_rate: float
    is_last: bool
    layers: Layers

    @nn.compact
    def __call__(self, x: Array) -> Array:
        sizes = self.sizes
        dense = functools.partial(nn.Dense, dtype=self.layers.dtype)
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

        y = dense(sizes.hidden_width, name="widen")(norm(name="norm2")(x))
        y = dense(sizes.width, name="narrow")(_gelu(y))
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
        embed = nn.Dense(width, dtype=self.layers.dtype, name="stem")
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
