"""Several hosts as one job: joining it, agreeing, and failing together.

A host is one process. With only one, nothing here opens a port or compiles anything.
"""

import contextlib
import json
import os
import re
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fullmatch_jax.errors import InputError
from fullmatch_jax.runtime import devices, hardware

_MESSAGE_BYTES = 4096
_HEARTBEAT_SECONDS = 60
_FAREWELL_SECONDS = 5


@contextlib.contextmanager
def joined(
    coordinator: str | None, num_processes: int | None, process_id: int | None
) -> Iterator[None]:
    """Joins the job that the arguments or else the environment show, for a command."""
    flags = (coordinator, num_processes, process_id)
    if flags == (None, None, None):
        method = detect_cluster()
        if method is None:
            yield
            return
        on_slurm = method == "slurm"
        if on_slurm and os.environ.get("SLURM_PROCID") == "0":
            print(
                f"Waiting for all {os.environ['SLURM_STEP_NUM_TASKS']} tasks of this "
                "Slurm step to start. To run alone, unset SLURM_STEP_NUM_TASKS.",
                file=sys.stderr,
                flush=True,
            )
        gpus = slurm_gpus(os.environ) if on_slurm else None
        _initialize(cluster_detection_method=method, local_device_ids=gpus)
    else:
        _join_at(*flags)
    try:
        yield
    except BaseException as error:
        # On exit JAX waits for the others, which may in turn be waiting for a step.
        timer = threading.Timer(_FAREWELL_SECONDS, os._exit, [1])
        timer.daemon = True
        timer.start()
        if isinstance(error, jax.errors.JaxRuntimeError):
            raise ConnectionError(
                f"This host failed, or lost another one: {error}. "
                "Run the same commands again to resume."
            ) from error
        raise


def detect_cluster() -> str | None:
    """Returns JAX's name for the job of several processes that this one is in."""
    # mpirun comes first, since inside a Slurm job it inherits Slurm's variables.
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        return "ompi" if "OMPI_MCA_orte_hnp_uri" in os.environ else "mpi4py"
    # This is set by srun, and not for the rest of a batch script.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return "slurm"
    if int(os.environ.get("PMI_SIZE", 1)) > 1:
        return "mpi4py"
    if hardware.has_tpu():
        # JAX offers no public way to count a pod's hosts without opening a port.
        from jax._src.clusters import cloud_tpu_cluster as tpu

        for cluster in (tpu.GkeTpuCluster, tpu.GceTpuCluster):
            if cluster.is_env_present():
                return cluster.name if cluster.get_process_count() > 1 else None
    return None


def slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this task's part of the visible GPUs, or None to leave that to JAX.

    JAX would take just the one of the task's number, whatever the task was given.
    """
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    layout = environment.get("SLURM_STEP_TASKS_PER_NODE")  # Such as 2(x3),1.
    if not (visible and layout) or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    counts = [
        int(count)
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
        for _ in range(int(repeats or 1))
    ]
    num_tasks = counts[int(environment["SLURM_NODEID"])]
    gpus = list(range(len(visible.split(","))))
    is_bound = {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"} & environment.keys()
    if is_bound or len(gpus) < num_tasks:  # Then each task sees only its own.
        return gpus
    size, task = len(gpus) // num_tasks, int(environment["SLURM_LOCALID"])
    return gpus[task * size : (task + 1) * size]


def is_first() -> bool:
    """Says whether this is the host that prints and writes the logs."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Returns every host's `value`, which is a little JSON. All hosts must call it."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return [json.loads(x.tobytes()) for x in multihost_utils.process_allgather(message)]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all hosts to finish the block. Bad input on one is an error on all."""
    try:
        yield
    except (InputError, OSError) as error:
        gather(str(error)[: _MESSAGE_BYTES // 13])  # An escape takes up to 12 bytes.
        raise
    for host, message in enumerate(gather(None)):
        if message is not None:
            raise InputError(f"On host {host}: {message}")


def first_then_rest[T](function: Callable[[], T]) -> T:
    """Lets the first host finish `function`, so that the rest can reuse its files."""
    for turn in (True, False):
        with together():
            if is_first() == turn:
                result = function()
    return result


def check_equal(values: dict[str, Any]) -> None:
    """Refuses a job whose hosts differ in any of `values`."""
    first, *rest = gather(values)
    for host, other in enumerate(rest, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise InputError(
                    f"The hosts differ: {name} is {first.get(name)} on host 0 and "
                    f"{other.get(name)} on host {host}."
                )


def _join_at(
    coordinator: str | None, num_processes: int | None, process_id: int | None
) -> None:
    if coordinator is None or num_processes is None or process_id is None:
        raise InputError(
            "Give --coordinator, --num_processes and --process_id, or none."
        )
    if not 0 <= process_id < num_processes:
        raise InputError("--process_id must be from 0 to --num_processes less one.")
    host, _, port = coordinator.rpartition(":")
    try:
        if not host or not 0 < int(port) < 2**16:
            raise ValueError("it must be HOST:PORT")
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port)[0]
        if process_id == 0:  # JAX would crash on a port that is taken.
            socket.create_server(address, family=family).close()
            own_address = str(address[0])
        else:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # This finds the route, and sends nothing.
                own_address = probe.getsockname()[0]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot use --coordinator={coordinator}: {error}") from error
    _initialize(
        coordinator_address=coordinator,
        coordinator_bind_address=coordinator,
        num_processes=num_processes,
        process_id=process_id,
        cluster_detection_method="deactivate",
    )
    _bind_cpu_collectives(own_address)


def _initialize(**arguments: Any) -> None:
    # That service would swallow SIGTERM, which the training loop handles itself.
    jax.config.update("jax_enable_preemption_service", False)
    # CPU hosts can hang at their first step if its program comes from a cache.
    if not devices.expects_accelerator():
        jax.config.update("jax_enable_compilation_cache", False)
    try:
        jax.distributed.initialize(
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS, **arguments
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other hosts: {error} Pass --coordinator, "
            "--num_processes and --process_id."
        ) from error


def _bind_cpu_collectives(address: str) -> None:
    """Has Gloo listen on `address`, and not on whatever the host's name resolves to."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def create_client() -> Any:
        client = distributed.global_state.client
        assert client is not None
        gloo = _jax.make_gloo_tcp_collectives(client, hostname=address)
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", create_client, fail_quietly=False)
