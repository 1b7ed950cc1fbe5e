"""Judges `fit`'s two models: which to keep, its temperature, and their scores."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.special

from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.evaluation import balanced, calibration
from fullmatch_jax.evaluation.collapse import class_fractions, find_collapse
from fullmatch_jax.features import geometry, novelty
from fullmatch_jax.fitting import comparison
from fullmatch_jax.fitting.problem import Problem
from fullmatch_jax.fitting.splitting import NO_FOLD
from fullmatch_jax.runs.layout import LABELS_ONLY

Kept = Literal["semi_supervised", "labels_only"]
SEMI_SUPERVISED = "semi_supervised"
CROSS_VALIDATION = "cross-validation"

_TITLES = {"test": "test", "val": "validation", CROSS_VALIDATION: CROSS_VALIDATION}
_MISSED_RECALL = 0.25
_MAX_LISTED = 5


class Candidate(NamedTuple):
    """One of the two models.

    Attributes:
        result: What its training reported.
        predict: Maps a split's name and some of its rows to logits.
        describe: Maps some training rows to the unit features that its head reads.
        held_out_logits: Of each labeled image that has a fold, while that was held out.
    """

    result: dict[str, Any]
    predict: Callable[[str, np.ndarray], np.ndarray]
    describe: Callable[[np.ndarray], np.ndarray]
    held_out_logits: np.ndarray


class _Trial(NamedTuple):
    """Both models' logits for labeled images that they did not learn from."""

    split: str
    labels: np.ndarray
    groups: np.ndarray
    logits: dict[str, np.ndarray]
    learned: float = 1  # The fraction of the labels that the models had.

    def right(self, model: str) -> np.ndarray:
        return self.logits[model].argmax(axis=1) == self.labels

    def compare(self) -> comparison.Comparison:
        semi, plain = self.right(SEMI_SUPERVISED), self.right(LABELS_ONLY)
        return comparison.compare(semi, plain, self.labels, self.groups)

    def verdict(self, cause: str) -> str:
        is_folded = self.split == CROSS_VALIDATION
        images = "held-out labels" if is_folded else f"{_TITLES[self.split]} images"
        return self.compare().describe(cause, images)


class Judgment(NamedTuple):
    """What `fit` concludes."""

    choice: dict[str, Any]
    result: dict[str, Any]
    novelty: novelty.Novelty | None


def judge(
    candidates: dict[str, Candidate], problem: Problem, keep: Kept | None
) -> Judgment:
    """Picks a model and its temperature, from no test label, and scores both."""
    splits = [x for x in ("test", "val") if len(problem.scored_rows(x))]
    trials = [_run_trial(candidates, problem, x) for x in (*splits, CROSS_VALIDATION)]
    deciding, shown = next(x for x in trials if x.split != "test"), trials[0]
    kept, reason = _choose(candidates, problem, deciding, keep)
    temperature = None
    if len(deciding.labels):
        temperature = calibration.fit_temperature(
            deciding.logits[kept], deciding.labels
        )
    choice = {
        "kept": kept,
        "reason": reason,
        "temperature": temperature,
        "asked_for": keep,
    }

    result = (
        candidates[kept].result | choice | {"verdict": shown.verdict(_cause(problem))}
    )
    result |= dict.fromkeys(("top1", "balanced_accuracy", "scored_on")) | {
        "warnings": []
    }
    if len(shown.labels):
        result |= _score(shown, kept, problem.dataset.class_names)
    if shown.split == "test":
        result |= _score_probabilities(shown.logits[kept], shown.labels, temperature)
    rows = geometry.sample_rows(len(problem.labels), novelty.MAX_IMAGES)
    return Judgment(
        choice, result, novelty.fit_novelty(candidates[kept].describe(rows))
    )


def _run_trial(
    candidates: dict[str, Candidate], problem: Problem, split: str
) -> _Trial:
    if split == CROSS_VALIDATION:
        held = problem.folds != NO_FOLD
        logits = {name: x.held_out_logits[held] for name, x in candidates.items()}
        labels = problem.labels[problem.labeled_rows]
        sizes = np.bincount(problem.folds[held])[problem.folds[held]]
        learned = 1 - sizes.mean() / len(labels) if held.any() else 1
        groups = problem.separation.groups[held]
        return _Trial(split, labels[held], groups, logits, learned)
    rows = problem.scored_rows(split)
    logits = {name: x.predict(split, rows) for name, x in candidates.items()}
    given = problem.found.group_numbers()[split][rows]
    groups = np.where(given < 0, np.arange(len(rows)), len(rows) + given)
    return _Trial(split, problem.dataset.held_out[split].labels[rows], groups, logits)


def _cause(problem: Problem) -> str:
    if problem.found.descriptions and problem.has_every_class:
        return "The class names and the unlabeled images"
    if UNLABELED in problem.labels or problem.is_in_memory:
        return "The unlabeled images"
    return "Strong views of the labeled images"


def _choose(
    candidates: dict[str, Candidate], problem: Problem, trial: _Trial, keep: Kept | None
) -> tuple[str, str]:
    """Returns the model to keep, and why in a sentence or two."""
    if keep:
        return keep, "It is the one that was asked for."
    evidence, compared = trial.verdict(_cause(problem)), trial.compare()
    if compared.is_clear:
        return SEMI_SUPERVISED if compared.gain > 0 else LABELS_ONLY, evidence
    rows, names = geometry.sample_rows(len(problem.labels)), problem.dataset.class_names
    # An uneven pool is no collapse, so the labels-only model is the baseline.
    semi, plain = (
        class_fractions(candidates[x].predict("train", rows).argmax(axis=1), len(names))
        for x in (SEMI_SUPERVISED, LABELS_ONLY)
    )
    if problem.has_every_class and (
        collapse := find_collapse(semi, plain, names, "the other gives")
    ):
        return LABELS_ONLY, f"{evidence} The semi-supervised model {collapse}."
    return SEMI_SUPERVISED, f"{evidence} Neither clearly won, and it is usually better."


def _score(trial: _Trial, kept: str, class_names: Sequence[str]) -> dict[str, Any]:
    labels = trial.labels
    scores: dict[str, Any] = {}
    count = balanced.effective_count(labels, trial.groups)
    for model in trial.logits:
        top1 = 100 * float(trial.right(model).mean())
        accuracy = balanced.accuracy(trial.right(model), labels)
        each = {
            "top1": top1,
            "interval": balanced.interval(top1, len(set(trial.groups)), trial.learned),
            "balanced_accuracy": accuracy,
            "balanced_interval": balanced.interval(accuracy, count, trial.learned),
        }
        scores |= {f"{model}_{name}": x for name, x in each.items()}
        scores |= each if model == kept else {}
    counts = np.bincount(labels, minlength=len(class_names))
    found = np.bincount(labels[trial.right(kept)], minlength=len(class_names))
    scored = sorted(np.flatnonzero(counts).tolist(), key=lambda i: found[i] / counts[i])
    missed = [
        f"{class_names[i]!r} ({found[i]} of {counts[i]} found)"
        for i in scored
        if found[i] <= _MISSED_RECALL * counts[i]
    ]
    absent = [repr(x) for x, n in zip(class_names, counts, strict=True) if not n]
    warnings = {
        "The model misses most images of {}. It needs more labels there.": missed,
        "The score leaves out {}, of which no image was held out.": absent,
    }
    return scores | {
        "scored_on": _TITLES[trial.split],
        "majority_top1": 100 * float(counts.max() / len(labels)),
        "majority_balanced_accuracy": 100 / len(scored),
        "recalls": {class_names[i]: 100 * float(found[i] / counts[i]) for i in scored},
        "worst_class": class_names[scored[0]],
        "warnings": [text.format(_list(x)) for text, x in warnings.items() if x],
    }


def _score_probabilities(
    logits: np.ndarray, labels: np.ndarray, temperature: float | None
) -> dict[str, float]:
    given = np.take_along_axis(logits, labels[:, None], axis=1)
    calibrated = scipy.special.softmax(logits / (temperature or 1), axis=1)
    error = balanced.calibration_error
    return {
        "top5": 100 * float(np.mean((logits > given).sum(axis=1) < 5)),
        "test_loss": float(scipy.special.logsumexp(logits - given, axis=1).mean()),
        "test_ece": error(calibrated, labels, np.ones(len(labels))),
        "test_balanced_ece": error(calibrated, labels, balanced.class_weights(labels)),
    }


def _list(items: Sequence[str]) -> str:
    more = len(items) - _MAX_LISTED
    return ", ".join(items[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")
