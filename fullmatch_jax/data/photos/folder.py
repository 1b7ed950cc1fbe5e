"""Datasets that are folders of image files, as SPLIT/CLASS/IMAGE."""

import contextlib
import dataclasses
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fullmatch_jax import files, progress
from fullmatch_jax.data import decoding
from fullmatch_jax.data.dataset import UNLABELED, Dataset, Reading, Split, fingerprint
from fullmatch_jax.data.images import digest, thumbnail
from fullmatch_jax.data.photos.listing import ImageFile, Lister
from fullmatch_jax.errors import InputError, UnreadableImageError
from fullmatch_jax.runtime import hardware

_SAMPLE_FILES = 2048
_SAMPLE_BYTES = 2**28
_COMPARED_SIDE = 128
_CHUNK = 1024


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Encoded images, one to a file."""

    paths: Sequence[str]
    recipe: decoding.PixelRecipe

    def read(self, index: int) -> bytes:
        return files.read(self.paths[index])

    def name(self, index: int) -> str:
        return self.paths[index]


def load_folder(
    root: files.PathLike, reading: Reading | None = None, num_threads: int | None = None
) -> Dataset:
    """Lists a folder's splits, by a stored run's `reading` if there is one.

    Without one it decodes every file. Mending a bad file changes the data, so a run
    that met it later could not be resumed.
    """
    lister = Lister(exact_names=bool(reading and reading.exact_names))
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
    for image in (x for name in order[:-1] for x in splits[name]):
        if image.class_name not in known:
            raise InputError(f"{image.path} is not in a class that {root}/train has.")

    prefix = f"{files.absolute_path(root)}/"
    if reading is None:
        recipe = _choose_recipe(splits["train"])
        found = _find_copies([splits[name] for name in order], recipe, num_threads)
        reading = Reading(recipe, copies=tuple(x.removeprefix(prefix) for x in found))
    copies = {prefix + path for path in reading.copies}
    splits = {name: _without(copies, name, splits[name], lister) for name in order}
    class_names = tuple(sorted(known))
    made = {x: _split(splits[x], class_names, reading.pixels) for x in order}
    train = made.pop("train")
    return Dataset(class_names, 3, train, made, reading, tuple(lister.notes))


def _find_copies(
    splits: list[list[ImageFile]], recipe: decoding.PixelRecipe, num_threads: int | None
) -> list[str]:
    """Lists the files whose pixels an earlier one of `splits` has too."""

    def identify(image: ImageFile) -> str:
        content = files.read(image.path)
        opened = decoding.open_image(content, image.path, _COMPARED_SIDE, recipe)
        return digest(thumbnail(opened, _COMPARED_SIDE))

    listed = [(i, image) for i, images in enumerate(splits) for image in images]
    first_split: dict[str, int] = {}
    copies = []
    bar = progress.Bar("Checking", total=len(listed))
    with bar, ThreadPoolExecutor(num_threads or hardware.num_cores()) as pool:
        for start in range(0, len(listed), _CHUNK):
            chunk = listed[start : start + _CHUNK]
            found = pool.map(identify, [image for _, image in chunk])
            for (split, image), pixels in zip(chunk, found, strict=True):
                if first_split.setdefault(pixels, split) < split:
                    copies.append(image.path)
            bar.update(len(chunk))
    return copies


def _without(
    copies: set[str], split: str, images: list[ImageFile], lister: Lister
) -> list[ImageFile]:
    kept = [image for image in images if image.path not in copies]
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
