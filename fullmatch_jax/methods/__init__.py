"""Semi-supervised methods: confidence rules, and the objectives built from them."""

from fullmatch_jax.methods.catalog import Options, OwnMethod, create_method
from fullmatch_jax.methods.interface import Batch, Method, Output, Task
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
