"""Semi-supervised methods: confidence rules, and the objectives built from them."""

import functools
from typing import Any

from fullmatch_jax import losses
from fullmatch_jax.methods import alignment, objectives, rules
from fullmatch_jax.methods.interface import Method, Task


def create_method(
    name: str,
    task: Task,
    *,
    align: bool | None = None,
    threshold: float,
    unlabeled_weight: float,
    **loss_options: Any,
) -> Method:
    """Builds a method by name. `loss_options` go to `losses.fullmatch_loss`."""
    if name == "supervised":
        return objectives.supervised()
    fixed = rules.fixed_threshold(threshold)
    flexible = rules.flexible_threshold(threshold, task.num_classes, task.num_images)
    full = functools.partial(losses.fullmatch_loss, threshold=threshold, **loss_options)
    rule, full_loss = {
        "fixmatch": (fixed, None),
        "flexmatch": (flexible, None),
        "fullmatch": (fixed, full),
        "fullflex": (flexible, full),
    }[name]
    if align:
        rule = alignment.in_front_of(rule, alignment.moving(task))
    return objectives.pseudo_labeling(rule, unlabeled_weight, full_loss)
