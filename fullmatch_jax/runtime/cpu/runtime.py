"""Settings of the process and the compiler.

XLA spreads each small operation over the cores poorly. It is faster to make each core
a device with its own shard of the batch, and to keep each device to one thread.
"""

import contextlib
import os
from typing import Any

import jax

from fullmatch_jax.runtime import hardware

# Each device holds a copy of the weights, and updates it.
_MAX_DEVICES = 16
# With a smaller shard of a step, devices mostly wait for each other.
_MIN_PIXELS = 2**14


_is_split = False  # Whether this module chose the number of devices.


def split_into_devices() -> None:
    """Makes each core a device, unless the user has set a number or JAX has started."""
    global _is_split
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in flags:
        count = min(hardware.num_cores(), _MAX_DEVICES)
        with contextlib.suppress(RuntimeError):  # As JAX refuses once it has started.
            jax.config.update("jax_num_cpu_devices", count)
            _is_split = True


def devices_for_step(available: int, batch_size: int, pixels: int) -> int:
    """Returns how many devices should share a step. A user's own number stays."""
    if not _is_split:
        return available
    limit = max(min(available, pixels // _MIN_PIXELS), 1)
    return max(n for n in range(1, limit + 1) if batch_size % n == 0)


def compiler_options(num_devices: int) -> dict[str, Any]:
    """Returns XLA's options for a program on that many CPU devices."""
    options: dict[str, Any] = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
    # This pass would remove each `optimization_barrier` before fusion could heed it.
    disabled = ["cse_barrier_expander"]
    if 2 * num_devices > hardware.num_cores():
        options["xla_cpu_multi_thread_eigen"] = False
        disabled.append("cpu-parallel-task-assigner")
    return options | {"xla_disable_hlo_passes": ",".join(disabled)}
