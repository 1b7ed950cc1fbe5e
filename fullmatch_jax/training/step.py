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
from fullmatch_jax.models import Classifier, merge_variables
from fullmatch_jax.runtime import devices


class TrainState(NamedTuple):
    """Everything that a checkpoint holds."""

    step: Array
    params: Any
    averaged_params: Any  # Their EMA. The fields' names are those in checkpoints.
    batch_stats: Any
    optimizer_state: Any
    method_state: Any

    @property
    def variables(self) -> dict[str, Any]:
        """The model that is scored and deployed."""
        return {
            "params": self.averaged_params,
            "batch_stats": self.batch_stats,
            "method": {"state": self.method_state},
        }


@dataclasses.dataclass(frozen=True)
class Learner:
    """A model, a method and an optimizer, as an initial state and a step.

    Attributes:
        model: The part of the network that trains.
        method: Gives the loss.
        optimizer: Turns its gradient into updates.
        input_shape: Of one view.
        ema_decay: Of the weights' EMA.
        batch_norm_decay: Of the running statistics.
        joint_pass: Whether images that need no gradient run in one batch with the
            others, and so with their batch statistics.
        num_devices: How many devices a batch is split over.
        seed: For the random choices of the method and of dropout.
    """

    model: Classifier
    method: Method
    optimizer: optax.GradientTransformation
    input_shape: Shape
    ema_decay: float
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
        if self.method.clip_norm:
            gradients = clip_each_part(gradients, self.method.clip_norm)
        updates, optimizer_state = self.optimizer.update(
            gradients, state.optimizer_state, state.params
        )
        params = optax.apply_updates(state.params, updates)
        next_state = TrainState(
            step=state.step + 1,
            params=params,
            averaged_params=update_ema(
                state.averaged_params, params, self.ema_decay, state.step
            ),
            batch_stats=update_ema(
                state.batch_stats, statistics, self.batch_norm_decay, state.step
            ),
            optimizer_state=optimizer_state,
            method_state=method_state,
        )
        return next_state, jax.tree.map(jnp.mean, {"loss": loss, **metrics})

    def _loss(self, params: Any, state: TrainState, batch: Batch) -> tuple[Array, Any]:
        # The sampler folds small numbers into the seed, so this counts from the top.
        key = jax.random.fold_in(jax.random.key(self.seed), ~state.step)
        method_key, dropout_key = jax.random.split(key)
        forward = _Forward(self, params, state.batch_stats, dropout_key)
        loss, method_state, metrics = self.method.loss(
            forward, state.method_state, batch, state.step, method_key
        )
        statistics = jax.tree.map(
            lambda *each: sum(each) / len(each), *forward.observed
        )
        return loss, (statistics, method_state, metrics)


@dataclasses.dataclass
class _Forward:
    """Runs the network for a method's loss, and keeps each pass's batch statistics."""

    learner: Learner
    params: Any
    batch_stats: Any
    dropout_key: Array
    observed: list[Any] = dataclasses.field(default_factory=list)

    @property
    def head(self) -> nn.Module:
        return self.learner.model.head.bind({"params": self.params["head"]})

    @property
    def projector(self) -> nn.Module:
        assert self.learner.model.projector
        return self.learner.model.projector.bind({"params": self.params["projector"]})

    def __call__(
        self, images: Sequence[Array], no_gradient: Sequence[Array] = ()
    ) -> list[Output]:
        if self.learner.joint_pass or not (images and no_gradient):
            outputs = self._run(self.params, [*images, *no_gradient])
            return outputs[: len(images)] + lax.stop_gradient(outputs[len(images) :])
        outputs = self._run(self.params, images)
        return outputs + self._run(lax.stop_gradient(self.params), no_gradient)

    def _run(self, params: Any, batches: Sequence[Array]) -> list[Output]:
        """Runs several batches as one, and returns an output for each."""
        num_devices = self.learner.num_devices
        output, updated = self.learner.model.apply(
            {"params": params, "batch_stats": self.batch_stats},
            devices.join_per_device(batches, num_devices),
            train=True,
            method="outputs",
            mutable="batch_stats",
            rngs={"dropout": jax.random.fold_in(self.dropout_key, len(self.observed))},
        )
        self.observed.append(updated.get("batch_stats", {}))
        sizes = [len(images) for images in batches]
        leaves, structure = jax.tree.flatten(output)
        parts = [devices.split_per_device(x, sizes, num_devices) for x in leaves]
        return [
            jax.tree.unflatten(structure, each) for each in zip(*parts, strict=True)
        ]


def clip_each_part(gradients: dict[str, Any], norm: float) -> dict[str, Any]:
    """Clips the gradients of the backbone, the head and the projector separately."""
    clip = optax.clip_by_global_norm(norm)
    return {part: clip.update(x, clip.init(x))[0] for part, x in gradients.items()}


def update_ema(average: Any, value: Any, decay: float, step: Array) -> Any:
    """Updates an EMA that forgets its initial value at once.

    The decay rises from 0, so that until it reaches `decay` the average spans about the
    last tenth of the steps so far. A short run is thus never scored on initial weights.
    """
    decay_now = jnp.minimum(decay, step / (step + 10))
    return optax.incremental_update(value, average, 1 - decay_now)
