"""SVHN with its extra split, as in the paper's Table 1, which has 40 and 1000 labels.

fullmatch train --config=svhn --config.method=fullflex --config.num_labels=1000
"""

from fullmatch_jax import Config


def get_config() -> Config:
    return Config(
        dataset="tfds:svhn_cropped",
        num_labels=40,
        model="wrn-28-2",
        flip=False,
        mean=(0.4380, 0.4440, 0.4730),
        std=(0.1751, 0.1771, 0.1744),
    )
