"""What the columns of a table of images and labels mean."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fullmatch_jax import files
from fullmatch_jax.data.decoding import ENDINGS
from fullmatch_jax.data.photos import spreadsheet
from fullmatch_jax.data.photos.listing import UNLABELED_NAMES, split_of
from fullmatch_jax.data.photos.locating import Locator
from fullmatch_jax.data.photos.spreadsheet import Row
from fullmatch_jax.errors import InputError

_IMAGE = "image|img|file|photo|picture"
_PATH_COLUMN = re.compile(
    rf"(({_IMAGE})[ _.]?)?(path|name|id|url)s?|({_IMAGE})s?", re.I
)
# A column of the first kind is the label even beside one of the second.
_LABEL_COLUMNS = (
    re.compile(r"label(s|[ _]?name)?", re.I),
    re.compile(r"(class|category|choice|target)([ _]?name)?", re.I),
)
_SPLIT_COLUMN = re.compile(r"split|is[ _]?(train(ing)?|valid(ation)?|val|test)", re.I)
# These mean a split if they hold one's name, and any other if it holds nothing else.
_MAYBE_SPLIT_COLUMN = re.compile(r"(sub|data ?)?set|usage|partition|phase|stage", re.I)
_GROUP_COLUMN = re.compile(r"group([ _]?(id|name))?", re.I)
_INDEX_COLUMN = re.compile(r"|id|index|Unnamed: 0", re.I)
_TRUE, _FALSE = {"1", "1.0", "true"}, {"0", "0.0", "false"}
_ANY_ENDING = re.compile(r"\.[A-Za-z]\w\w$")
_WHOLE_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,]00?)?")


class TableOptions(NamedTuple):
    """What a user may say of a table. Each is None unless they do."""

    encoding: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    image_folder: files.PathLike | None = None


class Labeled(NamedTuple):
    """One row: an image's absolute path, and any label, split and group."""

    path: str
    label: str | None
    split: str | None
    group: str | None


class Labels(NamedTuple):
    """A table's rows, where they were found, and a sentence that says so."""

    rows: list[Labeled]
    note: str
    has_header: bool
    path_column: int
    label_columns: list[int]
    split_column: int | None


class _Table(NamedTuple):
    path: str
    header: list[str]  # Empty if there is none.
    rows: list[Row]

    def title(self, column: int) -> str:
        return self.header[column] if column < len(self.header) else ""

    def describe(self, column: int) -> str:
        return repr(self.title(column)) if self.title(column) else str(column + 1)

    def values(self, column: int) -> set[str]:
        return {row.cell(column) for row in self.rows} - {""}

    def columns(self, pattern: re.Pattern[str]) -> list[int]:
        return [i for i, title in enumerate(self.header) if pattern.fullmatch(title)]

    def fault(self, row: Row, text: str) -> InputError:
        return InputError(f"Line {row.line} of {self.path} {text}")


def read_labels(path: str, options: TableOptions) -> Labels:
    """Reads a CSV file of images and labels."""
    folder = options.image_folder or path.rpartition("/")[0] or "/"
    if not (folder := files.absolute_path(folder)).is_dir():
        raise InputError(f"There is no folder {folder}.")
    locator = Locator(str(folder))
    table = _find_header(path, options, locator)
    _check_cells(table)
    paths = _path_column(table, options.path_column, locator)
    splits = _split_column(table, paths, options.label_column)
    labels = _label_columns(table, options.label_column, {paths, splits})
    groups = _group_column(table, {paths, splits, *labels})

    found = [_locate(table, row, row.cell(paths), locator) for row in table.rows]
    if splits is None:
        _check_one_split(table, paths, found, locator.folder)
    names = [_label(table, row, labels) for row in table.rows]
    names = _unify(table, names, {x for path in found for x in path.split("/")[:-1]})
    roles = [_split(table, row, splits) for row in table.rows]
    note = f"In {path}, the images are column {table.describe(paths)} and the labels "
    note += f"column {table.describe(labels[0])}" if len(labels) == 1 else "one-hot"
    if splits is not None:
        note += f", with splits in column {table.describe(splits)}"
    if groups is not None:
        note += f", with groups in column {table.describe(groups)}"
    members = [None if groups is None else x.cell(groups) or None for x in table.rows]
    rows = list(map(Labeled, found, names, roles, members))
    return Labels(rows, f"{note}.", bool(table.header), paths, labels, splits)


def whole_number(label: str) -> str | None:
    """Returns the plain spelling of a label such as 01 or 1.0, or None for others."""
    number = _WHOLE_NUMBER.fullmatch(label)
    return number[1] + number[2] if number else None


def spelling_key(label: str) -> str:
    """Returns what two labels share if one table cannot have them as two classes."""
    return whole_number(label) or re.sub(
        r"^(-?\d+[.,]\d+?)0+$", r"\1", label.casefold()
    )


def _find_header(path: str, options: TableOptions, locator: Locator) -> _Table:
    """Parts the rows from their header, and from any title above it."""
    _, rows = spreadsheet.read_table(path, options.encoding)
    given = {options.path_column, options.label_column}

    def is_known(cell: str) -> bool:
        patterns = (_PATH_COLUMN, *_LABEL_COLUMNS)
        return cell in given or any(x.fullmatch(cell) for x in patterns)

    def is_data(row: Row) -> bool:
        if any(map(ENDINGS.search, row.cells)):
            return True
        is_title = len(row.cells) == 1 or any(map(is_known, row.cells))
        return not is_title and any(
            _ANY_ENDING.search(x) or locator.find(x) for x in row.cells if x
        )

    header = None
    for i, row in enumerate(rows):
        if sum(map(is_known, row.cells)) < 2 and is_data(row):
            if header is None:
                return _Table(path, [], rows[i:])
            break
        if len(row.cells) > 1 and any(map(is_known, row.cells)):
            header = i
            break
        if header is None and sum(map(bool, row.cells)) > 1:
            header = i  # Unless one with known names follows.
    if header is None or not rows[header + 1 :]:
        raise InputError(
            f"{path} must be a CSV file with a column of image paths and one of labels."
        )
    titles, below = rows[header].cells, rows[header + 1 :]
    # An unknown title that recurs below is a label, in a row whose image is missing.
    recurs = any(x and x == row.cell(i) for row in below for i, x in enumerate(titles))
    if recurs and not any(map(is_known, titles)):
        return _Table(path, [], rows[header:])
    return _Table(path, titles, below)


def _check_cells(table: _Table) -> None:
    for row in table.rows:
        for cell in row.cells:
            later = re.split(r"[\r\n,;\t]", " \n".join(cell.splitlines()[1:]))
            if any(ENDINGS.search(x.strip(' "')) for x in later):
                raise table.fault(row, "opens a quote that takes in the next rows.")
        if table.header and any(row.cells[len(table.header) :]):
            raise table.fault(row, "has more cells than the header. Quote its text.")


def _named_column(table: _Table, name: str) -> int:
    if table.header.count(name) != 1:
        raise InputError(
            f"{table.path} must have one column {name!r}, but has {table.header}."
        )
    return table.header.index(name)


def _path_column(table: _Table, name: str | None, locator: Locator) -> int:
    if name:
        return _named_column(table, name)
    sample, named = table.rows[:20], table.columns(_PATH_COLUMN)
    columns = range(max(len(row.cells) for row in sample))

    def having(test: Callable[[str], object]) -> list[int]:
        return [
            i for i in columns if any(x.cell(i) and test(x.cell(i)) for x in sample)
        ]

    found = having(ENDINGS.search) or named or having(locator.find) or [0]
    found = [i for i in found if i in named] or found
    if len(found) > 1:  # Such as a path beside its bare name, or beside an id.
        meant = {i: [locator.find(row.cell(i)) for row in sample] for i in found}
        exact = [i for i in found if all(len(x) == 1 for x in meant[i])] or found[:1]
        if any(meant[i] != meant[exact[0]] for i in exact):
            raise InputError(
                f"The columns {' and '.join(map(table.describe, exact))} of "
                f"{table.path} name different images. Choose one with --path_column."
            )
        return exact[0]
    return found[0]


def _split_column(table: _Table, paths: int, label_name: str | None) -> int | None:
    for column, title in enumerate(table.header):
        if column == paths or title == label_name:
            continue
        named = set(map(split_of, table.values(column)))
        is_label = any(pattern.fullmatch(title) for pattern in _LABEL_COLUMNS)
        if (
            _SPLIT_COLUMN.fullmatch(title)
            or (_MAYBE_SPLIT_COLUMN.fullmatch(title) and any(named))
            or (not is_label and all(named) and named > {"train"})
        ):
            return column
    return None


def _group_column(table: _Table, used: set[int | None]) -> int | None:
    return next((i for i in table.columns(_GROUP_COLUMN) if i not in used), None)


def _label_columns(table: _Table, name: str | None, used: set[int | None]) -> list[int]:
    """Returns the label's column, or the several of a one-hot table."""
    if name:
        return [_named_column(table, name)]

    def is_flag(column: int) -> bool:
        return {x.lower() for x in table.values(column)} <= _TRUE | _FALSE

    def is_index(column: int) -> bool:
        counts = len(set(filter(str.isdigit, table.values(column)))) == len(table.rows)
        return (
            bool(table.header and _INDEX_COLUMN.fullmatch(table.title(column)))
            and counts
        )

    columns = [
        i
        for i in range(max(len(table.header), *(len(x.cells) for x in table.rows)))
        if i not in used
        and (values := table.values(i))
        and not any(map(ENDINGS.search, values))
    ]
    columns = [i for i in columns if not is_index(i)] or columns
    # Alone beside the images, a column of that name holds the labels.
    columns = [i for i in columns if i not in table.columns(_GROUP_COLUMN)] or columns
    surely, probably = map(table.columns, _LABEL_COLUMNS)
    if not surely and table.header and len(columns) > 1 and all(map(is_flag, columns)):
        return columns
    if len(columns := surely or probably or columns) == 1:
        return columns
    raise InputError(
        f"Cannot tell which column of {table.path} has the labels. Name just one "
        "column label, or choose one with --label_column."
    )


def _check_one_split(table: _Table, paths: int, found: list[str], folder: str) -> None:
    """Refuses ids that were found in several splits' folders, which may share ids."""
    rows: dict[str | None, Row] = {}
    for row, path in zip(table.rows, found, strict=True):
        if not re.search(r"[/\\]", row.cell(paths)):
            rows.setdefault(
                split_of(path.removeprefix(f"{folder}/").split("/")[0]), row
            )
    if len(splits := [split for split in rows if split]) > 1:
        raise table.fault(
            rows[splits[1]],
            f"names an image of the {splits[1]} folder, and others those of the "
            f"{splits[0]} folder. Add a column split, or name one with --image_folder.",
        )


def _locate(table: _Table, row: Row, cell: str, locator: Locator) -> str:
    if not cell:
        raise table.fault(row, "has no path.")
    found = locator.find(spreadsheet.unescape(cell))
    if len(found) == 1:
        return found[0]
    fault = f"could be {' or '.join(found[:2])}" if found else "is no file"
    raise table.fault(
        row,
        f"names {cell}, which {fault}. Mend or delete the line. Images are looked for "
        f"in {locator.folder}, unless fit has an --image_folder.",
    )


def _label(table: _Table, row: Row, columns: Sequence[int]) -> str | None:
    label = row.cell(columns[0])
    if len(columns) > 1:
        marked = [table.title(i) for i in columns if row.cell(i).lower() in _TRUE]
        if len(marked) > 1:
            raise table.fault(row, f"has several classes: {', '.join(marked)}.")
        label = marked[0] if marked else ""
    if len(label.splitlines()) > 1:
        raise table.fault(row, "has a label of several lines. Is a quote left open?")
    if re.match(spreadsheet.MISSING, label, re.IGNORECASE):
        raise table.fault(
            row,
            f"has the label {label}. Leave it blank for an unlabeled image, or write "
            f"'{label} for a class of that name.",
        )
    label = unicodedata.normalize("NFC", spreadsheet.unescape(label))
    return None if label.lower() in ("", *UNLABELED_NAMES) else label


def _unify(
    table: _Table, labels: list[str | None], folders: set[str]
) -> list[str | None]:
    """Makes one class of 1, 1.0 and 01, and refuses Cat and cat, or 1.5 and 1.50.

    Any of these may differ, if folders of those names show that it is meant.
    """
    spellings: dict[str, dict[str, Row]] = {}
    for row, label in zip(table.rows, labels, strict=True):
        if label is not None:
            spellings.setdefault(spelling_key(label), {}).setdefault(label, row)
    merged: dict[str | None, str] = {}
    for key, rows in spellings.items():
        if len(rows) > 1 and not rows.keys() <= folders:
            first, second, *_ = rows
            if not whole_number(first):
                fault = f"has the label {second!r}, but others {first!r}."
                raise table.fault(rows[second], fault)
            merged |= dict.fromkeys(rows, key)
    return [merged.get(label, label) for label in labels]


def _split(table: _Table, row: Row, column: int | None) -> str | None:
    if column is None:
        return None
    cell = row.cell(column) or "train"
    flag = re.match(r"is[ _]?(.*)", table.title(column).lower())
    if flag and cell.lower() in _TRUE | _FALSE:
        otherwise = "test" if split_of(flag[1]) == "train" else "train"
        cell = flag[1] if cell.lower() in _TRUE else otherwise
    if split := split_of(cell):
        return split
    raise table.fault(row, f"has the split {cell!r}, and not train, val or test.")
