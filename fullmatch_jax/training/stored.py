"""Opens what a run folder holds, and scores it. Nothing here writes."""

import dataclasses
import sys
from typing import Any

import flax.linen as nn
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.config import CUSTOM, as_config
from fullmatch_jax.data import collection, sources
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.errors import InputError
from fullmatch_jax.training import (
    devices,
    evaluation,
    experiment,
    features,
    hosts,
    metrics,
    run_folder,
    trainer,
)
from fullmatch_jax.training.checkpoints import Checkpoints
from fullmatch_jax.training.network import Network

# What `fit` adds to a run folder: a second run, and its choice between the two.
LABELS_ONLY, CHOICE = "labels_only", "choice.json"
CROSS_VALIDATION = "cross_validation.npy"


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run's latest checkpoint; after `fit`, that of the model which it kept."""

    folder: epath.Path
    kept: epath.Path  # The folder of the model: the same, or one inside.
    record: run_folder.Record
    network: Network
    step: int
    variables: dict[str, Any]  # Of the trained part.
    temperature: float | None  # None if it had no labels to calibrate on.

    def warn_if_unfinished(self) -> None:
        """Says so if training, or `fit`'s choice of a model, is yet to end."""
        if not (self.folder / run_folder.RESULT).exists():
            print(
                f"{self.folder} is unfinished: this is its model of step {self.step}."
                " Run its command again to finish it.",
                file=sys.stderr,
            )

    def load_dataset(self, own: sources.OwnDataset | None = None) -> Dataset:
        """Opens the run's data, and refuses it if it has changed."""
        config, reading = self.network.config, self.record.reading
        if manifest := run_folder.read_json(self.folder / collection.MANIFEST):
            return collection.reopen(manifest)
        dataset = hosts.first_then_rest(
            lambda: (
                sources.own_dataset(own)
                if own is not None
                else sources.load_dataset(config.dataset, config.data_dir, reading)
            )
        )
        found = self.record.fingerprints | experiment.split_fingerprints(dataset)
        run_folder.check_data(
            self.folder, dataclasses.replace(self.record, fingerprints=found)
        )
        return dataset


def open_run(
    workdir: files.PathLike, model: nn.Module | None = None, **overrides: Any
) -> StoredRun:
    """Loads a run's averaged weights, given its own `model` if it had one."""
    folder = files.absolute_path(workdir)
    record = run_folder.read_record(folder)
    config = as_config(record.config, **overrides)
    if model is not None:  # Which the next line refuses, unless the run had one too.
        config = as_config(
            config, model=CUSTOM if isinstance(model, nn.Module) else model
        )
    trainer.check_settings(folder, config)
    choice = run_folder.read_json(folder / CHOICE)
    kept = folder / LABELS_ONLY if choice.get("kept") == LABELS_ONLY else folder
    step, variables = restore_variables(kept)
    logged = {line["step"]: line for line in metrics.read_lines(kept)}.get(step, {})
    own = model if isinstance(model, nn.Module) else None
    network = Network(config, len(record.class_names), record.num_channels, own)
    return StoredRun(
        folder,
        kept,
        record,
        network.find_source(folder, record.reading),
        step,
        variables,
        (choice or logged).get("temperature"),
    )


def restore_variables(folder: epath.Path) -> tuple[int, dict[str, Any]]:
    """Returns the step and the averaged model of a run's latest checkpoint."""
    if not any(x.name.isdigit() for x in folder.glob(f"{run_folder.CHECKPOINTS}/*")):
        raise InputError(f"{folder} has no checkpoint.")
    with Checkpoints(folder / run_folder.CHECKPOINTS) as checkpoints:
        step, variables = checkpoints.latest_step or 0, checkpoints.restore_variables()
    variables["params"].pop("projector", None)
    return step, variables


def evaluate(workdir: files.PathLike, **overrides: Any) -> dict[str, Any]:
    """Scores the averaged weights of a run's latest checkpoint, and writes nothing.

    Args:
        workdir: The run folder.
        **overrides: `eval_batch_size`, `reader_threads`, or for moved data `dataset`
            or `data_dir`. A run's own `model` and `dataset` go here too.

    Returns:
        `step`, `top1`, `top5` and `test_loss`, and the like for a validation split.
    """
    mesh = devices.create_mesh()
    own = (
        overrides.pop("dataset")
        if not isinstance(overrides.get("dataset", ""), str)
        else None
    )
    run = open_run(workdir, **overrides)
    is_fit = (run.folder / collection.MANIFEST).exists()
    acting = ["eval_batch_size", "reader_threads", "model"]
    acting += [] if is_fit else ["dataset", "data_dir"]
    for name in sorted(overrides.keys() - set(acting)):
        raise InputError(f"{name} would change nothing in scoring {run.folder}.")
    network, splits = run.network, run.load_dataset(own).held_out
    if not splits:
        raise InputError(f"{run.folder} was made with no test or validation images.")
    if network.config.freeze_backbone:
        splits = features.Encoder(network, mesh).encode_held_out(splits)
    score = evaluation.create_evaluator(
        network.trained_part(mesh),
        splits,
        network.input_shape,
        mesh,
        network.config.eval_batch_size,
        keep_decoded=False,
        num_threads=network.config.reader_threads,
    )
    return {"step": run.step, **score(devices.replicate(run.variables, mesh))}
