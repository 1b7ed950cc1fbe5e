"""Builds a run's parts from its config. The layers below never see the config."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from fullmatch_jax import augment, files, methods, models
from fullmatch_jax.config import Config
from fullmatch_jax.data import sources, subset
from fullmatch_jax.data.dataset import Dataset, fingerprint
from fullmatch_jax.data.images import Shape
from fullmatch_jax.data.sampling import Sampler
from fullmatch_jax.training import devices
from fullmatch_jax.training.step import Learner


class Data(NamedTuple):
    """A dataset, and the training images whose labels a run may use."""

    dataset: Dataset
    labeled_indices: np.ndarray

    def fingerprints(self) -> dict[str, str]:
        """Returns a hash of each part that a resumed run must find unchanged."""
        return {
            **split_fingerprints(self.dataset),
            "labeled subset": fingerprint(self.labeled_indices),
        }


def split_fingerprints(dataset: Dataset) -> dict[str, str]:
    """Returns a hash of each split."""
    splits = {"train": dataset.train, **dataset.held_out}
    return {f"{name} split": split.fingerprint for name, split in splits.items()}


def with_absolute_paths(config: Config) -> Config:
    """Returns the same experiment, named so that it holds in any working directory."""
    paths: dict[str, Any] = {
        name: str(files.absolute_path(path))
        for name in ("data_dir", "labeled_indices")
        if (path := getattr(config, name))
    }
    dataset = sources.absolute_name(config.dataset, config.data_dir)
    return dataclasses.replace(config, dataset=dataset, **paths)


def load_data(config: Config) -> Data:
    """Opens the dataset and picks its labeled subset."""
    dataset = sources.load_dataset(config.dataset, config.data_dir)
    arguments = (dataset.train.labels, dataset.class_names, config.num_labels)
    if config.labeled_indices:
        path = files.absolute_path(config.labeled_indices)
        return Data(dataset, subset.load_labeled(path, *arguments))
    return Data(dataset, subset.choose_labeled(*arguments, config.seed))


def image_shape(config: Config, num_channels: int) -> Shape:
    """Returns the shape of the network's input."""
    return (config.image_size, config.image_size, num_channels)


def source_shape(config: Config, num_channels: int) -> Shape:
    """Returns the shape of a training image before it is cropped."""
    side = round(config.image_size / config.crop_fraction)
    return (side, side, num_channels)


def create_model(
    config: Config, num_classes: int, mesh: Mesh, precision: str = "float32"
) -> models.Classifier:
    """Builds the network."""
    on_cpu = devices.platform(mesh) == "cpu"
    if precision == "auto":
        precision = "float32" if on_cpu else "bfloat16"
    cpu_mesh = mesh if on_cpu and precision == "float32" else None
    layers = models.Layers(jnp.dtype(precision), config.rematerialize, cpu_mesh)
    backbone = models.create_backbone(config.model, layers)
    return models.Classifier(backbone, num_classes, config.mean, config.std)


def create_learner(
    config: Config, num_classes: int, num_images: int, num_channels: int, mesh: Mesh
) -> Learner:
    """Builds the model, the method and the optimizer, for the devices of `mesh`."""
    method = methods.create_method(
        config.method,
        num_classes=num_classes,
        num_images=num_images,
        threshold=config.threshold,
        unlabeled_weight=config.unlabeled_weight,
        anl_weight=config.anl_weight,
        eml_weight=config.eml_weight,
        anl_images=config.anl_images,
        eml_classes=config.eml_classes,
        eml_form=config.eml_form,
    )
    return Learner(
        model=create_model(config, num_classes, mesh, config.precision),
        method=method,
        optimizer=create_optimizer(config),
        image_shape=image_shape(config, num_channels),
        average_decay=config.average_decay,
        batch_norm_decay=config.batch_norm_decay,
        joint_pass=config.weak_pass == "joint",
        num_devices=mesh.size,
    )


def create_optimizer(config: Config) -> optax.GradientTransformation:
    """Builds FixMatch's optimizer: Nesterov SGD along 7/16 of a half cosine wave."""

    def schedule(step: Any) -> jax.Array:
        return config.learning_rate * jnp.cos(
            7 / 16 * math.pi * step / config.num_steps
        )

    def is_kernel(params: Any) -> Any:
        return jax.tree.map(lambda parameter: parameter.ndim > 1, params)

    return optax.chain(
        optax.add_decayed_weights(config.weight_decay, is_kernel),
        optax.sgd(schedule, config.momentum, nesterov=True),
    )


def create_sampler(config: Config, views: tuple[str, ...]) -> Sampler:
    """Builds the sampler for a method that needs `views` of the unlabeled images."""
    augmenter = augment.Augmenter(
        augment.POLICIES[config.augmentation],
        padding=config.crop_padding,
        flip=config.flip,
        size=(config.image_size, config.image_size),
    )
    num_unlabeled = config.batch_size * config.unlabeled_ratio if views else 0
    return Sampler(config.batch_size, num_unlabeled, views, augmenter)
