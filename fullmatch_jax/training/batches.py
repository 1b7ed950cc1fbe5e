"""Runs a function over any number of inputs, on this host's devices."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from fullmatch_jax.models import vit
from fullmatch_jax.training import devices
from fullmatch_jax.training.network import Network

T = TypeVar("T")

# For each device. On a CPU, a transformer is fastest while its activations stay in
# cache, and a convolution needs more images to pay for rearranging its kernel.
_TRANSFORMER_PIXELS, _CONVOLUTION_PIXELS, _ACCELERATOR_PIXELS = 2**17, 2**19, 2**22
_MOST_IMAGES = 256


def batch_size(network: Network, mesh: Mesh, side: int | None = None) -> int:
    """Returns a good number of images to run at once: a power of 2 for each device."""
    pixels = _ACCELERATOR_PIXELS
    if devices.platform(mesh) == "cpu":
        is_transformer = network.source and isinstance(
            network.source.architecture, vit.Sizes
        )
        pixels = _TRANSFORMER_PIXELS if is_transformer else _CONVOLUTION_PIXELS
    count = min(
        max(pixels // (side or network.config.image_size) ** 2, 1), _MOST_IMAGES
    )
    return mesh.size * 2 ** (count.bit_length() - 1)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields lists of `size` items, the last perhaps shorter."""
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def batched(function: Callable[..., Any], mesh: Mesh) -> Callable[..., np.ndarray]:
    """Compiles `function(variables, *batches)` to take arrays of any length.

    The result is called as `(variables, *arrays, size=batch size)`. It runs whole
    batches, so one program serves all lengths.
    """
    compiled = devices.jit(function, mesh, out_shardings=devices.sharded(mesh))

    def run(variables: Any, *arrays: np.ndarray, size: int) -> np.ndarray:
        count, results = len(arrays[0]), []
        for start in range(0, count, size):
            rows = np.arange(start, start + size).clip(max=count - 1)
            inputs = devices.shard([x[rows] for x in arrays], mesh)
            results.append(compiled(variables, *inputs))
            jax.block_until_ready(results[-3:-2])  # Or inputs would pile up in memory.
        return np.concatenate(jax.device_get(results))[:count]

    return run
