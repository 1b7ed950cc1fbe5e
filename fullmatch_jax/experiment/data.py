"""A config's data: the dataset, its labeled subset and its augmentation."""

import dataclasses
from typing import NamedTuple

import numpy as np
from etils import epath

from fullmatch_jax import augment, files
from fullmatch_jax.config import PRETRAINED, Config, as_config
from fullmatch_jax.data import sources, subset
from fullmatch_jax.data.dataset import Dataset, Reading, fingerprint
from fullmatch_jax.data.images import Shape
from fullmatch_jax.runs import records


class Data(NamedTuple):
    """A dataset, and the training images whose labels a run may use."""

    dataset: Dataset
    labeled_indices: np.ndarray
    pool_indices: np.ndarray | None = None  # None is the whole training set.

    @property
    def pool(self) -> np.ndarray:
        """The training images that serve as unlabeled ones."""
        whole = np.arange(len(self.dataset.train.labels))
        return whole if self.pool_indices is None else self.pool_indices

    @property
    def labels(self) -> np.ndarray:
        """The classes of the labeled images."""
        return self.dataset.train.labels[self.labeled_indices]

    def fingerprints(self) -> dict[str, str]:
        """Returns a hash of each part that a resumed run must find unchanged."""
        labeled = {"labeled subset": fingerprint(self.labeled_indices)}
        return self.dataset.fingerprints() | labeled


def with_absolute_paths(config: Config) -> Config:
    """Returns the same experiment, named so that it holds in any working directory."""
    paths = {
        name: str(files.absolute_path(config[name]))
        for name in ("data_dir", "labeled_indices", "init_from")
        if config[name]
    }
    name = config.model.removeprefix(PRETRAINED)
    if name != config.model and (local := files.absolute_path(name)).is_dir():
        paths["model"] = f"{PRETRAINED}{local}"
    if (local := files.absolute_path(config["semco_vectors"])).exists():
        paths["semco_vectors"] = str(local)
    dataset = sources.absolute_name(config.dataset, config.data_dir)
    return as_config(config, dataset=dataset, **paths)


def load_data(
    config: Config, dataset: Dataset | None = None, reading: Reading | None = None
) -> Data:
    """Opens the config's dataset unless one is given, and picks the labeled subset."""
    dataset = dataset or sources.load_dataset(
        config.dataset, config.data_dir, reading, config.reader_threads
    )
    classes = dataset.train.labels, dataset.class_names
    if config.labeled_indices:
        path = files.absolute_path(config.labeled_indices)
        labeled = subset.load_labeled(path, *classes, config.num_labels)
    else:
        labeled = subset.choose_labeled(
            *classes, config.num_labels, config.seed, config.imbalance
        )
    if config.unlabeled_imbalance is None:
        return Data(dataset, labeled)
    pool = subset.choose_pool(
        *classes, labeled, config.seed, config.unlabeled_imbalance
    )
    return Data(dataset, labeled, pool)


def check_unchanged(
    folder: epath.Path, record: records.Record, data: Data | Dataset
) -> None:
    """Refuses data other than that of the run in `folder`, whose `record` this is."""
    found = record.fingerprints | data.fingerprints()
    records.check_data(folder, dataclasses.replace(record, fingerprints=found))


def source_shape(config: Config, num_channels: int) -> Shape:
    """Returns the shape of a training image before it is cropped."""
    side = round(config.image_size / config.crop_fraction)
    return (side, side, num_channels)


def create_augmenter(config: Config) -> augment.Augmenter:
    """Builds what makes the weak and strong views of an image."""
    return augment.Augmenter(
        augment.POLICIES[config.augmentation],
        padding=config.crop_padding,
        flip=config.flip,
        size=(config.image_size, config.image_size),
    )
