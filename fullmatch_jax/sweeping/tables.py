"""A sweep's scores as a table, in text, Markdown, CSV or LaTeX."""

import re
import statistics
from typing import Literal

from fullmatch_jax.data import spreadsheet
from fullmatch_jax.sweeping.plan import Cell, Plan, Run, runs_of
from fullmatch_jax.training import metrics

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
                table += [[row * (i == 0), kind, *cells]] if any(cells) else []
    return {"text": _text, "markdown": _markdown, "latex": _latex}[format](table)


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
    return _text(table)


def _scores(cell: Cell, runs: list[Run]) -> dict[str, list[float]]:
    histories = [
        [
            line[cell.score]
            for line in metrics.read_lines(run.folder)
            if cell.score in line
        ]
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
    missing = f" ({len(values)} of {num_seeds} seeds)" * (len(values) < num_seeds)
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


def _text(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "\n".join(lines) + "\n"


def _markdown(table: list[list[str]]) -> str:
    def escape(cell: str) -> str:
        return re.sub(
            r"[\\|*`<\[$~&]|(?<!\w)_", r"\\\g<0>", " ".join(cell.splitlines())
        )

    rows = [list(map(escape, row)) for row in table]
    rows.insert(1, ["---"] * len(rows[0]))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _latex(table: list[list[str]]) -> str:
    escape = str.maketrans(_LATEX)
    header, *body = (
        " & ".join(x.translate(escape) for x in row) + r" \\" for row in table
    )
    start = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}"
    return "\n".join([start, header, r"\hline", *body, r"\end{tabular}", ""])
