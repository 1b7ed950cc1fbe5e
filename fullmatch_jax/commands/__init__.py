"""The subcommands. To add one, write its module and name it here.

A module's `add_parser` declares the arguments, and sets `run`: a thin call into the
library. That gets the options, and the `--config.KEY` overrides if `takes_settings`.
"""

NAMES = (
    "label",
    "suggest",
    "fit",
    "predict",
    "export",
    "report",
    "train",
    "evaluate",
    "sweep",
)
