"""Recomputes batch norm's statistics for the EMA weights.

The running ones belong to the live weights. Where those move quickly, as in a short run
at a high learning rate, they can fit the EMA weights so badly as to halve a score.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh

from fullmatch_jax.data.dataset import EncodedImages
from fullmatch_jax.data.images import Shape, load_images
from fullmatch_jax.runtime import devices
from fullmatch_jax.training.step import TrainState

_NUM_BATCHES, _MIN_BATCH = 4, 256
# A large image gives many more values to each statistic, and costs as much more.
_LARGE_SIDE, _MIN_BATCH_OF_LARGE = 200, 16


def create_recomputation(
    model: nn.Module,
    images: np.ndarray | EncodedImages,
    rows: np.ndarray,
    shape: Shape,
    batch_size: int,
    mesh: Mesh,
    num_threads: int | None,
) -> Callable[[TrainState], TrainState]:
    """Returns what replaces a state's statistics by those of a sample of `rows`.

    Training never reads the statistics, so this changes nothing but the scored model.
    """
    smallest = _MIN_BATCH_OF_LARGE if shape[0] >= _LARGE_SIDE else _MIN_BATCH
    size = batch_size * math.ceil(smallest / batch_size)
    sample = np.resize(np.random.RandomState(0).permutation(rows), (_NUM_BATCHES, size))
    own_rows = np.split(sample, jax.process_count(), axis=1)[jax.process_index()]
    batches = [
        devices.shard(load_images(images, list(x), shape, num_threads), mesh)
        for x in own_rows
    ]

    def observe(variables: Any, batch: jax.Array) -> Any:
        with nn.intercept_methods(_without_momentum):
            rngs = {"dropout": jax.random.key(0)}
            _, found = model.apply(
                variables, batch, True, mutable="batch_stats", rngs=rngs
            )
        return found["batch_stats"]

    def average(path: Any, running: jax.Array, *observed: jax.Array) -> jax.Array:
        # A user's model may keep other things there, such as spectral norm's vectors.
        is_batch_norms = path[-1].key in ("mean", "var")
        return sum(observed) / len(observed) if is_batch_norms else running  # type: ignore[return-value]

    compiled = devices.jit(observe, mesh)
    combine = devices.jit(functools.partial(jax.tree.map_with_path, average), mesh)

    def recompute(state: TrainState) -> TrainState:
        if not state.batch_stats:
            return state
        observed = [compiled(state.variables, batch) for batch in batches]
        return state._replace(batch_stats=combine(state.batch_stats, *observed))

    return recompute


def _without_momentum(call: Any, arguments: Any, options: Any, context: Any) -> Any:
    """Has Flax's batch norm store the batch's own statistics, as ours does."""
    if isinstance(context.module, nn.BatchNorm):
        object.__setattr__(context.module, "momentum", 0.0)  # On this call's own copy.
    return call(*arguments, **options)
