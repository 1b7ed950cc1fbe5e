"""SimPro (Du et al., 2024), for long-tailed labels and a pool of unknown shape."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fullmatch_jax import losses
from fullmatch_jax.methods import objectives
from fullmatch_jax.methods.interface import Definition, Method, Options, Output, Task
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict
from fullmatch_jax.settings import setting

# The paper's runs update the priors this often, which makes 86 updates.
_INTERVAL, _MIN_UPDATES = 500, 86


class SimProOptions(Options):
    simpro_strength: float = setting(
        1.0, "Multiplies SimPro's log-priors. Its authors have 2 for CIFAR-10."
    )
    simpro_form: Literal["stable", "authors"] = setting(
        "stable",
        "`authors` counts only accepted images in the priors, and weighs the labels by "
        "their number. In short runs it collapses.",
    )


class Priors(NamedTuple):
    """Estimates of the classes' frequencies, and sums since their last update."""

    pool: Array
    overall: Array  # Of the labeled and the unlabeled images together.
    pool_counts: Array
    label_counts: Array


def create_rule(task: Task, options: SimProOptions) -> Rule:
    """Logit adjustment by priors that it estimates from its own pseudo-labels."""
    interval = min(max(task.num_steps // _MIN_UPDATES, 1), _INTERVAL)
    threshold, strength = options.threshold, options.simpro_strength
    is_stable, labeled_weight = options.simpro_form == "stable", 1.0
    if not is_stable:  # A labeled and an unlabeled image count equally over an epoch.
        labeled_weight = len(task.labels) / task.batch_size
        labeled_weight /= task.num_images / task.num_unlabeled

    def init() -> Priors:
        zeros = jnp.zeros(task.num_classes)
        return Priors(
            zeros + 1 / task.num_classes, zeros + task.label_prior, zeros, zeros
        )

    def select(state: Priors, evidence: Evidence) -> tuple[Verdict, Priors]:
        logits = evidence.logits + jnp.log(state.pool**strength + 1e-12)
        offset = jnp.log(state.overall**strength + 1e-12)
        targets, mask = (
            jax.nn.softmax(logits),
            losses.confidence_mask(logits, threshold),
        )

        def labeled_loss(output: Output) -> Array:
            value = objectives.labeled_loss(output.logits + offset, evidence.labels)
            return labeled_weight * value

        verdict = Verdict(
            mask,
            logits,
            targets,
            metrics={"pool_imbalance": state.pool.max() / (state.pool.min() + 1e-12)},
            labeled_loss=labeled_loss,
            strong_offset=offset,
        )
        labels = jax.nn.one_hot(evidence.labels, task.num_classes)
        # Counting only the accepted images lowers a hard class's prior, and so its
        # confidence, until none of it is left.
        counted = (mask | is_stable)[:, None]
        state = state._replace(
            pool_counts=state.pool_counts + targets.sum(axis=0, where=counted),
            label_counts=state.label_counts + labels.sum(axis=0),
        )
        is_due = (evidence.step + 1) % interval == 0
        return verdict, optax.tree.where(is_due, _update(state), state)

    views = ("strong", "second_strong")
    return Rule(init, select, views, num_taught=2, labeled_views=("labeled_strong",))


def _update(state: Priors) -> Priors:
    counts, zeros = state.pool_counts + state.label_counts, jnp.zeros_like(state.pool)
    found = state.pool_counts / (state.pool_counts.sum() + 1), counts / counts.sum()
    pool, overall = optax.incremental_update(found, (state.pool, state.overall), 0.1)
    return Priors(pool, overall, zeros, zeros)


def _create(task: Task, options: SimProOptions) -> Method:
    return objectives.from_rule(create_rule(task, options), task, options)


SIMPRO = Definition(
    _create, SimProOptions, refuses={"logit_adjustment": "it has its own"}
)
