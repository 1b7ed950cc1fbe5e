"""A sweep's scores as a table, in text, Markdown, CSV or LaTeX."""

import re
import statistics
from typing import Literal

import tabulate as tables

from fullmatch_jax.data.photos import spreadsheet
from fullmatch_jax.runs import logs
from fullmatch_jax.sweeping.plan import Cell, Plan, Run, runs_of

Format = Literal["text", "markdown", "csv", "latex"]

_LAST, _BEST, _PAPER = "Last step", "Best on test", "The paper's"
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
}
_LATEX |= {x: f"\\{x}" for x in "&%$#_{}"} | {x: f"${x}$" for x in "<>|"}
_LATEX |= {"±": r"$\pm$", "[": "{[}", "*": "{*}"}


def tabulate(plan: Plan, format: Format = "text") -> str:
    """Shows the mean and the sample deviation over each cell's finished seeds."""
    if format == "csv":
        return _csv(plan)
    entries = {}
    for cell, runs in plan:
        for name, values in _scores(cell, runs).items():
            entries[cell.row, name, cell.column] = _summarize(values, len(runs))
        if cell.paper:
            entries[cell.row, _PAPER, cell.column] = f"{cell.paper:.2f}"
    rows, kinds, columns = (list(dict.fromkeys(x)) for x in zip(*entries, strict=True))
    if len(columns) == 1:
        table = [["", *kinds]]
        table += [
            [row, *(entries.get((row, x, columns[0]), "") for x in kinds)]
            for row in rows
        ]
    else:
        table = [["", "Score", *columns]]
        for row in rows:
            for i, kind in enumerate(kinds):
                cells = [entries.get((row, kind, x), "") for x in columns]
                table += [[row if i == 0 else "", kind, *cells]] if any(cells) else []
    return _lay_out(table, format)


def list_runs(plan: Plan) -> str:
    """Shows each run's number, its cell and whether it is finished."""
    cells = {run.folder: cell for cell, runs in reversed(plan) for run in runs}
    table = [["Task", "Row", "Column", "Seed", "State", "Folder"]]
    for number, run in enumerate(runs_of(plan)):
        state = "started" if run.folder.exists() else "new"
        cell, state = cells[run.folder], "finished" if run.is_finished else state
        table.append(
            [
                str(number),
                cell.row,
                cell.column,
                str(run.config.seed),
                state,
                run.folder.name,
            ]
        )
    return _lay_out(table, "text")


def _scores(cell: Cell, runs: list[Run]) -> dict[str, list[float]]:
    histories = [
        [line[cell.score] for line in logs.read_lines(run.folder) if cell.score in line]
        for run in runs
        if run.is_finished
    ]
    return {
        _LAST: [x[-1] for x in histories if x],
        _BEST: [max(x) for x in histories if x],
    }


def _summarize(values: list[float], num_seeds: int) -> str:
    if not values:
        return "-"
    deviation = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    missing = (
        f" ({len(values)} of {num_seeds} seeds)" if len(values) < num_seeds else ""
    )
    return f"{statistics.mean(values):.2f}{deviation}{missing}"


def _csv(plan: Plan) -> str:
    header = "row,column,score,seeds,last_mean,last_deviation,"
    header += "best_on_test_mean,best_on_test_deviation,paper\n"
    rows = []
    for cell, runs in plan:
        scores = _scores(cell, runs)
        row: list[object] = [cell.row, cell.column, cell.score, len(scores[_LAST])]
        for x in scores.values():
            row.append(round(statistics.mean(x), 4) if x else "")
            row.append(round(statistics.stdev(x), 4) if x[1:] else "")
        rows.append([*row, cell.paper or ""])
    return header + spreadsheet.format_rows(rows)


def _lay_out(table: list[list[str]], format: Format) -> str:
    style = {"text": "plain", "markdown": "github", "latex": "latex_raw"}[format]
    cells = [[_escape(cell, format) for cell in row] for row in table]
    return tables.tabulate(cells, "firstrow", style, disable_numparse=True) + "\n"


def _escape(cell: str, format: Format) -> str:
    """Keeps a user's text from acting as markup. tabulate lets some through."""
    cell = " ".join(cell.splitlines())
    if format == "markdown":
        return re.sub(r"[\\|*`<\[$~&]|(?<!\w)_", r"\\\g<0>", cell)
    return cell.translate(str.maketrans(_LATEX)) if format == "latex" else cell
