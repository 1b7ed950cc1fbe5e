"""FixMatch (Sohn et al., 2020), and FullMatch: FixMatch with ANL and EML."""

import functools
from typing import Any

from fullmatch_jax import losses
from fullmatch_jax.methods import objectives
from fullmatch_jax.methods.interface import (
    Definition,
    Method,
    Options,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict


def create_rule(threshold: float) -> Rule:
    """One threshold for every class."""

    def select(state: Any, evidence: Evidence) -> tuple[Verdict, Any]:
        mask = losses.confidence_mask(evidence.logits, threshold)
        return Verdict(mask, evidence.logits), state

    return Rule(dict, select)


def _create(task: Task, options: Options, full: bool) -> Method:
    rule = create_rule(options.threshold)
    return objectives.from_rule(rule, task, options, full=full)


FIXMATCH = Definition(functools.partial(_create, full=False))
FULLMATCH = Definition(functools.partial(_create, full=True))
