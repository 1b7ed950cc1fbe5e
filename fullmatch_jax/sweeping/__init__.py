"""Grids of runs, and their tables."""

from fullmatch_jax.sweeping.plan import Cell, Plan, Sweep, grid, load_sweep, runs_of
from fullmatch_jax.sweeping.runner import run_all
from fullmatch_jax.sweeping.tables import find_baseline, list_runs, tabulate

__all__ = [
    "Cell",
    "Plan",
    "Sweep",
    "find_baseline",
    "grid",
    "list_runs",
    "load_sweep",
    "run_all",
    "runs_of",
    "tabulate",
]
