"""A run's record, `run.json`: what the experiment is, and whether another equals it."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import re

from etils import epath

from fullmatch_jax import files
from fullmatch_jax.config import SETTINGS, Config, Precision, as_config
from fullmatch_jax.data.dataset import Reading
from fullmatch_jax.data.decoding import PixelRecipe
from fullmatch_jax.errors import InputError
from fullmatch_jax.runs import layout, migrations
from fullmatch_jax.runtime import hosts

_LIBRARIES = (
    "fullmatch-jax",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "numpy",
    "pillow",
)
# The settings in which the hosts of one job may differ.
_HOST_SETTINGS = ("dataset", "data_dir", "labeled_indices", "reader_threads")


@dataclasses.dataclass(frozen=True)
class Record:
    """What `run.json` says of an experiment.

    Attributes:
        config: With `minutes`, its `num_steps` is the number that was measured to fit.
        class_names: In the order of the logits.
        num_channels: Of the network's input.
        num_images: In the unlabeled pool.
        fingerprints: A hash of each thing that a resumed run must find unchanged.
        reading: How the run reads files.
        method_predicts: Whether predictions need the method, for its head or its rule.
        precision: In which its backbone computes features, scores and predictions.
    """

    config: Config
    class_names: tuple[str, ...]
    num_channels: int
    num_images: int
    fingerprints: dict[str, str]
    reading: Reading
    method_predicts: bool = False
    precision: Precision = "float32"


def default_path(config: Config, method: str = "", num_labels: int | str = 0) -> str:
    """Returns `runs/DATASET-METHOD-LABELS-SEED`, from the config unless told."""
    dataset = config.dataset.split(":", 1)[-1]
    if not config.dataset.startswith("tfds:"):
        dataset = epath.Path(dataset).name.removesuffix(".npz")
    dataset = re.sub(r"[^\w.-]+", "_", dataset)
    labels = num_labels or config.num_labels or "all"
    return f"runs/{dataset}-{method or config.method}-{labels}-{config.seed}"


def read_record(folder: files.PathLike) -> Record:
    """Reads a run folder's record."""
    if record := find_record(files.absolute_path(folder)):
        return record
    raise InputError(f"{folder} is not a run folder: it has no {layout.RECORD}.")


def find_record(folder: epath.Path) -> Record | None:
    """Reads a run folder's record, or returns None if no run has started there."""
    if not (path := folder / layout.RECORD).exists():
        return None
    stored = files.read_json(path)
    try:
        stored = migrations.upgrade(stored)
        values = {x.name: stored[x.name] for x in dataclasses.fields(Record)}
        reading = Reading(**values["reading"])
        values["reading"] = reading._replace(
            pixels=PixelRecipe(**values["reading"]["pixels"]),
            copies=tuple(reading.copies),
        )
        values["config"] = as_config(values["config"])
        values["class_names"] = tuple(values["class_names"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error!r}") from error
    return Record(**values)


def write_record(folder: epath.Path, record: Record) -> None:
    """Writes the record, with the versions of the format and of the libraries."""
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    reading = record.reading._asdict() | {"pixels": record.reading.pixels._asdict()}
    files.write_json(
        folder / layout.RECORD,
        {"format_version": migrations.FORMAT_VERSION, "versions": versions}
        | vars(record)
        | {"config": dict(record.config), "reading": reading},
    )


def check_settings(folder: epath.Path, config: Config) -> None:
    """Refuses settings that differ between hosts, or from those of the folder's run.

    A folder with other files and no run is refused too. All hosts must call this.
    """
    hosts.check_equal({x: config[x] for x in SETTINGS if x not in _HOST_SETTINGS})
    with hosts.together():
        if not hosts.is_first() or not folder.exists():
            return
        if not folder.is_dir():
            raise InputError(f"The run folder {folder} is a file.")
        if stored := find_record(folder):
            _refuse(folder, _changed_settings(stored.config, config))
        elif any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(
                f"{folder} holds other files and no run. Choose a new or empty "
                "--workdir."
            )


def check_data(folder: epath.Path, record: Record) -> None:
    """Refuses a folder whose run, if any, had other data. All hosts must call this."""
    with hosts.together():
        if not (stored := hosts.is_first() and find_record(folder)):
            return
        _refuse(folder, _changed_data(stored, record))


def differ(stored: Record, record: Record) -> bool:
    """Says whether two records are of different experiments."""
    return bool(
        _changed_settings(stored.config, record.config) or _changed_data(stored, record)
    )


def _changed_data(stored: Record, record: Record) -> list[str]:
    there, here = stored.fingerprints, record.fingerprints
    differences = [
        f"the {part} has fingerprint {there.get(part)} there and {here.get(part)} here"
        for part in sorted(there | here)
        if there.get(part) != here.get(part)
    ]
    if renamed := sorted(set(stored.class_names) ^ set(record.class_names)):
        differences.append(f"only one of them has the class {renamed[0]!r}")
    return differences


def _changed_settings(there: Config, here: Config) -> list[str]:
    unused = here.unused_length
    return [
        f"{name} is {there[name]} there and {here[name]} here"
        for name, declared in SETTINGS.items()
        if there[name] != here[name] and not declared.may_change and name != unused
    ]


def _refuse(folder: epath.Path, differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"{folder} holds another experiment: {'; '.join(differences)}. "
            "Choose another --workdir for a new one."
        )
