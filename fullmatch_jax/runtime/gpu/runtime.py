"""When the GPU's speed-ups are on, and how a loop of steps becomes one CUDA graph."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

# XLA leaves convolutions and loops out of its CUDA graphs by default. The host then
# launches each convolution, and reads the loop's counter back after every step.
ONE_CUDA_GRAPH = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,"
        "CONVOLUTION,WHILE"
    ),
    "xla_gpu_command_buffer_unroll_loops": True,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


def is_on(setting: bool | None, mesh: Mesh) -> bool:
    """Resolves `cuda_graph` or `fuse_layers`. Either needs one GPU.

    They lean on experimental parts of JAX, so by default they are on only with the
    kind of GPU and the JAX on which their results have been checked.
    """
    if mesh.size > 1 or mesh.devices[0].platform != "gpu":
        return False
    is_checked = is_hopper(mesh) and jax.__version_info__ < (0, 12)
    return is_checked if setting is None else setting


def is_hopper(mesh: Mesh) -> bool:
    """Says whether the mesh's GPUs are of the H100's generation."""
    return mesh.devices[0].compute_capability == "9.0"


def start_cudnn(device: jax.Device) -> None:
    """Runs a small convolution, as cuDNN's first call fails in a graph's capture.

    Autotuning would make that call, unless its results come from the cache.
    """
    x = jax.device_put(np.ones((8, 8, 8, 16), jnp.bfloat16), device)
    kernel = np.ones((3, 3, 16, 16), jnp.bfloat16)
    convolve = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    quick = {"xla_gpu_autotune_level": 0}
    jax.jit(convolve, compiler_options=quick)(x, kernel).block_until_ready()
