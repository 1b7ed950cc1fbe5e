"""Datasets that are folders of image files, as SPLIT/CLASS/IMAGE."""

import dataclasses
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fullmatch_jax.data.dataset import UNLABELED, Dataset, Split, fingerprint
from fullmatch_jax.errors import InputError

# HEIC is listed so that it gets an error, and is not passed over in silence.
_IMAGE_NAME = re.compile(
    r"\.(avif|bmp|gif|hei[cf]|jfif|jpe|jpe?g|p[gp]m|png|tiff?|webp)$", re.IGNORECASE
)
_UNLABELED_FOLDERS = ("unlabeled", "unlabelled")
_FINGERPRINT_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Encoded images, one to a file."""

    paths: Sequence[str]

    def read(self, index: int) -> bytes:
        return Path(self.paths[index]).read_bytes()

    def name(self, index: int) -> str:
        return self.paths[index]


def load_folder(root: Path) -> Dataset:
    """Lists `train/`, `test/` and, if they exist, `val/` and `unlabeled/`."""
    for name in ("train", "test"):
        if not (root / name).is_dir():
            raise InputError(
                f"There is no folder {root / name}. "
                "The images go in train/CLASS/ and test/CLASS/."
            )
    train = _list_classes(root / "train")
    for entry in _entries(root):
        if entry.name.lower() in _UNLABELED_FOLDERS:
            train += [(path, None) for path in _find_images(entry)]
    class_names = sorted({name for _, name in train if name is not None})
    if len(class_names) < 2:
        raise InputError(
            f"{root / 'train'} needs at least two class folders with images in them, "
            f"but has {len(class_names)}."
        )

    held_out = {}
    for name in ["test"] + ["val"] * (root / "val").is_dir():
        files = _list_classes(root / name)
        if not files:
            raise InputError(f"There are no images in {root / name}.")
        known = set(class_names)
        for path, class_name in files:
            if class_name not in known:
                raise InputError(f"{path} is not in a class that {root / 'train'} has.")
        held_out[name] = _split(files, class_names)
    return Dataset(tuple(class_names), 3, _split(train, class_names), held_out)


def _list_classes(folder: Path) -> list[tuple[str, str | None]]:
    """Returns each image's path and class, which is None outside a class folder."""
    files: list[tuple[str, str | None]] = []
    for entry in _entries(folder):
        is_class = entry.is_dir() and entry.name.lower() not in _UNLABELED_FOLDERS
        name = _portable_name(entry) if is_class else None
        files += [(path, name) for path in _find_images(entry)]
    return files


def _find_images(entry: os.DirEntry[str]) -> Iterator[str]:
    if entry.is_dir():
        for child in _entries(entry.path):
            yield from _find_images(child)
    elif _IMAGE_NAME.search(entry.name):
        yield entry.path


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Lists a folder in order, without what file managers and archivers leave there."""
    with os.scandir(folder) as entries:
        visible = [
            e for e in entries if not e.name.startswith((".", "__MACOSX", "@eaDir"))
        ]
    return sorted(visible, key=_portable_name)


def _portable_name(entry: os.DirEntry[str]) -> str:
    # macOS stores an accented letter as two characters, and other systems as one.
    return unicodedata.normalize("NFC", entry.name)


def _split(files: list[tuple[str, str | None]], class_names: list[str]) -> Split:
    indices = {None: UNLABELED} | {name: i for i, name in enumerate(class_names)}
    labels = np.array([indices[name] for _, name in files], np.int32)
    images = ImageFiles([path for path, _ in files])
    sizes = np.array([os.stat(path).st_size for path in images.paths], np.int64)  # noqa: PTH116
    # A large folder would take too long to read at each start, so it is sampled.
    stride = 1 + sizes.sum() // _FINGERPRINT_BYTES
    checksums = [zlib.crc32(images.read(i)) for i in range(0, len(files), stride)]
    return Split(images, labels, fingerprint(labels, sizes, np.array(checksums)))
