"""CSV text, as spreadsheets save and open it."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

from fullmatch_jax import files
from fullmatch_jax.data.decoding import ENDINGS
from fullmatch_jax.errors import InputError

# What programs write for a missing value. It could also be a class's name.
MISSING = r"(?:#?N/?A|<NA>|NaN|NULL|None|-1(?:[.,]0+)?|\?|#[A-Z/0]+[!?])$"
# A spreadsheet would run text that starts so. An apostrophe in front keeps it text.
_NEEDS_APOSTROPHE = re.compile(rf"'*(?:[=+\-@\t\r]|{MISSING})", re.IGNORECASE)


class Row(NamedTuple):
    """A row that is not blank: its first line's number, its cells and its own text."""

    line: int
    cells: list[str]
    text: str

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_table(path: str, encoding: str | None = None) -> tuple[str, list[Row]]:
    """Returns a table's separator, a comma, semicolon or tab, and its rows."""
    text = _decode(path, encoding)

    def fit(rows: list[Row]) -> tuple[int, int]:
        """The right separator sets the images' names apart, and splits most rows."""
        split = [row.cells for row in rows if len(row.cells) > 1]
        return sum(any(map(ENDINGS.search, cells)) for cells in split), len(split)

    # A quote that is never closed takes in this last line too.
    tables = ((x, _parse(f"{text}\nend", x, path)) for x in ",;\t")
    separator, (*rows, last) = max(tables, key=lambda table: fit(table[1]))
    if last.cells != ["end"]:
        raise InputError(
            f"Line {last.line} of {path} opens a quote and never closes it."
        )
    return separator, rows


def format_rows(rows: Iterable[Sequence[Any]]) -> str:
    """Returns CSV lines in which no text is a formula, even if split at semicolons."""
    return format_cells(
        [escape(x) if isinstance(x, str) else x for x in y] for y in rows
    )


def format_cells(rows: Iterable[Sequence[Any]], separator: str = ",") -> str:
    """Returns CSV lines of cells that are escaped already, or are the user's own."""
    text = io.StringIO()
    csv.writer(
        text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    ).writerows(rows)
    return text.getvalue()


def unescape(cell: str) -> str:
    """Removes the apostrophe that `format_rows` may have added."""
    return cell.removeprefix("'") if _NEEDS_APOSTROPHE.match(cell) else cell


def escape(cell: str) -> str:
    """Returns text that a spreadsheet keeps as text, and that UTF-8 can hold."""
    # A file's name may be in no encoding at all. A URL can hold any bytes.
    if (encodable := cell.encode(errors="backslashreplace").decode()) != cell:
        cell = Path(cell).as_uri() if cell.startswith("/") else encodable
    return f"'{cell}" if _NEEDS_APOSTROPHE.match(cell) else cell


def _decode(path: str, encoding: str | None) -> str:
    content = files.read(path)
    advice = (
        'Save it as "CSV UTF-8", or name its encoding with --encoding, such as '
        "windows-1252, gbk or shift_jis."
    )
    try:
        codec = codecs.lookup(encoding or "utf-8")
        fallback = webencodings.Encoding(codec.name, codec)  # A byte order mark wins.
        text, _ = webencodings.decode(content, fallback, "strict")
    except LookupError as error:
        raise InputError(f"Unknown encoding {encoding!r}. {advice}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"Line {line} of {path} is not {encoding or 'UTF-8'}, and its bytes read "
            f"differently in each other encoding. {advice}"
        ) from error
    if "\0" in text:
        raise InputError(f"{path} is not text in {encoding or 'UTF-8'}. {advice}")
    return text


def _parse(text: str, separator: str, path: str) -> list[Row]:
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            own = "".join(lines[line - 1 : reader.line_num])
            rows.append(Row(line, [cell.strip() for cell in cells], own))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"Cannot read line {line} of {path}: {error}. Is a quote left open?"
        ) from error
    return [row for row in rows if any(row.cells)]
