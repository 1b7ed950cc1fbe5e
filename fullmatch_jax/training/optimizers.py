"""The optimizers: FixMatch's SGD, AdamW for fine-tuning, and Muon for short runs."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fullmatch_jax.config import Config
from fullmatch_jax.errors import InputError

# As in the CIFAR-10 speed records. Each costs three products for every kernel.
_NEWTON_SCHULZ_STEPS = 3
# It fits the rates that were chosen for CIFAR-10, from 1,800 to 36,000 steps.
_RATE_EXPONENT = -0.4


def create_optimizer(
    config: Config, layer_order: Sequence[str] | None = None
) -> optax.GradientTransformation:
    """Builds the config's optimizer, with its schedule."""
    length = config.num_steps / (config.learning_rate_steps or config.num_steps)
    schedule = _create_schedule(config, config.learning_rate * length**_RATE_EXPONENT)
    if config.optimizer == "muon":
        optimizer = optax.contrib.muon(
            schedule,
            ns_steps=_NEWTON_SCHULZ_STEPS,
            beta=config.momentum,
            weight_decay=config.weight_decay,
            adam_learning_rate=_create_schedule(config, config.adam_learning_rate),
            muon_weight_dimension_numbers=_hidden_kernels,
        )
    elif config.optimizer == "adamw":
        optimizer = optax.adamw(
            schedule, config.momentum, weight_decay=config.weight_decay, mask=_decayed
        )
    else:
        optimizer = optax.chain(
            optax.add_decayed_weights(config.weight_decay, _decayed),
            optax.sgd(schedule, config.momentum, nesterov=True),
        )
    if config.tuned_blocks:
        optimizer = _freeze_below(
            optimizer, (layer_order or ())[: -config.tuned_blocks]
        )
    if config.layer_decay == config.backbone_rate == 1:
        return optimizer
    if config.layer_decay != 1 and layer_order is None:
        raise InputError(
            "layer_decay needs the model's `layer_order`: a tuple of its layers' names "
            "from input to output."
        )
    return optax.chain(
        optimizer,
        _scale_by_depth(config.backbone_rate, config.layer_decay, layer_order or ()),
    )


def _create_schedule(config: Config, peak: float) -> optax.Schedule:
    """Rises from 0, then follows 7/16 of a half cosine wave or a line down to 0."""
    warmup = round(config.warmup_fraction * config.num_steps)
    length = max(config.num_steps - warmup, 1)

    def schedule(step: Any) -> jax.Array:
        if config.schedule == "linear":
            falling = 1 - (step - warmup) / length
        else:
            falling = jnp.cos(7 / 16 * math.pi * (step - warmup) / length)
        return peak * jnp.where(step < warmup, step / max(warmup, 1), falling)

    return schedule


def _hidden_kernels(params: Any) -> Any:
    """Tells Muon how to read each kernel as a matrix, but for the stem's and head's."""

    def axes(path: Any, x: jax.Array) -> Any:
        names = [part.key for part in path]
        if names[-1] != "kernel" or "stem" in names or names[0] == "head":
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)

    return jax.tree.map_with_path(axes, params)


def _decayed(params: Any) -> Any:
    """Marks the kernels: all matrices but a transformer's positions."""
    return jax.tree.map_with_path(
        lambda path, x: x.ndim > 1 and path[-1].key != "stem_positions", params
    )


def _freeze_below(
    optimizer: optax.GradientTransformation, blocks: Sequence[str]
) -> optax.GradientTransformation:
    """Freezes the stem and those blocks, so that XLA drops their backward pass."""

    def is_frozen(path: Any, _: jax.Array) -> bool:
        part, layer = path[0].key, path[1].key
        return part == "backbone" and (layer in blocks or layer.startswith("stem"))

    return optax.partition(
        {False: optimizer, True: optax.set_to_zero()},
        lambda params: jax.tree.map_with_path(is_frozen, params),
    )


def _scale_by_depth(
    rate: float, decay: float, blocks: Sequence[str]
) -> optax.GradientTransformation:
    """Scales the backbone's updates by `rate`, and by `decay` for each block down.

    Any other layer counts as the last block, or as one below the first if it is a stem.
    """

    def scale(updates: Any, params: Any) -> Any:
        layers = updates.get("backbone", {})
        if layers and (unknown := [name for name in blocks if name not in layers]):
            raise InputError(
                f"The model's `layer_order` has {unknown[0]!r}, which is none of its "
                f"layers: {', '.join(layers)}."
            )

        def factor(name: str) -> float:
            if name in blocks:
                return decay ** (len(blocks) - blocks.index(name))
            return decay ** (len(blocks) + 1 if name.startswith("stem") else 1)

        scaled = {
            name: optax.tree.scale(rate * factor(name), x) for name, x in layers.items()
        }
        return updates | {"backbone": scaled} if layers else updates

    return optax.stateless(scale)
