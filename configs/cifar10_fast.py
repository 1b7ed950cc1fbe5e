"""CIFAR-10 with 1,000 labels, in three minutes on two CPU cores.

fullmatch train --config=cifar10_fast

It is SoftMatch with FullMatch's two terms.
"""

from fullmatch_jax import Config


def get_config() -> Config:
    return Config(
        dataset="tfds:cifar10",
        num_labels=1000,
        mean=(125.3 / 255, 123.0 / 255, 113.9 / 255),
        std=(63.0 / 255, 62.1 / 255, 66.7 / 255),
        augmentation="torchssl",
        crop_padding=2,
        method="softmatch",
        anl=True,
        eml=True,
        model="shallow-32-96-128",
        num_steps=1800,
        batch_size=32,
        unlabeled_ratio=3,
        optimizer="muon",
        learning_rate=0.07,
        adam_learning_rate=0.005,
        schedule="linear",
        warmup_fraction=0.02,
        weight_decay=0.2,
        average_decay=0.99,
        log_every=100,
    )
