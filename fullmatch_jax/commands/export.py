"""`fullmatch export`."""

import argparse
import json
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
        help="a file of jax.export or of ONNX, or TensorFlow's folder (default: the "
        "one that PATH ends in, or else jax)",
    )
    add("--output", metavar="PATH", required=True, help="the file or folder to write")
    add(
        "--quantize",
        action="store_true",
        help="round an ONNX model to int8, which is smaller and faster, and print how "
        "often it agrees with the original",
    )


def run(options: argparse.Namespace) -> None:
    description = fullmatch_jax.export(
        options.workdir, options.output, options.format, quantize=options.quantize
    )
    print(f"Wrote {description.with_suffix('')} and {description.name}")
    if options.quantize:
        counts = json.loads(description.read_bytes())["quantized"]
        checked, agreed = counts["checked"], counts["agreed"]
        print(
            f"In int8 it gives the original's class for {agreed} of {checked} of the "
            f"run's images ({agreed / checked:.1%})."
        )
