"""Products of bfloat16 factors, summed in float32, on a CPU.

With AVX-512's bfloat16 instructions, such a matrix product takes half the time. It is
XLA's only fast bfloat16 operation there, so all else stays in float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def rounded(x: Array, rearrange: Callable[[Array], Array] | None = None) -> Array:
    """Rounds float32 to the nearest bfloat16. XLA's own cast is slower.

    `rearrange` is given the result's bits, since XLA widens a bfloat16 to move it.
    """
    bits = ((lax.bitcast_convert_type(x, jnp.uint32) + 0x8000) >> 16).astype(jnp.uint16)
    if rearrange:
        # Or XLA would compute `x` anew for each place that it is copied to.
        bits = rearrange(lax.optimization_barrier(bits))
    return lax.bitcast_convert_type(bits, jnp.bfloat16)


def dot_general(x: Array, kernel: Array, dimensions: Any, **_: Any) -> Array:
    """Stands in for `lax.dot_general` in `nn.Dense`."""
    return _dense(x, kernel)


@jax.custom_vjp
def _dense(x: Array, kernel: Array) -> Array:
    return _forward(x, kernel)[0]


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    # A cast costs nothing where the kernel was rounded beforehand.
    factors = rounded(x), kernel.astype(jnp.bfloat16)
    return einsum("...i,io->...o", *factors), factors


def _backward(factors: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    (x, kernel), dy = factors, rounded(dy)
    return einsum("...o,io->...i", dy, kernel), einsum("...i,...o->io", x, dy)


_dense.defvjp(_forward, _backward)
