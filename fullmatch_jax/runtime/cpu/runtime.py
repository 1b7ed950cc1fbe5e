"""Settings of the process and the compiler.

XLA spreads each small operation over the cores poorly. It is faster to make each core
a device with its own shard of the batch, and to keep each device to one thread.
"""

import os
from typing import Any

import jax

from fullmatch_jax.runtime import hardware

# Each device holds a copy of the weights, and updates it.
_MAX_DEVICES = 16
# With a smaller shard of a step, devices mostly wait for each other.
_MIN_PIXELS = 2**14


def split_into_devices(batch_size: int = 0, pixels_per_step: int = 2**31) -> None:
    """Sets the number of CPU devices, unless the user has. Call it before JAX runs.

    The defaults are for inference, whose batches can be of any size.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in flags:
        limit = min(hardware.num_cores(), _MAX_DEVICES, pixels_per_step // _MIN_PIXELS)
        count = max(n for n in range(1, max(limit, 1) + 1) if batch_size % n == 0)
        jax.config.update("jax_num_cpu_devices", count)


def compiler_options(num_devices: int) -> dict[str, Any]:
    """Returns XLA's options for a program on that many CPU devices."""
    options: dict[str, Any] = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
    if 2 * num_devices > hardware.num_cores():
        options["xla_cpu_multi_thread_eigen"] = False
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return options
