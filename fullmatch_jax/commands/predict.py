"""`fullmatch predict`."""

import argparse
from typing import Any, get_args

import fullmatch_jax
from fullmatch_jax import files
from fullmatch_jax.config import Precision
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference import tables


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "predict",
        help="classify images",
        description="Prints each image's class and confidence, and marks one that is "
        "unlike all of fit's photos as unknown. Unreadable images are skipped and "
        "listed.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("workdir", metavar="RUN", help="the run folder")
    add("images", metavar="IMAGES", nargs="+", help="files, or folders to search")
    add(
        "--output",
        metavar="FILE.csv",
        help="write path, label, confidence and unknown there",
    )
    add(
        "--every_class",
        action="store_true",
        help="add a column for each class's probability",
    )
    add(
        "--precision",
        choices=get_args(Precision),
        help="of the backbone's products (default: the one that the run recorded)",
    )


def run(options: argparse.Namespace) -> None:
    if options.every_class and not options.output:
        raise InputError("--every_class needs --output.")
    fullmatch_jax.tune_process()
    predictor = fullmatch_jax.Predictor(options.workdir, precision=options.precision)
    stream = predictor.stream(options.images)
    if options.output:
        tables.write_csv(stream, files.local_path(options.output), options.every_class)
    else:
        tables.print_table(stream)
