"""The trainer: state, step, loop, evaluation and the run folder."""

from fullmatch_jax.training.stored import evaluate
from fullmatch_jax.training.trainer import train

__all__ = ["evaluate", "train"]
