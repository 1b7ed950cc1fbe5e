"""The trainer: its state, step, optimizers, feeds and loop."""

from fullmatch_jax.training.trainer import train

__all__ = ["train"]
