"""Runs a function over any number of inputs, on this host's devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from fullmatch_jax.runtime import devices

# For each device. On a CPU, a convolution needs this many to pay for rearranging its
# kernel.
_CPU_PIXELS, _ACCELERATOR_PIXELS = 2**19, 2**22
_MAX_IMAGES = 256


def batch_size(mesh: Mesh, side: int, cpu_pixels: int | None = None) -> int:
    """Returns a good number of images to run at once: a power of 2 for each device."""
    on_cpu = devices.platform(mesh) == "cpu"
    pixels = (cpu_pixels or _CPU_PIXELS) if on_cpu else _ACCELERATOR_PIXELS
    count = min(max(pixels // side**2, 1), _MAX_IMAGES)
    return mesh.size * 2 ** (count.bit_length() - 1)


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
