"""Judges `fit`'s two models: which to keep, its temperature, and their scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from fullmatch_jax.data.dataset import UNLABELED, Dataset
from fullmatch_jax.evaluation import calibration
from fullmatch_jax.evaluation.collapse import class_fractions, find_collapse
from fullmatch_jax.fitting import comparison
from fullmatch_jax.inference.scoring import sample_rows
from fullmatch_jax.runs.layout import LABELS_ONLY

SEMI_SUPERVISED = "semi_supervised"


class Candidate(NamedTuple):
    """One of the two trained models."""

    result: dict[str, Any]
    predict: Callable[[Any, Any], np.ndarray]  # From images and rows to logits.
    logits: np.ndarray  # Of the images on which it is judged,
    labels: np.ndarray  # and their labels.

    @property
    def right(self) -> np.ndarray:
        return self.logits.argmax(axis=1) == self.labels


def choose(candidates: dict[str, Candidate], dataset: Dataset) -> dict[str, Any]:
    """Picks a model and its temperature, from no test image."""
    semi, plain = candidates[SEMI_SUPERVISED], candidates[LABELS_ONLY]
    rows = sample_rows(len(dataset.train.labels))
    names = dataset.class_names

    def fractions(candidate: Candidate) -> np.ndarray:
        logits = candidate.predict(dataset.train.images, rows)
        return class_fractions(logits.argmax(axis=1), len(names))

    # An uneven pool is no collapse, so the labels-only model is the baseline.
    collapse = find_collapse(
        fractions(semi), fractions(plain), names, "the other gives"
    )
    has_pool = UNLABELED in dataset.train.labels
    cause = "The unlabeled images" if has_pool else "Strong views of the labeled images"
    choice = comparison.choose(semi.right, plain.right, collapse, cause)
    kept = LABELS_ONLY if choice.keep_labels_only else SEMI_SUPERVISED
    _, _, logits, labels = candidates[kept]
    temperature = None
    if len(labels):
        costs = np.asarray(calibration.costs(logits, labels))
        temperature = calibration.best_temperature(costs.sum(axis=1, dtype=float))
    return {"kept": kept, "reason": choice.reason, "temperature": temperature}


def score(
    candidates: dict[str, Candidate],
    choice: dict[str, Any],
    dataset: Dataset,
) -> dict[str, Any]:
    """Scores both models on the test images, or else on those that judged them."""
    kept, test = candidates[choice["kept"]], dataset.held_out.get("test")
    result = kept.result | choice | {"top1": None, "scored_on": None}
    if not (count := len((test or kept).labels)):
        return result
    for name, x in candidates.items():
        top1 = x.result["top1"] if test else 100 * float(x.right.mean())
        result[f"{name}_top1"] = top1
        result[f"{name}_interval"] = comparison.interval(top1, count)
    judged_on = "validation" if "val" in dataset.held_out else "cross-validation"
    result["scored_on"] = "test" if test else judged_on
    result["top1"] = result[f"{choice['kept']}_top1"]
    if test:
        logits = kept.predict(test.images, range(count))
        probabilities = scipy.special.softmax(logits / (choice["temperature"] or 1), 1)
        result["test_ece"] = comparison.calibration_error(probabilities, test.labels)
    return result
