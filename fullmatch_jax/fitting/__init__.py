"""`fit`: from a few labeled photos and many unlabeled ones to a calibrated model."""

from fullmatch_jax.fitting.embedding import embed
from fullmatch_jax.fitting.procedure import fit
from fullmatch_jax.fitting.suggesting import suggest

__all__ = ["embed", "fit", "suggest"]
