"""Pages, figures and tables, made from run folders."""

from fullmatch_jax.reporting.page import report

__all__ = ["report"]
