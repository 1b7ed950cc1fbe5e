"""Lists a user's images and labels: in folders, in a CSV file, or in memory."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fullmatch_jax import files
from fullmatch_jax.data import folder, images, label_table
from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.errors import InputError, UnreadableImageError

# A file or folder, or a sequence of those, of uint8 arrays or of Pillow images.
Images = files.PathLike | Sequence[Any] | np.ndarray
# Class folders, a CSV file, or a sequence of images and one of their labels.
LabeledImages = files.PathLike | tuple[Sequence[Any] | np.ndarray, Any]

_SPLIT_NAME = re.compile(r"(train|test)(ing)?|val(id(ation)?)?", re.IGNORECASE)


class Photo(NamedTuple):
    """An image that has not been opened yet."""

    name: str  # A file's absolute path, or where an image in memory stands.
    label: str | None = None
    in_memory: np.ndarray | Image.Image | None = None

    def open(self, side: int) -> Image.Image:
        """Decodes it for a network of `side` pixels."""
        try:
            content = (
                files.read(self.name) if self.in_memory is None else self.in_memory
            )
        except OSError as error:
            raise UnreadableImageError(
                self.name, error.strerror or str(error)
            ) from error
        return images.open_image(content, self.name, side)


def is_path(value: Any) -> bool:
    """Says whether an argument names a file or a folder."""
    return isinstance(value, str | os.PathLike)


def list_images(source: Images, role: str) -> Iterator[Photo]:
    """Lists images a folder at a time, having checked that each named one exists."""
    items: Any = (
        [source] if is_path(source) or isinstance(source, Image.Image) else source
    )
    if isinstance(items, np.ndarray) and items.dtype.kind not in "UO":
        _check_batch(items, role)
    paths = {i: _existing(x) for i, x in enumerate(items) if is_path(x)}
    for i, item in enumerate(items):
        if i not in paths:
            yield _in_memory(item, f"{role}[{i}]")
        elif paths[i].is_dir():
            for entry in folder.list_visible(paths[i]):
                yield from (Photo(x.path) for x in folder.find_images(entry, None))
        else:
            yield Photo(str(paths[i]))


def list_labeled(
    source: LabeledImages, role: str, other_roots: Sequence[str] = ()
) -> list[Photo]:
    """Lists images with their labels, leaving out any that lie in `other_roots`."""
    if not is_path(source):
        return _from_pair(source, role)
    root = _existing(source)
    if not root.is_dir():
        return _from_table(str(root))
    # Links are resolved on both sides, since a pool is often linked in from elsewhere.
    links = (
        x.path
        for x in folder.list_visible(root)
        if x.is_folder and str(files.absolute_path(x.path)) in other_roots
    )
    inside = tuple(f"{x}/" for x in (*other_roots, *links) if x.startswith(f"{root}/"))
    found = [x for x in folder.list_classes(root) if not x.path.startswith(inside)]
    # A class may be called "train" too, but then it has no folders of its own.
    nested = {x.class_name for x in found if x.path.count("/", len(str(root))) > 2}
    classes = {x.class_name for x in found} - {None}
    splits = {x for x in classes if _SPLIT_NAME.fullmatch(str(x))}
    if splits & nested and (len(splits) > 1 or splits == classes):
        raise InputError(
            f"{root} holds splits and not classes. Give the training folder, and the "
            "others as --val and --test."
        )
    return [Photo(x.path, x.class_name) for x in found]


def _existing(path: Any) -> Any:
    if not (absolute := files.absolute_path(path)).exists():
        raise InputError(f"There is no file or folder {path}.")
    return absolute


def _check_batch(array: np.ndarray, role: str) -> None:
    # One color image would otherwise pass for many grey ones that are 3 pixels wide.
    if array.ndim not in (3, 4) or (array.ndim == 3 and array.shape[2] <= 4):
        raise InputError(
            f"{role} must be [count, height, width] or [count, height, width, "
            f"channels], not {list(array.shape)}. Put a single image in a list."
        )


def _in_memory(image: Any, name: str) -> Photo:
    return Photo(
        name, None, image if isinstance(image, Image.Image) else np.asarray(image)
    )


def _from_pair(pair: Any, role: str) -> list[Photo]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise InputError(f"{role} must be a path, or a tuple of images and labels.")
    photos = list(list_images(pair[0], role))
    labels = np.asarray(pair[1], object).ravel()
    if len(photos) != len(labels):
        raise InputError(f"{role} has {len(photos)} images and {len(labels)} labels.")
    return [x._replace(label=_label(y)) for x, y in zip(photos, labels, strict=True)]


def _label(value: Any) -> str | None:
    if (
        value is None or value in ("", UNLABELED, "-1") or value != value
    ):  # The last is NaN.
        return None
    is_whole = isinstance(value, float) and value.is_integer()
    return unicodedata.normalize("NFC", str(int(value) if is_whole else value))


def _from_table(table: str) -> list[Photo]:
    photos, start = [], table.rpartition("/")[0]
    for line, path, label in label_table.read_labels(table):
        # Windows writes backslashes, and macOS may split an accent from its letter.
        forward = path.replace("\\", "/")
        spellings = (path, *(unicodedata.normalize(x, forward) for x in ("NFC", "NFD")))
        places = (files.absolute_path(x, start) for x in spellings)
        if not (place := next((x for x in places if x.is_file()), None)):
            raise InputError(
                f"Line {line} of {table} names {path}, which is no file. A relative "
                f"path starts at {start}."
            )
        photos.append(Photo(str(place), label))
    return photos
