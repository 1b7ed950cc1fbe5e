"""Edits the labels in a CSV file that a person or another process may be editing too.

Every other row and cell stays, and so do the separator and any byte order mark.
"""

import codecs
import contextlib
import os
import shutil
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from fullmatch_jax import files
from fullmatch_jax.data.photos import label_table, spreadsheet
from fullmatch_jax.data.photos.listing import UNLABELED_NAMES
from fullmatch_jax.errors import InputError

_HEADER = ["path", "label"]
_MAX_NAME = 100
_LOCK_SECONDS = 30


class Entry(NamedTuple):
    """What a row says of its image."""

    label: str | None = None
    split: str | None = None  # None for training.


class LabelFile:
    """A table of labels, which need not exist yet.

    Attributes:
        path: Of the file.
        entries: By each image's resolved path, in the order of the rows.
        groups: Likewise, the value in any `group` column.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.groups: dict[str, str] = {}
        self._content: bytes | None = None

    def refresh(self) -> bool:
        """Reads the file if it has changed, and says whether it had."""
        content = self._read()
        if content == self._content:
            return False
        self._content = None  # Until it has parsed.
        table = spreadsheet.read_table(str(self.path)) if content else (",", [])
        self._separator, rows = table
        self._cells = [row.cells for row in rows] or [list(_HEADER)]
        self._rows: dict[str, list[list[str]]] = {}
        entries: dict[str, Entry] = {}
        if len(self._cells) == 1 and self._cells[0][:2] == _HEADER:
            self._header, self._paths, self._labels = self._cells[0], 0, 1
            self._splits = (
                self._header.index("split") if "split" in self._header else None
            )
            found = []
        else:
            found = self._parse()
        for cells, row in zip(self._cells[-len(found) :], found, strict=False):
            self._rows.setdefault(row.path, []).append(cells)
            split = row.split if row.split in ("val", "test") else None
            label = None if row.split == "unlabeled" else row.label
            before = entries.get(row.path, Entry()).label
            if before and label and before != label:
                raise InputError(
                    f"{self.path} labels {row.path} both {before!r} and {label!r}."
                )
            if not before:
                entries[row.path] = Entry(label, split)
        self.groups = {row.path: row.group for row in found if row.group}
        self.entries, self._content = entries, content
        return True

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes of this package from writing meanwhile."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = self.path.with_name(f".{self.path.name}.lock")
        with filelock.FileLock(lock, timeout=_LOCK_SECONDS):
            yield

    def write(self, changes: Mapping[str, Entry]) -> None:
        """Puts the changes on disk, all or none. Refresh first, and hold the lock.

        Args:
            changes: By the images' resolved paths. A new one gets a row at the end.
        """
        before, self._content = self._content, None  # A failure forces a new reading.
        for path, entry in changes.items():
            if path not in self._rows:
                self._cells.append([""] * self._paths + [self._cell_for(path)])
                self._rows[path] = self._cells[-1:]
            for cells in self._rows[path]:
                _put(cells, self._labels, spreadsheet.escape(entry.label or ""))
                self._put_split(cells, entry.split)
        content = self._format(before or b"")
        with files.replacing(self.path) as partial:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if self.path.exists():
                shutil.copymode(self.path, partial)
            if self._read() != before:
                raise InputError(f"{self.path} was saved just now. Try again.")
        _sync_folder(self.path.parent)
        self.entries, self._content = self.entries | dict(changes), content

    def format_new(self, paths: Sequence[str]) -> bytes:
        """Returns the content of a new file, with a blank label for each image."""
        return _encode([_HEADER, *([self._cell_for(x), ""] for x in paths)])

    def _read(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _parse(self) -> list[label_table.Labeled]:
        table = label_table.read_labels(str(self.path), label_table.TableOptions())
        if len(table.label_columns) > 1:
            raise InputError(
                f"{self.path} has a column for each class. To add labels to it, give "
                "it one column label instead."
            )
        self._paths, self._splits = table.path_column, table.split_column
        (self._labels,) = table.label_columns
        if not table.has_header:
            header: list[str] = []
            self._cells.insert(-len(table.rows), header)
            _put(header, self._paths, "path")
            _put(header, self._labels, "label")
        self._header = self._cells[-len(table.rows) - 1]
        return table.rows

    def _put_split(self, cells: list[str], split: str | None) -> None:
        if self._splits is None and split:
            self._splits = max(map(len, self._cells))
            _put(self._header, self._splits, "split")
        if self._splits is not None:
            _put(cells, self._splits, split or "train")

    def _cell_for(self, path: str) -> str:
        """Names an image in the shortest way that is read back as the same file."""
        place = Path(path)
        if place.is_relative_to(self.path.parent):
            place = place.relative_to(self.path.parent)
        cell = str(place)
        is_plain = cell.isprintable() and cell == cell.strip() and cell[0] != "~"
        return spreadsheet.escape(cell) if is_plain else Path(path).as_uri()

    def _format(self, before: bytes) -> bytes:
        rows = [x + [""] * (len(self._header) - len(x)) for x in self._cells]
        return _encode(rows, self._separator, before.startswith(codecs.BOM_UTF8))


def clean_name(name: str) -> str:
    """Returns a class's name as a table gives it back, or refuses it."""
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    if not 0 < len(name) <= _MAX_NAME or any(
        unicodedata.category(x) in ("Cc", "Cs") for x in name
    ):
        raise InputError(f"A class's name has 1 to {_MAX_NAME} printable characters.")
    if name.lower() in UNLABELED_NAMES:
        raise InputError(f"{name!r} means that an image has no class. Skip it instead.")
    return name


def _encode(
    rows: list[list[str]], separator: str = ",", has_mark: bool = False
) -> bytes:
    # Plain titles stay bare, as a person would write them.
    is_plain = all(title.isidentifier() for title in rows[0])
    text = separator.join(rows[0]) + "\n" if is_plain else ""
    text += spreadsheet.format_cells(rows[1:] if is_plain else rows, separator)
    # Without this mark of UTF-8, Excel would garble accents.
    return text.encode("utf-8-sig" if has_mark or not text.isascii() else "utf-8")


def _put(cells: list[str], column: int, value: str) -> None:
    cells += [""] * (column + 1 - len(cells))
    cells[column] = value


def _sync_folder(folder: Path) -> None:
    """A new name is on disk only when its folder is."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
