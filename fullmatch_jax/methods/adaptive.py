"""The rules whose thresholds follow the model's progress."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from fullmatch_jax import losses
from fullmatch_jax.methods.interface import Metrics, Output, Task
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict


class Curriculum(NamedTuple):
    """FlexMatch's record of confident predictions."""

    table: Array  # [images]: each one's latest confident class, or -1.
    counts: Array  # [classes]: the table's histogram, so that no step reads it all.


def flexmatch(task: Task, threshold: float) -> Rule:
    """Lower thresholds for the slower classes (Zhang et al., 2021)."""

    def init() -> Curriculum:
        return Curriculum(
            jnp.full(task.num_images, -1, jnp.int32),
            jnp.zeros(task.num_classes, jnp.int32),
        )

    def select(state: Curriculum, seen: Evidence) -> tuple[Verdict, Curriculum]:
        # Images never yet confident count as a class, which is the paper's warm-up.
        unused = task.num_images - state.counts.sum()
        progress = state.counts / jnp.maximum(state.counts.max(), unused)
        thresholds = curriculum_thresholds(progress, threshold)
        labels = seen.logits.argmax(axis=-1)
        mask = losses.confidence_mask(seen.logits, thresholds[labels])
        confident = losses.confidence_mask(seen.logits, threshold)
        verdict = Verdict(mask, seen.logits, metrics={"threshold": thresholds.mean()})
        return verdict, _record(state, seen.indices, labels, confident)

    return Rule(init, select)


def curriculum_thresholds(progress: Array, threshold: float) -> Array:
    """Returns FlexMatch's threshold for each class, given its progress in [0, 1]."""
    return threshold * progress / (2 - progress)


def dash(task: Task) -> Rule:
    """A limit on each image's own loss, which falls over the run (Xu et al., 2021).

    Its state is the labeled loss at the end of a warm-up on the labels alone.
    """
    warmup, floor = task.warmup(2048), 0.05
    measured = max(warmup // 4, 1)
    period = max(task.num_steps * 10 // 1024, 1)

    def select(first_limit: Array, seen: Evidence) -> tuple[Verdict, Array]:
        since = seen.step - warmup
        loss = optax.softmax_cross_entropy_with_integer_labels(
            seen.labeled.logits, seen.labels
        )
        first_limit += ((-measured <= since) & (since < 0)) * loss.mean() / measured
        falls = jnp.maximum(since, 0) // period
        limit = jnp.maximum(1.0001 * 1.27**-falls * first_limit, floor)
        hard = jax.nn.one_hot(seen.logits.argmax(axis=-1), task.num_classes)
        targets = jnp.where(limit > floor, jax.nn.softmax(seen.logits / 0.5), hard)
        mask = (since >= 0) & (
            optax.softmax_cross_entropy(seen.logits, targets) <= limit
        )
        metrics: Metrics = {"loss_limit": (since >= 0) * limit}
        return Verdict(mask, seen.logits, targets, metrics), first_limit

    return Rule(lambda: jnp.zeros(()), select)


def freematch(task: Task, penalty_weight: float) -> Rule:
    """Thresholds from the model's mean confidence, and fairness (Wang et al., 2023)."""

    def init() -> dict[str, Array]:
        uniform = jnp.ones(task.num_classes) / task.num_classes
        return {"confidence": uniform[0], "marginal": uniform, "histogram": uniform}

    def votes(logits: Array) -> Array:
        return jax.nn.one_hot(logits.argmax(axis=-1), task.num_classes)

    def select(state: Any, seen: Evidence) -> tuple[Verdict, Any]:
        observed = {
            "confidence": seen.probabilities.max(axis=-1).mean(),
            "marginal": seen.probabilities.mean(axis=0),
            "histogram": votes(seen.logits).mean(axis=0),
        }
        state = task.average(state, observed)
        thresholds = state["confidence"] * state["marginal"] / state["marginal"].max()
        mask = losses.confidence_mask(
            seen.logits, thresholds[seen.logits.argmax(axis=-1)]
        )

        def fairness(strong: Sequence[Output]) -> tuple[Array, Metrics]:
            logits, accepted = strong[0].logits, mask[:, None]
            found = _per_vote(
                *(
                    x.sum(axis=0, where=accepted)
                    for x in (jax.nn.softmax(logits), votes(logits))
                )
            )
            wanted = _per_vote(state["marginal"], state["histogram"])
            value = mask.any() * jnp.sum(wanted * jnp.log(found + 1e-12))
            return 0.001 * penalty_weight * value, {"fairness": value}

        metrics: Metrics = {"threshold": state["confidence"]}
        return Verdict(mask, seen.logits, None, metrics, fairness), state

    return Rule(init, select)


def softmatch(task: Task) -> Rule:
    """A weight that falls smoothly below the mean confidence (Chen et al., 2023)."""

    def init() -> dict[str, Array]:
        return {"mean": jnp.ones(()) / task.num_classes, "variance": jnp.ones(())}

    def select(state: Any, seen: Evidence) -> tuple[Verdict, Any]:
        confidence = seen.probabilities.max(axis=-1)
        variance = confidence.var(ddof=min(len(confidence) - 1, 1))
        state = task.average(state, {"mean": confidence.mean(), "variance": variance})
        shortfall = jnp.minimum(confidence - state["mean"], 0)
        weights = jnp.exp(-2 * shortfall**2 / jnp.maximum(state["variance"], 1e-12))
        # Alignment changes the weights only, and not the pseudo-labels.
        return Verdict(
            weights, seen.weak.logits, None, {"threshold": state["mean"]}
        ), state

    return Rule(init, select)


def last_writes(indices: Array, values: Array, nowhere: int) -> tuple[Array, Array]:
    """Reorders writes, and sends to `nowhere` all but the last to each index.

    A scatter would leave open which of the repeated writes wins.
    """
    indices, values = lax.sort((indices, values), num_keys=1, is_stable=True)
    is_last = indices != jnp.append(indices[1:], nowhere)
    return jnp.where(is_last, indices, nowhere), values


def _record(
    state: Curriculum, indices: Array, labels: Array, confident: Array
) -> Curriculum:
    """Writes confident labels to the table."""
    nowhere = len(state.table)
    indices, labels = last_writes(
        jnp.where(confident, indices, nowhere), labels, nowhere
    )
    old = state.table.at[indices].get(mode="fill", fill_value=-1)
    counts = state.counts.at[labels].add((indices != nowhere).astype(jnp.int32))
    counts = counts.at[old].subtract((old >= 0).astype(jnp.int32))
    table = state.table.at[indices].set(labels.astype(jnp.int32), mode="drop")
    return Curriculum(table, counts)


def _per_vote(mass: Array, votes: Array) -> Array:
    """Returns `mass / votes` scaled to sum to 1, with 0 for a class with no votes."""
    has_votes = votes > 1e-30
    ratio = has_votes * mass / jnp.where(has_votes, votes, 1)
    return ratio / jnp.where(has_votes.any(), ratio.sum(), 1)
