"""ImageNet with 100 labels per class, as in the paper's Table 2.

python -m fullmatch_jax.main --config=configs/imagenet.py --config.data_dir=PATH
"""

from fullmatch_jax import Config


def get_config() -> Config:
    return Config(
        dataset="tfds:imagenet2012",
        num_labels=100_000,
        model="resnet-50",
        image_size=224,
        crop_fraction=224 / 256,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        batch_size=128,
        unlabeled_ratio=1,
        threshold=0.7,
        weight_decay=3e-4,
        batch_norm_decay=0.9,
        eval_batch_size=64,
    )
