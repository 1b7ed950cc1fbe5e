"""`fullmatch train`."""

import argparse
import textwrap
from typing import Any

import fullmatch_jax
from fullmatch_jax import config
from fullmatch_jax.commands import flags


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train by a config, such as the paper's",
        description="Trains a classifier. Running the same command again resumes.",
        epilog=_describe_settings(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run, takes_settings=True)
    parser.add_argument(
        "--config",
        default="digits",
        help="a Python file, a run's run.json, or one of: "
        f"{', '.join(config.shipped_configs())} (default: %(default)s)",
    )
    parser.add_argument(
        "--workdir",
        metavar="RUN",
        help="the run folder (default: runs/DATASET-METHOD-LABELS-SEED)",
    )
    flags.add_hosts(parser)


def run(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    settings = config.load_config(options.config, **overrides)
    fullmatch_jax.tune_process()
    fullmatch_jax.train(settings, options.workdir)


def _describe_settings() -> str:
    lines = ["settings, as --config.KEY=VALUE, with their defaults:"]
    for name, declared in config.SETTINGS.items():
        text = declared.help
        if choices := [x for x in declared.choices if x != config.CUSTOM]:
            text += f" [{', '.join(choices)}]"
        text = textwrap.indent(textwrap.fill(text, 74), " " * 6)
        lines.append(f"  {name}={declared.default}\n{text}")
    return "\n".join(lines)
