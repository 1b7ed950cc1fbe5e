"""Finds a dataset by its name."""

import os
from pathlib import Path

from etils import epath

from fullmatch_jax.data import arrays, folder
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.errors import InputError


def load_dataset(name: str, data_dir: str | None = None) -> Dataset:
    """Opens `digits`, `folder:PATH` or `npz:PATH`. No image file is decoded yet."""
    kind, _, location = absolute_name(name, data_dir).partition(":")
    if name == "digits":
        return arrays.load_digits()
    if kind == "npz" and location:
        return arrays.load_npz(epath.Path(location))
    if kind == "folder" and location:
        return folder.load_folder(Path(location))
    raise InputError(f"Unknown dataset {name!r}. Use digits, folder:PATH or npz:PATH.")


def absolute_name(name: str, data_dir: str | None) -> str:
    """Returns a name for the same dataset that holds in any working directory."""
    kind, _, location = name.partition(":")
    if kind in ("folder", "npz") and location:
        return f"{kind}:{absolute_path(location, data_dir or '')}"
    return name


def absolute_path(path: str | os.PathLike[str], start: str = "") -> epath.Path:
    """Resolves a local or bucket path, which if relative begins at `start`."""
    if "://" not in str(path):
        path = epath.Path(start or ".") / Path(path).expanduser()
    return epath.Path(path if "://" in str(path) else Path(path).expanduser().resolve())
