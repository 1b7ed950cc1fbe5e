"""Finds a dataset by its name."""

from fullmatch_jax import files
from fullmatch_jax.data import arrays, folder, tfds
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.errors import InputError


def load_dataset(name: str, data_dir: str | None = None) -> Dataset:
    """Opens `digits`, `tfds:NAME`, `folder:PATH` or `npz:PATH`, and decodes nothing."""
    kind, _, location = name.partition(":")
    if name == "digits":
        return arrays.load_digits()
    if kind == "tfds" and location:
        return tfds.load_tfds(location, data_dir and str(files.absolute_path(data_dir)))
    if kind == "folder" and location:
        return folder.load_folder(files.absolute_path(location, data_dir or ""))
    if kind == "npz" and location:
        return arrays.load_npz(files.absolute_path(location, data_dir or ""))
    raise InputError(
        f"Unknown dataset {name!r}. Use digits, tfds:NAME, folder:PATH or npz:PATH."
    )


def absolute_name(name: str, data_dir: str | None) -> str:
    """Returns a name for the same dataset that holds in any working directory."""
    kind, _, location = name.partition(":")
    if kind in ("folder", "npz") and location:
        return f"{kind}:{files.absolute_path(location, data_dir or '')}"
    return name
