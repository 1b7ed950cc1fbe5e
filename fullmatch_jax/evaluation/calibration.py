"""Temperature scaling (Guo et al., 2017), from sums that hosts and batches can add."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

_TEMPERATURES = np.geomspace(1 / 16, 16, 161)
# A few labels that are all predicted right would drive the temperature to 0. A normal
# prior on its logarithm, with this deviation, holds it near 1 while labels are few.
_PRIOR_DEVIATION = 0.3


def costs(logits: Any, labels: Any) -> Array:
    """Returns the `[temperatures, batch]` cross-entropies of held-out images."""
    return lax.map(
        lambda t: optax.softmax_cross_entropy_with_integer_labels(logits / t, labels),
        jnp.asarray(_TEMPERATURES, jnp.float32),
    )


def best_temperature(total_costs: np.ndarray) -> float:
    """Returns the most probable temperature, given `costs` summed over the images."""
    prior = 0.5 * (np.log(_TEMPERATURES) / _PRIOR_DEVIATION) ** 2
    return float(_TEMPERATURES[np.argmin(total_costs + prior)])
