"""The fast recipe of the `_fast` configs, of `fashion`, and of `fit` from scratch."""

from typing import Any

from fullmatch_jax.runtime import devices

FAST: dict[str, Any] = {
    "method": "fullsoft",
    "model": "shallow-32-96-128",
    "augmentation": "light",
    "crop_padding": 2,
    "num_steps": 1800,
    "batch_size": 32,
    "unlabeled_ratio": 3,
    "optimizer": "muon",
    "learning_rate": 0.07,
    "learning_rate_steps": 1800,
    "adam_learning_rate": 0.005,
    "schedule": "linear",
    "warmup_fraction": 0.02,
    "weight_decay": 0.2,
    "average_decay": 0.99,
}
# An accelerator takes nearly as long for a small step as for this one.
_ON_AN_ACCELERATOR = {
    "model": "shallow-64-256-256",
    "augmentation": "torchssl",
    "num_steps": 16_000,
    "batch_size": 128,
    "unlabeled_ratio": 4,
    "weight_decay": 0.1,
}


def fast_for_this_machine(**on_a_cpu: Any) -> dict[str, Any]:
    """Returns the fast recipe at an accelerator's size, or else with `on_a_cpu`."""
    return FAST | (_ON_AN_ACCELERATOR if devices.expects_accelerator() else on_a_cpu)
