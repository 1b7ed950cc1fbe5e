"""UDA (Xie et al., 2020)."""

from typing import Any

import jax

from fullmatch_jax import losses
from fullmatch_jax.methods import objectives
from fullmatch_jax.methods.interface import (
    Definition,
    Method,
    Options,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict
from fullmatch_jax.settings import setting


class UdaOptions(Options):
    uda_threshold: float = setting(0.8, "UDA's confidence threshold.", high=1)


def create_rule(threshold: float, temperature: float = 0.4) -> Rule:
    """One threshold, and sharpened probabilities as the target."""

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        targets = jax.nn.softmax(evidence.logits / temperature)
        gain = targets.max(axis=-1) - evidence.probabilities.max(axis=-1)
        mask = losses.confidence_mask(evidence.logits, threshold)
        return Verdict(
            mask, evidence.logits, targets, {"sharpening": gain.mean()}
        ), state

    return Rule(dict, select)


def _create(task: Task, options: UdaOptions) -> Method:
    rule = create_rule(options.uda_threshold)
    return objectives.from_rule(rule, task, options, threshold=options.uda_threshold)


UDA = Definition(_create, UdaOptions)
