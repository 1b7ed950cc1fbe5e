"""Grids of runs, and their tables."""

from fullmatch_jax.sweeping.plan import Cell, Sweep, grid, load_sweep, runs_of
from fullmatch_jax.sweeping.runner import run_all
from fullmatch_jax.sweeping.tables import list_runs, tabulate

__all__ = [
    "Cell",
    "Sweep",
    "grid",
    "list_runs",
    "load_sweep",
    "run_all",
    "runs_of",
    "tabulate",
]
