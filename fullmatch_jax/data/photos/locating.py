"""Finds the image file that a table's cell means."""

import functools
import re
import unicodedata
import urllib.parse
from pathlib import PurePosixPath

from fullmatch_jax import files
from fullmatch_jax.data.photos.listing import Lister

# A path or an address on another machine, whose end alone can match a file here.
_ELSEWHERE = re.compile(r"/|[A-Za-z]:/|https?://")
_LABEL_STUDIO = re.compile(r"^/data/upload/\d+/[0-9a-f]{8}-|(?<=/)\?d=")

_Index = dict[tuple[str, ...], list[str]]


class Locator:
    """Looks for images in a folder, and below it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def find(self, cell: str) -> list[str]:
        """Returns up to two files that a path, a name or an id can mean."""
        if cell.startswith("file://"):
            address = urllib.parse.urlsplit(cell).path
            cell = urllib.parse.unquote(address, errors="surrogateescape")
        # Windows writes backslashes, and macOS may split an accent from its letter.
        forward = unicodedata.normalize("NFC", cell.replace("\\", "/"))
        if "://" not in cell or cell.startswith("gs://"):
            for path in (cell, forward, unicodedata.normalize("NFD", forward)):
                if _is_file(place := self._place(path)):
                    return [place]
        if forward.startswith("./"):  # If that file is gone, a namesake is not it.
            return []
        if forward.startswith(("/data/", "http")):
            forward = urllib.parse.unquote(_LABEL_STUDIO.sub("", forward))
        wanted = PurePosixPath(forward).parts
        by_end, by_whole = self._index
        found = by_end.get(wanted, [])
        if _ELSEWHERE.match(forward):
            ends = (by_whole.get(wanted[i:]) for i in range(len(wanted)))
            found = next(filter(None, ends), [])
        return [self._place(path) for path in found[:2]]

    def _place(self, path: str) -> str:
        return str(files.absolute_path(path, self.folder))

    @functools.cached_property
    def _index(self) -> tuple[_Index, _Index]:
        """Maps each end of a path to its files, and likewise each whole path."""
        by_end: _Index = {}
        by_whole: _Index = {}
        for image in Lister().below(self.folder):
            relative = image.path.removeprefix(self.folder).lstrip("/")
            path = PurePosixPath(unicodedata.normalize("NFC", relative))
            by_whole.setdefault(path.parts, []).append(image.path)
            for name in {path.name, path.stem}:
                for i in range(len(path.parts)):
                    by_end.setdefault((*path.parts[i:-1], name), []).append(image.path)
        return by_end, by_whole


def _is_file(path: str) -> bool:
    try:
        return files.absolute_path(path).is_file()
    except OSError:  # Such as a note that is too long for a name.
        return False
