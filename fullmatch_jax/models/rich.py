"""Rich features: a backbone's own, then statistics over the positions of its layers.

A backbone's own features say what an object is. Textures and small defects show better
in the mean, spread and maximum of earlier layers.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from fullmatch_jax.models.layers import unit_length


def rich_features(own: Array, middle: Array, late: Array, last: Array) -> Array:
    """Returns `[batch, rich_width]`, of which `own` has half the squared length.

    Args:
        own: The backbone's `[batch, width]` features.
        middle: `[batch, positions, channels]`, from halfway through it.
        late: The same after three quarters.
        last: The same at its end.
    """
    middle, late, last = map(_normalize, (middle, late, last))
    # Or XLA may compute it twice, with two roundings, and the gradient of the maximum
    # then finds no position that equals it.
    last = lax.optimization_barrier(last)
    parts = [middle.mean(1), _spread(middle), _spread(late), _spread(last), last.max(1)]
    parts = [unit_length(x) * len(parts) ** -0.5 for x in parts]
    return jnp.concatenate([unit_length(own), *parts], axis=1)


def rich_width(own: int, middle: int, late: int, last: int) -> int:
    """Returns the number of rich features, given that of each input's channels."""
    return own + 2 * middle + late + 2 * last


def tapped(outputs: Sequence[Array]) -> list[Array]:
    """Picks `middle`, `late` and `last` among the outputs of all blocks or stages."""
    return [outputs[(len(outputs) * quarters - 1) // 4] for quarters in (2, 3, 4)]


def _normalize(x: Array) -> Array:
    """Layer norm, since a few of a transformer's tokens are far larger than others."""
    x = x.astype(jnp.float32)
    return unit_length(x - x.mean(axis=-1, keepdims=True))


def _spread(x: Array) -> Array:
    return jnp.sqrt(x.var(axis=1) + 1e-12)  # With a finite gradient at 0.
