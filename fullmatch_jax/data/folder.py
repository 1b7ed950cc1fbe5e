"""Datasets that are folders of image files, as SPLIT/CLASS/IMAGE."""

import contextlib
import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Sequence

import numpy as np

from fullmatch_jax import files
from fullmatch_jax.data import decoding
from fullmatch_jax.data.dataset import UNLABELED, Dataset, Reading, Split, fingerprint
from fullmatch_jax.data.listing import ImageFile, Lister
from fullmatch_jax.errors import InputError, UnreadableImageError

_SAMPLE_FILES = 2048
_SAMPLE_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Encoded images, one to a file."""

    paths: Sequence[str]
    recipe: decoding.PixelRecipe

    def read(self, index: int) -> bytes:
        return files.read(self.paths[index])

    def name(self, index: int) -> str:
        return self.paths[index]


def load_folder(root: files.PathLike, reading: Reading | None = None) -> Dataset:
    """Lists a folder's splits, by a stored run's `reading` if there is one."""
    lister = Lister(plain=bool(reading and reading.before_format_3))
    splits = lister.splits(root) if files.absolute_path(root).is_dir() else {}
    for name in ("train", "test"):
        if not splits.get(name):
            raise InputError(
                f"There is no folder {root}/{name} with images in class folders. "
                "They go in train/CLASS/ and test/CLASS/."
            )
    known = {x.class_name for x in splits["train"] if x.class_name is not None}
    if len(known) < 2:
        raise InputError(
            f"{root}/train needs at least two class folders with images in them, "
            f"but has {len(known)}."
        )
    order: list[str] = [name for name in ("test", "val", "train") if name in splits]
    for i, name in enumerate(order[1:] if not lister.plain else [], 1):
        stricter = [image for other in order[:i] for image in splits[other]]
        splits[name] = _without_copies(name, splits[name], stricter, lister)
    for image in (x for name in order[:-1] for x in splits[name]):
        if image.class_name not in known:
            raise InputError(f"{image.path} is not in a class that {root}/train has.")

    reading = reading or Reading(_choose_recipe(splits["train"]))
    class_names = tuple(sorted(known))
    made = {x: _split(splits[x], class_names, reading.pixels) for x in order}
    train = made.pop("train")
    return Dataset(class_names, 3, train, made, reading, tuple(lister.notes))


def _without_copies(
    split: str, images: list[ImageFile], stricter: list[ImageFile], lister: Lister
) -> list[ImageFile]:
    """Leaves out the files that equal one of `stricter`, and reads few of the rest."""
    by_size: dict[int, list[str]] = {}
    for image in stricter:
        by_size.setdefault(image.size, []).append(image.path)

    def checksum(path: str, size: int) -> int:
        return zlib.crc32(files.read(path, size // 2, size // 2 + 4096))

    @functools.cache
    def by_checksum(size: int) -> dict[int, list[str]]:
        paths: dict[int, list[str]] = {}
        for path in by_size[size]:
            paths.setdefault(checksum(path, size), []).append(path)
        return paths

    def digest(path: str) -> bytes:
        return hashlib.sha256(files.read(path)).digest()

    @functools.cache
    def digests(size: int, middle: int) -> set[bytes]:
        return set(map(digest, by_checksum(size).get(middle, [])))

    def is_copy(image: ImageFile) -> bool:
        if image.size not in by_size:
            return False
        alike = digests(image.size, checksum(image.path, image.size))
        return bool(alike) and digest(image.path) in alike

    kept = [image for image in images if not is_copy(image)]
    if count := len(images) - len(kept):
        note = f"Left out {count} {split} images that a held-out split has too."
        lost = {x.class_name for x in images} - {x.class_name for x in kept} - {None}
        if not kept or (lost and split == "train"):
            raise InputError(f"{note} The class {min(map(str, lost))!r} has none left.")
        lister.note(note)
    return kept


def _sample(images: list[ImageFile]) -> list[str]:
    """Picks evenly from a large folder, which is too slow to read at each start."""
    size = sum(image.size for image in images)
    stride = 1 + max(len(images) // _SAMPLE_FILES, size // _SAMPLE_BYTES)
    return [image.path for image in images[::stride]]


def _choose_recipe(images: list[ImageFile]) -> decoding.PixelRecipe:
    surveys = []
    for path in _sample(images):
        with contextlib.suppress(UnreadableImageError):  # Decoding will name it.
            surveys.append(decoding.survey(files.read(path), path))
    return decoding.choose_recipe(surveys)


def _split(
    images: list[ImageFile], class_names: Sequence[str], recipe: decoding.PixelRecipe
) -> Split:
    indices = {None: UNLABELED} | {name: i for i, name in enumerate(class_names)}
    labels = np.array([indices[image.class_name] for image in images], np.int32)
    sizes = np.array([image.size for image in images], np.int64)
    checksums = np.array([zlib.crc32(files.read(path)) for path in _sample(images)])
    source = ImageFiles([image.path for image in images], recipe)
    return Split(source, labels, fingerprint(labels, sizes, checksums))
