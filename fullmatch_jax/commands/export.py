"""`fullmatch export`."""

import argparse
from typing import Any, get_args

import fullmatch_jax
from fullmatch_jax.inference.exporting import Format


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "export",
        help="save a model that runs without this package",
        description="Exports a function from uint8 images to probabilities, for any "
        "batch size and device. PATH.json gets the class names and the resize recipe.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("workdir", metavar="RUN", help="the run folder")
    add(
        "--format",
        choices=get_args(Format),
        help="a file of jax.export, or TensorFlow's folder (default: savedmodel for "
        "that ending, or else jax)",
    )
    add("--output", metavar="PATH", required=True, help="the file or folder to write")


def run(options: argparse.Namespace) -> None:
    description = fullmatch_jax.export(options.workdir, options.output, options.format)
    print(f"Wrote {options.output} and {description}")
