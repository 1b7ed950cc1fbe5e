"""The flags that several commands have: config overrides, and those that join hosts."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from absl import flags
from ml_collections import config_dict, config_flags

from fullmatch_jax.config import SETTINGS, Config
from fullmatch_jax.errors import InputError

_OVERRIDE = re.compile(r"--(no)?config\.([^=]*)(?:=(.*))?", re.DOTALL)


def parse_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the other arguments, and the values of ml_collections' config flags.

    Each value is declared as text, for `as_config` to check. By the settings' own
    types, ml_collections would refuse `none`, `1e3` and `--config.flip false`.
    """
    others, given, remaining = [], {}, list(argv)
    while remaining:
        if not (match := _OVERRIDE.fullmatch(argument := remaining.pop(0))):
            others.append(argument)
            continue
        negated, name, value = match.groups()
        Config.check_names([name])
        if (
            not negated
            and value is None
            and remaining
            and _is_value(name, remaining[0])
        ):
            value = remaining.pop(0)
        elif value is None and SETTINGS[name].type is bool:
            value = str(not negated)
        elif negated or value is None:
            raise InputError(f"{argument} needs a value, as in --config.{name}=VALUE.")
        given[name] = f"--config.{name}={value}"

    values, line = flags.FlagValues(), ["fullmatch", *given.values()]
    fields = config_dict.ConfigDict(dict.fromkeys(given, ""))
    config_flags.DEFINE_config_dict("config", fields, flag_values=values, sys_argv=line)
    values(line)
    return others, config_flags.get_override_values(values["config"])


def _is_value(name: str, argument: str) -> bool:
    if SETTINGS[name].type is bool:
        return argument.lower() in ("true", "false", "1", "0", "none")
    return not argument.startswith("--")


def add_hosts(parser: argparse.ArgumentParser) -> None:
    """Adds the flags with which `cli.main` joins a job by hand."""
    job = parser.add_argument_group(
        "several hosts", "A Slurm, MPI or TPU pod job is joined without these."
    )
    job.add_argument("--coordinator", metavar="HOST:PORT", help="of process 0")
    job.add_argument("--num_processes", metavar="N", type=int, help="in the job")
    job.add_argument("--process_id", metavar="I", type=int, help="from 0 to N - 1")
