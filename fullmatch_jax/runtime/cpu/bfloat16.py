"""Products of bfloat16 factors, summed in float32, for inference on a CPU.

With AVX-512's bfloat16 instructions, such a matrix product takes half the time. It is
XLA's only fast bfloat16 operation there, so all else stays in float32, and a
convolution becomes a product over patches.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from fullmatch_jax.runtime.cpu import convolution

# From this side up, Winograd's method in float32 is faster than copying the patches.
_MIN_WINOGRAD_SIDE = 28


def dot_general(x: Array, kernel: Array, dimensions: Any, **_: Any) -> Array:
    """Stands in for `lax.dot_general` in `nn.Dense`."""
    return _multiply(_rounded_bits(x), kernel)


def convolve(
    mesh: Mesh, x: Array, kernel: Array, strides: Sequence[int], *_: Any, **__: Any
) -> Array:
    """Stands in for `convolution.convolve`."""
    size, stride = len(kernel), strides[0]
    is_large = size == 3 and stride == 1 and x.shape[1] >= _MIN_WINOGRAD_SIDE
    if is_large or x.shape[-1] < convolution.MIN_CHANNELS:
        return convolution.convolve(mesh, x, kernel, strides)
    if size == 1:
        return _multiply(_rounded_bits(x[:, ::stride, ::stride]), kernel[0, 0])
    # Or XLA would compute the layer before anew for each place in a patch.
    bits = lax.optimization_barrier(_rounded_bits(x))
    patches = convolution.to_patches(bits, size, stride)
    return _multiply(patches, kernel.reshape(-1, kernel.shape[-1]))


def _rounded_bits(x: Array) -> Array:
    """Rounds float32 to the nearest bfloat16, as uint16. XLA's own cast is slower."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return ((bits + 0x8000) >> 16).astype(jnp.uint16)


def _multiply(bits: Array, matrix: Array) -> Array:
    x = lax.bitcast_convert_type(bits, jnp.bfloat16)
    return jnp.dot(x, matrix.astype(x.dtype), preferred_element_type=jnp.float32)
