"""Semi-supervised methods: confidence rules, and the objectives built from them."""

from fullmatch_jax.methods.interface import Batch, Method, Options, Output, Task
from fullmatch_jax.methods.registry import OwnMethod, create_method
from fullmatch_jax.methods.rules import Evidence, Rule, Verdict

__all__ = [
    "Batch",
    "Evidence",
    "Method",
    "Options",
    "Output",
    "OwnMethod",
    "Rule",
    "Task",
    "Verdict",
    "create_method",
]
