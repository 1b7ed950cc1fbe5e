"""Semi-supervised image classification with FullMatch, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

from fullmatch_jax.config import Config, load_config

if TYPE_CHECKING:
    from fullmatch_jax.process import tune_process
    from fullmatch_jax.training import evaluate, train

__all__ = ["Config", "evaluate", "load_config", "train", "tune_process"]


def __getattr__(name: str) -> Any:
    # Imported late, so that `fullmatch_jax.losses` needs neither Flax nor Orbax.
    if name in __all__:
        module = "process" if name == "tune_process" else "training"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
