"""The embedded default: scikit-learn's digits with 40 labels, in under a minute.

fullmatch train --config=digits
"""

from fullmatch_jax import Config


def get_config() -> Config:
    return Config(
        dataset="digits",
        num_labels=40,
        image_size=12,
        crop_padding=1,
        flip=False,
        model="wrn-10-1",
        num_steps=1500,
        batch_size=16,
        unlabeled_ratio=3,
        learning_rate=0.1,
        weight_decay=2e-3,
        log_every=50,
        eval_every=250,
        checkpoint_every=1500,
    )
