"""Edits the labels in a CSV file that a person or another process may be editing too.

Every other row stays as it was written, and so does any byte order mark.
"""

import codecs
import contextlib
import dataclasses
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

_TITLES, _HEADER = ["path", "label"], "path,label\n"
_MAX_NAME = 100
_LOCK_SECONDS = 30


class Entry(NamedTuple):
    """What a row says of its image."""

    label: str | None = None
    split: str | None = None  # None for training.


@dataclasses.dataclass(eq=False)
class _Row:
    cells: list[str]
    text: str = ""  # Until it is formatted anew.
    is_added: bool = False

    def put(self, column: int, value: str) -> None:
        self.cells += [""] * (column + 1 - len(self.cells))
        self.cells[column], self.text = value, ""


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
        found = self._parse(content)
        self._by_path: dict[str, list[_Row]] = {}
        entries: dict[str, Entry] = {}
        for row, (path, label, split, _) in zip(
            self._rows[-len(found) :], found, strict=False
        ):
            before = entries.setdefault(path, Entry())
            if split == "unlabeled":  # A label for its image will get a row of its own.
                continue
            if before.label and label and before.label != label:
                raise InputError(
                    f"{self.path} labels {path} both {before.label!r} and {label!r}."
                )
            self._by_path.setdefault(path, []).append(row)
            split = None if split == "train" else split
            entries[path] = Entry(before.label or label, before.split or split)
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
            changes: By the images' resolved paths. A new one gets a row at the end,
                which goes again if its label is taken back.
        """
        before, self._content = self._content, None  # A failure forces a new reading.
        entries = self.entries | dict(changes)
        for path, entry in changes.items():
            if not any(entry) and any(x.is_added for x in self._by_path.get(path, ())):
                self._rows.remove(*self._by_path.pop(path))
                del entries[path]
                continue
            if path not in self._by_path:
                self._rows.append(_Row([""] * len(self._header.cells), is_added=True))
                self._rows[-1].put(self._paths, self._cell_for(path))
                self._by_path[path] = self._rows[-1:]
            for row in self._by_path[path]:
                row.put(self._labels, spreadsheet.escape(entry.label or ""))
                if entry.split != self.entries.get(path, Entry()).split:
                    row.put(self._split_column(), entry.split or "")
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
        self.entries, self._content = entries, content

    def format_new(self, paths: Sequence[str]) -> bytes:
        """Returns the content of a new file, with a blank label for each image."""
        rows = [[self._cell_for(x), ""] for x in paths]
        return _encode(_HEADER + spreadsheet.format_cells(rows))

    def _read(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _parse(self, content: bytes) -> list[label_table.Labeled]:
        """Finds the header and the columns, and returns what the rows below say."""
        parsed = spreadsheet.read_table(str(self.path)) if content else (",", [])
        self._separator = parsed[0]
        self._rows = [_Row(x.cells, x.text) for x in parsed[1]]
        self._rows = self._rows or [_Row(list(_TITLES), _HEADER)]
        if len(self._rows) == 1 and (titles := self._rows[0].cells)[:2] == _TITLES:
            self._header, self._paths, self._labels = self._rows[0], 0, 1
            self._splits = titles.index("split") if "split" in titles else None
            return []
        table = label_table.read_labels(str(self.path), label_table.TableOptions())
        if len(table.label_columns) > 1:
            raise InputError(
                f"{self.path} has a column for each class. To add labels to it, give "
                "it one column label instead."
            )
        self._paths, self._splits = table.path_column, table.split_column
        (self._labels,) = table.label_columns
        if not table.has_header:
            header = _Row([""] * max(len(x.cells) for x in self._rows))
            header.put(self._paths, "path")
            header.put(self._labels, "label")
            self._rows.insert(-len(table.rows), header)
        self._header = self._rows[-len(table.rows) - 1]
        return table.rows

    def _split_column(self) -> int:
        if self._splits is None:
            self._splits = max(len(x.cells) for x in self._rows)
            self._header.put(self._splits, "split")
            for row in self._rows[self._rows.index(self._header) + 1 :]:
                more, line = self._splits + 1 - len(row.cells), row.text.rstrip("\r\n")
                row.cells += [""] * more
                if line:
                    row.text = line + self._separator * more + row.text[len(line) :]
        return self._splits

    def _cell_for(self, path: str) -> str:
        """Names an image so that it is read back as the same file, and no namesake."""
        if files.in_bucket(path):
            return path
        if not path.isprintable() or path != path.strip():
            return Path(path).as_uri()
        folder = f"{self.path.parent}/"
        return f"./{path.removeprefix(folder)}" if path.startswith(folder) else path

    def _format(self, before: bytes) -> bytes:
        ending = "\r\n" if b"\r\n" in before else "\n"
        for row in (x for x in self._rows if not x.text):
            line = spreadsheet.format_cells([row.cells], self._separator)
            row.text = line.removesuffix("\n") + ending
        text = "".join(row.text for row in self._rows)
        return _encode(text, before.startswith(codecs.BOM_UTF8))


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


def _encode(text: str, has_mark: bool = False) -> bytes:
    # Without this mark of UTF-8, Excel would garble accents.
    return text.encode("utf-8-sig" if has_mark or not text.isascii() else "utf-8")


def _sync_folder(folder: Path) -> None:
    """A new name is on disk only when its folder is."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
