"""The run folder: what it records of an experiment, and who may write to it."""

import contextlib
import dataclasses
import fcntl
import importlib.metadata
import json
import platform
import re
import uuid
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.config import SETTINGS, Config, as_config
from fullmatch_jax.data.dataset import Reading
from fullmatch_jax.data.decoding import TOP_8_BITS, PixelRecipe
from fullmatch_jax.errors import InputError
from fullmatch_jax.training import hosts

FORMAT_VERSION = 3

RESULT, CHECKPOINTS, DAMAGED = "result.json", "checkpoints", "damaged"
_RECORD = "run.json"
_LOCK = ".lock"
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


@dataclasses.dataclass(frozen=True)
class Record:
    """What `run.json` says of an experiment."""

    config: Config
    class_names: tuple[str, ...]
    num_channels: int
    num_images: int
    fingerprints: dict[str, str]
    reading: Reading


def default_path(config: Config, method: str = "", num_labels: int | str = 0) -> str:
    """Returns `runs/DATASET-METHOD-LABELS-SEED`, from the config unless told."""
    dataset = config.dataset.split(":", 1)[-1]
    if not config.dataset.startswith("tfds:"):
        dataset = epath.Path(dataset).name.removesuffix(".npz")
    dataset = re.sub(r"[^\w.-]+", "_", dataset)
    labels = num_labels or config.num_labels or "all"
    return f"runs/{dataset}-{method or config.method}-{labels}-{config.seed}"


def exists(folder: epath.Path) -> bool:
    """Says whether a run has been started in the folder."""
    return (folder / _RECORD).exists()


def read_record(folder: files.PathLike) -> Record:
    """Reads a run folder's record."""
    path = files.absolute_path(folder) / _RECORD
    if not path.exists():
        raise InputError(f"{folder} is not a run folder: it has no {_RECORD}.")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise ValueError(
                "it was written by a newer fullmatch-jax; upgrade this one"
            )
        if stored["format_version"] < 3:
            stored["reading"] = {
                "pixels": TOP_8_BITS._asdict(),
                "before_format_3": True,
            }
            stored["config"].setdefault("statistics", "running")
        values = {
            field.name: stored[field.name] for field in dataclasses.fields(Record)
        }
        values["config"] = as_config(values["config"])
        pixels = PixelRecipe(**values["reading"]["pixels"])
        reading = Reading(**values["reading"] | {"pixels": pixels})
        values["reading"] = reading._replace(copies=tuple(reading.copies))
        values["class_names"] = tuple(values["class_names"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error!r}") from error
    return Record(**values)


def find_record(folder: epath.Path) -> Record | None:
    """Reads a run folder's record, or returns None if no run has started there."""
    return read_record(folder) if exists(folder) else None


def check_settings(folder: epath.Path, config: Config) -> None:
    """Refuses a folder that holds anything but a run with these settings."""
    if exists(folder):
        there, here = map(dataclasses.asdict, (read_record(folder).config, config))
        differences = [
            f"{name} is {there[name]} there and {here[name]} here"
            for name, field in SETTINGS.items()
            if there[name] != here[name] and not field.metadata["may_change"]
        ]
        _refuse_differences(folder, differences)
    elif folder.exists() and not folder.is_dir():
        raise InputError(f"The run folder {folder} is a file.")
    elif folder.exists() and any(not p.name.startswith(".") for p in folder.iterdir()):
        raise InputError(
            f"{folder} holds other files and no run. Choose a new or empty --workdir."
        )


def check_data(folder: epath.Path, record: Record) -> None:
    """Refuses a folder whose run had other data than `record`."""
    stored = read_record(folder)
    parts = sorted(stored.fingerprints | record.fingerprints)
    differences = [
        f"the {part} has fingerprint {stored.fingerprints.get(part)} there and "
        f"{record.fingerprints.get(part)} here"
        for part in parts
        if stored.fingerprints.get(part) != record.fingerprints.get(part)
    ]
    if renamed := sorted(set(stored.class_names) ^ set(record.class_names)):
        differences.append(f"only one of them has the class {renamed[0]!r}")
    _refuse_differences(folder, differences)


@contextlib.contextmanager
def claim(
    folder: epath.Path, record: Record, labeled_indices: np.ndarray
) -> Iterator[None]:
    """Locks the folder, and records the experiment unless it holds another.

    All hosts must call this, and the first one writes.
    """
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_lock(folder))
                check_settings(folder, record.config)
                if exists(folder):
                    check_data(folder, record)
        if jax.process_count() > 1:
            _check_shared(folder)
        with hosts.together():
            if hosts.is_first():
                _write_record(folder, record, labeled_indices)
        yield


def read_json(path: epath.Path) -> dict[str, Any]:
    """Reads one of a run folder's JSON files. One that is not there is empty."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def write_json(path: epath.Path, value: Any) -> None:
    """Writes a JSON file whole or not at all."""
    files.write_whole(path, json.dumps(value, indent=2).encode() + b"\n")


def _write_record(
    folder: epath.Path, record: Record, labeled_indices: np.ndarray
) -> None:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    reading = record.reading._asdict() | {"pixels": record.reading.pixels._asdict()}
    # The record comes first: it marks the folder as ours if the process is killed.
    write_json(
        folder / _RECORD,
        {"format_version": FORMAT_VERSION, "versions": versions}
        | dataclasses.asdict(record)
        | {"reading": reading},
    )
    files.write_array(folder / "labeled_indices.npy", labeled_indices)


def _check_shared(folder: epath.Path) -> None:
    """Has every host look for a file that the first one has just written."""
    token = folder / hosts.gather(f".{uuid.uuid4().hex}")[0]
    with hosts.together():
        if hosts.is_first():
            token.write_bytes(b"")
    seen = hosts.gather(token.exists())
    if hosts.is_first():
        token.unlink()
    if not all(seen):
        raise InputError(
            f"Host {seen.index(False)} does not see the run folder of host 0. Give all "
            "hosts one --workdir, on a shared file system or in a bucket."
        )


@contextlib.contextmanager
def _lock(folder: epath.Path) -> Iterator[None]:
    """Holds a lock that the system releases when the process ends, however it ends."""
    if files.in_bucket(folder):
        yield
        return
    with (folder / _LOCK).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{folder} is in use by another run.") from None
        except OSError:
            pass  # Some cluster file systems offer no locks.
        yield


def _refuse_differences(folder: epath.Path, differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"{folder} holds another experiment: {'; '.join(differences)}. "
            "Choose another --workdir for a new one."
        )
