"""Scores predictions class by class, from the names of the classes."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from fullmatch_jax.evaluation import balanced


def score_classes(
    truth: Sequence[str], predicted: Sequence[str], groups: np.ndarray
) -> dict[str, Any]:
    """Returns accuracies in percent, and under `classes` each one's, the worst first.

    Args:
        truth: Each image's class.
        predicted: The model's class for it.
        groups: A number for each image, which those of one object share.
    """
    right = np.array(truth) == np.array(predicted)
    labels = np.unique(truth, return_inverse=True)[1]
    accuracy, num_predicted = (
        balanced.accuracy(right, labels),
        collections.Counter(predicted),
    )
    answers: dict[str, collections.Counter[str]] = {}
    for name, answer in zip(truth, predicted, strict=True):
        answers.setdefault(name, collections.Counter())[answer] += 1
    classes: dict[str, dict[str, Any]] = {
        name: {
            "count": x.total(),
            "recall": 100 * x[name] / x.total(),
            "precision": 100 * x[name] / num_predicted[name]
            if num_predicted[name]
            else None,
            "mistaken_for": {other: n for other, n in x.most_common() if other != name},
        }
        for name, x in sorted(answers.items())
    }
    return {
        "count": len(right),
        "top1": 100 * float(right.mean()),
        "balanced_accuracy": accuracy,
        "balanced_interval": balanced.interval(
            accuracy, balanced.effective_count(labels, groups)
        ),
        "classes": dict(sorted(classes.items(), key=lambda item: item[1]["recall"])),
    }
