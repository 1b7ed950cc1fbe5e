"""Distribution alignment (Berthelot et al., 2020), which goes in front of any rule.

It scales each class's probability by how far the model's average prediction falls
short of a target, so that no class takes the others' images.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fullmatch_jax.methods.interface import Task
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict


class Aligner(NamedTuple):
    """`align` maps `(state, evidence)` to `(aligned logits, next state)`."""

    init: Callable[[], Any]
    align: Callable[[Any, Evidence], tuple[Array, Any]]


def in_front_of(rule: Rule, aligner: Aligner) -> Rule:
    """Returns `rule`, with aligned logits in place of the weak view's."""

    def select(state: Any, seen: Evidence) -> tuple[Verdict, Any]:
        aligned, alignment = aligner.align(state["alignment"], seen)
        verdict, inner = rule.select(state["rule"], seen._replace(weak=aligned))
        return verdict, {"alignment": alignment, "rule": inner}

    return Rule(lambda: {"alignment": aligner.init(), "rule": rule.init()}, select)


def moving(task: Task) -> Aligner:
    """Aligns a moving average of the predictions with the labels' frequencies."""

    def align(average: Array, seen: Evidence) -> tuple[Array, Array]:
        decay = jnp.where(seen.step == 0, 0, task.decay)
        mean = jax.nn.softmax(seen.weak).mean(axis=0)
        average = decay * average + (1 - decay) * mean
        return _rescale(seen.weak, average, task.label_frequencies), average

    return Aligner(lambda: jnp.zeros(task.num_classes), align)


def _rescale(logits: Array, average: Array, target: Any) -> Array:
    return logits + jnp.log((target + 1e-6) / (average + 1e-6))
