"""The two heads of the default method: solved for in memory, and then stored."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.config import as_config
from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.experiment.data import Data
from fullmatch_jax.features import geometry
from fullmatch_jax.features.geometry import Affine
from fullmatch_jax.fitting import graph, propagation
from fullmatch_jax.fitting.judging import LABELS_ONLY, SEMI_SUPERVISED, Candidate
from fullmatch_jax.fitting.problem import Problem, own_width
from fullmatch_jax.fitting.splitting import NO_FOLD
from fullmatch_jax.models.classifier import FEATURE_LENGTH
from fullmatch_jax.runs import backbones, claiming, layout, records

# Maps the labeled rows to hold out, to a head from unit features to logits.
Solver = Callable[[np.ndarray], Affine]
NO_ROWS = np.arange(0)

# The search for neighbors grows with the square of the pool.
_MAX_UNLABELED = 100_000


def create_solvers(problem: Problem, names: Affine | None) -> dict[str, Solver]:
    """Prepares what all folds share. `names` is as `propagation.Task` has it."""
    features, network = problem.features["train"], problem.network
    projection = problem.projection
    if len(rows := problem.labeled_rows):
        sample = features[rows[geometry.sample_rows(len(rows))]]
        projection = graph.standardize(sample, own_width(network), network.num_classes)
    pool = np.flatnonzero(problem.labels == UNLABELED)
    used: slice | np.ndarray = slice(None)
    if len(pool) > _MAX_UNLABELED:
        used = np.union1d(rows, pool[geometry.sample_rows(len(pool), _MAX_UNLABELED)])
    features = features[used]
    task = propagation.create_task(features, network.num_classes, projection, names)

    @functools.cache
    def pool_graph() -> graph.Graph:
        return graph.build_graph(features, problem.projection)

    def without(rows: np.ndarray) -> np.ndarray:
        labels = problem.labels.copy()
        _, withheld, (labeled, twins), _ = problem.separation
        for hidden in (rows, withheld, twins[np.isin(labeled, rows)]):
            labels[hidden] = propagation.HELD_OUT
        return labels[used]

    return {
        SEMI_SUPERVISED: lambda rows: propagation.propagated_head(
            task, pool_graph, without(rows)
        ),
        LABELS_ONLY: lambda rows: propagation.labels_only_head(task, without(rows)),
    }


def solve(problem: Problem, solver: Solver) -> tuple[Affine, Candidate]:
    """Returns the head that all the labels give, having cross-validated it."""
    features, rows, head = problem.features, problem.labeled_rows, solver(NO_ROWS)
    logits = np.full((len(rows), problem.network.num_classes), np.nan, np.float32)
    for fold in np.setdiff1d(problem.folds, NO_FOLD):
        held = problem.folds == fold
        logits[held] = solver(rows[held])(features["train"][rows[held]])
    return head, Candidate(
        result={"step": 0},
        predict=lambda split, rows: head(features[split][rows]),
        describe=lambda rows: features["train"][rows],
        held_out_logits=logits,
    )


def as_params(head: Affine) -> dict[str, Any]:
    """Returns the parameters of a classifier's head that gives the same logits."""
    return {"kernel": head.kernel / FEATURE_LENGTH, "bias": head.bias}


def store(
    folder: epath.Path,
    record: records.Record,
    problem: Problem,
    solved: dict[str, tuple[Affine, Candidate]],
) -> None:
    """Writes both heads into a claimed run folder."""
    labeled = problem.found.labeled_part()
    data = Data(labeled.open(), np.arange(len(problem.labeled_rows)))
    inner = dataclasses.replace(
        record,
        config=as_config(record.config, method="supervised"),
        num_images=len(data.labels),
        fingerprints=record.fingerprints | data.fingerprints(),
    )
    _store_one(folder, problem, *solved[SEMI_SUPERVISED])
    with claiming.claim(folder / LABELS_ONLY, inner, data.labeled_indices, data.labels):
        files.write_json(
            folder / LABELS_ONLY / layout.PHOTOS, problem.manifest(labeled_only=True)
        )
        _store_one(folder / LABELS_ONLY, problem, *solved[LABELS_ONLY])


def _store_one(
    folder: epath.Path, problem: Problem, head: Affine, candidate: Candidate
) -> None:
    assert problem.network.source
    backbones.store(problem.network.source, folder)
    files.write_arrays(folder / layout.HEAD, as_params(head))
    if (problem.folds != NO_FOLD).any():
        files.write_array(folder / layout.CROSS_VALIDATION, candidate.held_out_logits)
