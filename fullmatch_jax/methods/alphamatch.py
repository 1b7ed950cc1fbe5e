"""AlphaMatch (Gong et al., 2021): an alpha-divergence in place of a threshold."""

from typing import Any

import jax
import jax.numpy as jnp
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
from fullmatch_jax.settings import setting


class AlphaMatchOptions(Options):
    alphamatch_alpha: float = setting(
        1.5, "The order of AlphaMatch's divergence.", low=1.01, high=10
    )
    alphamatch_beta: float = setting(
        0.5, "The strong view's weight in AlphaMatch.", low=0.001, high=0.999
    )
    alphamatch_temperature: float = setting(
        0.5, "Sharpens the weak view in AlphaMatch's target. 1 is none.", low=0.01
    )


def closest_target(weak: Array, strong: Array, alpha: float, beta: float) -> Array:
    """Returns the log-probabilities that diverge least from two views' logits."""
    powers = jnp.logaddexp(
        jnp.log(1 - beta) + (1 - alpha) * jax.nn.log_softmax(weak),
        jnp.log(beta) + (1 - alpha) * jax.nn.log_softmax(strong),
    )
    return lax.stop_gradient(jax.nn.log_softmax(powers / (1 - alpha)))


def divergence(log_target: Array, logits: Array, alpha: float) -> Array:
    """Returns each image's alpha-divergence of the target from its prediction."""
    terms = jnp.exp(alpha * log_target + (1 - alpha) * jax.nn.log_softmax(logits))
    return (terms.sum(axis=-1) - 1) / (alpha * (alpha - 1))


def _accept_all(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
    return Verdict(jnp.ones(len(evidence.logits)), evidence.logits), state


def _create(task: Task, options: AlphaMatchOptions) -> Method:
    alpha, beta = options.alphamatch_alpha, options.alphamatch_beta
    rule, terms = objectives.apply_switches(
        Rule(dict, _accept_all),
        task,
        options,
        threshold=objectives.DEFAULT_THRESHOLD,
        aligner=alignment.moving,
    )

    def loss(
        forward: Forward, state: Any, batch: Batch, step: Array, key: Array
    ) -> Outcome:
        # Unlike in the other methods, the weak view has a gradient too.
        labeled, strong, weak = forward(
            [batch.labeled, batch.views["strong"], batch.views["weak"]]
        )
        verdict, state = rule.select(
            state, objectives.gather_evidence(weak, labeled, batch, step, key)
        )
        # Unless it is sharpened, the two views can agree by both being unsure.
        sharpened = verdict.logits / options.alphamatch_temperature
        target = closest_target(sharpened, strong.logits, alpha, beta)
        from_weak = divergence(target, weak.logits, alpha).mean()

        def consistency(logits: Array) -> Array:
            return (1 - beta) * from_weak + beta * divergence(
                target, logits, alpha
            ).mean()

        verdict = verdict._replace(
            metrics=(verdict.metrics or {}) | {"weak_divergence": from_weak},
            consistency=consistency,
        )
        unlabeled, metrics = terms.loss(verdict, strong.logits)
        metrics["supervised"] = supervised = objectives.labeled_loss(
            objectives.adjust(labeled.logits, task, options), batch.labels
        )
        metrics |= objectives.describe_verdict(
            verdict, metrics["k"], batch.hidden_labels
        )
        return supervised + options.unlabeled_weight * unlabeled, state, metrics

    # The divergence grows exponentially where two confident views disagree.
    return Method(("weak", "strong"), rule.init, loss, clip_norm=10)


ALPHAMATCH = Definition(_create, AlphaMatchOptions)
