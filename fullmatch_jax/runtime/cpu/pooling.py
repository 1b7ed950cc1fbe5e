"""Max pooling for the CPU, where XLA's own windows are not vectorized."""

import functools

import jax.numpy as jnp
from jax import Array, lax


def max_pool(x: Array) -> Array:
    """Takes the maximum of 3x3 windows at a stride of 2, down and then across."""
    for axis in (1, 2):
        side = x.shape[axis]
        padding = [(1, 1) if i == axis else (0, 0) for i in range(x.ndim)]
        # Or XLA would compute `x` anew for each window that it is in.
        x = jnp.pad(lax.optimization_barrier(x), padding, constant_values=-jnp.inf)
        taps = [lax.slice_in_dim(x, i, i + side, 2, axis) for i in range(3)]
        x = functools.reduce(jnp.maximum, taps)
    return x
