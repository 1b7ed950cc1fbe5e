"""Sources of data, the labeled subset, and the two feeds."""

from fullmatch_jax.data.dataset import Dataset, Split

__all__ = ["Dataset", "Split"]
