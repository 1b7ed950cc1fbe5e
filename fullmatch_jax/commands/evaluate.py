"""`fullmatch evaluate`."""

import argparse
import json
from typing import Any

import fullmatch_jax
from fullmatch_jax.commands import flags
from fullmatch_jax.runtime import hosts


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "evaluate",
        help="score a run on its test set, or on new photos",
        description="Scores a run's latest checkpoint on its test set and prints JSON. "
        "If the data has moved, pass --config.dataset or --config.data_dir.",
    )
    parser.set_defaults(run=run, takes_settings=True)
    parser.add_argument("workdir", metavar="RUN", help="the run folder")
    parser.add_argument(
        "--test",
        metavar="DIR_OR_CSV",
        help="score these labeled photos instead, class by class",
    )
    flags.add_hosts(parser)


def run(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    fullmatch_jax.tune_process()
    scores = fullmatch_jax.evaluate(options.workdir, test=options.test, **overrides)
    if hosts.is_first():
        print(json.dumps(scores, indent=2))
