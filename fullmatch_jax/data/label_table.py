"""CSV files of paths and labels, as spreadsheets save and open them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import charset_normalizer

from fullmatch_jax import files
from fullmatch_jax.data.folder import IMAGE_NAME, UNLABELED_NAMES
from fullmatch_jax.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_PATH_COLUMN = re.compile(r"((image|file)[ _]?)?(path|name)|image|file|photo", re.I)
_LABEL_COLUMN = re.compile(r"(label|class|category)([ _]?name)?", re.I)
# What programs write for a missing value. It could also be a class's name.
_MISSING = r"(?:#?N/?A|NaN|NULL|None|-1|\?)$"
# A spreadsheet would run text that starts so. An apostrophe in front keeps it text.
_NEEDS_APOSTROPHE = re.compile(rf"'*(?:[=+\-@\t\r]|{_MISSING})", re.I)

Row = tuple[int, list[str]]  # A line's number and its cells.


def read_labels(path: str) -> Iterator[tuple[int, str, str | None]]:
    """Yields each row's line number, image path, and label or None if it is blank."""
    text = charset_normalizer.from_bytes(
        files.read(path), cp_isolation=_ENCODINGS, threshold=1
    ).best()
    # The right separator is the one that sets the images' names apart.
    tables = [_parse(str(text or ""), separator, path) for separator in ",;\t"]
    rows = max(tables, key=lambda rows: sum(_names_image(x) for _, x in rows))
    first = next((i for i, (_, x) in enumerate(rows) if _names_image(x)), None)
    if first is None:
        raise InputError(
            f"{path} must be a CSV file with a column of image paths and one of labels."
        )
    header, start = _find_header(rows[:first])
    path_column, label_column = _columns(header, rows[start or first :], path)
    spellings: dict[str, str] = {}
    # Labels may differ in case alone if folders of those names show that it is meant.
    folders = {part for _, x in rows for cell in x for part in cell.split("/")[:-1]}
    for line, cells in rows[start or first :]:
        image, label = (
            cells[i] if i < len(cells) else "" for i in (path_column, label_column)
        )
        where = f"Line {line} of {path}"
        if not image:
            raise InputError(f"{where} has no path.")
        if header and any(cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header. Quote its text.")
        if re.match(_MISSING, label, re.I):
            raise InputError(
                f"{where} has the label {label}. Leave it blank for an unlabeled "
                f"image, or write '{label} for a class of that name."
            )
        label = unicodedata.normalize("NFC", _unescape(label))
        other = spellings.setdefault(label.casefold(), label)
        if other != label and not {label, other} <= folders:
            raise InputError(f"{where} has the label {label!r}, but others {other!r}.")
        is_blank = label.lower() in ("", *UNLABELED_NAMES)
        yield line, _unescape(image), None if is_blank else label


def format_rows(rows: Iterable[Sequence[Any]]) -> str:
    """Returns CSV lines in which no text is a formula, even if split at semicolons."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(
        [
            f"'{x}" if isinstance(x, str) and _NEEDS_APOSTROPHE.match(x) else x
            for x in row
        ]
        for row in rows
    )
    return text.getvalue()


def _unescape(cell: str) -> str:
    return cell.removeprefix("'") if _NEEDS_APOSTROPHE.match(cell) else cell


def _parse(text: str, separator: str, path: str) -> list[Row]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(
            f"Cannot read line {reader.line_num} of {path}: {error}"
        ) from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _names_image(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(IMAGE_NAME.search, cells))


def _find_header(rows: list[Row]) -> tuple[list[str], int]:
    """Returns the columns' names if a row has them, and the row that follows it."""
    for i, (_, cells) in enumerate(rows):
        named = (_PATH_COLUMN.fullmatch(x) or _LABEL_COLUMN.fullmatch(x) for x in cells)
        if len(cells) > 1 and any(named):
            return cells, i + 1
    return [], 0


def _columns(header: list[str], rows: list[Row], path: str) -> tuple[int, int]:
    """Returns where the path and the label stand."""
    cells = next(cells for _, cells in rows if _names_image(cells))
    paths = [i for i, x in enumerate(cells) if IMAGE_NAME.search(x)]
    named = [i for i in paths if i < len(header) and _PATH_COLUMN.fullmatch(header[i])]
    path_column = max(named or paths, key=lambda i: len(cells[i]))  # Not a bare name.
    labels = {i for i, name in enumerate(header) if _LABEL_COLUMN.fullmatch(name)}
    labels = labels or {i for _, x in rows for i, cell in enumerate(x) if cell} - {
        *paths
    }
    if len(labels) != 1:
        raise InputError(
            f"Cannot tell which column of {path} has the labels. Name just one "
            "column label."
        )
    return path_column, labels.pop()
