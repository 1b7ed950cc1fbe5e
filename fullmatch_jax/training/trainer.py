"""`train`: from a config to a finished run folder."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh

from fullmatch_jax import files, terminal
from fullmatch_jax.config import CUSTOM, ConfigLike, as_config
from fullmatch_jax.data import sources
from fullmatch_jax.errors import InputError
from fullmatch_jax.evaluation.scores import Scores, create_evaluator
from fullmatch_jax.experiment.network import Network
from fullmatch_jax.methods import OwnMethod
from fullmatch_jax.runs import layout, logs
from fullmatch_jax.runs.checkpoints import Checkpoints
from fullmatch_jax.runtime import devices, hosts
from fullmatch_jax.training import batch_stats, feeds, loop, setup, warm_start
from fullmatch_jax.training.inputs import Inputs, prepare_inputs
from fullmatch_jax.training.optimizers import create_optimizer
from fullmatch_jax.training.setup import Experiment
from fullmatch_jax.training.step import Learner, TrainState

# With `minutes`, the speed is measured for this fraction of the time, up to a limit.
_TIMED_FRACTION, _MAX_TIMED_SECONDS = 0.04, 30


class Trainer(NamedTuple):
    """An experiment with the functions that train and score it."""

    experiment: Experiment
    inputs: Inputs
    learner: Learner
    initialize: Callable[[], TrainState]
    feed: feeds.Feed
    recompute_batch_stats: Callable[[TrainState], TrainState]
    evaluate: Callable[[Any], Scores]


def train(
    config: ConfigLike,
    workdir: files.PathLike | None = None,
    *,
    method: OwnMethod | None = None,
    model: nn.Module | None = None,
    dataset: sources.OwnDataset | None = None,
) -> dict[str, Any]:
    """Trains a classifier, or resumes the run in `workdir`.

    On several hosts, each calls `jax.distributed.initialize` and then this.

    Args:
        config: A `Config`, or another `ConfigDict` or mapping with some settings.
        workdir: The run folder; by default `runs/DATASET-METHOD-LABELS-SEED`.
        method: Your own, as a function from a `Task` to a `Rule` or a `Method`.
        model: Your own backbone, from `(images, train)` to `[batch, features]`.
        dataset: Your own, as a `Dataset` or as a mapping with an npz file's keys.

    Returns:
        What it writes to `result.json`: `step`, `top1`, `test_loss` and more.

    Raises:
        InputError: The settings, data or folder cannot be used.
        DivergenceError: The loss or the model stopped being finite.
        KeyboardInterrupt: Ctrl-C came, and the run has been saved.
        SystemExit: The same for SIGTERM.
    """
    devices.use_every_core()
    own = {"method": method, "model": model, "dataset": dataset}
    config = as_config(config, **{k: CUSTOM for k, x in own.items() if x is not None})
    opened = None if dataset is None else sources.own_dataset(dataset)
    trainer = create_trainer(
        setup.open_experiment(config, workdir, opened, method, model)
    )
    with setup.claim(trainer.experiment):
        result = run(trainer)
        if hosts.is_first():
            files.write_json(trainer.experiment.folder / layout.RESULT, result)
    if result.get("accepted") == 0:
        _say(
            "No pseudo-label was accepted at the end, so the unlabeled images did "
            "little. Train longer, or lower the threshold."
        )
    if "top1" in result:
        # The log of a run that ended under an earlier release has none.
        if "balanced_accuracy" in result:
            _say(f"Balanced accuracy: {result['balanced_accuracy']:.2f}%")
        _say(f"Top-1 accuracy after {result['step']} steps: {result['top1']:.2f}%")
    return result


def create_learner(network: Network, mesh: Mesh) -> Learner:
    """Joins a network, its method and the config's optimizer."""
    config = network.config
    assert network.method
    return Learner(
        model=network.trained_part(mesh, training=True),
        method=network.method,
        optimizer=create_optimizer(config, network.layer_order),
        input_shape=network.input_shape,
        ema_decay=config.average_decay,
        # Flax's own batch norm keeps a running average already.
        batch_norm_decay=0 if network.own_backbone else config.batch_norm_decay,
        joint_pass=config.weak_pass == "joint",
        num_devices=mesh.size,
        seed=config.seed,
    )


def create_trainer(experiment: Experiment) -> Trainer:
    """Prepares all that can fail on bad input, so that a failure leaves no folder."""
    # This refuses a bad model before any image is decoded.
    learner = create_learner(experiment.network, devices.create_mesh())
    given = functools.cache(
        functools.partial(warm_start.initial_variables, experiment, learner)
    )
    if experiment.is_new:
        given()
    with hosts.together(), devices.explaining_full_memory():
        inputs = prepare_inputs(experiment)
    if experiment.is_new and experiment.config.minutes:
        num_steps = _steps_that_fit(experiment, inputs, given)
        experiment = experiment.with_settings(num_steps=num_steps)
    config, network = experiment.config, experiment.network
    learner = create_learner(network, inputs.mesh)
    with hosts.together():
        return Trainer(
            experiment,
            inputs,
            learner,
            _create_initializer(learner, inputs.mesh, given),
            feeds.create_feed(config, inputs, learner),
            _create_recomputation(experiment, inputs),
            create_evaluator(
                network.trained_part(inputs.mesh),
                inputs.dataset.held_out,
                network.input_shape,
                inputs.mesh,
                config.eval_batch_size,
                keep_decoded=inputs.resident is not None,
                num_threads=config.reader_threads,
            ),
        )


def run(trainer: Trainer) -> dict[str, Any]:
    """Trains a claimed run from its latest checkpoint on, and returns the result."""
    config, folder = trainer.experiment.config, trainer.experiment.folder
    _describe(trainer)
    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(Checkpoints(folder, config.keep_checkpoints))
        state = _restore_or_initialize(trainer, checkpoints)
        if step := int(state.step):
            _say(f"Resuming from step {step}")
        log = logs.MetricsLog(folder, step) if hosts.is_first() else None
        if log:
            stack.callback(log.close)
        if step < config.num_steps:
            feed = trainer.feed(state, trainer.experiment.data.labeled_indices)
            with devices.explaining_full_memory(), feed as advance:
                scoring = trainer.recompute_batch_stats, trainer.evaluate
                loop.run_loop(config, state, advance, *scoring, checkpoints, log)
        elif hosts.gather(log and step not in [x["step"] for x in log.lines])[0]:
            # The run was killed between its last checkpoint and its last log line.
            scores = trainer.evaluate(state.variables)
            if log:
                log.write(step, scores)
        result = log and _result(log.lines)
    return hosts.gather(result)[0]


def train_fold(trainer: Trainer, labeled_indices: np.ndarray, title: str) -> Any:
    """Trains a new model on some of the labels, in memory. Returns its variables."""
    experiment = trainer.experiment
    state = trainer.initialize()
    # Repeating a few keeps the shapes, and so the compiled step.
    labeled_indices = np.resize(labeled_indices, len(experiment.data.labeled_indices))
    with (
        devices.explaining_full_memory(),
        trainer.feed(state, labeled_indices) as advance,
    ):
        state = loop.run_unrecorded(state, advance, experiment.config.num_steps, title)
    return jax.device_get(trainer.recompute_batch_stats(state).variables)


def _steps_that_fit(
    experiment: Experiment, inputs: Inputs, given: Callable[[], Any]
) -> int:
    """Times some steps of a run that is thrown away, and sizes `minutes` by them."""
    seconds, max_steps = (
        60 * (experiment.config.minutes or 0),
        experiment.config.max_steps,
    )
    trial = experiment.with_settings(num_steps=min(max_steps, 2**20))
    learner = create_learner(trial.network, inputs.mesh)
    state = _create_initializer(learner, inputs.mesh, given)()
    feed = feeds.create_feed(trial.config, inputs, learner)
    timed = min(_TIMED_FRACTION * seconds, _MAX_TIMED_SECONDS)
    _say("Measuring the speed, to size the run")
    with (
        devices.explaining_full_memory(),
        feed(state, trial.data.labeled_indices) as advance,
    ):
        step_seconds = loop.time_a_step(state, advance, timed)
    return min(max(round(seconds / step_seconds), 1), max_steps)


def _create_recomputation(
    experiment: Experiment, inputs: Inputs
) -> Callable[[TrainState], TrainState]:
    config, network, train = experiment.config, experiment.network, inputs.dataset.train
    # A pretrained model's statistics are frozen.
    if config.statistics == "running" or network.source:
        return lambda state: state
    data = experiment.data
    return batch_stats.create_recomputation(
        network.whole(inputs.mesh),
        train.images,
        data.pool if experiment.method.views else data.labeled_indices,
        network.image_shape,
        config.batch_size,
        inputs.mesh,
        config.reader_threads,
    )


def _create_initializer(
    learner: Learner, mesh: Mesh, given: Callable[[], Any]
) -> Callable[[], TrainState]:
    """Returns what makes a first state, with the variables that `given` returns."""
    # It runs once, so optimizing it would take longer than it saves.
    quick = {"xla_backend_optimization_level": 0}
    init = devices.jit(learner.init, mesh, compiler_options=quick)
    return lambda: init(learner.seed, given())


def _restore_or_initialize(trainer: Trainer, checkpoints: Checkpoints) -> TrainState:
    experiment, learner, mesh = trainer.experiment, trainer.learner, trainer.inputs.mesh
    hosts.check_equal({"the latest checkpoint": checkpoints.latest_step or 0})
    if not checkpoints.latest_step:
        if layout.is_finished(experiment.folder):
            raise InputError(
                f"{experiment.folder} holds a finished run without its checkpoints. "
                "Choose another --workdir to train again."
            )
        return trainer.initialize()
    sharding = devices.replicated(mesh)
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(learner.init, 0),
    )
    while True:
        try:
            return checkpoints.restore(target)
        except InputError:
            if len(checkpoints.steps) < 2:
                raise
            aside = checkpoints.set_latest_aside()
            _say(f"The latest checkpoint is damaged, and has moved to {aside}.")


def _describe(trainer: Trainer) -> None:
    experiment, inputs = trainer.experiment, trainer.inputs
    config, record = experiment.config, experiment.record
    for note in experiment.data.dataset.notes:
        _say(note)
    trained = (
        config.model if trainer.learner.model.backbone else f"a head on {config.model}"
    )
    feed = "streamed" if inputs.resident is None else "resident"
    _say(
        f"Run folder: {experiment.folder}\nDevices: {devices.describe(inputs.mesh)}\n"
        f"Training {trained} with {config.method} at {config.image_size} px on "
        f"{record.num_images} {feed} images in {len(record.class_names)} classes, "
        f"{len(experiment.data.labels)} of them labeled"
    )
    if config.minutes:
        _say(f"{config.num_steps} steps fit in {config.minutes:g} minutes")


def _say(text: str) -> None:
    if hosts.is_first():
        print(terminal.printable(text), flush=True)


def _result(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the log's last line, with the figure that papers report beside it."""
    last = {k: v for k, v in lines[-1].items() if k != "steps_per_second"}
    if "top1" not in last:
        return last
    best = max(lines, key=lambda line: line.get("top1", -1))
    return last | {"best_on_test_top1": best["top1"], "best_on_test_step": best["step"]}
