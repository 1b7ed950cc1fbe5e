"""`train`: from a config to a finished run folder."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from fullmatch_jax import files, terminal
from fullmatch_jax.config import CUSTOM, NEW_STATISTICS, Config, ConfigLike, as_config
from fullmatch_jax.data import sources
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.errors import InputError
from fullmatch_jax.methods import OwnMethod
from fullmatch_jax.training import (
    devices,
    evaluation,
    experiment,
    features,
    feeds,
    hosts,
    loop,
    metrics,
    run_folder,
    statistics,
)
from fullmatch_jax.training.checkpoints import Checkpoints
from fullmatch_jax.training.network import BACKBONE, Network
from fullmatch_jax.training.step import TrainState

# The settings in which the hosts of one job may differ.
_HOST_SETTINGS = ("dataset", "data_dir", "labeled_indices", "reader_threads")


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
        config: A `Config`, or a mapping with some of its settings.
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
        SystemExit: Likewise for SIGTERM.
    """
    own = {"method": method, "model": model, "dataset": dataset}
    config = as_config(config, **{k: CUSTOM for k, x in own.items() if x is not None})
    opened = None if dataset is None else sources.own_dataset(dataset)
    trainer = Trainer(config, workdir, opened, method, model)
    with trainer.claim():
        result = trainer.run()
        if hosts.is_first():
            run_folder.write_json(trainer.folder / run_folder.RESULT, result)
    if result.get("accepted") == 0:
        _say(
            "No pseudo-label was accepted at the end, so the unlabeled images did "
            "little. Train longer, or lower the threshold."
        )
    if "top1" in result:
        _say(f"Top-1 accuracy after {result['step']} steps: {result['top1']:.2f}%")
    return result


class Trainer:
    """An experiment that is checked, loaded and ready. Making one writes no run."""

    def __init__(
        self,
        config: ConfigLike,
        workdir: files.PathLike | None,
        dataset: Dataset | None = None,
        method: OwnMethod | None = None,
        model: nn.Module | None = None,
    ) -> None:
        config = experiment.with_absolute_paths(as_config(config))
        self.folder = files.absolute_path(workdir or run_folder.default_path(config))
        all_devices = devices.create_mesh()
        check_settings(self.folder, config)
        # A stored run goes on as it began, whatever the defaults are by now.
        before = run_folder.find_record(self.folder)
        default = before.config.statistics if before else NEW_STATISTICS
        kind = config.statistics or default
        self.config = config = dataclasses.replace(config, statistics=kind)
        self.mesh = _training_mesh(config, all_devices)
        reading = before.reading if before else None
        data = hosts.first_then_rest(
            lambda: experiment.load_data(config, dataset, reading)
        )
        dataset, self.labeled_indices = data
        reading, self._notes = reading or dataset.reading, dataset.notes
        network = Network(config, len(dataset.class_names), dataset.num_channels, model)
        self.network = hosts.first_then_rest(
            lambda: network.find_source(self.folder, reading, prefer_copy=False)
        )
        source, labels = self.network.source, dataset.train.labels
        self.record = run_folder.Record(
            config,
            dataset.class_names,
            dataset.num_channels,
            len(labels),
            data.fingerprints() | ({"backbone": source.fingerprint} if source else {}),
            reading,
        )
        hosts.check_equal(self.record.fingerprints)
        self.learner = experiment.create_learner(
            self.network, labels[self.labeled_indices], len(labels), self.mesh, method
        )
        self._resident = feeds.is_resident(config, dataset)
        # Decoding comes before the claim, so that a bad image leaves no folder behind.
        with hosts.together(), devices.explaining_full_memory():
            if hosts.is_first() and run_folder.exists(self.folder):
                run_folder.check_data(self.folder, self.record)
            if config.freeze_backbone:
                encoder = features.Encoder(self.network, all_devices)
                dataset = encoder.encode_dataset(
                    dataset, bool(self.learner.method.views)
                )
            self._feed = feeds.create_feed(config, dataset, self.learner, self.mesh)
            self._settle = self._create_settler(dataset)
            self._score = evaluation.create_evaluator(
                self.network.trained_part(self.mesh),
                dataset.held_out,
                self.network.input_shape,
                self.mesh,
                config.eval_batch_size,
                keep_decoded=self._resident,
                num_threads=config.reader_threads,
            )
        # It runs once, so optimizing it would take longer than it saves.
        quick = {"xla_backend_optimization_level": 0}
        self._init = devices.jit(self.learner.init, self.mesh, compiler_options=quick)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Locks the run folder and records the experiment. `run` needs this."""
        with run_folder.claim(self.folder, self.record, self.labeled_indices):
            if self.network.source and hosts.is_first():
                self.network.source.copy_to(self.folder / BACKBONE)
            yield

    def run(self) -> dict[str, Any]:
        """Trains from the latest checkpoint to the end, and returns the result."""
        config, folder = self.config, self.folder
        self._describe()
        with contextlib.ExitStack() as stack:
            checkpoints = stack.enter_context(
                Checkpoints(folder / run_folder.CHECKPOINTS, config.keep_checkpoints)
            )
            step = checkpoints.latest_step or 0
            hosts.check_equal({"the latest checkpoint": step})
            if not step and (folder / run_folder.RESULT).exists():
                raise InputError(
                    f"{folder} holds a finished run without its checkpoints. Choose "
                    "another --workdir to train again."
                )
            state = self._restore(checkpoints) if step else self._initialize()
            if step := int(state.step):
                _say(f"Resuming from step {step}")

            log = metrics.MetricsLog(folder, step) if hosts.is_first() else None
            if log:
                stack.callback(log.close)
            if step < config.num_steps:
                feed = self._feed(state, self.labeled_indices)
                with devices.explaining_full_memory(), feed as advance:
                    loop.run_loop(
                        config,
                        state,
                        advance,
                        self._settle,
                        self._score,
                        checkpoints,
                        log,
                    )
            elif hosts.gather(log and step not in [x["step"] for x in log.lines])[0]:
                scores = self._score(state.variables)
                if log:
                    log.write(step, scores)
            result = log and _result(log.lines)
        return hosts.gather(result)[0]

    def rehearse(self, labeled_indices: np.ndarray, name: str) -> dict[str, Any]:
        """Returns variables trained afresh on some of the labels. Writes nothing."""
        state = self._initialize()
        # Repeating a few keeps the shapes, and so the compiled step.
        labeled_indices = np.resize(labeled_indices, len(self.labeled_indices))
        with (
            devices.explaining_full_memory(),
            self._feed(state, labeled_indices) as run,
        ):
            state = loop.run_unrecorded(state, run, self.config.num_steps, name)
        return jax.device_get(self._settle(state).variables)

    def _create_settler(self, dataset: Dataset) -> Callable[[TrainState], TrainState]:
        network, train = self.network, dataset.train
        # A pretrained model's statistics are frozen.
        if (
            self.config.statistics == "running"
            or network.source
            or (network.own_backbone and self.record.reading.before_format_3)
        ):
            return lambda state: state
        sees_all = bool(self.learner.method.views)
        return statistics.create_measurer(
            network.whole(self.mesh),
            train.images,
            np.arange(len(train.labels)) if sees_all else self.labeled_indices,
            network.image_shape,
            self.config.batch_size,
            self.mesh,
            self.config.reader_threads,
        )

    def _describe(self) -> None:
        config, record = self.config, self.record
        for note in self._notes:
            _say(note)
        _say(
            f"Run folder: {self.folder}\nDevices: {devices.describe(self.mesh)}\n"
            f"Training {'a head on ' * config.freeze_backbone}{config.model} with "
            f"{config.method} at {config.image_size} px on {record.num_images} "
            f"{'resident' if self._resident else 'streamed'} images in "
            f"{len(record.class_names)} classes, "
            f"{len(self.labeled_indices)} of them labeled"
        )

    def _initialize(self) -> TrainState:
        frozen = self.config.freeze_backbone
        given = {} if frozen else self.network.pretrained_variables()
        return self._init(self.config.seed, given)

    def _restore(self, checkpoints: Checkpoints) -> TrainState:
        sharding = devices.replicated(self.mesh)
        target = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            jax.eval_shape(self.learner.init, 0),
        )
        while True:
            try:
                return checkpoints.restore(target)
            except InputError:
                if len(checkpoints.steps) < 2:
                    raise
                aside = checkpoints.set_latest_aside(self.folder / run_folder.DAMAGED)
                _say(f"The latest checkpoint is damaged, and has moved to {aside}.")


def check_settings(folder: epath.Path, config: Config) -> None:
    """Refuses settings that differ between hosts, or from those of the folder's run."""
    settings = dataclasses.asdict(config)
    hosts.check_equal({k: v for k, v in settings.items() if k not in _HOST_SETTINGS})
    with hosts.together():
        if hosts.is_first():
            run_folder.check_settings(folder, config)


def _training_mesh(config: Config, mesh: Mesh) -> Mesh:
    if config.freeze_backbone:
        if jax.process_count() > 1:
            raise InputError("freeze_backbone runs on one host only.")
        return devices.first_device(mesh)
    if config.batch_size % mesh.size:
        raise InputError(
            f"batch_size={config.batch_size} cannot be shared equally by {mesh.size} "
            f"devices. Use a multiple of {mesh.size}, or fewer devices."
        )
    return mesh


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
