"""`fit`: from a few labeled photos and many unlabeled ones to a calibrated model."""

from fullmatch_jax.fitting.procedure import fit

__all__ = ["fit"]
