"""The devices that a run uses, and how arrays lie on them."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fullmatch_jax.errors import InputError
from fullmatch_jax.runtime import hardware
from fullmatch_jax.runtime.cpu import runtime


def use_every_core() -> None:
    """On one host with no accelerator, makes each core a device if JAX still can."""
    if not (jax.distributed.is_initialized() or expects_accelerator()):
        runtime.split_into_devices()


def create_mesh() -> Mesh:
    """Puts every device on one axis, over which batches are split."""
    # In this order, each host's shard of a batch is one run of rows.
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    if len(set(collections.Counter(d.process_index for d in devices).values())) > 1:
        raise InputError("Every host must have the same number of devices.")
    on_cpu_unasked = devices[0].platform == "cpu" and not asked_for_cpu()
    if on_cpu_unasked and (extra := hardware.accelerator_extra()):
        raise InputError(
            f"This machine has a {'TPU' if extra == 'tpu' else 'GPU'} that JAX is not "
            f"using. Install the package with its [{extra}] extra, or set "
            "JAX_PLATFORMS=cpu to run on the CPU."
        )
    return Mesh(np.array(devices), ("batch",))


def expects_accelerator() -> bool:
    """Says whether the machine has one that JAX may use, without starting JAX."""
    return not asked_for_cpu() and bool(hardware.accelerator_extra())


def asked_for_cpu() -> bool:
    """Says whether the user has told JAX to leave any accelerator alone."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return hidden or str(jax.config.values["jax_platforms"]).startswith("cpu")


def first_device(mesh: Mesh) -> Mesh:
    """Returns a mesh of one device, for work that is too small to shard."""
    return Mesh(mesh.devices[:1], mesh.axis_names)


def for_step(mesh: Mesh, batch_size: int, pixels: int) -> Mesh:
    """Returns the devices that share a training step of that many pixels."""
    if platform(mesh) != "cpu":
        return mesh
    count = runtime.devices_for_step(mesh.size, batch_size, pixels)
    return Mesh(mesh.devices[:count], mesh.axis_names)


def platform(mesh: Mesh) -> str:
    """Returns "cpu", "gpu" or "tpu"."""
    return mesh.devices[0].platform


def has_bfloat16(mesh: Mesh) -> bool:
    """Says whether bfloat16 is faster. On a GPU before Ampere it only rounds."""
    if platform(mesh) != "gpu":
        return platform(mesh) != "cpu" or hardware.has_bfloat16_instructions()
    capability = str(mesh.devices[0].compute_capability)
    return capability.startswith("gfx") or float(capability) >= 8  # AMD's are names.


def describe(mesh: Mesh) -> str:
    """Returns text such as "8 x NVIDIA H100"."""
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{mesh.size} x {mesh.devices[0].device_kind}{hosts}"


def peak_memory() -> dict[str, int]:
    """Returns the most memory that an accelerator has had in use, as a metric."""
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {"peak_device_bytes": peak} if peak else {}


@contextlib.contextmanager
def explaining_full_memory() -> Iterator[None]:
    """Turns a device's running out of memory into an error that says what to change."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(
            f"The run does not fit a device's memory ({str(error).splitlines()[0]}). "
            "Set rematerialize=true or feed=streaming, or use more devices."
        ) from error


def replicated(mesh: Mesh) -> NamedSharding:
    """Returns the sharding with a whole copy on each device."""
    return NamedSharding(mesh, PartitionSpec())


def sharded(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that splits the first axis over the devices."""
    return NamedSharding(mesh, PartitionSpec(*mesh.axis_names))


def jit(function: Callable[..., Any], mesh: Mesh, **options: Any) -> Any:
    """Jits a function. By default, every device gets its results whole."""
    if platform(mesh) == "cpu":
        options.setdefault("compiler_options", runtime.compiler_options(mesh.size))
    options.setdefault("out_shardings", replicated(mesh))
    return jax.jit(function, **options)


def on_each_shard(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Has each device apply a function of batches to its own rows."""
    spec = PartitionSpec(*mesh.axis_names)
    return jax.shard_map(
        function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )


def replicate(arrays: Any, mesh: Mesh) -> Any:
    """Copies a tree of arrays, which every host has, to every device."""
    if platform(mesh) == "cpu":
        # CPU devices share an array without a copy, once it is aligned as JAX's are.
        arrays = jax.tree.map(np.asarray, jax.device_put(arrays))
    return jax.make_array_from_process_local_data(replicated(mesh), arrays)


def shard(rows: Any, mesh: Mesh) -> Any:
    """Makes a batch, split over the devices, from each host's `rows` of it."""
    return jax.make_array_from_process_local_data(sharded(mesh), rows)


def join_per_device(batches: Sequence[Array], num_devices: int) -> Array:
    """Concatenates sharded batches so that no row has to change its device."""
    shards = [x.reshape(num_devices, -1, *x.shape[1:]) for x in batches]
    return jnp.concatenate(shards, axis=1).reshape(-1, *batches[0].shape[1:])


def split_per_device(
    joined: Array, sizes: Sequence[int], num_devices: int
) -> list[Array]:
    """Undoes `join_per_device`, given each batch's size."""
    shards = joined.reshape(num_devices, -1, *joined.shape[1:])
    parts = jax.lax.split(shards, [size // num_devices for size in sizes], axis=1)
    return [part.reshape(-1, *joined.shape[1:]) for part in parts]
