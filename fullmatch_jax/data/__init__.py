"""Datasets, the labeled subset, and the batches drawn from them."""
