"""Compiles the step for an H100 without one, and counts what is in the program.

python -m benchmarks.gpu_program [CONFIG [KEY=VALUE ...]]

It needs the package's cuda extra. With no GPU nothing is autotuned, so a real program
may choose other convolution algorithms.
"""

import collections
import math
import os
import re
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from benchmarks import parts
from fullmatch_jax import load_config
from fullmatch_jax.data.sampling import Pool
from fullmatch_jax.experiment import data as experiment
from fullmatch_jax.runtime import devices
from fullmatch_jax.runtime.gpu import runtime as gpu
from fullmatch_jax.training import dispatch, feeds

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 19 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  runtime_version: "13.0.0" driver_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  l2_cache_size: 52428800 shared_memory_per_core: 233472
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
KERNELS = ("fusion", "custom-call", "copy", "sort", "while", "conditional")


def compile_loop(config, num_classes=10, num_images=50_000):
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology="1x1x1"
    )
    mesh = Mesh(topology.devices, ("batch",))
    learner, sampler = parts.create_learner(config, mesh, num_classes, num_images)
    shape = experiment.source_shape(config, 3)
    step = feeds.resident_step(learner, sampler, shape, mesh)
    tables = [np.empty(size, np.int32) for size in ((), num_images, config.num_labels)]
    pixels = jax.ShapeDtypeStruct((num_images, math.prod(shape)), np.uint8)
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=devices.replicated(mesh)
        ),
        (jax.eval_shape(learner.init, 0), (Pool(*tables), pixels), np.int32(1)),
    )
    return dispatch.compile_step(
        dispatch.looped(step),
        mesh,
        *arguments,
        cuda_graph=gpu.is_on(config.cuda_graph, mesh),
    )


def size(shapes):
    arrays = re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in arrays
    )


def kernels_of_a_step(text):
    """Lists `(kind, bytes read and written, line)` for one pass of the outer loop."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) .*?\{\n(.*?)^\}", text, re.M | re.S))
    pattern = r"%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)"

    def walk(name):
        lines = re.findall(pattern, bodies[name])
        sizes = {name: size(shapes) for name, shapes, *_ in lines}
        for name, shapes, kind, operands, rest in lines:
            if kind == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                body = list(walk(re.search(r"body=%([^\s,]+)", rest)[1]))
                yield from body * (int(trips[1]) if trips else 1)
            elif kind in KERNELS:
                reads = [sizes[x] for x in re.findall(r"%([^\s,]+)", operands)]
                kind = "convolution" if "__cudnn" in rest else "other"
                kind = "fused layer" if "mosaic_gpu" in rest else kind
                yield kind, sizes[name] + sum(reads), f"{name} {shapes}{rest}"

    entry = bodies[re.search(r"^ENTRY %(\S+)", text, re.M)[1]]
    return list(walk(re.search(r" while\(.*body=%([^\s,]+)", entry)[1]))


def count_host_work(thunks):
    """Counts the CUDA graphs in XLA's list of thunks, and the loops outside them.

    The host drives such a loop, and waits for the device at each test of the outer one.
    """
    graphs = loops = 0
    graph_indent = None
    for indent, kind in re.findall(r"^( *)\d+: (k\w+)", thunks, re.M):
        if graph_indent is None or len(indent) <= graph_indent:
            graph_indent = len(indent) if kind == "kCommandBuffer" else None
            graphs += kind == "kCommandBuffer"
            loops += kind == "kWhile"
    return graphs, loops


def main():
    name, *changes = sys.argv[1:] or ["cifar10"]
    config = load_config(name, **dict(change.split("=") for change in changes))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={folder}"
        compiled = compile_loop(config)
        (thunks,) = Path(folder).glob("*jit_run*after_thunk_passes.txt")
        graphs, loops = count_host_work(thunks.read_text())
    counts, traffic = collections.Counter(), collections.Counter()
    for kind, moved, _ in kernels_of_a_step(compiled.as_text()):
        counts[kind] += 1
        traffic[kind] += moved
    for kind, count in counts.items():
        print(f"{kind}: {count}, with {traffic[kind] / 1e9:.2f} GB in and out")
    print(f"CUDA graphs: {graphs}. Loops that the host drives: {loops}")
    temporary = compiled.memory_analysis().temp_size_in_bytes
    print(f"Temporary memory: {temporary / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
