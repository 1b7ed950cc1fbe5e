"""All that `fit` knows of its photos before it fits: features, groups and folds."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from fullmatch_jax.config import PROPAGATION, as_config
from fullmatch_jax.data.dataset import UNLABELED, Dataset
from fullmatch_jax.data.photos.collection import Collection
from fullmatch_jax.experiment.network import Network
from fullmatch_jax.features import geometry
from fullmatch_jax.features.geometry import Affine
from fullmatch_jax.features.sketches import sketch
from fullmatch_jax.fitting import graph, splitting
from fullmatch_jax.runtime import devices


class Problem(NamedTuple):
    """A fit's data.

    Attributes:
        network: Has the config, and any pretrained backbone.
        found: The photos.
        dataset: The same, opened.
        features: For each split, the frozen backbone's rich features, or else sketches.
        projection: Maps those to their principal components over the training images.
        separation: The images that show one object.
        folds: The fold of each labeled image.
    """

    network: Network
    found: Collection
    dataset: Dataset
    features: dict[str, np.ndarray]
    projection: Affine
    separation: splitting.Separation
    folds: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        """Each training image's class, or `UNLABELED`."""
        return self.dataset.train.labels

    @property
    def labeled_rows(self) -> np.ndarray:
        return np.flatnonzero(self.labels != UNLABELED)

    @property
    def has_every_class(self) -> bool:
        """Whether no class has only its name."""
        return (
            len(np.unique(self.labels[self.labeled_rows])) == self.network.num_classes
        )

    @property
    def is_in_memory(self) -> bool:
        """Whether its heads are solved for, and not trained."""
        return self.network.config.method == PROPAGATION

    def manifest(self, labeled_only: bool = False) -> dict[str, Any]:
        """Returns what a run folder stores of its photos."""
        found = self.found.labeled_part() if labeled_only else self.found
        unscored = {name: x.tolist() for name, x in self.separation.unscored.items()}
        return found.manifest | {"unscored": unscored, "folds": self.folds.tolist()}

    def scored_rows(self, split: str) -> np.ndarray:
        """Returns the held-out images that count, of which a missing split has none."""
        if split not in self.dataset.held_out:
            return np.arange(0)
        rows = np.arange(len(self.dataset.held_out[split].labels))
        return np.setdiff1d(rows, self.separation.unscored[split])


def prepare(
    network: Network, found: Collection, dataset: Dataset, num_folds: int
) -> Problem:
    """Computes the features, and splits the labels by object."""
    config, labels = network.config, dataset.train.labels
    splits = {"train": dataset.train, **dataset.held_out}
    features = sketches = {
        k: sketch(x.images, len(x.labels)) for k, x in splits.items()
    }
    if network.source:
        encoder = frozen(network).encoder(devices.create_mesh())
        assert encoder
        features = {
            name: encoder.encode(x.images, range(len(x.labels)))[0]
            for name, x in splits.items()
        }
    sample = features["train"][geometry.sample_rows(len(labels))]
    projection = graph.standardize(sample, own_width(network), network.num_classes)
    separation = splitting.separate(
        {name: projection(x) for name, x in features.items()},
        sketches,
        found.group_numbers(),
        labels,
        network.num_classes,
        can_withhold=config.method == PROPAGATION,
    )
    is_validated = "val" in splits and len(separation.unscored["val"]) < len(
        splits["val"].labels
    )
    folds = splitting.assign_folds(
        labels[labels != UNLABELED],
        separation.groups,
        0 if is_validated else num_folds,
        config.seed,
    )
    return Problem(network, found, dataset, features, projection, separation, folds)


def frozen(network: Network) -> Network:
    """Returns the same backbone as a source of rich features."""
    settings = {"freeze_backbone": True, "rich_features": True, "method": PROPAGATION}
    config = as_config(network.config, **settings)
    return dataclasses.replace(network, config=config)


def own_width(network: Network) -> int:
    """Returns how many of the features are the backbone's own."""
    return network.source.architecture.width if network.source else 0
