"""What the labels so far say: what to label next, and how good the model is."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.data.photos.label_file import Entry
from fullmatch_jax.evaluation.classes import score_classes
from fullmatch_jax.fitting.pool import Pool
from fullmatch_jax.fitting.propagation import HELD_OUT

VALIDATION = "val"  # The split of the images that were drawn at random.

_SUGGESTIONS = 12
_RESERVED, _MAX_RESERVED = 0.2, 300
_RECENT = 0.25  # The fraction of the labels whose effect is measured.
_MIN_RECENT = 3
# At most this fraction of the guesses changes if more labels do little. Where a class
# is rare, they still do much at 3%.
_SETTLED = 0.01


def reserve(pool: Pool) -> range:
    """Returns the rows that are kept for testing, and never suggested.

    What suggestions leave over is easier than a new photo, so this sample comes first.
    The rows are in the order of their hashes, which is a random one.
    """
    return range(min(int(_RESERVED * len(pool.features)), _MAX_RESERVED))


class Model(NamedTuple):
    """A head, and what it learned from.

    Attributes:
        classes: Their names.
        labels: `[images]`, as `propagation` takes them.
        learned: The rows that have a class there, the oldest first.
        probabilities: `[images, classes]`, or None until two classes have labels.
    """

    classes: Sequence[str]
    labels: np.ndarray
    learned: list[int]
    probabilities: np.ndarray | None

    def guess(self, row: int) -> str | None:
        if self.probabilities is None:
            return None
        return self.classes[self.probabilities[row].argmax()]


def fit_model(pool: Pool, entries: Mapping[int, Entry]) -> Model:
    """Fits a head to the entries of some rows. Those with a split are held out."""
    named = {row: x.label for row, x in entries.items() if x.label and not x.split}
    classes = sorted(set(named.values()))
    labels = pool.number_labels(named, classes)
    labels[[row for row, x in entries.items() if x.split]] = HELD_OUT
    return Model(classes, labels, list(named), pool.predict(labels))


def suggest(pool: Pool, model: Model, passed: Sequence[int]) -> list[int]:
    """Returns rows to label, apart from those that are `passed` and their likes."""
    held_out = set(np.flatnonzero(model.labels == HELD_OUT).tolist())
    return pool.choose(
        _SUGGESTIONS,
        model.probabilities,
        [*model.learned, *passed],
        held_out,
        reserve(pool),
    )


def find_alike(pool: Pool, model: Model, row: int) -> np.ndarray:
    """Returns the rows that have the same guess as one, the nearest to it first."""
    points = pool.graph.smoothed
    rows = np.argsort(-(points @ points[row]), kind="stable")
    if model.probabilities is not None:
        guesses = model.probabilities.argmax(axis=1)
        rows = rows[guesses[rows] == guesses[row]]
    return np.concatenate([[row], rows[(rows != row) & ~np.isin(rows, reserve(pool))]])


def estimate(
    pool: Pool, model: Model, entries: Mapping[int, Entry]
) -> dict[str, Any] | None:
    """Scores the model on the random images whose object it has not learned."""
    rows = np.array(
        [row for row, x in entries.items() if x.label and x.split == VALIDATION]
    )
    if model.probabilities is None or not len(rows):
        return None
    rows = rows[~pool.likeness.has_twin(rows.tolist(), model.learned)]
    if not len(rows):
        return None
    truth = [str(entries[row].label) for row in rows]
    guesses = [str(model.guess(row)) for row in rows]
    scores = score_classes(truth, guesses, np.arange(len(rows)))
    return {
        "count": scores["count"],
        "right": round(scores["count"] * scores["top1"] / 100),
        "balanced_accuracy": scores["balanced_accuracy"],
        "interval": scores["balanced_interval"],
        "absent": [x for x in model.classes if x not in scores["classes"]],
    }


def measure_trend(pool: Pool, model: Model) -> dict[str, Any] | None:
    """Tells how many guesses the latest labels changed, which needs no further label.

    Accuracy cannot have risen by more (Bloodgood and Vijay-Shanker, 2009).
    """
    count, is_open = round(_RECENT * len(model.learned)), model.labels < 0
    if model.probabilities is None or count < _MIN_RECENT or not is_open.any():
        return None
    labels = model.labels.copy()
    labels[model.learned[-count:]] = UNLABELED
    if (before := pool.predict(labels)) is None:
        return None
    changed = (before.argmax(axis=1) != model.probabilities.argmax(axis=1))[is_open]
    return {
        "recent": count,
        "changed": 100 * float(changed.mean()),
        "is_settled": bool(changed.mean() <= _SETTLED),
    }
