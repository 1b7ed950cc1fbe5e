"""CIFAR-10 as in the paper's Table 1, which has 40, 250 and 4000 labels.

fullmatch train --config=cifar10 --config.method=fullflex --config.num_labels=250
"""

from fullmatch_jax import Config


def get_config() -> Config:
    return Config(
        dataset="tfds:cifar10",
        num_labels=40,
        model="wrn-28-2",
        mean=(125.3 / 255, 123.0 / 255, 113.9 / 255),
        std=(63.0 / 255, 62.1 / 255, 66.7 / 255),
    )
