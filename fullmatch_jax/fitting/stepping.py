"""The two models of every other method and mode, which the trainer trains."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fullmatch_jax import files
from fullmatch_jax.config import as_config
from fullmatch_jax.features import geometry
from fullmatch_jax.fitting import solving
from fullmatch_jax.fitting.judging import LABELS_ONLY, SEMI_SUPERVISED, Candidate
from fullmatch_jax.fitting.problem import Problem
from fullmatch_jax.fitting.splitting import NO_FOLD
from fullmatch_jax.inference import stored
from fullmatch_jax.inference.scoring import create_logits_function
from fullmatch_jax.methods.interface import SWITCHES
from fullmatch_jax.runs import layout
from fullmatch_jax.runtime import devices
from fullmatch_jax.training import setup, trainer


def train_both(semi: trainer.Trainer, problem: Problem) -> dict[str, Candidate]:
    """Finishes the claimed run, and inside it one with the labels alone."""
    experiment, config = semi.experiment, semi.experiment.config
    is_fine_tuned = config.rich_features and not config.freeze_backbone
    solvers = {}
    if is_fine_tuned and not config.init_from:
        solvers = solving.create_solvers(problem, None)
    candidates = {SEMI_SUPERVISED: _train(semi, problem, solvers.get(SEMI_SUPERVISED))}

    labeled = problem.found.labeled_part()
    changes = {"method": "supervised", "num_steps": config.num_steps}
    plain = setup.open_experiment(
        as_config(config, **changes | dict.fromkeys(SWITCHES)),
        experiment.folder / LABELS_ONLY,
        labeled.open(),
        precision=experiment.record.precision,
        source=experiment.network.source,
    )
    model = trainer.create_trainer(plain)
    with setup.claim(plain):
        files.write_json(
            plain.folder / layout.PHOTOS, problem.manifest(labeled_only=True)
        )
        candidates[LABELS_ONLY] = _train(model, problem, solvers.get(LABELS_ONLY))
    return candidates


def _train(
    model: trainer.Trainer, problem: Problem, solver: solving.Solver | None
) -> Candidate:
    """Finishes a run, and has it predict labels that it did not learn from."""
    experiment, rows = model.experiment, problem.labeled_rows
    folder, indices = experiment.folder, experiment.data.labeled_indices
    splits = {"train": problem.dataset.train, **problem.dataset.held_out}

    def starting_without(held_out: np.ndarray) -> trainer.Trainer:
        if solver is None or experiment.method.head:
            return model
        return _with_head(model, lambda: solving.as_params(solver(held_out)))

    result = trainer.run(starting_without(solving.NO_ROWS))
    variables = stored.read_variables(folder, experiment.method)[1]
    predict = create_logits_function(experiment.network)
    describe = create_logits_function(experiment.network, method="features")

    path, images = folder / layout.CROSS_VALIDATION, splits["train"].images
    logits = np.full((len(rows), problem.network.num_classes), np.nan, np.float32)
    logits = files.read_array(path) if path.exists() else logits
    folds = np.setdiff1d(problem.folds, NO_FOLD)
    for number, fold in enumerate(folds, 1):
        if np.isnan(logits[held := problem.folds == fold]).any():
            title = f"Cross-validation, fold {number} of {len(folds)}"
            learned = trainer.train_fold(
                starting_without(rows[held]), indices[~held], title
            )
            logits[held] = predict(learned, images, rows[held])
            files.write_array(path, logits)
    return Candidate(
        result,
        lambda split, rows: predict(variables, splits[split].images, rows),
        lambda rows: geometry.unit_length(describe(variables, images, rows)),
        logits,
    )


def _with_head(model: trainer.Trainer, head: Callable[[], Any]) -> trainer.Trainer:
    """Returns a trainer whose first state has those parameters in its head."""

    def initialize() -> Any:
        state, params, mesh = model.initialize(), head(), model.inputs.mesh
        # Each gets a buffer of its own, since the step donates them.
        return state._replace(
            params=state.params | {"head": devices.replicate(params, mesh)},
            averaged_params=state.averaged_params
            | {"head": devices.replicate(params, mesh)},
        )

    return model._replace(initialize=initialize)
