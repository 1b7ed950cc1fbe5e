"""CIFAR-100 as in the paper's Table 1, which has 400, 2500 and 10000 labels.

fullmatch train --config=cifar100 --config.method=fullflex --config.num_labels=2500
"""

from fullmatch_jax import Config


def get_config() -> Config:
    return Config(
        dataset="tfds:cifar100",
        num_labels=400,
        model="wrn-28-8",
        weight_decay=1e-3,
        mean=(129.3 / 255, 124.1 / 255, 112.4 / 255),
        std=(68.2 / 255, 65.4 / 255, 70.4 / 255),
    )
