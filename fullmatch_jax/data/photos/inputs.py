"""Lists a user's images and labels: in folders, in a CSV file, or in memory."""

import collections
import os
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fullmatch_jax import files
from fullmatch_jax.data import decoding
from fullmatch_jax.data.photos import label_table
from fullmatch_jax.data.photos.listing import Lister
from fullmatch_jax.errors import InputError, UnreadableImageError

# A file or folder, or a sequence of those, of uint8 arrays or of Pillow images.
Images = files.PathLike | Sequence[Any] | np.ndarray
# Class folders, a CSV file, or a sequence of images and one of their labels.
LabeledImages = files.PathLike | tuple[Sequence[Any] | np.ndarray, Any]


class Photo(NamedTuple):
    """An image that has not been opened yet."""

    name: str  # A file's absolute path, or where an image in memory stands.
    label: str | None = None
    in_memory: np.ndarray | Image.Image | None = None
    group: str | None = None  # Images of one group show one object.

    def content(self) -> decoding.Content:
        """Reads it, unless it is in memory."""
        try:
            return files.read(self.name) if self.in_memory is None else self.in_memory
        except OSError as error:
            reason = error.strerror or str(error)
            raise UnreadableImageError(self.name, reason) from error

    def open(self, side: int, recipe: decoding.PixelRecipe) -> Image.Image:
        """Decodes it for a network of `side` pixels."""
        return decoding.open_image(self.content(), self.name, side, recipe)


def is_path(value: Any) -> bool:
    """Says whether an argument names a file or a folder."""
    return isinstance(value, str | os.PathLike)


def list_images(
    source: Images, role: str, lister: Lister | None = None
) -> Iterator[Photo]:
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
            yield from (Photo(x.path) for x in (lister or Lister()).below(paths[i]))
        else:
            yield Photo(str(paths[i]))


def list_splits(
    labeled: LabeledImages,
    unlabeled: Images | None = None,
    val: LabeledImages | None = None,
    test: LabeledImages | None = None,
    table_options: label_table.TableOptions | None = None,
) -> tuple[dict[str, list[Photo]], list[str]]:
    """Lists `fit`'s arguments by split, with sentences on what was found."""
    unlabeled = [unlabeled] if is_path(unlabeled) else unlabeled
    others = [val, test, *(unlabeled if isinstance(unlabeled, list | tuple) else ())]
    others = others if any(map(is_path, (labeled, val, test))) else []
    roots = [str(files.absolute_path(x)) for x in others if is_path(x)]  # type: ignore[arg-type]
    lister, options = Lister(roots), table_options or label_table.TableOptions()
    splits = _list_labeled(labeled, "train", lister, options)
    splits.setdefault("train", [])
    lister.others = ()
    if unlabeled is not None:
        if not (pool := list(list_images(unlabeled, "unlabeled", lister))):
            raise InputError("There are no images in what was given as unlabeled.")
        splits["train"] += pool
    for name, source in {"val": val, "test": test}.items():
        if source is not None:
            photos = list_held_out(source, name, lister, options)
            if splits.setdefault(name, photos) != photos:
                raise InputError(
                    f"The labeled images have a {name} split of their own, so there "
                    f"can be no --{name} beside it."
                )
    return splits, lister.notes


def list_held_out(
    source: LabeledImages, name: str, lister: Lister, options: label_table.TableOptions
) -> list[Photo]:
    """Lists labeled images: those of the split `name`, if there are several."""
    found = _list_labeled(source, name, lister, options)
    if len(found) > 1 and not found.get(name):
        raise InputError(f"{source} has several splits, but no {name} split.")
    return found.get(name) or next(iter(found.values()), [])


def _list_labeled(
    source: LabeledImages, role: str, lister: Lister, options: label_table.TableOptions
) -> dict[str, list[Photo]]:
    """Lists images with their labels. Those that name no split get `role`."""
    if not is_path(source):
        return {role: _from_pair(source, "labeled" if role == "train" else role)}
    root = _existing(source)
    if root.is_dir():
        return {
            split or role: [Photo(x.path, x.class_name) for x in images]
            for split, images in lister.splits(root).items()
        }
    table = label_table.read_labels(str(root), options)
    lister.note(table.note)
    splits: dict[str, list[Photo]] = {}
    for path, label, split, group in table.rows:
        split, label = ("train", None) if split == "unlabeled" else (split, label)
        splits.setdefault(split or role, []).append(Photo(path, label, group=group))
    return splits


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
    names = list(map(_label, labels))
    # As in a table, several spellings of one number are one class.
    numbers = {name: label_table.whole_number(name) for name in set(names) if name}
    counts = collections.Counter(filter(None, numbers.values()))
    merged = {name: x for name, x in numbers.items() if x and counts[x] > 1}
    return [
        x._replace(label=y and merged.get(y, y))
        for x, y in zip(photos, names, strict=True)
    ]


def _label(value: Any) -> str | None:
    if value is None or str(value) in ("", "-1", "-1.0", "nan", "<NA>"):
        return None
    is_whole = isinstance(value, float) and value.is_integer()
    return unicodedata.normalize("NFC", str(int(value) if is_whole else value))
