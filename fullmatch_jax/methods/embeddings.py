"""An embedding of the features, and what CoMatch and SimMatch make of neighbors."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fullmatch_jax.methods.alignment import total_variation
from fullmatch_jax.methods.interface import Metrics
from fullmatch_jax.methods.rules import Evidence, Penalty, Verdict
from fullmatch_jax.models.layers import unit_length

_NEIGHBOR_WEIGHT = 0.1


class Embedding(nn.Module):
    """Maps features to `[batch, width]` vectors of unit length."""

    width: int
    hidden_width: int | None = None  # None is that of the features.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Dense(self.hidden_width or x.shape[-1])(x))
        return unit_length(nn.Dense(self.width)(x))


def smooth(evidence: Evidence, neighbors: Array, active: Array) -> Array:
    """Blends each image's probabilities with its neighbors', once `active`."""
    own = evidence.probabilities
    return own + active * _NEIGHBOR_WEIGHT * (neighbors - own)


def verdict(
    evidence: Evidence, targets: Array, threshold: float, penalty: Penalty
) -> Verdict:
    """Accepts the images whose soft `targets` are confident."""
    logits = jnp.log(jnp.maximum(targets, 1e-37))
    metrics: Metrics = {"smoothing": total_variation(targets, evidence.probabilities)}
    return Verdict(targets.max(axis=-1) >= threshold, logits, targets, metrics, penalty)
