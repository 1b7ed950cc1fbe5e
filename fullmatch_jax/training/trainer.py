"""`train` and `evaluate`: from a config or a run folder to scores."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from fullmatch_jax.config import Config, ConfigLike, as_config
from fullmatch_jax.data import images, sources
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.data.sampling import Pool
from fullmatch_jax.errors import InputError
from fullmatch_jax.training import (
    devices,
    dispatch,
    evaluation,
    experiment,
    loop,
    metrics,
    run_folder,
)
from fullmatch_jax.training.checkpoints import Checkpoints
from fullmatch_jax.training.step import Learner, TrainState


def train(
    config: ConfigLike, workdir: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Trains a classifier, or resumes the run in `workdir`.

    Args:
        config: A `Config`, or a mapping with some of its settings.
        workdir: The run folder; by default `runs/DATASET-METHOD-LABELS-SEED`.

    Returns:
        What it writes to `result.json`: `step`, `top1`, `test_loss` and more.

    Raises:
        InputError: The settings, data or folder cannot be used.
        DivergenceError: The loss or the model stopped being finite.
        KeyboardInterrupt: Ctrl-C came, and the run has been saved.
        SystemExit: Likewise for SIGTERM.
    """
    config = experiment.with_absolute_paths(as_config(config))
    folder = sources.absolute_path(workdir or run_folder.default_path(config))
    run_folder.check_settings(folder, config)
    mesh = devices.create_mesh()
    data = experiment.load_data(config)
    dataset = data.dataset
    record = run_folder.Record(
        config,
        dataset.class_names,
        dataset.num_channels,
        len(dataset.train.labels),
        data.fingerprints(),
    )
    learner = _create_learner(record, mesh)
    # Decoding comes before the claim, so that a bad image leaves no run folder behind.
    pixels = images.load_images(
        dataset.train.images, record.num_images, learner.image_shape
    )
    score = _create_evaluator(config, dataset, mesh)

    with (
        run_folder.claim(folder, record, data.labeled_indices),
        Checkpoints(folder / "checkpoints", config.keep_checkpoints) as checkpoints,
    ):
        print(f"Run folder: {folder}\nDevices: {devices.describe(mesh)}")
        print(
            f"Training {config.model} with {config.method} at {config.image_size} px "
            f"on {record.num_images} images in {len(record.class_names)} classes, "
            f"{len(data.labeled_indices)} of them labeled",
            flush=True,
        )
        init_key, data_key = jax.random.split(jax.random.key(config.seed))
        if step := checkpoints.latest_step or 0:
            print(f"Resuming from step {step}", flush=True)
            state = _restore(learner, checkpoints, mesh)
        else:
            state = _initialize(learner, init_key, mesh)

        with contextlib.closing(metrics.MetricsLog(folder, step)) as log:
            if step < config.num_steps:
                tables = (dataset.train.labels, data.labeled_indices.astype(np.int32))
                pool = Pool(data_key, *jax.device_put(tables))
                sampler = experiment.create_sampler(config, learner.method.views)
                one_step = dispatch.resident_step(learner, sampler, mesh)
                advance = dispatch.resident_advance(one_step, mesh, state, pool, pixels)
                del pixels
                loop.run_loop(config, state, advance, score, checkpoints, log)
            elif not any(line["step"] == step for line in log.evaluations):
                log.write(step, score(state.averaged_params, state.batch_stats))
        result = _result(log.evaluations)
        run_folder.write_json(folder / "result.json", result)
    print(f"Top-1 accuracy after {result['step']} steps: {result['top1']:.2f}%")
    return result


def evaluate(workdir: str | os.PathLike[str], **overrides: Any) -> dict[str, Any]:
    """Scores the averaged weights of a run's latest checkpoint, and writes nothing.

    Args:
        workdir: The run folder.
        **overrides: Settings that a resume may change, such as where the data lies.

    Returns:
        `step`, `top1`, `top5` and `test_loss`, and the like for a validation split.
    """
    folder = sources.absolute_path(workdir)
    record = run_folder.read_record(folder)
    config = as_config(record.config, **overrides)
    run_folder.check_settings(folder, config)
    mesh = devices.create_mesh()
    dataset = sources.load_dataset(config.dataset, config.data_dir)
    fingerprints = record.fingerprints | experiment.split_fingerprints(dataset)
    run_folder.check_data(
        folder, dataclasses.replace(record, fingerprints=fingerprints)
    )
    with Checkpoints(folder / "checkpoints") as checkpoints:
        if checkpoints.latest_step is None:
            raise InputError(f"{folder} has no checkpoint yet.")
        state = _restore(_create_learner(record, mesh), checkpoints, mesh)
    score = _create_evaluator(config, dataset, mesh)
    return {"step": int(state.step), **score(state.averaged_params, state.batch_stats)}


def _create_learner(record: run_folder.Record, mesh: Mesh) -> Learner:
    return experiment.create_learner(
        record.config,
        len(record.class_names),
        record.num_images,
        record.num_channels,
        mesh,
    )


def _create_evaluator(
    config: Config, dataset: Dataset, mesh: Mesh
) -> Callable[[Any, Any], evaluation.Scores]:
    return evaluation.create_evaluator(
        experiment.create_model(config, len(dataset.class_names)),
        dataset.held_out,
        experiment.image_shape(config, dataset.num_channels),
        mesh,
        config.eval_batch_size,
    )


def _initialize(learner: Learner, key: jax.Array, mesh: Mesh) -> TrainState:
    # It runs once, so optimizing it would take longer than it saves.
    quick = {"xla_backend_optimization_level": 0}
    sharding = devices.replicated(mesh)
    return jax.jit(learner.init, out_shardings=sharding, compiler_options=quick)(key)


def _restore(learner: Learner, checkpoints: Checkpoints, mesh: Mesh) -> TrainState:
    sharding = devices.replicated(mesh)
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(lambda: learner.init(jax.random.key(0))),
    )
    return checkpoints.restore(target)


def _result(evaluations: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the log's last line, with the figure that papers report beside it."""
    best = max(evaluations, key=lambda line: line["top1"])
    last = {k: v for k, v in evaluations[-1].items() if k != "steps_per_second"}
    return last | {"best_on_test_top1": best["top1"], "best_on_test_step": best["step"]}
