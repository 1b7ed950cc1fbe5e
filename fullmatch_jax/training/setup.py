"""Opens an experiment: its settings, data and network, checked against its folder."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import flax.linen as nn
from etils import epath

from fullmatch_jax import files, methods
from fullmatch_jax.config import (
    NEW_STATISTICS,
    Config,
    ConfigLike,
    Precision,
    as_config,
)
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.experiment.data import Data, load_data, with_absolute_paths
from fullmatch_jax.experiment.network import (
    Network,
    choose_precision,
    create_method,
    find_source,
)
from fullmatch_jax.models.pretrained import Pretrained
from fullmatch_jax.runs import backbones, claiming, records
from fullmatch_jax.runtime import hosts


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What is to be trained, and where.

    Attributes:
        folder: The run folder, which may not exist yet.
        record: What the folder is to say of the run.
        data: The dataset and its labeled subset.
        network: The model, with the method.
        own_method: A user's, if the run has one.
        is_new: Whether the folder holds no run yet.
    """

    folder: epath.Path
    record: records.Record
    data: Data
    network: Network
    own_method: methods.OwnMethod | None
    is_new: bool

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def method(self) -> methods.Method:
        assert self.network.method
        return self.network.method

    def with_settings(self, **changes: Any) -> Self:
        """Changes `num_steps` or the intervals, in a copy. `minutes` stays."""
        config = as_config(dict(self.config) | changes)
        method = _create_method(config, self.data, self.own_method)
        return dataclasses.replace(
            self,
            record=dataclasses.replace(self.record, config=config),
            network=dataclasses.replace(self.network, config=config, method=method),
        )


def open_experiment(
    config: ConfigLike,
    workdir: files.PathLike | None,
    dataset: Dataset | None = None,
    own_method: methods.OwnMethod | None = None,
    own_backbone: nn.Module | None = None,
    precision: Precision | None = None,
    source: Pretrained | None = None,
    replacing: bool = False,
) -> Experiment:
    """Loads an experiment's data and finds its network. This writes no run.

    A new run records `precision`, or else the one that suits this machine. A `source`
    has the config's backbone. With `replacing`, any run in the folder is ignored.
    """
    config = with_absolute_paths(as_config(config))
    folder = files.absolute_path(workdir or records.default_path(config))
    stored = None
    if not replacing:
        records.check_settings(folder, config)
        stored = records.find_record(folder)
    config = _complete(config, stored)

    stored_reading = stored.reading if stored else None
    data = hosts.first_then_rest(lambda: load_data(config, dataset, stored_reading))
    reading, class_names = (
        stored_reading or data.dataset.reading,
        data.dataset.class_names,
    )
    source = source or hosts.first_then_rest(
        lambda: find_source(config, folder, reading, prefer_copy=False)
    )
    method = _create_method(config, data, own_method)
    fingerprints = data.fingerprints()
    if source:
        fingerprints["backbone"] = source.fingerprint
    precision = precision or choose_precision(config)
    record = records.Record(
        config,
        class_names,
        data.dataset.num_channels,
        len(data.pool),
        fingerprints,
        reading,
        method_predicts=bool(method.head or method.predict),
        precision=stored.precision if stored else precision,
    )
    hosts.check_equal(fingerprints)
    if not replacing:
        records.check_data(folder, record)
    network = Network.from_record(record, own_backbone, source, method)
    is_new = hosts.gather(stored is None)[0]
    return Experiment(folder, record, data, network, own_method, is_new)


@contextlib.contextmanager
def claim(experiment: Experiment, replacing: bool = False) -> Iterator[None]:
    """Locks the run folder and records the experiment, for as long as it trains."""
    folder, source = experiment.folder, experiment.network.source
    data = experiment.data
    with claiming.claim(
        folder, experiment.record, data.labeled_indices, data.labels, replacing
    ):
        if source and hosts.is_first():
            backbones.store(source, folder)
        yield


def _complete(config: Config, stored: records.Record | None) -> Config:
    """Fills in what the config leaves open. A stored run goes on as it began."""
    default = stored.config.statistics if stored else NEW_STATISTICS
    values = dict(config) | {"statistics": config.statistics or default}
    if stored:  # The two agree in one of these, and the record knows the other.
        values |= {name: stored.config[name] for name in ("minutes", "num_steps")}
    return as_config(values)


def _create_method(
    config: Config, data: Data, own_method: methods.OwnMethod | None
) -> methods.Method:
    names, count = data.dataset.class_names, len(data.pool)
    return create_method(config, names, data.labels, count, own_method)
