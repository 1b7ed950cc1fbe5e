"""Datasets that are arrays: scikit-learn's digits, npz files and MNIST's format."""

import gzip
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np
from etils import epath

from fullmatch_jax.data.dataset import UNLABELED, Dataset, Reading, Split, fingerprint
from fullmatch_jax.data.decoding import PixelRecipe
from fullmatch_jax.errors import InputError


def load_digits() -> Dataset:
    """Loads the UCI digits: 1,297 images of 8x8 to train on and 500 to test on."""
    from sklearn import datasets  # Slow to import, and needed only here.

    digits = datasets.load_digits()
    images = np.round(digits.images * 255 / 16).astype(np.uint8)
    test = np.random.RandomState(0).permutation(len(images)) < 500
    return from_arrays(
        {
            "train_images": images[~test],
            "train_labels": digits.target[~test],
            "test_images": images[test],
            "test_labels": digits.target[test],
        }
    )


def load_npz(path: epath.Path) -> Dataset:
    """Loads an npz file with MedMNIST's keys."""
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file {path}.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return from_arrays(arrays)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot use {path}: {error}") from error


def load_idx(folder: epath.Path) -> Dataset:
    """Loads the four gzipped files in which MNIST and its likes are published."""
    arrays = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        for kind, rank in (("images", 3), ("labels", 1)):
            path = folder / f"{prefix}-{kind}-idx{rank}-ubyte.gz"
            try:
                content = gzip.decompress(path.read_bytes())
                shape = np.frombuffer(content, ">u4", rank, offset=4)
                values = np.frombuffer(content, np.uint8, offset=4 + 4 * rank)
                arrays[f"{split}_{kind}"] = values.reshape(shape)
            except (OSError, EOFError, ValueError, zlib.error) as error:
                raise InputError(
                    f"Cannot read {path} ({error}). Set dataset to idx:FOLDER, with "
                    "the four published files in that folder."
                ) from error
    return from_arrays(arrays)


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Dataset:
    """Checks `SPLIT_images` and `SPLIT_labels` for train, test and perhaps val."""
    train = _split(arrays, "train")
    classes = np.unique(train.labels[train.labels != UNLABELED])
    if len(classes) < 2:
        raise InputError("train_labels must hold at least two classes.")
    if gaps := np.flatnonzero(classes != np.arange(len(classes))).tolist():
        raise InputError(
            f"train_labels goes up to {classes[-1]} but has no class {gaps[0]}. "
            "Number the classes from 0, and use -1 for unlabeled images."
        )

    has_val = "val_images" in arrays or "val_labels" in arrays
    held_out = {name: _split(arrays, name) for name in ["test"] + ["val"] * has_val}
    for name, split in held_out.items():
        if unknown := np.setdiff1d(split.labels, classes).tolist():
            raise InputError(
                f"{name}_labels holds {unknown[0]}, which is no class of train_labels."
            )
    assert isinstance(train.images, np.ndarray)
    names, num_channels = tuple(map(str, classes)), train.images.shape[-1]
    return Dataset(names, num_channels, train, held_out, Reading(PixelRecipe()))


def _split(arrays: Mapping[str, np.ndarray], name: str) -> Split:
    images = _whole_numbers(arrays, f"{name}_images", 0, 255, np.uint8)
    labels = _whole_numbers(arrays, f"{name}_labels", UNLABELED, 2**31 - 1, np.int32)
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim != 4 or images.shape[-1] not in (1, 3):
        raise InputError(
            f"{name}_images must be [count, height, width] or "
            f"[count, height, width, 1 or 3], not {list(images.shape)}."
        )
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise InputError(
            f"{name}_labels must hold one class for each of {len(images)} images, "
            f"but its shape is {list(labels.shape)}."
        )
    if images.max() <= 1:
        raise InputError(f"{name}_images is black: scale its pixels to 0 to 255.")
    labels = labels.ravel()
    return Split(images, labels, fingerprint(images, labels))


def _whole_numbers(
    arrays: Mapping[str, np.ndarray], key: str, low: int, high: int, dtype: type
) -> np.ndarray:
    if key not in arrays:
        raise InputError(f"{key} is missing; found {', '.join(arrays) or 'nothing'}.")
    array = arrays[key]
    if not array.size:
        raise InputError(f"{key} is empty.")
    expected = f"{key} must hold whole numbers from {low} to {high}"
    if array.dtype.kind not in "buif":
        raise InputError(f"{expected}, not {array.dtype.name}.")
    least, most = array.min().item(), array.max().item()
    if not low <= least <= most <= high or (
        array.dtype.kind == "f" and np.any(array % 1)
    ):
        raise InputError(f"{expected}, not {array.dtype} from {least:g} to {most:g}.")
    return array.astype(dtype, copy=False)
