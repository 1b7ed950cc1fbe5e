"""AdaMatch (Berthelot et al., 2022)."""

from typing import Any

import jax

from fullmatch_jax import losses
from fullmatch_jax.methods import alignment, objectives
from fullmatch_jax.methods.interface import (
    Definition,
    Method,
    Options,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict


def create_rule(threshold: float) -> Rule:
    """A threshold relative to the labeled confidence."""

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        needed = threshold * jax.nn.softmax(evidence.labeled.logits).max(axis=-1).mean()
        mask = losses.confidence_mask(evidence.logits, needed)
        return Verdict(mask, evidence.logits, metrics={"threshold": needed}), state

    return Rule(dict, select)


def _create(task: Task, options: Options) -> Method:
    rule = create_rule(options.threshold)
    return objectives.from_rule(rule, task, options, aligner=alignment.tracking)


ADAMATCH = Definition(_create)
