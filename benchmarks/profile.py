"""Saves a profile of the step, and sums its GPU kernels' times by kind."""

import collections
import re
from pathlib import Path

import jax

import fullmatch_jax
from benchmarks import parts

STEPS = 8
# The first pattern that a kernel's name has decides.
KINDS = {
    "fused layers": "mosaic_gpu",
    "cuDNN and cuBLAS": "cudnn|xmma|cutlass|nvjet|gemm|nhwc",
    "reductions": "reduce",
    "other kernels": "",
}


def profile(config, folder, **settings):
    """Returns the milliseconds and kernels of a step. Kernels may overlap in time."""
    config = fullmatch_jax.load_config(config, **settings)
    fullmatch_jax.tune_process()
    state, feed = parts.start_run(config)
    with feed as advance:
        state, _ = advance(state, STEPS)
        with jax.profiler.trace(folder):
            advance(state, STEPS)

    newest = max(Path(folder).rglob("*.xplane.pb"))
    saved = jax.profiler.ProfileData.from_file(str(newest))
    lines = [line for x in saved.planes if "GPU" in x.name for line in x.lines]
    totals = collections.Counter()
    for event in (x for line in lines if "Stream" in line.name for x in line.events):
        kind = next(k for k, pattern in KINDS.items() if re.search(pattern, event.name))
        totals[f"{kind}, ms"] += event.duration_ns / 1e6 / STEPS
        totals[f"{kind}, count"] += 1 / STEPS
    return dict(sorted(totals.items()))
