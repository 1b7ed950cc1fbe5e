"""`fullmatch suggest`."""

import argparse
from typing import Any

import fullmatch_jax
from fullmatch_jax.commands import photo_flags
from fullmatch_jax.errors import InputError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "suggest",
        help="pick the photos most worth labeling",
        description="Writes a CSV file of the images most worth labeling, for you to "
        "fill in and give to fit. They cover the others and, once there are labels, "
        "those that a model doubts. Near-duplicates are passed over.",
        epilog=photo_flags.FEATURE_SETTINGS,
    )
    parser.set_defaults(run=run, takes_settings=True)
    add = parser.add_argument
    add(
        "images",
        metavar="PHOTOS_OR_CSV",
        nargs="?",
        help="a folder of images, or what fit takes: class folders beside unlabeled "
        "images, or a CSV file with blank labels for those",
    )
    add("--count", metavar="N", type=int, required=True, help="4 for each class, say")
    add("--output", metavar="FILE.csv", required=True, help="gets path and label")
    add(
        "--append",
        action="store_true",
        help="add rows to the output, and learn from the labels that it has",
    )
    photo_flags.add_unlabeled(parser)
    photo_flags.add_backbone(parser)


def run(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    if not (options.images or options.unlabeled):
        raise InputError("Name the photos. See fullmatch suggest --help.")
    fullmatch_jax.tune_process()
    names = ("unlabeled", "output", "append", "backbone")
    arguments = {name: getattr(options, name) for name in names}
    arguments |= photo_flags.check_feature_settings(overrides)
    fullmatch_jax.suggest(options.images or [], options.count, **arguments)
