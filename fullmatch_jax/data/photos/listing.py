"""The one rule by which folders become splits, classes and image files."""

import collections
import dataclasses
import itertools
import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from fullmatch_jax import files
from fullmatch_jax.data import decoding
from fullmatch_jax.errors import InputError
from fullmatch_jax.runs import layout

UNLABELED_NAMES = ("unlabeled", "unlabelled")

_SPLITS = {
    "train": "train(ing|val)?",
    "val": "val(id(ation)?)?|dev",
    "test": "(public|private)?test(ing)?|eval(uation)?|holdout",
    "unlabeled": "unlabell?ed|pred",
}
_FILLER = "set|data(set)?|images?|imgs?|split|dir|folder"
_PLAIN_ENDINGS = re.compile(
    r"\.(avif|bmp|gif|hei[cf]|hif|jfif|jpe|jpe?g|p[gp]m|png|tiff?|webp)$", re.IGNORECASE
)
_LITTER = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


class ImageFile(NamedTuple):
    """A listed file, and the class that its folder gives it."""

    path: str
    size: int
    class_name: str | None


def split_of(name: str) -> str | None:
    """Reads a name such as `training_set` as "train", "val", "test" or "unlabeled"."""
    split, others = _parse_name(name)
    return None if others else split


@dataclasses.dataclass
class Lister:
    """Lists images, and keeps notes of what it finds and leaves out.

    Attributes:
        others: Folders that have another role, and so are no class.
        exact_names: As in `Reading`, for the runs that were listed so.
    """

    others: Sequence[str] = ()
    exact_names: bool = False
    _notes: list[str] = dataclasses.field(default_factory=list)
    _ignored: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )

    @property
    def notes(self) -> list[str]:
        """Sentences for the user."""
        counts = ", ".join(f"{n} {x}" for x, n in self._ignored.most_common(10))
        ignored = [f"Ignored files that are no images: {counts}."] if counts else []
        return self._notes + ignored

    def note(self, text: str) -> None:
        """Adds a sentence for the user."""
        self._notes.append(text)

    def splits(self, root: files.PathLike) -> dict[str | None, list[ImageFile]]:
        """Lists a folder of splits by split, or a folder of classes under None."""
        folders = self._split_folders(root)
        if not folders:
            return {None: self.classes(root)}
        found: dict[str | None, list[ImageFile]] = {}
        pool: list[ImageFile] = []
        for entry, split in folders.items():
            if split == "unlabeled":
                pool += self.images(entry)
                self.note(f"The images in {entry.path} are unlabeled.")
                continue
            images = self.classes(entry.path if self.exact_names else _unwrap(entry))
            if (
                split == "train"
                or self.exact_names
                or any(x.class_name for x in images)
            ):
                found[split] = images
                self.note(f"The {split} split is {entry.path}.")
            else:
                self.note(f"Left out {entry.path}, which has no classes to score by.")
        if pool:
            found["train"] = found.get("train", []) + pool
        return found

    def classes(self, folder: files.PathLike) -> list[ImageFile]:
        """Lists a split's images. Those outside a class folder have no class."""
        found: list[ImageFile] = []
        for entry in self._entries(folder):
            is_class = entry.is_folder and not self._is_pool(entry)
            before = self._ignored.copy() if is_class else None
            images = list(self.images(entry, _name(entry) if is_class else None))
            if before is not None and not images and not self.exact_names:
                if (endings := self._ignored - before) and entry.name != "runs":
                    raise InputError(
                        f"The class folder {entry.path} has no image that can be read, "
                        f"only files of {', '.join(endings)}. Convert them, or move it."
                    )
                self.note(f"Left out {entry.path}, which has no images.")
            found += images
        return found

    def images(
        self, entry: files.Entry, class_name: str | None = None
    ) -> Iterator[ImageFile]:
        """Lists an image, or all those below a folder, each once."""
        # A link back to a folder above would bring in the other classes.
        above = PurePosixPath(entry.path).parents if entry.is_folder else ()
        visited = {os.path.realpath(x) for x in above}

        def walk(entry: files.Entry) -> Iterator[ImageFile]:
            if not entry.is_folder:
                if self._is_image(entry):
                    yield ImageFile(entry.path, entry.size, class_name)
            elif (place := os.path.realpath(entry.path)) not in visited:
                if not self.exact_names:
                    visited.add(place)
                for child in self._entries(entry.path):
                    yield from walk(child)

        return walk(entry)

    def below(self, folder: files.PathLike) -> Iterator[ImageFile]:
        """Lists all the images below a folder, with no class."""
        return self.images(files.Entry(str(folder), True, 0, ""))

    def _entries(self, folder: files.PathLike) -> list[files.Entry]:
        def is_wanted(entry: files.Entry) -> bool:
            # Links are resolved, since a pool is often linked in from elsewhere.
            if self.exact_names or not entry.is_folder:
                return True
            path = files.absolute_path(entry.path)
            return str(path) not in self.others and not layout.is_run(path)

        return list(filter(is_wanted, _visible(folder)))

    def _is_pool(self, entry: files.Entry) -> bool:
        name = entry.name.lower()
        is_alike = name.startswith(UNLABELED_NAMES) and split_of(name) is not None
        return name in UNLABELED_NAMES or (is_alike and not self.exact_names)

    def _is_image(self, entry: files.Entry) -> bool:
        if (_PLAIN_ENDINGS if self.exact_names else decoding.ENDINGS).search(
            entry.name
        ):
            return True
        if (
            entry.size
            and not self.exact_names
            and not mimetypes.guess_type(entry.name)[0]
        ):
            try:
                with files.open_binary(entry.path) as file:
                    if decoding.is_image(file):
                        return True
            except OSError:
                pass  # Such as a link to nothing, which is counted below.
        self._ignored[PurePosixPath(entry.name).suffix.lower() or "no ending"] += 1
        return False

    def _split_folders(self, root: files.PathLike) -> dict[files.Entry, str]:
        """Returns the split of each folder in `root`, unless they are classes."""
        folders = [entry for entry in self._entries(root) if entry.is_folder]
        exact = {x: x.name for x in folders if x.name in ("train", "val", "test")}
        pools = {x: "unlabeled" for x in folders if self._is_pool(x)}
        if self.exact_names:
            return {x: split for x in folders if (split := (exact | pools).get(x))}
        named = _named_alike([x for x in folders if x not in pools])
        # A folder of the plain name wins over others of its split.
        named = {
            x: y for x, y in named.items() if x in exact or y not in exact.values()
        }
        num_kinds = len(set(named.values()) - {"unlabeled"})
        is_all = len(named) + len(pools) == len(folders)
        is_nested = any(y.is_folder for x in named for y in _visible(x.path))
        # A class may be called "train" too, beside others that are named as no split.
        if not num_kinds or (num_kinds > 1) + is_all + is_nested < 2:
            for entry in named:
                if sum(x.is_folder for x in _visible(entry.path)) > 1:
                    other = next(x for x in folders if x not in named | pools).name
                    raise InputError(
                        f"{entry.path} could be a split with classes, or a class "
                        f"beside {other}. Move {other} away, or else rename the class."
                    )
            return {}
        for first, second in itertools.combinations(named, 2):
            if named[first] == named[second] != "unlabeled":
                raise InputError(
                    f"Both {first.path} and {second.path} are named as the "
                    f"{named[first]} split. Rename or move one."
                )
        for entry in folders:
            if entry not in named and entry not in pools:
                self.note(f"Left out {entry.path}, which is no split.")
        return {x: split for x in folders if (split := (named | pools).get(x))}


def _parse_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Returns the split that a name mentions, if just one, and its other words."""
    splits, others = [], []
    for word in re.findall(r"[^\W\d_]+", name.lower()):
        named = (
            x for x, y in _SPLITS.items() if re.fullmatch(f"({y})({_FILLER})?", word)
        )
        if split := next(named, None):
            splits.append(split)
        elif not re.fullmatch(_FILLER, word):
            others.append(word)
    return splits[0] if len(splits) == 1 else None, tuple(others)


def _named_alike(folders: list[files.Entry]) -> dict[files.Entry, str]:
    """Finds the splits whose names differ in nothing else, as `seg_train`, `seg_test`.

    `freight_train` and `positive_test` do differ, and so are classes.
    """
    groups: dict[tuple[str, ...], dict[files.Entry, str]] = {}
    for entry in folders:
        split, others = _parse_name(entry.name)
        if split:
            groups.setdefault(others, {})[entry] = split
    fitting = [
        groups[others]
        for others in sorted(groups, key=len)
        if not others or len(set(groups[others].values())) > 1 or len(folders) == 1
    ]
    return max(fitting, key=lambda group: len(set(group.values())), default={})


def _unwrap(entry: files.Entry) -> str:
    """Steps into `train/train`, as an archive unpacked into its own name leaves."""
    inside = [x for x in _visible(entry.path) if x.is_folder]
    if (
        len(inside) == 1
        and _parse_name(inside[0].name)[0] == _parse_name(entry.name)[0]
    ):
        return _unwrap(inside[0])
    return entry.path


def _visible(folder: files.PathLike) -> list[files.Entry]:
    """Lists a folder in order, without what file managers and archivers leave there."""
    visible = [x for x in files.list_folder(folder) if not x.name.startswith(_LITTER)]
    return sorted(visible, key=_name)


def _name(entry: files.Entry) -> str:
    # macOS stores an accented letter as two characters, and other systems as one.
    return unicodedata.normalize("NFC", entry.name)
