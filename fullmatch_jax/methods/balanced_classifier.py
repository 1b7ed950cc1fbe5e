"""ABC (Lee et al., 2021): a second head, for long tails, which goes on any method.

It learns from masks that even out the classes, and it alone predicts.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from fullmatch_jax import losses
from fullmatch_jax.methods.interface import (
    Batch,
    Forward,
    Method,
    Options,
    Outcome,
    Output,
    Task,
)
from fullmatch_jax.models.classifier import linear_head


class Heads(nn.Module):
    """The method's own head, and the balanced one."""

    own: nn.Module
    balanced: nn.Module

    def __call__(self, features: Array) -> Array:
        if self.is_initializing():
            self.own(features)
        return self.balanced(features)


@dataclasses.dataclass
class _OwnForward:
    """Gives the method its own head's logits, and keeps the balanced head's."""

    forward: Any
    seen: list[tuple[Array, Array]] = dataclasses.field(default_factory=list)

    @property
    def head(self) -> nn.Module:
        return self.forward.head.own

    @property
    def projector(self) -> nn.Module:
        return self.forward.projector

    def __call__(
        self, images: Sequence[Array], no_gradient: Sequence[Array] = ()
    ) -> list[Output]:
        outputs = self.forward(images, no_gradient)
        self.seen += zip(
            [*images, *no_gradient], (x.logits for x in outputs), strict=True
        )
        own = [x._replace(logits=self.head(x.features)) for x in outputs]
        return own[: len(images)] + jax.lax.stop_gradient(own[len(images) :])

    def balanced_logits(self, images: Array) -> Array:
        """Returns those of a view, with no further pass if the method has run it."""
        known = [logits for view, logits in self.seen if view is images]
        return known[0] if known else self.forward([images])[0].logits


def draw(key: Array, task: Task) -> tuple[Array, Array]:
    """Draws a uniform number for each labeled image, and for each unlabeled one."""
    first, second = jax.random.split(key)
    return (
        jax.random.uniform(first, (task.batch_size,)),
        jax.random.uniform(second, (task.num_unlabeled,)),
    )


def add_to(method: Method, task: Task, options: Options) -> Method:
    """Returns `method`, with the balanced head and its loss."""

    def loss(
        forward: Forward, state: Any, batch: Batch, step: Array, key: Array
    ) -> Outcome:
        own_key, key = jax.random.split(key)
        own = _OwnForward(forward)
        total, state, metrics = method.loss(own, state, batch, step, own_key)

        chances = jnp.array(task.label_prior.min() / task.label_prior)
        labeled_draws, unlabeled_draws = draw(key, task)
        costs = optax.softmax_cross_entropy_with_integer_labels(
            own.balanced_logits(batch.labeled), batch.labels
        )
        value = jnp.mean((labeled_draws < chances[batch.labels]) * costs)
        if {"weak", "strong"} <= set(method.views):
            weak, strong = (
                own.balanced_logits(batch.views[x]) for x in ("weak", "strong")
            )
            chances = 1 - step / task.num_steps * (1 - chances)
            mask = losses.confidence_mask(weak, options.threshold)
            mask &= unlabeled_draws < chances[weak.argmax(axis=-1)]
            costs = losses.consistency_loss(weak, strong, mask=mask)
            value += options.unlabeled_weight * costs.mean()
        return total + value, state, metrics | {"abc": value}

    # Heads of zeros suit a pretrained backbone too.
    own, balanced = (linear_head(task.num_classes, zeros=True) for _ in range(2))
    return method._replace(
        loss=loss, head=Heads(method.head or own, balanced), predict=None
    )
