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
    """`track` maps `(state, evidence)` to `(average, target, next state)`."""

    init: Callable[[], Any]
    track: Callable[[Any, Evidence], tuple[Array, Any, Any]]


def in_front_of(rule: Rule, aligner: Aligner) -> Rule:
    """Returns `rule`, with aligned logits in place of the weak view's."""

    def init() -> dict[str, Any]:
        return {"alignment": aligner.init(), "rule": rule.init()}

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        average, target, tracked = aligner.track(state["alignment"], evidence)
        shift = jnp.log((target + 1e-6) / (average + 1e-6))
        aligned = evidence._replace(logits=evidence.logits + shift)
        verdict, inner = rule.select(state["rule"], aligned)
        moved = total_variation(aligned.probabilities, evidence.probabilities)
        verdict = verdict._replace(
            metrics={**(verdict.metrics or {}), "alignment": moved}
        )
        return verdict, {"alignment": tracked, "rule": inner}

    def predict(state: Any, *arguments: Any) -> Array:
        assert rule.predict
        return rule.predict(state["rule"], *arguments)

    return rule._replace(init=init, select=select, predict=rule.predict and predict)


def moving(task: Task) -> Aligner:
    """Aligns a moving average of the predictions with the labels' frequencies."""

    def track(average: Array, evidence: Evidence) -> tuple[Array, Any, Array]:
        mean = evidence.probabilities.mean(axis=0)
        average = jnp.where(evidence.step == 0, mean, task.average(average, mean))
        return average, task.label_frequencies, average

    return Aligner(lambda: jnp.zeros(task.num_classes), track)


def tracking(task: Task) -> Aligner:
    """Aligns it with a moving average of the predictions for labeled images."""
    unlabeled = moving(task)

    def init() -> dict[str, Array]:
        uniform = jnp.ones(task.num_classes) / task.num_classes
        return {"average": unlabeled.init(), "target": uniform}

    def track(state: Any, evidence: Evidence) -> tuple[Array, Any, Any]:
        average, _, _ = unlabeled.track(state["average"], evidence)
        mean = jax.nn.softmax(evidence.labeled.logits).mean(axis=0)
        target = task.average(state["target"], mean)
        return average, target, {"average": average, "target": target}

    return Aligner(init, track)


def window(task: Task, length: int = 32) -> Aligner:
    """Aligns the mean of the last `length` batches with the labels' frequencies."""

    def track(ring: Array, evidence: Evidence) -> tuple[Array, Any, Array]:
        ring = ring.at[evidence.step % length].set(evidence.probabilities.mean(axis=0))
        return ring.mean(axis=0), task.label_frequencies, ring

    return Aligner(lambda: jnp.zeros((length, task.num_classes)), track)


def within_batch(task: Task) -> Aligner:
    """Aligns each batch's own mean with the labels' frequencies."""

    def track(state: Any, evidence: Evidence) -> tuple[Array, Any, Any]:
        return evidence.probabilities.mean(axis=0), task.label_frequencies, state

    return Aligner(dict, track)


def total_variation(first: Array, second: Array) -> Array:
    """Returns the mean total variation distance between rows of probabilities."""
    return jnp.abs(first - second).sum(axis=-1).mean() / 2
