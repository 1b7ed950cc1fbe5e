"""The `fullmatch` command: it parses a command line, and reports failures."""

import argparse
import contextlib
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import fullmatch_jax
from fullmatch_jax import commands, terminal
from fullmatch_jax.errors import DivergenceError, InputError
from fullmatch_jax.runtime.cpu import memory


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
    logging.getLogger("absl").addFilter(_should_log)
    # A file's name may be in no encoding at all.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    main([*subcommand, *sys.argv[1:]])


def _should_log(record: logging.LogRecord) -> bool:
    """Drops what Orbax's threads each log of a failed save. `main` reports it."""
    is_orbax = record.getMessage().startswith("[process=")
    return not (is_orbax and record.levelno == logging.ERROR)


def main(argv: Sequence[str]) -> None:
    """Runs a command line, and reports a failure in one line."""
    try:
        # Late, so that `run` restarts the process before JAX is imported.
        from fullmatch_jax.commands import flags

        arguments, overrides = flags.parse_overrides(argv)
        parser = _Parser(prog="fullmatch", description=fullmatch_jax.__doc__)
        subparsers = parser.add_subparsers(title="commands", required=True)
        # A command imports only what it needs. Without one, the help lists them all.
        for name in [x for x in arguments[:1] if x in commands.NAMES] or commands.NAMES:
            importlib.import_module(f"{commands.__name__}.{name}").add_parser(
                subparsers
            )
        options = parser.parse_args(arguments)
        with _joining_hosts(options):
            if "takes_settings" in options:
                options.run(options, overrides)
            elif overrides:
                raise InputError("This command takes no --config.KEY settings.")
            else:
                options.run(options)
    except BrokenPipeError:  # As when the output goes to `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (InputError, DivergenceError, OSError) as error:
        print(
            "error:",
            terminal.printable(" ".join(str(error).splitlines())),
            file=sys.stderr,
        )
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _joining_hosts(options: argparse.Namespace) -> contextlib.AbstractContextManager:
    if "coordinator" not in options:
        return contextlib.nullcontext()
    from fullmatch_jax.runtime import hosts

    return hosts.joined(options.coordinator, options.num_processes, options.process_id)
