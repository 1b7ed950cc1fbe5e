"""The trainer: state, step, loop, evaluation and the run folder."""

from fullmatch_jax.training.trainer import evaluate, train

__all__ = ["evaluate", "train"]
