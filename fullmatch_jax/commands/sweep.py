"""`fullmatch sweep`."""

import argparse
import sys
import urllib.parse
from pathlib import Path
from typing import Any

from fullmatch_jax import config, files, outputs, sweeping
from fullmatch_jax.errors import InputError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "sweep",
        help="run a grid of settings and seeds, and print its table",
        description="Trains each run that is not finished, and prints the mean and the "
        "deviation over seeds, and paired differences. Running the same command again "
        "resumes.",
        epilog="--config.KEY=VALUE changes a setting in every run, and `fullmatch "
        "train --help` lists them.",
    )
    parser.set_defaults(run=run, takes_settings=True)
    add, shipped = parser.add_argument, ", ".join(config.shipped_configs("sweeps"))
    add(
        "sweep", metavar="SWEEP", nargs="?", help=f"a Python file, or one of: {shipped}"
    )
    add(
        "--grid",
        metavar="KEY=A,B",
        action="append",
        default=[],
        help="in place of SWEEP, a setting's values; repeat it for more settings",
    )
    add("--config", help="the config to run on (default: the sweep's, or digits)")
    add(
        "--seeds",
        metavar="N",
        type=int,
        nargs="+",
        help="(default: the sweep's, or 0 1 2)",
    )
    add(
        "--workdir",
        metavar="DIR",
        default="runs/sweeps",
        help="for the run folders (default: %(default)s)",
    )
    add(
        "--format",
        choices=("text", "markdown", "csv", "latex"),
        default="text",
        help="of the table (default: %(default)s)",
    )
    add(
        "--baseline",
        metavar="ROW",
        help="for the paired differences (default: the sweep's, or the first row)",
    )
    add(
        "--score",
        metavar="METRIC",
        help="any that the runs log (default: the sweep's, or top1)",
    )
    add(
        "--figures",
        metavar="DIR",
        help="also save each column's charts there, as PDF files",
    )
    only = parser.add_mutually_exclusive_group().add_argument
    only("--dry_run", action="store_true", help="list the runs with their numbers")
    only("--task", metavar="I", type=int, help="train just that run, for a job array")
    only("--table_only", action="store_true", help="train nothing")


def run(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    axes = {
        name: x.split(",") for name, _, x in (y.partition("=") for y in options.grid)
    }
    if bool(options.sweep) == bool(axes):
        raise InputError("Give either SWEEP or --grid.")
    if len(axes) < len(options.grid) or axes.keys() & overrides:
        raise InputError("Give each of the grid's settings once.")
    if options.figures and (options.dry_run or options.task is not None):
        raise InputError(
            "--figures comes with the table: not with --dry_run or --task."
        )
    if axes:
        sweep = sweeping.grid(options.config or "digits", axes)
    else:
        sweep = sweeping.load_sweep(options.sweep)
    sweep = sweep._replace(seeds=options.seeds or sweep.seeds)
    if options.score:
        if len({cell.score for cell in sweep.cells}) > 1:
            raise InputError(
                "The sweep has several scores, so one cannot replace them."
            )
        cells = [
            x
            if x.score == options.score
            else x._replace(score=options.score, paper=None)
            for x in sweep.cells
        ]
        sweep = sweep._replace(cells=cells)
    plan = sweep.plan(options.workdir, options.config, **overrides)
    baseline = sweeping.find_baseline(plan, options.baseline or sweep.baseline)
    runs = sweeping.runs_of(plan)
    if options.dry_run:
        print(sweeping.list_runs(plan), end="")
        return
    if options.task is not None:
        if not 0 <= options.task < len(runs):
            raise InputError(f"--task must be from 0 to {len(runs) - 1}.")
        runs = [runs[options.task]]
    failed = [] if options.table_only else sweeping.run_all(runs)
    if options.task is None:
        print(sweeping.tabulate(plan, options.format, baseline), end="")
        if options.score and not failed:
            _check_logged(options.score, [x for run in runs for x in run.history()])
        if options.figures:
            _save_figures(plan, files.local_path(options.figures))
    if failed:
        sys.exit(
            f"error: These runs failed: {', '.join(x.folder.name for x in failed)}"
        )


def _check_logged(score: str, lines: list[dict[str, Any]]) -> None:
    logged = sorted({name for line in lines for name in line})
    if logged and score not in logged:
        raise InputError(f"No run logged {score!r}. They have: {', '.join(logged)}.")


def _save_figures(plan: sweeping.Plan, folder: Path) -> None:
    from fullmatch_jax.reporting import charts  # Matplotlib is slow to import.

    for column, score in {cell.column: cell.score for cell, _ in plan}.items():
        groups = {
            cell.row: [run.history() for run in runs]
            for cell, runs in plan
            if cell.column == column
        }
        for name, figure in charts.draw_bands(groups, score):
            stem = f"{column}-{name}" if column else name
            path = folder / f"{urllib.parse.quote(stem, safe=' =')}.pdf"
            outputs.write(path, charts.render(figure, "pdf"))
