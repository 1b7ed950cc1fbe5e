"""Scores a model on held-out images, counting each exactly once."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from fullmatch_jax import losses
from fullmatch_jax.data.dataset import UNLABELED, Split
from fullmatch_jax.data.images import Shape, load_images
from fullmatch_jax.evaluation import calibration
from fullmatch_jax.runtime import devices

Scores = dict[str, float]
Shard = tuple[np.ndarray, np.ndarray]  # One host's images and labels of a batch.


def create_evaluator(
    model: nn.Module,
    splits: dict[str, Split],
    shape: Shape,
    mesh: Mesh,
    images_per_device: int,
    keep_decoded: bool,
    num_threads: int | None = None,
) -> Callable[[Any], Scores]:
    """Returns a function of the model's variables, for all hosts to call.

    That gives `top1`, `top5` and `balanced_accuracy` in percent and `test_loss` for the
    test split. A validation split has the same with `val_` in front, and `temperature`.
    With `keep_decoded` the images are decoded now and once, and otherwise in each call.
    """
    largest = max((len(split.labels) for split in splits.values()), default=1)
    # Equal batches leave the least padding.
    num_batches = math.ceil(largest / (mesh.size * images_per_device))
    batch_size = mesh.size * math.ceil(largest / (mesh.size * num_batches))
    kept = {
        name: list(_shards(split, shape, batch_size, num_threads))
        for name, split in splits.items()
        if keep_decoded
    }
    count = devices.jit(functools.partial(_count, model), mesh, static_argnums=0)

    def totals(variables: Any, shards: Iterable[Shard], calibrate: bool) -> Any:
        sums: list[tuple[Array, Array]] = []
        for shard in shards:
            jax.block_until_ready(sums[-2:-1])  # Or batches would pile up in memory.
            sums.append(count(calibrate, variables, *devices.shard(shard, mesh)))
        return jax.tree.map(
            lambda *each: np.sum(each, axis=0, dtype=float), *jax.device_get(sums)
        )

    def evaluate(variables: Any) -> Scores:
        scores = {}
        for name, split in splits.items():
            shards = kept.get(name) or _shards(split, shape, batch_size, num_threads)
            hits, sums = totals(variables, shards, name == "val")
            top5, loss, *costs = sums.tolist()
            sizes = np.bincount(split.labels, minlength=len(hits))
            prefix, total = "" if name == "test" else f"{name}_", len(split.labels)
            scores[f"{prefix}top1"] = 100 * float(hits.sum()) / total
            scores[f"{prefix}top5"] = 100 * top5 / total
            recalls = 100 * hits[sizes > 0] / sizes[sizes > 0]
            scores[f"{prefix}balanced_accuracy"] = round(float(recalls.mean()), 9)
            scores[f"{name}_loss"] = loss / total
            if costs:
                scores["temperature"] = calibration.best_temperature(np.array(costs))
        return scores

    return evaluate


def _count(
    model: nn.Module, calibrate: bool, variables: Any, images: Array, labels: Array
) -> tuple[Array, Array]:
    """Sums each class's hits, then top-5 hits, the loss and any calibration costs."""
    logits = jnp.asarray(model.apply(variables, images))
    real, labels = labels != UNLABELED, jnp.maximum(labels, 0)  # Not padding.
    rank = losses.class_rank(logits, labels)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    rows = jnp.stack([rank <= 5, loss])
    if calibrate:
        rows = jnp.concatenate([rows, calibration.costs(logits, labels)])
    hits = jax.nn.one_hot(labels, logits.shape[-1]) * (real & (rank == 1))[:, None]
    return hits.sum(axis=0), rows.sum(axis=1, where=real)


def _shards(
    split: Split, shape: Shape, batch_size: int, num_threads: int | None
) -> Iterator[Shard]:
    """Decodes this host's shard of each batch. The last is padded without labels."""
    size, count = batch_size // jax.process_count(), len(split.labels)
    for start in range(0, count, batch_size):
        first = start + jax.process_index() * size
        rows = range(count)[first : first + size]
        padding = size - len(rows)
        images = load_images(split.images, rows, shape, num_threads)
        labels = split.labels[first : first + size]
        yield (
            np.pad(images, [(0, padding), *[(0, 0)] * len(shape)]),
            np.pad(labels, (0, padding), constant_values=UNLABELED),
        )
