"""The training state, and the pure step that advances it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from fullmatch_jax.data.images import Shape
from fullmatch_jax.methods.interface import Batch, Method, Metrics
from fullmatch_jax.training import devices


class TrainState(NamedTuple):
    """Everything that a checkpoint holds."""

    step: Array
    params: Any
    averaged_params: Any
    batch_stats: Any
    optimizer_state: Any
    method_state: Any


@dataclasses.dataclass(frozen=True)
class Learner:
    """A model, a method and an optimizer, as an initial state and a step.

    Attributes:
        model: Maps `(images, train)` to logits.
        method: Gives the loss.
        optimizer: Turns its gradient into updates.
        image_shape: A view's height, width and channels.
        average_decay: Of the averaged weights.
        batch_norm_decay: Of the running statistics.
        joint_pass: Whether images that need no gradient share the others' pass, and so
            their batch statistics. That costs a backward pass over them.
        num_devices: How many devices a batch is split over.
    """

    model: nn.Module
    method: Method
    optimizer: optax.GradientTransformation
    image_shape: Shape
    average_decay: float
    batch_norm_decay: float
    joint_pass: bool
    num_devices: int

    def init(self, seed: ArrayLike) -> TrainState:
        """Returns the state before the first step."""
        images = jnp.zeros((1, *self.image_shape), jnp.uint8)
        variables = self.model.init(jax.random.key(seed), images)
        params = variables["params"]
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            params=params,
            averaged_params=params,
            batch_stats=variables["batch_stats"],
            optimizer_state=self.optimizer.init(params),
            method_state=self.method.init(),
        )

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """Learns from one batch."""
        (loss, (statistics, method_state, metrics)), gradients = jax.value_and_grad(
            self._loss, has_aux=True
        )(state.params, state, batch)
        updates, optimizer_state = self.optimizer.update(
            gradients, state.optimizer_state, state.params
        )
        params = optax.apply_updates(state.params, updates)
        next_state = TrainState(
            step=state.step + 1,
            params=params,
            averaged_params=moving_average(
                state.averaged_params, params, self.average_decay, state.step
            ),
            batch_stats=moving_average(
                state.batch_stats, statistics, self.batch_norm_decay, state.step
            ),
            optimizer_state=optimizer_state,
            method_state=method_state,
        )
        return next_state, {"loss": loss, **metrics}

    def _loss(self, params: Any, state: TrainState, batch: Batch) -> tuple[Array, Any]:
        observed = []  # The batch statistics of each pass that the method makes.

        def run(params: Any, batches: Sequence[Array]) -> list[Array]:
            logits, updated = self.model.apply(
                {"params": params, "batch_stats": state.batch_stats},
                devices.join_per_device(batches, self.num_devices),
                train=True,
                mutable="batch_stats",
            )
            observed.append(updated["batch_stats"])
            sizes = [len(images) for images in batches]
            return devices.split_per_device(logits, sizes, self.num_devices)

        def forward(
            images: Sequence[Array], no_gradient: Sequence[Array] = ()
        ) -> list[Array]:
            if self.joint_pass or not no_gradient:
                logits = run(params, [*images, *no_gradient])
                return logits[: len(images)] + lax.stop_gradient(logits[len(images) :])
            return run(params, images) + run(lax.stop_gradient(params), no_gradient)

        loss, method_state, metrics = self.method.loss(
            forward, state.method_state, batch
        )
        statistics = jax.tree.map(lambda *each: sum(each) / len(each), *observed)
        return loss, (statistics, method_state, metrics)


def moving_average(average: Any, value: Any, decay: float, step: Array) -> Any:
    """Updates an exponential moving average that forgets its initial value at once.

    The decay rises from 0, so that until it reaches `decay` the average spans about the
    last tenth of the steps so far. A short run is thus never scored on initial weights.
    """
    decay_now = jnp.minimum(decay, step / (step + 10))
    return optax.incremental_update(value, average, 1 - decay_now)
