"""Scores a model on held-out images, counting each exactly once."""

import functools
from collections.abc import Callable, Iterator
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
from fullmatch_jax.training import devices

Scores = dict[str, float]


def create_evaluator(
    model: nn.Module,
    splits: dict[str, Split],
    shape: Shape,
    mesh: Mesh,
    images_per_device: int,
) -> Callable[[Any, Any], Scores]:
    """Decodes `splits`, and returns a function of weights and batch statistics.

    That gives `top1` and `top5` in percent and `test_loss` for the test split, and
    `val_top1`, `val_top5` and `val_loss` for a validation split.
    """
    images = {
        name: load_images(split.images, len(split.labels), shape)
        for name, split in splits.items()
    }
    largest = max(len(split.labels) for split in splits.values())
    batch_size = mesh.size * min(images_per_device, -(-largest // mesh.size))
    count = jax.jit(
        functools.partial(_count, model), out_shardings=devices.replicated(mesh)
    )

    def evaluate(params: Any, batch_stats: Any) -> Scores:
        variables = {"params": params, "batch_stats": batch_stats}
        scores = {}
        for name, split in splits.items():
            sums = [
                count(variables, *jax.device_put(batch, devices.sharded(mesh)))
                for batch in _padded_batches(images[name], split.labels, batch_size)
            ]
            top1, top5, loss = np.sum(
                jax.device_get(sums), axis=0, dtype=float
            ).tolist()
            prefix, total = "" if name == "test" else f"{name}_", len(split.labels)
            scores[f"{prefix}top1"] = 100 * top1 / total
            scores[f"{prefix}top5"] = 100 * top5 / total
            scores[f"{name}_loss"] = loss / total
        return scores

    return evaluate


def _count(model: nn.Module, variables: Any, images: Array, labels: Array) -> Array:
    """Sums top-1 hits, top-5 hits and the loss over a batch, leaving out padding."""
    logits = jnp.asarray(model.apply(variables, images))
    real, labels = labels != UNLABELED, jnp.maximum(labels, 0)
    rank = losses.class_rank(logits, labels)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.stack([rank == 1, rank <= 5, loss]).sum(axis=1, where=real)


def _padded_batches(
    images: np.ndarray, labels: np.ndarray, batch_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for start in range(0, len(labels), batch_size):
        rows = start + np.arange(batch_size)
        indices = np.minimum(rows, len(labels) - 1)
        yield images[indices], np.where(rows == indices, labels[indices], UNLABELED)
