"""A sweep's scores as a table, in text, Markdown, CSV or LaTeX."""

import re
import statistics
from typing import Literal

import scipy.special
import tabulate as tables

from fullmatch_jax.data.photos import spreadsheet
from fullmatch_jax.errors import InputError
from fullmatch_jax.sweeping.plan import Cell, Plan, Run, runs_of

Format = Literal["text", "markdown", "csv", "latex"]

_LAST, _BEST, _PAPER = "Last step", "Best on test", "The paper's"
# The scores whose largest value papers report.
_ACCURACIES = ("top1", "top5", "balanced_accuracy")
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
}
_LATEX |= {x: f"\\{x}" for x in "&%$#_{}"} | {x: f"${x}$" for x in "<>|"}
_LATEX |= {"±": r"$\pm$", "[": "{[}", "*": "{*}"}


def tabulate(plan: Plan, format: Format = "text", baseline: str | None = None) -> str:
    """Shows the mean and the sample deviation over each cell's finished seeds.

    Beside them is the mean difference from the row `baseline`, or else from the first,
    seed by seed at the last step, with its 95% interval.
    """
    baseline = find_baseline(plan, baseline)
    differences = _paired_differences(plan, baseline)
    if format == "csv":
        return _csv(plan, differences)
    entries = {}
    for (cell, runs), paired in zip(plan, differences, strict=True):
        scores = _scores(cell, runs)
        # A fraction needs two more decimals than a percentage.
        digits = 4 if all(abs(x) <= 1 for x in scores[_LAST]) else 2
        for name, values in scores.items():
            entries[cell.row, name, cell.column] = _summarize(values, len(runs), digits)
        if paired:
            text = _describe_difference(paired, len(runs), digits)
            entries[cell.row, f"Against {baseline}", cell.column] = text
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


def find_baseline(plan: Plan, name: str | None) -> str:
    """Returns the row `name`, or else the first."""
    rows = list(dict.fromkeys(cell.row for cell, _ in plan))
    if name is not None and name not in rows:
        raise InputError(
            f"The baseline {name!r} is none of the rows: {', '.join(rows)}."
        )
    return rows[0] if name is None else name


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


def _curves(cell: Cell, runs: list[Run]) -> dict[int, list[float]]:
    """Returns the score at each evaluation, for each seed that is finished."""
    curves = {
        run.config.seed: [x[cell.score] for x in run.history() if cell.score in x]
        for run in runs
    }
    return {seed: curve for seed, curve in curves.items() if curve}


def _scores(cell: Cell, runs: list[Run]) -> dict[str, list[float]]:
    curves = _curves(cell, runs).values()
    scores = {_LAST: [x[-1] for x in curves]}
    if cell.score.endswith(_ACCURACIES):
        scores[_BEST] = [max(x) for x in curves]
    return scores


def _paired_differences(plan: Plan, baseline: str) -> list[list[float]]:
    """Returns each cell's, for the seeds that it shares with its column's baseline."""
    bases = {x.column: _curves(x, runs) for x, runs in plan if x.row == baseline}

    def differences(cell: Cell, runs: list[Run]) -> list[float]:
        base = {} if cell.row == baseline else bases.get(cell.column, {})
        own = _curves(cell, runs)
        return [own[seed][-1] - base[seed][-1] for seed in own if seed in base]

    return [differences(cell, runs) for cell, runs in plan]


def _interval(values: list[float]) -> list[float]:
    """Returns Student's 95% interval for the mean of two or more values."""
    count = len(values)
    error = statistics.stdev(values) / count**0.5
    half = float(scipy.special.stdtrit(count - 1, 0.975)) * error
    return [statistics.mean(values) - half, statistics.mean(values) + half]


def _summarize(values: list[float], num_seeds: int, digits: int) -> str:
    if not values:
        return "-"
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if values[1:] else ""
    mean = f"{statistics.mean(values):.{digits}f}"
    return mean + deviation + _missing(values, num_seeds)


def _describe_difference(values: list[float], num_seeds: int, digits: int) -> str:
    text = f"{statistics.mean(values):+.{digits}f}"
    if len(values) > 1:
        low, high = _interval(values)
        text += f" ({low:+.{digits}f} to {high:+.{digits}f})"
    return text + _missing(values, num_seeds)


def _missing(values: list[float], num_seeds: int) -> str:
    return f" ({len(values)} of {num_seeds} seeds)" if len(values) < num_seeds else ""


def _csv(plan: Plan, differences: list[list[float]]) -> str:
    header = "row,column,score,seeds,last_mean,last_deviation,"
    header += "best_on_test_mean,best_on_test_deviation,paper,"
    header += "pairs,difference,difference_low,difference_high\n"
    rows = []
    for (cell, runs), paired in zip(plan, differences, strict=True):
        scores = _scores(cell, runs)
        row: list[object] = [cell.row, cell.column, cell.score, len(scores[_LAST])]
        for x in (scores[_LAST], scores.get(_BEST, [])):
            row.append(round(statistics.mean(x), 4) if x else "")
            row.append(round(statistics.stdev(x), 4) if x[1:] else "")
        row += [cell.paper or "", len(paired)]
        row.append(round(statistics.mean(paired), 4) if paired else "")
        row += [round(x, 4) for x in _interval(paired)] if paired[1:] else ["", ""]
        rows.append(row)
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
