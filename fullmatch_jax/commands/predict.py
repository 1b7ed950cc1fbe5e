"""`fullmatch predict`."""

import argparse
from typing import Any, get_args

import fullmatch_jax
from fullmatch_jax import files, terminal
from fullmatch_jax.config import Precision
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference import sorting, tables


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
        "--sort_into",
        metavar="DIR",
        help=f"copy the images into a folder there for each class, with "
        f"{sorting.UNKNOWN} and {sorting.DOUBTFUL} apart",
    )
    add("--link", action="store_true", help="make symbolic links there, not copies")
    add(
        "--min_confidence",
        metavar="P",
        type=float,
        help=f"below this, an image is doubtful (default: {sorting.MIN_CONFIDENCE})",
    )
    add(
        "--precision",
        choices=get_args(Precision),
        help="of the backbone's products (default: the one that the run recorded)",
    )


def run(options: argparse.Namespace) -> None:
    if options.every_class and not options.output:
        raise InputError("--every_class needs --output.")
    sorter = _create_sorter(options)
    fullmatch_jax.tune_process()
    predictor = fullmatch_jax.Predictor(options.workdir, precision=options.precision)
    stream = predictor.stream(options.images)
    stream = sorter.sort(stream) if sorter else stream
    if options.output:
        tables.write_csv(stream, files.local_path(options.output), options.every_class)
    elif sorter:
        tables.consume(stream)
    else:
        tables.print_table(stream)
    if sorter:
        counts = ", ".join(f"{n} {kind}" for kind, n in sorter.counts.most_common())
        print(terminal.printable(f"In {options.sort_into}: {counts}."))


def _create_sorter(options: argparse.Namespace) -> sorting.Sorter | None:
    least = options.min_confidence
    if not options.sort_into:
        if options.link or least is not None:
            raise InputError("--link and --min_confidence need --sort_into.")
        return None
    least = sorting.MIN_CONFIDENCE if least is None else least
    folder = files.local_path(options.sort_into)
    return sorting.Sorter(folder, options.images, least, options.link)
