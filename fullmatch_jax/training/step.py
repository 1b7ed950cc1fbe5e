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
from fullmatch_jax.methods.interface import Batch, Method, Metrics, Output
from fullmatch_jax.training import devices


class TrainState(NamedTuple):
    """Everything that a checkpoint holds."""

    step: Array
    params: Any
    averaged_params: Any
    batch_stats: Any
    optimizer_state: Any
    method_state: Any

    @property
    def variables(self) -> dict[str, Any]:
        """The model that is scored and deployed."""
        return {"params": self.averaged_params, "batch_stats": self.batch_stats}


@dataclasses.dataclass(frozen=True)
class Learner:
    """A model, a method and an optimizer, as an initial state and a step.

    Attributes:
        model: A `Classifier`.
        method: Gives the loss.
        optimizer: Turns its gradient into updates.
        input_shape: Of one view.
        average_decay: Of the averaged weights.
        batch_norm_decay: Of the running statistics.
        joint_pass: Whether images that need no gradient share the others' pass, and so
            their batch statistics. That costs a backward pass over them.
        num_devices: How many devices a batch is split over.
        seed: For the random choices of the method and of dropout.
    """

    model: nn.Module
    method: Method
    optimizer: optax.GradientTransformation
    input_shape: Shape
    average_decay: float
    batch_norm_decay: float
    joint_pass: bool
    num_devices: int
    seed: int

    def init(self, seed: ArrayLike, given: Any = None) -> TrainState:
        """Returns the state before the first step, with any `given` variables."""
        images = jnp.zeros((1, *self.input_shape), jnp.uint8)
        drawn = self.model.init(jax.random.key(seed), images, method="outputs")
        variables = merge_variables(drawn, given or {})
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
        return next_state, jax.tree.map(jnp.mean, {"loss": loss, **metrics})

    def _loss(self, params: Any, state: TrainState, batch: Batch) -> tuple[Array, Any]:
        observed: list[Any] = []  # The batch statistics of each of the method's passes.
        # The sampler folds small numbers into the seed, so this counts from the top.
        key = jax.random.fold_in(jax.random.key(self.seed), ~state.step)
        method_key, dropout_key = jax.random.split(key)

        def run(params: Any, batches: Sequence[Array]) -> list[Output]:
            outputs, updated = self.model.apply(
                {"params": params, "batch_stats": state.batch_stats},
                devices.join_per_device(batches, self.num_devices),
                train=True,
                method="outputs",
                mutable="batch_stats",
                rngs={"dropout": jax.random.fold_in(dropout_key, len(observed))},
            )
            observed.append(updated.get("batch_stats", {}))
            sizes = [len(images) for images in batches]
            leaves, structure = jax.tree.flatten(Output(*outputs))
            parts = [
                devices.split_per_device(x, sizes, self.num_devices) for x in leaves
            ]
            return [
                jax.tree.unflatten(structure, each) for each in zip(*parts, strict=True)
            ]

        def forward(
            images: Sequence[Array], no_gradient: Sequence[Array] = ()
        ) -> list[Output]:
            if self.joint_pass or not (images and no_gradient):
                outputs = run(params, [*images, *no_gradient])
                rest = lax.stop_gradient(outputs[len(images) :])
                return outputs[: len(images)] + rest
            return run(params, images) + run(lax.stop_gradient(params), no_gradient)

        loss, method_state, metrics = self.method.loss(
            forward, state.method_state, batch, state.step, method_key
        )
        statistics = jax.tree.map(lambda *each: sum(each) / len(each), *observed)
        return loss, (statistics, method_state, metrics)


def merge_variables(variables: Any, others: Any) -> dict[str, Any]:
    """Adds a model's other parts to `variables`, in place of those of their names."""
    return {
        kind: {**variables.get(kind, {}), **others.get(kind, {})}
        for kind in ("params", "batch_stats")
    }


def moving_average(average: Any, value: Any, decay: float, step: Array) -> Any:
    """Updates an exponential moving average that forgets its initial value at once.

    The decay rises from 0, so that until it reaches `decay` the average spans about the
    last tenth of the steps so far. A short run is thus never scored on initial weights.
    """
    decay_now = jnp.minimum(decay, step / (step + 10))
    return optax.incremental_update(value, average, 1 - decay_now)
