"""ReMixMatch (Berthelot et al., 2020): guessed labels, mixed images and rotations."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from fullmatch_jax.methods import alignment, objectives
from fullmatch_jax.methods.interface import (
    Batch,
    Definition,
    Forward,
    Method,
    Options,
    Outcome,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict

_VIEWS = ("strong", "second_strong", "weak")


class Draws(NamedTuple):
    """One step's random choices."""

    mixup_weight: Array  # Of each image against its partner; at least a half.
    partners: Array  # [labeled + 3 * unlabeled]: a permutation.
    turns: Array  # [unlabeled]: quarter turns.


def create_rule() -> Rule:
    """Every image counts, with sharpened probabilities as the target."""

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        targets = jax.nn.softmax(evidence.logits / 0.5)
        return Verdict(jnp.ones(len(targets)), evidence.logits, targets), state

    return Rule(dict, select)


def _create(task: Task, options: Options) -> Method:
    rule, terms = objectives.apply_switches(
        create_rule(),
        task,
        options,
        threshold=objectives.DEFAULT_THRESHOLD,
        aligner=alignment.moving,
    )
    warmup = task.warmup(2**14)

    def loss(
        forward: Forward, state: Any, batch: Batch, step: Array, key: Array
    ) -> Outcome:
        (weak,) = forward([], no_gradient=[batch.views["weak"]])
        verdict, state = rule.select(
            state, objectives.gather_evidence(weak, None, batch, step, key)
        )
        assert verdict.targets is not None
        draws, count = draw(key, task), len(batch.labels)

        def mix(*parts: Array) -> Array:
            rows = jnp.concatenate(parts, dtype=jnp.float32)
            return (
                draws.mixup_weight * rows
                + (1 - draws.mixup_weight) * rows[draws.partners]
            )

        images = mix(batch.labeled, *(batch.views[name] for name in _VIEWS))
        labels = jax.nn.one_hot(batch.labels, task.num_classes)
        targets = mix(labels, *[verdict.targets] * len(_VIEWS))
        strong = batch.views["strong"]
        turns = jnp.broadcast_to(draws.turns[:, None, None, None], strong.shape)
        turned = lax.select_n(turns, *(jnp.rot90(strong, n, (1, 2)) for n in range(4)))
        mixed, unmixed, rotated = forward([images, strong, turned])

        adjusted = objectives.adjust(mixed.logits[:count], task, options)
        supervised = optax.softmax_cross_entropy(adjusted, targets[:count]).mean()
        mixup = optax.softmax_cross_entropy(mixed.logits, targets)[count:].mean()
        rotation = optax.softmax_cross_entropy_with_integer_labels(
            rotated.projection, draws.turns
        ).mean()
        consistency, metrics = terms.loss(verdict, unmixed.logits)
        unlabeled = jnp.minimum(step / warmup, 1) * (1.5 * mixup + 0.5 * consistency)
        unlabeled += 0.5 * options.penalty_weight * rotation
        metrics |= {"supervised": supervised, "mixup": mixup, "rotation": rotation}
        metrics |= objectives.describe_verdict(
            verdict, metrics["k"], batch.hidden_labels
        )
        return supervised + options.unlabeled_weight * unlabeled, state, metrics

    return Method(_VIEWS, rule.init, loss, projector=nn.Dense(4))


def draw(key: Array, task: Task) -> Draws:
    """Draws a step's choices, for the whole batch."""
    keys = jax.random.split(key, 3)
    weight = jax.random.beta(keys[0], 0.75, 0.75)
    return Draws(
        jnp.maximum(weight, 1 - weight),
        jax.random.permutation(
            keys[1], task.batch_size + len(_VIEWS) * task.num_unlabeled
        ),
        jax.random.randint(keys[2], (task.num_unlabeled,), 0, 4),
    )


REMIXMATCH = Definition(_create, needs_pixels=True)
