"""`fullmatch report`."""

import argparse
from typing import Any

import fullmatch_jax


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="make an HTML page of one run or several",
        description="Writes one HTML page with curves, mistakes and sample images, and "
        "beside it a CSV file of the photos most worth labeling next.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("workdirs", metavar="RUN", nargs="+", help="run folders, to set side by side")
    add(
        "--output",
        metavar="FILE.html",
        help="(default: report.html, in RUN if there is just one)",
    )
    add("--figures", metavar="DIR", help="also save each chart there, as a PDF file")


def run(options: argparse.Namespace) -> None:
    fullmatch_jax.tune_process()
    page = fullmatch_jax.report(options.workdirs, options.output, options.figures)
    print(f"Wrote {page}")
