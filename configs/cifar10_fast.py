"""CIFAR-10 with 1,000 labels, in under three minutes on two CPU cores.

fullmatch train --config=cifar10_fast --config.minutes=10
"""

from fullmatch_jax import Config
from fullmatch_jax.recipes import fast_for_this_machine


def get_config() -> Config:
    return Config(
        dataset="tfds:cifar10",
        num_labels=1000,
        mean=(125.3 / 255, 123.0 / 255, 113.9 / 255),
        std=(63.0 / 255, 62.1 / 255, 66.7 / 255),
        **fast_for_this_machine(),
    )
