"""Temperature scaling (Guo et al., 2017), from sums that hosts and batches can add."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from jax import Array, lax

from fullmatch_jax.evaluation import balanced

_TEMPERATURES = np.geomspace(1 / 16, 16, 161)
# A few labels that are all predicted right would drive the temperature to 0. A normal
# prior on its logarithm, with this deviation, holds it near 1 while labels are few.
_PRIOR_DEVIATION = 0.3
_MAX_LOGITS = 10**6


def costs(logits: Any, labels: Any) -> Array:
    """Returns the `[temperatures, batch]` cross-entropies of held-out images."""
    return lax.map(
        lambda t: optax.softmax_cross_entropy_with_integer_labels(logits / t, labels),
        jnp.asarray(_TEMPERATURES, jnp.float32),
    )


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the temperature for held-out logits, counting every class equally."""
    rows = slice(None, None, 1 + logits.size // _MAX_LOGITS)
    logits, labels = logits[rows], labels[rows]
    gaps = logits - np.take_along_axis(logits, labels[:, None], axis=1)
    # In NumPy, since JAX would compile `costs` for each new number of labels.
    each = [scipy.special.logsumexp(gaps / t, axis=1) for t in _TEMPERATURES]
    return best_temperature(len(labels) * (each @ balanced.class_weights(labels)))


def best_temperature(total_costs: np.ndarray) -> float:
    """Returns the most probable temperature, given `costs` summed over the images."""
    prior = 0.5 * (np.log(_TEMPERATURES) / _PRIOR_DEVIATION) ** 2
    return float(_TEMPERATURES[np.argmin(total_costs + prior)])
