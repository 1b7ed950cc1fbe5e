"""What a run makes of its own data: its mistakes, its doubts and its surest guesses."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
import scipy.special

from fullmatch_jax import augment, files
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.data.images import load_images
from fullmatch_jax.inference import scoring
from fullmatch_jax.training import experiment, stored

_NUM_VIEWS = 6


class Guess(NamedTuple):
    """A training image, and the model's best class for it."""

    row: int
    best: int
    confidence: float


class HeldOut(NamedTuple):
    """Predictions for labeled images that the model did not learn from."""

    name: str
    labels: np.ndarray
    probabilities: np.ndarray


class Review(NamedTuple):
    """The findings. Each list of guesses has the most telling first."""

    dataset: Dataset
    labeled_indices: np.ndarray
    held_out: HeldOut | None
    shares: np.ndarray  # [classes]: of the training images, by predicted class.
    confident: list[Guess]  # Unlabeled images, taking the classes in turn.
    uncertain: list[Guess]  # Unlabeled images, taking the pairs of rivals in turn.
    doubtful: list[Guess]  # Labeled images that the model puts in another class.
    views: dict[str, np.ndarray]  # Some images' weak and strong views.


def review(run: stored.StoredRun) -> Review:
    """Runs the model on its held-out images and on a sample of its training images."""
    dataset, scorer = run.load_dataset(), scoring.Scorer(run.network)
    labeled = files.read_array(run.folder / "labeled_indices.npy")

    def soften(logits: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(logits.astype(float) / (run.temperature or 1), 1)

    rows = scoring.sample_rows(len(dataset.train.labels))
    pool = soften(scorer.logits(run.variables, dataset.train.images, rows))
    is_labeled = np.isin(rows, labeled)
    checked, second_opinion, held_out = rows[is_labeled], pool[is_labeled], None
    # A model agrees with labels that it has learned, so these find more wrong ones.
    if (path := run.kept / stored.CROSS_VALIDATION).exists():
        logits = files.read_array(path)
        was_held = ~np.isnan(logits[:, 0])
        checked, second_opinion = labeled[was_held], soften(logits[was_held])
        labels = dataset.train.labels[checked]
        held_out = HeldOut("cross-validation", labels, second_opinion)
    if name := next((x for x in ("test", "val") if x in dataset.held_out), None):
        split = dataset.held_out[name]
        some = scoring.sample_rows(len(split.labels))
        logits = scorer.logits(run.variables, split.images, some)
        held_out = HeldOut(name, split.labels[some], soften(logits))

    given = dataset.train.labels[checked]
    support = second_opinion[np.arange(len(given)), given]
    doubts = [i for i in support.argsort() if second_opinion[i].argmax() != given[i]]
    unlabeled, guesses = rows[~is_labeled], pool[~is_labeled]
    rivals = np.argpartition(-guesses, 1)[:, :2]
    first, second = np.take_along_axis(guesses, rivals, axis=1).T
    pairs = rivals.min(axis=1) * pool.shape[1] + rivals.max(axis=1)
    return Review(
        dataset,
        labeled,
        held_out,
        np.bincount(pool.argmax(axis=1), minlength=pool.shape[1]) / len(pool),
        _guesses(unlabeled, guesses, _in_turn(rivals[:, 0], -first)),
        # Turns count only among doubts of about one size, or sure images would rise.
        _guesses(unlabeled, guesses, _in_turn(pairs, first - second, bands=5)),
        _guesses(checked, second_opinion, doubts),
        _views(run, dataset, scorer, rows[:: -(-len(rows) // _NUM_VIEWS)]),
    )


def _guesses(
    rows: np.ndarray, probabilities: np.ndarray, order: Iterable[int]
) -> list[Guess]:
    best, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    return [Guess(int(rows[i]), int(best[i]), float(confidence[i])) for i in order]


def _in_turn(groups: np.ndarray, costs: np.ndarray, bands: int = 0) -> np.ndarray:
    """Orders items by each group's cheapest, then each one's second, and so on."""
    order = np.lexsort((costs, groups))
    turns = np.empty(len(order), int)
    turns[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return np.lexsort((costs, turns, np.floor(costs * bands)))


def _views(
    run: stored.StoredRun, dataset: Dataset, scorer: scoring.Scorer, rows: np.ndarray
) -> dict[str, np.ndarray]:
    config = run.network.config
    shape = experiment.source_shape(config, dataset.num_channels)
    if scorer.encoder:
        pixels = load_images(dataset.train.images, list(rows), run.network.image_shape)
        strong = [scorer.encoder.distort(view, rows, pixels) for view in (1, 2)]
        return {"Weak": pixels, "Strong": strong[0], "Strong, cropped": strong[1]}
    pixels = load_images(dataset.train.images, list(rows), shape)
    augmenter = experiment.create_sampler(config, ()).augmenter
    keys = jax.random.split(jax.random.key(config.seed), len(pixels))
    make = jax.jit(augment.map_images, static_argnums=0)
    views = {"Weak": augmenter.weak, "Strong": augmenter.strong}
    return {name: np.asarray(make(view, keys, pixels)) for name, view in views.items()}
