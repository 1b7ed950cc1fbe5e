"""Finds a dataset by its name."""

from collections.abc import Mapping

import numpy as np

from fullmatch_jax import files
from fullmatch_jax.data import arrays, tfds
from fullmatch_jax.data.dataset import UNLABELED, Dataset, Reading
from fullmatch_jax.data.photos import folder
from fullmatch_jax.errors import InputError

OwnDataset = Dataset | Mapping[str, np.ndarray]

# The datasets that are named KIND:PATH. `folder` has options, and so a branch below.
_FILE_LOADERS = {"npz": arrays.load_npz, "idx": arrays.load_idx}
_PATH_KINDS = ("folder", *_FILE_LOADERS)


def load_dataset(
    name: str,
    data_dir: str | None = None,
    reading: Reading | None = None,
    num_threads: int | None = None,
) -> Dataset:
    """Opens a config's `dataset`, by a stored run's `reading` if there is one."""
    kind, _, location = name.partition(":")
    if name == "digits":
        return arrays.load_digits()
    if kind == "tfds" and location:
        return tfds.load_tfds(location, data_dir and str(files.absolute_path(data_dir)))
    if kind == "folder" and location:
        return folder.load_folder(
            files.absolute_path(location, data_dir or ""), reading, num_threads
        )
    if kind in _FILE_LOADERS and location:
        return _FILE_LOADERS[kind](files.absolute_path(location, data_dir or ""))
    if name == "custom":
        raise InputError("The run has a dataset of its own. Pass that, from Python.")
    known = ", ".join(["digits", "tfds:NAME", *(f"{x}:PATH" for x in _PATH_KINDS)])
    raise InputError(f"Unknown dataset {name!r}. Use one of: {known}.")


def own_dataset(dataset: OwnDataset) -> Dataset:
    """Checks a user's dataset, or makes one from arrays."""
    if not isinstance(dataset, Dataset):
        return arrays.from_arrays(dataset)
    most = len(dataset.class_names) - 1
    for name, split in {"train": dataset.train, **dataset.held_out}.items():
        least, labels = UNLABELED if name == "train" else 0, split.labels
        if name not in ("train", "val", "test") or not len(labels):
            raise InputError(
                f"The split {name!r} must be train, val or test, and not empty."
            )
        if labels.min() < least or labels.max() > most:
            raise InputError(f"The {name} labels must be from {least} to {most}.")
    return dataset


def absolute_name(name: str, data_dir: str | None) -> str:
    """Returns a name for the same dataset that holds in any working directory."""
    kind, _, location = name.partition(":")
    if kind in _PATH_KINDS and location:
        return f"{kind}:{files.absolute_path(location, data_dir or '')}"
    return name
