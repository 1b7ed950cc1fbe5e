"""`fullmatch sweep`."""

import argparse
import sys
from typing import Any

from fullmatch_jax import config, sweeping
from fullmatch_jax.errors import InputError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "sweep",
        help="run a grid of settings and seeds, and print its table",
        description="Trains each run that is not finished, and prints the mean and the "
        "deviation over seeds. Running the same command again resumes.",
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
    if axes:
        sweep = sweeping.grid(options.config or "digits", axes)
    else:
        sweep = sweeping.load_sweep(options.sweep)
    sweep = sweep._replace(seeds=options.seeds or sweep.seeds)
    plan = sweep.plan(options.workdir, options.config, **overrides)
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
        print(sweeping.tabulate(plan, options.format), end="")
    if failed:
        sys.exit(
            f"error: These runs failed: {', '.join(x.folder.name for x in failed)}"
        )
