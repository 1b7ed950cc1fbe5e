"""Averages the steps' metrics for a line of the log."""

from collections.abc import Sequence

import jax
import numpy as np

from fullmatch_jax.methods.interface import Metrics, Ratio


def summarize(dispatches: Sequence[Metrics]) -> dict[str, float]:
    """Averages each metric over all the steps. A ratio of nothing is left out."""
    joined = jax.tree.map(
        lambda *parts: np.concatenate(parts, dtype=float), *dispatches
    )
    summary = {}
    for name, values in joined.items():
        if not isinstance(values, Ratio):
            summary[name] = float(values.mean())
        elif values.denominator.any():
            summary[name] = float(values.numerator.sum() / values.denominator.sum())
    return summary
