"""Measurements that have no peer. Each runs in a process of its own and prints JSON."""

import contextlib
import json
import math
import statistics
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import fullmatch_jax
from benchmarks import parts
from benchmarks.agreement import agreement
from benchmarks.profile import profile
from fullmatch_jax import files, models
from fullmatch_jax.runs import logs
from fullmatch_jax.runs.checkpoints import Checkpoints
from fullmatch_jax.training import loop, metrics


def seconds(function, choose=statistics.median, repeats=30):
    """Times a call, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return choose(times[1:])


def hardware():
    """The device, and the best rates that it reaches in the step's precision."""
    on_cpu = jax.default_backend() == "cpu"
    dtype, side = (jnp.float32, 2048) if on_cpu else (jnp.bfloat16, 8192)
    # A GPU multiplies constants faster than it does real data.
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    vector = [jnp.ones(16 * side**2, dtype)]
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)

    def touch():
        vector[0] = increment(vector[0])
        return vector

    return {
        "platform": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "flops": 2 * side**3 / seconds(lambda: matrix @ matrix, min),
        "bandwidth": 2 * vector[0].nbytes / seconds(touch, min),
        "value_bytes": matrix.itemsize,
    }


def forward_cost(model, image_size):
    """One image's arithmetic in direct convolutions, and the values that they make."""
    cost = {"flops": 0, "values": 0}

    def count(call, arguments, options, context):
        result = call(*arguments, **options)
        if isinstance(context.module, nn.Conv) and context.method_name == "__call__":
            taps = math.prod(context.module.kernel_size) * arguments[0].shape[-1]
            cost["flops"] += 2 * taps * result.size
            cost["values"] += result.size
        return result

    backbone = models.find_architecture(model).build(models.Layers(), 0)
    image = np.zeros((1, image_size, image_size, 3), np.float32)
    with nn.intercept_methods(count):
        jax.eval_shape(lambda: backbone.init(jax.random.key(0), image, False))
    return cost


def overheads(config, steps, **settings):
    """The seconds of a step with each method, of a log line and of a checkpoint."""
    config = fullmatch_jax.load_config(config, **settings)
    fullmatch_jax.tune_process()
    advances, times = {}, {"fixmatch": [], "fullmatch": []}
    with contextlib.ExitStack() as stack:
        for config.method in times:
            state, feed = parts.start_run(config)
            advances[config.method] = stack.enter_context(feed)
        for turn in range(40):
            for method in sorted(times, reverse=turn % 2):
                start = time.perf_counter()
                state, history = advances[method](state, steps)
                times[method].append((time.perf_counter() - start) / steps)

        folder = files.absolute_path(".")
        log = stack.enter_context(contextlib.closing(logs.MetricsLog(folder, 0)))
        saver = stack.enter_context(Checkpoints(folder, 3))
        stalls, saves = [], []
        for step in range(1, 8):
            start = time.perf_counter()
            saver.save(step, state)
            stalls.append(time.perf_counter() - start)
            saver.wait()
            saves.append(time.perf_counter() - start)
        line = seconds(
            lambda: (log.write(1, metrics.summarize([history])), loop.is_finite(state))
        )
    step, save = statistics.median(times["fullmatch"]), statistics.median(saves)
    extra = 100 * (np.divide(times["fullmatch"], times["fixmatch"]) - 1)
    # A background save is counted whole, since it takes a CPU's cores from the step.
    log_every, _, checkpoint_every = config.intervals
    bookkeeping = line / log_every + save / checkpoint_every
    return {
        "step_seconds": step,
        "fullmatch_over_fixmatch_percent": np.median(extra),
        "its_standard_error": 1.25 * extra.std() / math.sqrt(len(extra)),
        "log_line_seconds": line,
        "checkpoint_stall_seconds": statistics.median(stalls),
        "checkpoint_seconds": save,
        "logs_and_checkpoints_percent": 100 * bookkeeping / step,
    }


if __name__ == "__main__":
    measures = (hardware, forward_cost, overheads, agreement, profile)
    measure = {f.__name__: f for f in measures}[sys.argv[1]]
    print(json.dumps(measure(**json.loads(sys.argv[2]))))
