"""Datasets that are folders of image files, as SPLIT/CLASS/IMAGE."""

import dataclasses
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fullmatch_jax import files
from fullmatch_jax.data.dataset import UNLABELED, Dataset, Split, fingerprint
from fullmatch_jax.errors import InputError

IMAGE_NAME = re.compile(
    r"\.(avif|bmp|gif|hei[cf]|hif|jfif|jpe|jpe?g|p[gp]m|png|tiff?|webp)$", re.IGNORECASE
)
UNLABELED_NAMES = ("unlabeled", "unlabelled")
_FINGERPRINT_FILES = 2048
_FINGERPRINT_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Encoded images, one to a file."""

    paths: Sequence[str]

    def read(self, index: int) -> bytes:
        return files.read(self.paths[index])

    def name(self, index: int) -> str:
        return self.paths[index]


class ImageFile(NamedTuple):
    """A listed file, and the class that its folder gives it."""

    path: str
    size: int
    class_name: str | None


def load_folder(root: files.PathLike) -> Dataset:
    """Lists `train/`, `test/` and, if they exist, `val/` and `unlabeled/`."""
    try:
        folders = {entry.name: entry for entry in list_visible(root) if entry.is_folder}
    except FileNotFoundError:
        folders = {}
    for name in ("train", "test"):
        if name not in folders:
            raise InputError(
                f"There is no folder {root}/{name}. "
                "The images go in train/CLASS/ and test/CLASS/."
            )
    train = list_classes(folders["train"].path)
    for name, entry in folders.items():
        if name.lower() in UNLABELED_NAMES:
            train += find_images(entry, None)
    known = {image.class_name for image in train if image.class_name is not None}
    if len(known) < 2:
        raise InputError(
            f"{root}/train needs at least two class folders with images in them, "
            f"but has {len(known)}."
        )

    class_names, held_out = tuple(sorted(known)), {}
    for name in ["test"] + ["val"] * ("val" in folders):
        images = list_classes(folders[name].path)
        if not images:
            raise InputError(f"There are no images in {root}/{name}.")
        for image in images:
            if image.class_name not in known:
                raise InputError(
                    f"{image.path} is not in a class that {root}/train has."
                )
        held_out[name] = _split(images, class_names)
    return Dataset(class_names, 3, _split(train, class_names), held_out)


def list_classes(folder: files.PathLike) -> list[ImageFile]:
    """Lists a split's images. Those outside a class folder have no class."""
    images: list[ImageFile] = []
    for entry in list_visible(folder):
        is_class = entry.is_folder and entry.name.lower() not in UNLABELED_NAMES
        images += find_images(entry, _portable_name(entry) if is_class else None)
    return images


def find_images(entry: files.Entry, class_name: str | None) -> Iterator[ImageFile]:
    """Lists a file that is named as an image, or all such files below a folder."""
    if entry.is_folder:
        for child in list_visible(entry.path):
            yield from find_images(child, class_name)
    elif IMAGE_NAME.search(entry.name):
        yield ImageFile(entry.path, entry.size, class_name)


def list_visible(folder: files.PathLike) -> list[files.Entry]:
    """Lists a folder in order, without what file managers and archivers leave there."""
    litter = (".", "__MACOSX", "@eaDir")
    visible = [e for e in files.list_folder(folder) if not e.name.startswith(litter)]
    return sorted(visible, key=_portable_name)


def _portable_name(entry: files.Entry) -> str:
    # macOS stores an accented letter as two characters, and other systems as one.
    return unicodedata.normalize("NFC", entry.name)


def _split(images: list[ImageFile], class_names: Sequence[str]) -> Split:
    indices = {None: UNLABELED} | {name: i for i, name in enumerate(class_names)}
    labels = np.array([indices[image.class_name] for image in images], np.int32)
    paths = [image.path for image in images]
    sizes = np.array([image.size for image in images], np.int64)
    # A large folder would take too long to read at each start, so it is sampled.
    stride = 1 + max(len(paths) // _FINGERPRINT_FILES, sum(sizes) // _FINGERPRINT_BYTES)
    checksums = np.array([zlib.crc32(files.read(path)) for path in paths[::stride]])
    return Split(ImageFiles(paths), labels, fingerprint(labels, sizes, checksums))
