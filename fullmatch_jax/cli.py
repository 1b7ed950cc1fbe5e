"""The `fullmatch` command. Each subcommand is a thin call into the library."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

import fullmatch_jax
from fullmatch_jax import config
from fullmatch_jax.cpu import memory
from fullmatch_jax.errors import DivergenceError, InputError

_OVERRIDE = "--config."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def run(*subcommand: str) -> None:
    """Runs the process's own command line. This is the program's entry point."""
    memory.restart_with_huge_pages()
    # TensorFlow only moves data here, and it would print a notice about this.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # Or paths in a bucket would go through TensorFlow wherever that is installed.
    os.environ.setdefault("EPATH_USE_TF", "0")
    main([*subcommand, *sys.argv[1:]])


def main(argv: Sequence[str]) -> None:
    """Runs a command line, and reports a failure in one line."""
    try:
        arguments, overrides = _split_overrides(argv)
        parser = _create_parser()
        options = parser.parse_args(arguments)
        from fullmatch_jax.training import hosts  # Late, so that --help is quick.

        job = (options.coordinator, options.num_processes, options.process_id)
        with hosts.joined(*job):
            options.run(options, overrides)
    except (InputError, DivergenceError, OSError) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _train(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    settings = config.load_config(options.config, **overrides)
    fullmatch_jax.tune_process(settings)
    fullmatch_jax.train(settings, options.workdir)


def _evaluate(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from fullmatch_jax.training import hosts, run_folder

    # With the run's own devices, the scores repeat to the last digit.
    fullmatch_jax.tune_process(run_folder.read_record(options.workdir).config)
    scores = fullmatch_jax.evaluate(options.workdir, **overrides)
    if hosts.is_first():
        print(json.dumps(scores, indent=2))


def _create_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fullmatch", description=fullmatch_jax.__doc__)
    commands = parser.add_subparsers(title="commands", required=True)

    train = commands.add_parser(
        "train",
        help="train a classifier, or resume a run",
        description="Trains a classifier. Running the same command again resumes.",
        epilog=_describe_settings(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.add_argument(
        "--config",
        default="digits",
        help=f"a Python file, or one of: {', '.join(config.shipped_configs())} "
        "(default: %(default)s)",
    )
    train.add_argument(
        "--workdir",
        metavar="RUN",
        help="the run folder (default: runs/DATASET-METHOD-LABELS-SEED)",
    )
    train.set_defaults(run=_train)

    evaluate = commands.add_parser(
        "evaluate",
        help="score a run's latest checkpoint",
        description="Scores a run's latest checkpoint on its test set and prints JSON. "
        "If the data has moved, pass --config.dataset or --config.data_dir.",
    )
    evaluate.add_argument("workdir", metavar="RUN", help="the run folder")
    evaluate.set_defaults(run=_evaluate)

    for command in (train, evaluate):
        job = command.add_argument_group(
            "several hosts", "A Slurm, MPI or TPU pod job is joined without these."
        )
        job.add_argument("--coordinator", metavar="HOST:PORT", help="of process 0")
        job.add_argument("--num_processes", metavar="N", type=int, help="in the job")
        job.add_argument("--process_id", metavar="I", type=int, help="from 0 to N - 1")
    return parser


def _describe_settings() -> str:
    lines = ["settings, as --config.KEY=VALUE (shown: the value if a config has none):"]
    for name, field in config.SETTINGS.items():
        meaning = field.metadata["meaning"]
        if get_origin(field.type) is Literal:
            meaning += f" [{', '.join(get_args(field.type))}]"
        lines.append(f"  {name}={field.default}\n      {meaning}")
    return "\n".join(lines)


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Parts `--config.KEY=VALUE` and `--config.KEY VALUE` from the other arguments."""
    others, overrides = [], {}
    remaining = iter(argv)
    for argument in remaining:
        if argument.startswith(_OVERRIDE):
            name, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
            value = value if equals else next(remaining, "--")
            if value.startswith("--"):
                raise InputError(f"{argument} needs a value, as in {argument}=VALUE.")
            overrides[name] = value
        else:
            others.append(argument)
    return others, overrides
