"""`fullmatch fit`."""

import argparse
from typing import Any, get_args

import fullmatch_jax
from fullmatch_jax.commands import photo_flags
from fullmatch_jax.fitting.judging import Kept


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "fit",
        help="learn from your own photos",
        description="Learns with and without the unlabeled images, and keeps the "
        "better model. Running the same command again resumes. With new labels or "
        "settings it fits anew, and keeps the earlier model in RUN/earlier.",
        epilog="It picks its settings and prints them. --config.KEY=VALUE overrides "
        "one, and `fullmatch train --help` lists them.",
    )
    parser.set_defaults(run=run, takes_settings=True)
    add = parser.add_argument
    add(
        "labeled",
        metavar="LABELED",
        help="a folder for each class, or a CSV file with the columns path and label. "
        "Images with a blank label, in a folder called unlabeled, or loose beside the "
        "class folders are unlabeled",
    )
    photo_flags.add_unlabeled(parser)
    add(
        "--val",
        metavar="DIR",
        help="like LABELED; judges and calibrates in place of cross-validation",
    )
    add("--test", metavar="DIR", help="like LABELED; only scored")
    add(
        "--workdir",
        metavar="RUN",
        help="the run folder (default: runs/NAME-fit-LABELS-SEED)",
    )
    add("--seed", metavar="N", default=0, help="(default: %(default)s)")
    add(
        "--mode",
        choices=("head", "finetune", "scratch"),
        default="head",
        help="fit a head on the backbone's features, fine-tune the backbone, or train "
        "a small network from scratch (default: %(default)s)",
    )
    photo_flags.add_backbone(parser)
    add(
        "--classes",
        metavar="A,B,C",
        help="the names of all classes, each as NAME or NAME=WORDS. SigLIP learns from "
        "them, so a class then needs no label",
    )
    add(
        "--keep",
        type=lambda name: name.replace("-", "_"),
        choices=get_args(Kept),
        help="the model to use, whichever scores better",
    )
    add(
        "--folds",
        metavar="N",
        type=int,
        help="of cross-validation; 0 for none (default: 5 for a head, or else 2)",
    )
    add = parser.add_argument_group("CSV files").add_argument
    add("--encoding", metavar="NAME", help="such as windows-1252 (default: UTF-8)")
    add("--path_column", metavar="TITLE", help="the images' column, if it is not clear")
    add("--label_column", metavar="TITLE", help="the labels' column, likewise")
    add("--image_folder", metavar="DIR", help="(default: the CSV file's folder)")


def run(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    overrides = {"seed": options.seed} | overrides
    fullmatch_jax.tune_process()
    names = ["val", "test", "workdir", "mode", "backbone", "classes", "keep", "folds"]
    names += ["encoding", "path_column", "label_column", "image_folder"]
    arguments = {name: getattr(options, name) for name in names}
    fullmatch_jax.fit(options.labeled, options.unlabeled, **arguments, **overrides)
