"""`fullmatch label`."""

import argparse
from typing import Any

import fullmatch_jax
from fullmatch_jax import files
from fullmatch_jax.commands import photo_flags
from fullmatch_jax.errors import InputError
from fullmatch_jax.labeling import server
from fullmatch_jax.labeling.session import Options


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "label",
        help="label your photos in a browser, and end with a model",
        description="Opens a page on this machine that suggests images to label, "
        "learns as you go, and ends with a fitted run folder. Running the same command "
        "again goes on where you stopped.",
        epilog=photo_flags.FEATURE_SETTINGS,
    )
    parser.set_defaults(run=run, takes_settings=True)
    add = parser.add_argument
    add("photos", metavar="PHOTOS", help="a folder of images, or a CSV file of them")
    add(
        "--labels",
        metavar="FILE.csv",
        help="where the labels are kept (default: PHOTOS/labels.csv)",
    )
    add("--classes", metavar="A,B,C", help="to start with; the page can add more")
    add("--workdir", metavar="RUN", help="the run folder (default: runs/NAME)")
    add("--port", metavar="N", type=int, default=0, help="(default: any free one)")
    add("--no_browser", action="store_true", help="only print the link")
    photo_flags.add_backbone(parser)


def run(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    photos = files.local_path(options.photos)
    if not photos.exists():
        raise InputError(f"There is no file or folder {options.photos}.")
    if photos.is_file() and options.labels:
        raise InputError("With --labels, PHOTOS must be a folder.")
    if not 0 <= options.port < 2**16:
        raise InputError(f"A port is 0 to 65535, not {options.port}.")
    folder = photos if photos.is_dir() else None
    labels = files.local_path(
        options.labels or (folder / "labels.csv" if folder else photos)
    )
    fullmatch_jax.tune_process()
    chosen = Options(
        folder,
        labels,
        options.workdir,
        options.classes.split(",") if options.classes else (),
        options.backbone,
        photo_flags.check_feature_settings(overrides),
    )
    server.serve(chosen, options.port, open_browser=not options.no_browser)
