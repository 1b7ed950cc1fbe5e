"""Copies or links images into a folder for each class. No file is moved or replaced."""

import collections
import functools
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fullmatch_jax import files, outputs
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference.prediction import Predictions

UNKNOWN, DOUBTFUL = "_unknown", "_doubtful"
MIN_CONFIDENCE = 0.6

# What would leave the folder, hide it, fail on a memory card, or pass for one of ours.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f%/\\:*?"<>|]|^[._]|[. ]$')


class Sorter:
    """Fills one folder.

    Attributes:
        counts: Of the images "sorted", "doubtful", "unknown" and "already there".
    """

    def __init__(
        self, folder: Path, sources: Sequence[str], min_confidence: float, link: bool
    ) -> None:
        if not 0 <= min_confidence <= 1:
            raise InputError(f"min_confidence must be 0 to 1, not {min_confidence}.")
        if folder.exists() and not folder.is_dir():
            raise InputError(f"Cannot sort into {folder}, which is no folder.")
        roots = [str(files.absolute_path(source)) for source in sources]
        for source, root in zip(sources, roots, strict=True):
            if link and files.in_bucket(source):
                raise InputError(f"Cannot link to {source}, which is in a bucket.")
            if folder.is_relative_to(root):
                raise InputError(
                    f"{folder} is within {source}, where fit would take the model's "
                    "guesses for labels. Sort into a folder elsewhere."
                )
        self.counts: collections.Counter[str] = collections.Counter()
        self._folder, self._min_confidence, self._link = folder, min_confidence, link
        self._numbers: dict[Path, Iterator[int]] = {}
        by_size, inputs = collections.defaultdict(list), set(map(Path, roots))
        for path in filter(Path.is_file, folder.rglob("*")):
            is_hidden = any(x[0] == "." for x in path.relative_to(folder).parts)
            if not is_hidden and inputs.isdisjoint([path, *path.parents]):
                by_size[path.stat().st_size].append(path)
        self._earlier = functools.cache(
            lambda size: set(map(outputs.checksum, by_size[size]))
        )

    def sort(self, stream: Iterable[Predictions]) -> Iterator[Predictions]:
        """Passes on each part, once its images are in place."""
        for part in stream:
            for path, label, confidence, is_unknown in zip(
                part.paths, part.labels, part.confidence, part.unknown, strict=True
            ):
                kind, place = "sorted", Path(folder_name(label))
                if is_unknown:
                    kind, place = "unknown", Path(UNKNOWN)
                elif confidence < self._min_confidence:
                    kind, place = "doubtful", DOUBTFUL / place
                with files.on_disk(path) as source:
                    # It stays wherever an earlier call, or the user, has put it.
                    earlier = self._earlier(Path(source).stat().st_size)
                    if earlier and outputs.checksum(Path(source)) in earlier:
                        kind = "already there"
                    else:
                        self._place(source, self._folder / place / Path(path).name)
                self.counts[kind] += 1
            yield part

    def _place(self, source: str, wanted: Path) -> None:
        target = wanted
        while os.path.lexists(target):
            number = next(self._numbers.setdefault(wanted, itertools.count(2)))
            target = wanted.with_stem(f"{wanted.stem} ({number})")
        target.parent.mkdir(parents=True, exist_ok=True)
        if self._link:
            target.symlink_to(source)
            return
        with files.replacing(target) as partial:
            shutil.copy2(source, partial)
            target.touch(exist_ok=False)  # In case one has come meanwhile.


def folder_name(label: str) -> str:
    """Returns a different safe name for each class, with escapes as in a URL."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", label)
