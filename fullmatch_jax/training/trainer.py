"""`train` and `evaluate`: from a config or a run folder to scores."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

from fullmatch_jax import files
from fullmatch_jax.config import Config, ConfigLike, as_config
from fullmatch_jax.data import sources
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.errors import InputError
from fullmatch_jax.training import (
    devices,
    evaluation,
    experiment,
    feeds,
    hosts,
    loop,
    metrics,
    run_folder,
)
from fullmatch_jax.training.checkpoints import Checkpoints
from fullmatch_jax.training.step import Learner, TrainState

# The settings in which the hosts of one job may differ.
_HOST_SETTINGS = ("dataset", "data_dir", "labeled_indices", "reader_threads")


def train(
    config: ConfigLike, workdir: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Trains a classifier, or resumes the run in `workdir`.

    On several hosts, each calls `jax.distributed.initialize` and then this.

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
    folder = files.absolute_path(workdir or run_folder.default_path(config))
    mesh = devices.create_mesh()
    _check_settings(folder, config)
    if config.batch_size % mesh.size:
        raise InputError(
            f"batch_size={config.batch_size} cannot be shared equally by {mesh.size} "
            f"devices. Use a multiple of {mesh.size}, or fewer devices."
        )
    data = hosts.first_then_rest(lambda: experiment.load_data(config))
    record = run_folder.Record(
        config,
        data.dataset.class_names,
        data.dataset.num_channels,
        len(data.dataset.train.labels),
        data.fingerprints(),
    )
    hosts.check_equal(record.fingerprints)
    learner = _create_learner(record, mesh)
    is_new = hosts.gather(hosts.is_first() and not run_folder.exists(folder))[0]
    # Decoding comes before the claim, so that a bad image leaves no run folder behind.
    with hosts.together(), devices.explaining_full_memory():
        if is_new:
            feeds.check_files(config, data.dataset)
        feed = feeds.create_feed(config, data, learner, mesh)
        resident = feeds.is_resident(config, data.dataset)
        score = _create_evaluator(config, data.dataset, mesh, keep_decoded=resident)

    with contextlib.ExitStack() as stack:
        stack.enter_context(run_folder.claim(folder, record, data.labeled_indices))
        checkpoints = stack.enter_context(
            Checkpoints(folder / "checkpoints", config.keep_checkpoints)
        )
        _say(f"Run folder: {folder}\nDevices: {devices.describe(mesh)}")
        _say(
            f"Training {config.model} with {config.method} at {config.image_size} px "
            f"on {record.num_images} {'resident' if resident else 'streamed'} images "
            f"in {len(record.class_names)} classes, "
            f"{len(data.labeled_indices)} of them labeled"
        )
        step = checkpoints.latest_step or 0
        hosts.check_equal({"the latest checkpoint": step})
        if not step and (folder / "result.json").exists():
            raise InputError(
                f"{folder} holds a finished run without its checkpoints. Choose "
                "another --workdir to train again."
            )
        if step:
            _say(f"Resuming from step {step}")
            state = _restore(learner, checkpoints, mesh)
        else:
            state = _initialize(learner, config.seed, mesh)

        log = metrics.MetricsLog(folder, step) if hosts.is_first() else None
        if log:
            stack.callback(log.close)
        if step < config.num_steps:
            with devices.explaining_full_memory(), feed(state) as advance:
                loop.run_loop(config, state, advance, score, checkpoints, log)
        elif hosts.gather(log and step not in [x["step"] for x in log.evaluations])[0]:
            scores = score(state.averaged_params, state.batch_stats)
            if log:
                log.write(step, scores)
        result = log and _result(log.evaluations)
        if log:
            run_folder.write_json(folder / "result.json", result)
    result = hosts.gather(result)[0]
    _say(f"Top-1 accuracy after {result['step']} steps: {result['top1']:.2f}%")
    return result


def evaluate(workdir: str | os.PathLike[str], **overrides: Any) -> dict[str, Any]:
    """Scores the averaged weights of a run's latest checkpoint, and writes nothing.

    Args:
        workdir: The run folder.
        **overrides: Settings that a resume may change, such as where the data lies.

    Returns:
        `step`, `top1`, `top5` and `test_loss`, and the like for a validation split.
    """
    folder = files.absolute_path(workdir)
    record = run_folder.read_record(folder)
    config = as_config(record.config, **overrides)
    mesh = devices.create_mesh()
    _check_settings(folder, config)
    dataset = hosts.first_then_rest(
        lambda: sources.load_dataset(config.dataset, config.data_dir)
    )
    fingerprints = record.fingerprints | experiment.split_fingerprints(dataset)
    run_folder.check_data(
        folder, dataclasses.replace(record, fingerprints=fingerprints)
    )
    if not any(path.name.isdigit() for path in folder.glob("checkpoints/*")):
        raise InputError(f"{folder} has no checkpoint.")
    with Checkpoints(folder / "checkpoints") as checkpoints:
        state = _restore(_create_learner(record, mesh), checkpoints, mesh)
    score = _create_evaluator(config, dataset, mesh, keep_decoded=False)
    return {"step": int(state.step), **score(state.averaged_params, state.batch_stats)}


def _check_settings(folder: epath.Path, config: Config) -> None:
    settings = dataclasses.asdict(config)
    hosts.check_equal({k: v for k, v in settings.items() if k not in _HOST_SETTINGS})
    with hosts.together():
        if hosts.is_first():
            run_folder.check_settings(folder, config)


def _say(text: str) -> None:
    if hosts.is_first():
        print(text, flush=True)


def _create_learner(record: run_folder.Record, mesh: Mesh) -> Learner:
    return experiment.create_learner(
        record.config,
        len(record.class_names),
        record.num_images,
        record.num_channels,
        mesh,
    )


def _create_evaluator(
    config: Config, dataset: Dataset, mesh: Mesh, keep_decoded: bool
) -> Callable[[Any, Any], evaluation.Scores]:
    return evaluation.create_evaluator(
        experiment.create_model(config, len(dataset.class_names), mesh),
        dataset.held_out,
        experiment.image_shape(config, dataset.num_channels),
        mesh,
        config.eval_batch_size,
        keep_decoded,
    )


def _initialize(learner: Learner, seed: int, mesh: Mesh) -> TrainState:
    # It runs once, so optimizing it would take longer than it saves.
    quick = {"xla_backend_optimization_level": 0}
    return devices.jit(learner.init, mesh, compiler_options=quick)(seed)


def _restore(learner: Learner, checkpoints: Checkpoints, mesh: Mesh) -> TrainState:
    sharding = devices.replicated(mesh)
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(learner.init, 0),
    )
    return checkpoints.restore(target)


def _result(evaluations: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the log's last line, with the figure that papers report beside it."""
    best = max(evaluations, key=lambda line: line["top1"])
    last = {k: v for k, v in evaluations[-1].items() if k != "steps_per_second"}
    return last | {"best_on_test_top1": best["top1"], "best_on_test_step": best["step"]}
