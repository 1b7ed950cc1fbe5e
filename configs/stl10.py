"""STL-10 with its unlabeled split, as in the paper's Table 1.

fullmatch train --config=stl10 --config.method=fullflex
"""

from fullmatch_jax import Config


def get_config() -> Config:
    return Config(
        dataset="tfds:stl10",
        num_labels=1000,
        model="wrn-37-2",
        image_size=96,
        mean=(112.4 / 255, 109.1 / 255, 98.6 / 255),
        std=(68.4 / 255, 66.6 / 255, 68.5 / 255),
    )
