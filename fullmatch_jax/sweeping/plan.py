"""What a sweep is, and the runs that it comes to."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from fullmatch_jax import files
from fullmatch_jax.config import (
    NEW_STATISTICS,
    SETTINGS,
    Config,
    as_config,
    call_file,
    load_config,
    shipped_configs,
)
from fullmatch_jax.errors import InputError
from fullmatch_jax.experiment.data import with_absolute_paths
from fullmatch_jax.runs import layout, logs, records

# A resume may change these, but in a sweep they tell runs apart.
_DISTINCT = ("dataset", "labeled_indices", "statistics")
# A name leaves out each setting's first default. So when a default changes, add the old
# one here: the new runs then get new names, and no old result is taken for theirs.
_FIRST_DEFAULTS = {"statistics": "running"}
_LENGTHS = {"minutes", "num_steps"}


class Cell(NamedTuple):
    """One place in a table."""

    row: str
    column: str
    config: str  # A shipped config's name, or a file.
    settings: Mapping[str, Any]
    paper: float | None = None  # The paper's figure for just this setting.
    score: str = "top1"


class Run(NamedTuple):
    """One seed of a cell."""

    config: Config
    folder: epath.Path

    @property
    def is_finished(self) -> bool:
        return layout.is_finished(self.folder)

    def history(self) -> list[dict[str, Any]]:
        """Returns its logged lines, or none until it is finished."""
        return logs.read_lines(self.folder) if self.is_finished else []


Plan = list[tuple[Cell, list[Run]]]


class Sweep(NamedTuple):
    """The cells of a table, each run with every seed.

    Attributes:
        cells: In the table's order.
        seeds: A seed fixes the labels too, so runs that share one are a pair.
        baseline: The row from which paired differences are taken. None is the first.
    """

    cells: Sequence[Cell]
    seeds: Sequence[int] = (0, 1, 2)
    baseline: str | None = None

    def plan(
        self, workdir: files.PathLike, config: str | None = None, **overrides: Any
    ) -> Plan:
        """Works out each cell's runs. A cell that is changed loses the paper's figure.

        Args:
            workdir: The folder for the run folders. Sweeps share equal runs.
            config: Takes the place of the cells' config and of their one `num_labels`.
            **overrides: Settings for every run.
        """
        varied = {
            name
            for name in SETTINGS
            if len({str(cell.settings.get(name)) for cell in self.cells}) > 1
        }
        # Either length replaces the other.
        given = set(overrides) | (_LENGTHS if _LENGTHS & set(overrides) else set())
        if fixed := (varied | {"seed"}) & given:
            raise InputError(f"The sweep varies {min(fixed)}, so it cannot be set.")
        if config and len({cell.config for cell in self.cells}) > 1:
            raise InputError(
                "The sweep has several configs, so one cannot replace them."
            )
        plan, root = [], files.absolute_path(workdir)
        for cell in self.cells:
            settings = {k: x for k, x in cell.settings.items() if k not in given}
            if config not in (None, cell.config) and "num_labels" not in varied:
                settings.pop("num_labels", None)
            actual = load_config(config or cell.config, **settings | overrides)
            if cell.paper and _identity(actual) != _identity(
                load_config(cell.config, **cell.settings)
            ):
                cell = cell._replace(paper=None)
            configs = (
                as_config(actual, seed=seed) for seed in dict.fromkeys(self.seeds)
            )
            plan.append((cell, [Run(x, root / _folder_name(x)) for x in configs]))
        return plan


def runs_of(plan: Plan) -> list[Run]:
    """Lists a plan's distinct runs, in the order that numbers a job array's tasks."""
    return list({run.folder: run for _, runs in plan for run in runs}.values())


def grid(config: str, axes: Mapping[str, Sequence[Any]]) -> Sweep:
    """Makes a sweep of every combination. The last of several axes is the columns."""
    if "seed" in axes:
        raise InputError("Seeds are no axis of a grid: give them as --seeds.")
    for name in axes:
        if name in SETTINGS and not _is_distinct(name):
            raise InputError(f"{name} does not change the result, so it is no axis.")
    cells = []
    for values in itertools.product(*axes.values()):
        names = [f"{name}={value}" for name, value in zip(axes, values, strict=True)]
        column = names.pop() if len(names) > 1 else ""
        cells.append(
            Cell(
                " ".join(names) or config,
                column,
                config,
                dict(zip(axes, values, strict=True)),
            )
        )
    return Sweep(cells)


def load_sweep(name: str) -> Sweep:
    """Loads a shipped sweep by name, or a Python file that has `get_sweep()`."""
    sweep = call_file(name, "sweep", shipped_configs("sweeps"))
    if not isinstance(sweep, Sweep) or not sweep.cells:
        raise InputError(f"get_sweep() of {name} must return a Sweep with some cells.")
    return sweep


def _is_distinct(name: str) -> bool:
    return name in _DISTINCT or not SETTINGS[name].may_change


def _identity(config: Config) -> dict[str, Any]:
    """Returns what makes an experiment. A setting added later changes nothing."""
    config = as_config(
        with_absolute_paths(config),
        statistics=config.statistics or NEW_STATISTICS,
    )
    omitted = {name: x.default for name, x in SETTINGS.items()} | _FIRST_DEFAULTS
    return {
        name: value
        for name, value in dict(config).items()
        if value != omitted[name] and _is_distinct(name)
    }


def _folder_name(config: Config) -> str:
    digest = hashlib.sha256(json.dumps(_identity(config), sort_keys=True).encode())
    name = records.default_path(config).removeprefix("runs/")
    return f"{name}-{digest.hexdigest()[:8]}"
