"""What a run makes of its own data: its mistakes, its doubts and its surest guesses."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
import scipy.special

from fullmatch_jax import augment, files
from fullmatch_jax.data.dataset import UNLABELED, Dataset
from fullmatch_jax.data.images import load_images
from fullmatch_jax.evaluation.collapse import class_fractions
from fullmatch_jax.experiment.data import create_augmenter, source_shape
from fullmatch_jax.features.encoder import Images
from fullmatch_jax.features.geometry import sample_rows
from fullmatch_jax.inference import scoring, stored
from fullmatch_jax.runs import layout
from fullmatch_jax.runtime import devices

_NUM_VIEWS = 6
_MAX_ROWS = 10_000  # Enough to judge a pool by, and few enough for a CPU.
_WRONG_LABELS = 0.1  # The fraction that is assumed.


class Guess(NamedTuple):
    """An image, the model's best class for it, and any class that it was given."""

    row: int
    best: int
    confidence: float
    given: int = UNLABELED


class HeldOut(NamedTuple):
    """Predictions for labeled images that the model did not learn from."""

    name: str
    images: Images
    rows: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray


class Review(NamedTuple):
    """The findings. Each list of guesses has the most telling first."""

    dataset: Dataset
    labeled_indices: np.ndarray
    held_out: HeldOut | None
    fractions: np.ndarray  # [classes]: of the training images, by predicted class.
    confident: list[Guess]  # Unlabeled images, taking the classes in turn.
    uncertain: list[
        Guess
    ]  # Unlabeled images, taking each pair of top two classes in turn.
    doubtful: list[Guess]  # Labeled images whose label is more likely wrong than right.
    mistakes: list[Guess]  # Held-out images, taking each kind of mistake in turn.
    views: dict[str, np.ndarray]  # Some images' weak and strong views.


def review(run: stored.StoredRun) -> Review:
    """Runs the model on its held-out images and on a sample of its training images."""
    dataset = run.load_dataset()
    compute_logits = scoring.create_logits_function(run.network)
    labeled = files.read_array(run.folder / layout.LABELED_INDICES)

    def calibrated(logits: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(logits.astype(float) / (run.temperature or 1), 1)

    rows = np.sort(sample_rows(len(dataset.train.labels), _MAX_ROWS))
    pool = calibrated(compute_logits(run.variables, dataset.train.images, rows))
    is_labeled = np.isin(rows, labeled)
    checked, checked_probabilities, held_out = rows[is_labeled], pool[is_labeled], None
    # A model agrees with labels that it has learned, so these find more wrong ones.
    if (path := layout.kept_model(run.folder) / layout.CROSS_VALIDATION).exists():
        logits = files.read_array(path)
        was_held = ~np.isnan(logits[:, 0])
        checked, checked_probabilities = labeled[was_held], calibrated(logits[was_held])
        labels = dataset.train.labels[checked]
        held_out = HeldOut(
            "cross-validation",
            dataset.train.images,
            checked,
            labels,
            checked_probabilities,
        )
    if name := next((x for x in ("test", "val") if x in dataset.held_out), None):
        split = dataset.held_out[name]
        some = sample_rows(len(split.labels), _MAX_ROWS)
        logits = compute_logits(run.variables, split.images, some)
        held_out = HeldOut(
            name, split.images, some, split.labels[some], calibrated(logits)
        )

    doubts = find_doubtful(checked_probabilities, dataset.train.labels[checked])
    unlabeled, guesses = rows[~is_labeled], pool[~is_labeled]
    top2 = np.argpartition(-guesses, 1)[:, :2]
    first, second = np.take_along_axis(guesses, top2, axis=1).T
    pairs = top2.min(axis=1) * pool.shape[1] + top2.max(axis=1)
    return Review(
        dataset,
        labeled,
        held_out,
        class_fractions(pool.argmax(axis=1), pool.shape[1]),
        _guesses(unlabeled, guesses, _round_robin(top2[:, 0], -first)),
        # Only among similar margins, or a confident image would be listed early.
        _guesses(unlabeled, guesses, _round_robin(pairs, first - second, bands=5)),
        _guesses(checked, checked_probabilities, doubts, dataset.train.labels[checked]),
        _find_mistakes(held_out) if held_out else [],
        _views(run, dataset, rows[:: math.ceil(len(rows) / _NUM_VIEWS)]),
    )


def find_doubtful(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the rows whose label is more likely wrong than right, the worst first.

    Args:
        probabilities: `[count, classes]`, calibrated, from models that held it out.
        labels: `[count]`: the given classes.
    """
    support = probabilities[np.arange(len(labels)), labels]
    chance_of_slip = _WRONG_LABELS / (probabilities.shape[1] - 1)
    is_doubtful = chance_of_slip * (1 - support) > (1 - _WRONG_LABELS) * support
    rows = np.flatnonzero(is_doubtful)
    return rows[support[rows].argsort()]


def _find_mistakes(held_out: HeldOut) -> list[Guess]:
    _, _, rows, labels, probabilities = held_out
    best, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    wrong = np.flatnonzero(best != labels)
    kinds = labels[wrong] * probabilities.shape[1] + best[wrong]
    return _guesses(
        rows, probabilities, wrong[_round_robin(kinds, -confidence[wrong])], labels
    )


def _guesses(
    rows: np.ndarray,
    probabilities: np.ndarray,
    order: Iterable[int],
    labels: np.ndarray | None = None,
) -> list[Guess]:
    best, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    given = np.full(len(rows), UNLABELED) if labels is None else labels
    return [
        Guess(int(rows[i]), int(best[i]), float(confidence[i]), int(given[i]))
        for i in order
    ]


def _round_robin(groups: np.ndarray, costs: np.ndarray, bands: int = 0) -> np.ndarray:
    """Orders items by each group's cheapest, then each one's second, and so on."""
    order = np.lexsort((costs, groups))
    turns = np.empty(len(order), int)
    turns[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return np.lexsort((costs, turns, np.floor(costs * bands)))


def _views(
    run: stored.StoredRun, dataset: Dataset, rows: np.ndarray
) -> dict[str, np.ndarray]:
    config = run.network.config
    if (run.folder / layout.HEAD).exists():  # It learned from no augmented view.
        return {}
    shape = source_shape(config, dataset.num_channels)
    if encoder := run.network.encoder(devices.create_mesh()):
        pixels = load_images(dataset.train.images, list(rows), run.network.image_shape)
        strong = [encoder.make_view(view, rows, pixels) for view in (1, 2)]
        return {"Weak": pixels, "Strong": strong[0], "Strong, cropped": strong[1]}
    pixels = load_images(dataset.train.images, list(rows), shape)
    augmenter = create_augmenter(config)
    keys = jax.random.split(jax.random.key(config.seed), len(pixels))
    make = jax.jit(augment.map_images, static_argnums=0)
    views = {"Weak": augmenter.weak, "Strong": augmenter.strong}
    return {name: np.asarray(make(view, keys, pixels)) for name, view in views.items()}
