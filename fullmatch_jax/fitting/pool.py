"""Photos whose features are in memory, to fit heads on and to choose from."""

import hashlib
import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from fullmatch_jax import terminal
from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.data.photos import Photo, collection
from fullmatch_jax.errors import InputError
from fullmatch_jax.experiment.network import Network
from fullmatch_jax.features import geometry
from fullmatch_jax.features.sketches import sketch
from fullmatch_jax.fitting import embedding, graph, propagation, selection, splitting
from fullmatch_jax.fitting.problem import own_width

# The search for neighbors and each choice grow with the square of the pool.
MAX_UNLABELED = 10_000
_USUAL_CLASSES = 8  # Assumed until the labels show more.


class Pool(NamedTuple):
    """Distinct images, in the order of their hashes.

    Attributes:
        network: Computed the features.
        images: Has each one's name and hash.
        rows: The row of each readable photo by its name. Copies share one.
        skipped: Why each other photo could not be read, by its name.
        features: `[images, width]`.
        graph: Of those.
        likeness: Tells near-duplicates.
    """

    network: Network
    images: collection.CachedImages
    rows: dict[str, int]
    skipped: dict[str, str]
    features: np.ndarray
    graph: graph.Graph
    likeness: splitting.Likeness

    def number_labels(
        self, named: Mapping[int, str], classes: Sequence[str]
    ) -> np.ndarray:
        """Returns `[images]` labels, given the names of some rows' classes."""
        labels = np.full(len(self.features), UNLABELED)
        numbers = {name: i for i, name in enumerate(classes)}
        labels[list(named)] = [numbers[name] for name in named.values()]
        return labels

    def predict(self, labels: np.ndarray) -> np.ndarray | None:
        """Returns the `[images, classes]` probabilities of the head that `fit` makes.

        Args:
            labels: `[images]`, as `propagation` takes them. A class with no label gets
                no probability, and with fewer than two others the result is None.
        """
        rows = np.flatnonzero(labels >= 0)
        classes, numbers = np.unique(labels[rows], return_inverse=True)
        if len(classes) < 2:
            return None
        sample = self.features[rows[geometry.sample_rows(len(rows))]]
        projection = graph.standardize(sample, own_width(self.network), len(classes))
        task = propagation.create_task(self.features, len(classes), projection, None)
        labels = labels.copy()
        labels[rows] = numbers
        head = propagation.propagated_head(task, lambda: self.graph, labels)
        probabilities = np.zeros((len(labels), classes[-1] + 1), np.float32)
        probabilities[:, classes] = scipy.special.softmax(head(self.features), axis=1)
        return probabilities

    def choose(
        self,
        count: int,
        probabilities: np.ndarray | None,
        taken: Sequence[int],
        barred: Collection[int] = (),
        reserved: Collection[int] = (),
    ) -> list[int]:
        """Returns up to `count` rows to label, of which none repeats another's object.

        Args:
            count: How many.
            probabilities: What `predict` gave.
            taken: The rows that are labeled, or as good as that.
            barred: Held-out rows. They cover nothing, and their twins are not chosen.
            reserved: Other rows that are not to be chosen.
        """
        weights = np.ones(len(self.features))
        if probabilities is not None:
            weights = selection.weigh(probabilities)

        def is_new(row: int, taken: list[int]) -> bool:
            if row in barred or row in reserved:
                return False
            return not self.likeness.has_twin([row], [*taken, *barred])[0]

        chosen = selection.select(self.graph.smoothed, weights, taken, is_new)
        return list(itertools.islice(chosen, count))


def sample(photos: Sequence[Photo], limit: int = MAX_UNLABELED) -> list[Photo]:
    """Returns a random `limit` of them, which more photos would change only in part."""
    return sorted(photos, key=lambda x: hashlib.sha256(os.fsencode(x.name)).digest())[
        :limit
    ]


def open_pool(photos: Sequence[Photo], network: Network) -> Pool:
    """Decodes the photos, computes their features, and connects them."""
    decoded, skipped = embedding.decode(photos, network)
    for name, reason in skipped.items():
        terminal.note(f"Skipped {name}: {reason}")
    first = {x: i for i, x in reversed(list(enumerate(decoded.digests)))}
    if len(first) < 2:
        raise InputError(f"{decoded.name(0)} is the only image. Two classes need more.")
    images = decoded.take([first[digest] for digest in sorted(first)])
    places = {digest: row for row, digest in enumerate(images.digests)}
    rows = {decoded.name(i): places[x] for i, x in enumerate(decoded.digests)}
    features = embedding.encode(images, network)

    num_classes = max(len({x.label for x in photos if x.label}), _USUAL_CLASSES)
    drawn = features[geometry.sample_rows(len(features))]
    projection = graph.standardize(drawn, own_width(network), num_classes)
    groups = np.full(len(features), splitting.NO_GROUP)
    numbers: dict[str | None, int] = {}
    for photo in (x for x in photos if x.group and x.name in rows):
        groups[rows[photo.name]] = numbers.setdefault(photo.group, len(numbers))
    sketches = sketch(images, len(features))
    return Pool(
        network,
        images,
        rows,
        skipped,
        features,
        graph.build_graph(features, projection),
        splitting.Likeness(projection(features), sketches, groups, num_classes),
    )
