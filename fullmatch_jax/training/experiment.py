"""Builds a run's parts from its config. The layers below never see the config."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from fullmatch_jax import augment, files, methods
from fullmatch_jax.config import PRETRAINED, Config
from fullmatch_jax.data import sources, subset
from fullmatch_jax.data.dataset import Dataset, Reading, fingerprint
from fullmatch_jax.data.images import Shape
from fullmatch_jax.data.sampling import Sampler, Views
from fullmatch_jax.training import features
from fullmatch_jax.training.network import Network
from fullmatch_jax.training.optimizers import create_optimizer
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
    name = config.model.removeprefix(PRETRAINED)
    if name != config.model and (local := files.absolute_path(name)).is_dir():
        paths["model"] = f"{PRETRAINED}{local}"
    dataset = sources.absolute_name(config.dataset, config.data_dir)
    return dataclasses.replace(config, dataset=dataset, **paths)


def load_data(
    config: Config, dataset: Dataset | None = None, reading: Reading | None = None
) -> Data:
    """Opens the config's dataset unless one is given, and picks the labeled subset."""
    dataset = dataset or sources.load_dataset(
        config.dataset, config.data_dir, reading, config.reader_threads
    )
    arguments = (dataset.train.labels, dataset.class_names, config.num_labels)
    if config.labeled_indices:
        path = files.absolute_path(config.labeled_indices)
        return Data(dataset, subset.load_labeled(path, *arguments))
    return Data(dataset, subset.choose_labeled(*arguments, config.seed))


def source_shape(config: Config, num_channels: int) -> Shape:
    """Returns the shape of a training image before it is cropped."""
    side = round(config.image_size / config.crop_fraction)
    return (side, side, num_channels)


def create_learner(
    network: Network,
    labels: np.ndarray,
    num_images: int,
    mesh: Mesh,
    own_method: methods.OwnMethod | None = None,
) -> Learner:
    """Builds the model, the method and the optimizer, given the labeled classes."""
    config = network.config
    sizes = (
        config.num_steps,
        config.batch_size,
        config.batch_size * config.unlabeled_ratio,
    )
    method = methods.create_method(
        own_method or config.method,
        methods.Task(network.num_classes, num_images, labels, *sizes),
        methods.Options(*(getattr(config, name) for name in methods.Options._fields)),
    )
    model = network.trained_part(mesh, config.precision)
    return Learner(
        model=model.clone(projector=method.projector),
        method=method,
        optimizer=create_optimizer(
            config, getattr(network.own_backbone, "layer_order", None)
        ),
        input_shape=network.input_shape,
        average_decay=config.average_decay,
        # Flax's own batch norm keeps a running average already.
        batch_norm_decay=0 if network.own_backbone else config.batch_norm_decay,
        joint_pass=config.weak_pass == "joint",
        num_devices=mesh.size,
        seed=config.seed,
    )


def create_sampler(config: Config, views: tuple[str, ...]) -> Sampler:
    """Builds the sampler for a method that needs `views` of the unlabeled images."""
    augmenter: Views = augment.Augmenter(
        augment.POLICIES[config.augmentation],
        padding=config.crop_padding,
        flip=config.flip,
        size=(config.image_size, config.image_size),
    )
    if config.freeze_backbone:
        augmenter = features.CachedViews()
    num_unlabeled = config.batch_size * config.unlabeled_ratio if views else 0
    hides_labels = bool(config.num_labels or config.labeled_indices)
    return Sampler(config.batch_size, num_unlabeled, views, augmenter, hides_labels)
