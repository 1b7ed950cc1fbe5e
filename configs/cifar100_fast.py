"""CIFAR-100 with 2,500 labels, in about eight minutes on two CPU cores.

fullmatch train --config=cifar100_fast --config.minutes=10
"""

from fullmatch_jax import Config
from fullmatch_jax.recipes import fast_for_this_machine


def get_config() -> Config:
    settings = fast_for_this_machine(model="shallow-32-96-256", num_steps=4500)
    settings["method"] = "softmatch"  # EML and ANL gain nothing in a short run.
    return Config(
        dataset="tfds:cifar100",
        num_labels=2500,
        mean=(129.3 / 255, 124.1 / 255, 112.4 / 255),
        std=(68.2 / 255, 65.4 / 255, 70.4 / 255),
        **settings,
    )
