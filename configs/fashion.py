"""Fashion-MNIST with 250 labels, in three minutes on two CPU cores.

fullmatch train --config=fashion

It reads Debian's dataset-fashion-mnist. Elsewhere, pass the folder of the four
published files as --config.dataset=idx:FOLDER, or use tfds:fashion_mnist.
"""

from fullmatch_jax import Config
from fullmatch_jax.recipes import FAST


def get_config() -> Config:
    smaller = {
        "model": "shallow-32-64-96",
        "image_size": 28,
        "crop_padding": 1,
        "num_steps": 4600,
        "batch_size": 16,
    }
    return Config(
        dataset="idx:/usr/share/datasets/fashion-mnist",
        num_labels=250,
        mean=(0.3,),
        std=(0.35,),
        **FAST | smaller,
    )
