"""Opens a run folder to use its model. Nothing here writes."""

import dataclasses
import sys
from typing import Any

import flax.linen as nn
import jax
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.config import CUSTOM, as_config
from fullmatch_jax.data import sources
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.data.photos import collection
from fullmatch_jax.experiment.data import check_unchanged
from fullmatch_jax.experiment.network import Network, create_method, find_source
from fullmatch_jax.features.novelty import Novelty
from fullmatch_jax.methods import Method, OwnMethod
from fullmatch_jax.runs import checkpoints, layout, logs, records
from fullmatch_jax.runtime import hosts


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run's latest checkpoint; after `fit`, that of the model which it kept."""

    folder: epath.Path
    record: records.Record
    network: Network
    step: int
    variables: dict[str, Any]  # Of the trained part.
    temperature: float | None  # None if it had no labels to calibrate on.
    novelty: Novelty | None  # Only `fit` learns which images are unknown.

    def warn_if_unfinished(self) -> None:
        """Says so if training, or `fit`'s choice of a model, is yet to end."""
        if not layout.is_finished(self.folder):
            print(
                f"{self.folder} is unfinished: this is its model of step {self.step}."
                " Run its command again to finish it.",
                file=sys.stderr,
            )

    def load_dataset(self, own: sources.OwnDataset | None = None) -> Dataset:
        """Opens the run's data, and refuses it if it has changed."""
        config, reading = self.network.config, self.record.reading
        if manifest := files.read_json(self.folder / layout.PHOTOS):
            return collection.reopen(manifest, reading.pixels)
        if own is not None:
            dataset = sources.own_dataset(own)
        else:
            dataset = hosts.first_then_rest(
                lambda: sources.load_dataset(config.dataset, config.data_dir, reading)
            )
        check_unchanged(self.folder, self.record, dataset)
        return dataset


def open_run(
    workdir: files.PathLike,
    model: nn.Module | None = None,
    method: OwnMethod | None = None,
    **overrides: Any,
) -> StoredRun:
    """Loads a run's EMA weights, given the `model` and `method` that `train` got."""
    folder = files.absolute_path(workdir)
    record = records.read_record(folder)
    own = {name: CUSTOM for name, x in {"model": model, "method": method}.items() if x}
    config = as_config(record.config, **overrides | own)
    records.check_settings(folder, config)

    kept = layout.kept_model(folder)
    predicting = _rebuild_method(kept, method)
    step, variables = read_variables(kept, predicting)
    source = find_source(config, folder, record.reading, prefer_copy=True)
    record = dataclasses.replace(record, config=config)
    network = Network.from_record(record, model, source, predicting)
    logged = {line["step"]: line for line in logs.read_lines(kept)}.get(step, {})
    temperature = (files.read_json(folder / layout.CHOICE) or logged).get("temperature")
    novelty = None
    if (folder / layout.NOVELTY).exists():
        novelty = Novelty(**files.read_arrays(folder / layout.NOVELTY))
    return StoredRun(folder, record, network, step, variables, temperature, novelty)


def read_variables(folder: epath.Path, method: Method | None) -> tuple[int, Any]:
    """Returns the latest step, and those of its variables that predictions read."""
    if method and method.predict:
        return checkpoints.read_latest(folder, jax.eval_shape(method.init))
    step, variables = checkpoints.read_latest(folder)
    variables["params"].pop("projector", None)
    return step, variables


def _rebuild_method(folder: epath.Path, own: OwnMethod | None) -> Method | None:
    """Returns the run's method if its predictions need it."""
    if not (record := records.read_record(folder)).method_predicts:
        return None
    labels = files.read_array(folder / layout.LABELS)
    return create_method(
        record.config, record.class_names, labels, record.num_images, own
    )
