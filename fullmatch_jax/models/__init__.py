"""Image classifiers, and the families of backbones inside them."""

from fullmatch_jax.models.classifier import (
    Classifier,
    Output,
    linear_head,
    merge_variables,
)
from fullmatch_jax.models.family import Architecture, PretrainedArchitecture
from fullmatch_jax.models.layers import Layers
from fullmatch_jax.models.registry import NAMES, find_architecture

__all__ = [
    "NAMES",
    "Architecture",
    "Classifier",
    "Layers",
    "Output",
    "PretrainedArchitecture",
    "find_architecture",
    "linear_head",
    "merge_variables",
]
