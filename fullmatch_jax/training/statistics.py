"""Measures batch norm's statistics for the averaged weights.

The running ones belong to the live weights. Where those move quickly, as in a short run
at a high learning rate, they can fit the averaged weights so badly as to halve a score.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh

from fullmatch_jax.data.dataset import EncodedImages
from fullmatch_jax.data.images import Shape, load_images
from fullmatch_jax.training import devices
from fullmatch_jax.training.step import TrainState

_NUM_BATCHES, _LEAST_BATCH = 4, 256
# A large image gives many more values to each statistic, and costs as much more.
_LARGE_SIDE, _LEAST_BATCH_OF_LARGE = 200, 16


def create_measurer(
    model: nn.Module,
    images: np.ndarray | EncodedImages,
    rows: np.ndarray,
    shape: Shape,
    batch_size: int,
    mesh: Mesh,
) -> Callable[[TrainState], TrainState]:
    """Returns what replaces a state's statistics by those of a sample of `rows`.

    Training never reads the statistics, so this changes nothing but the scored model.
    """
    least = _LEAST_BATCH_OF_LARGE if shape[0] >= _LARGE_SIDE else _LEAST_BATCH
    size = batch_size * math.ceil(least / batch_size)
    sample = np.resize(np.random.RandomState(0).permutation(rows), (_NUM_BATCHES, size))
    own_rows = np.split(sample, jax.process_count(), axis=1)[jax.process_index()]
    batches = [
        devices.shard(load_images(images, list(x), shape), mesh) for x in own_rows
    ]

    def add(total: Any, variables: Any, batch: jax.Array) -> Any:
        _, found = model.apply(variables, batch, True, mutable="batch_stats")
        return jax.tree.map(
            lambda a, b: a + b / _NUM_BATCHES, total, found["batch_stats"]
        )

    compiled = devices.jit(add, mesh)

    def measure(state: TrainState) -> TrainState:
        total = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.batch_stats)
        total = devices.replicate(total, mesh)
        for batch in batches:
            total = compiled(total, state.variables, batch)
        return state._replace(batch_stats=total)

    return measure
