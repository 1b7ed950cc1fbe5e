"""Fashion-MNIST with 250 labels, in under a quarter of an hour on two cores.

fullmatch train --config=fashion

It reads Debian's dataset-fashion-mnist. Elsewhere, pass the folder of the four
published files as --config.dataset=idx:FOLDER, or use tfds:fashion_mnist.
"""

from fullmatch_jax import Config


def get_config() -> Config:
    return Config(
        dataset="idx:/usr/share/datasets/fashion-mnist",
        num_labels=250,
        image_size=24,
        augmentation="torchssl",
        crop_padding=1,
        method="fullflex",
        alignment=True,
        model="wrn-10-2",
        num_steps=10_000,
        batch_size=16,
        unlabeled_ratio=3,
        learning_rate=0.1,
        weight_decay=1e-3,
        log_every=100,
        eval_every=2500,
        checkpoint_every=1000,
    )
