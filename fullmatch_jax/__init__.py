"""Semi-supervised image classification with FullMatch, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fullmatch_jax.config import Config, load_config
    from fullmatch_jax.experiment.process import tune_process
    from fullmatch_jax.fitting import embed, fit, suggest
    from fullmatch_jax.inference import Predictor, evaluate, export, predict
    from fullmatch_jax.reporting import report
    from fullmatch_jax.training import train

__all__ = [
    "Config",
    "Predictor",
    "embed",
    "evaluate",
    "export",
    "fit",
    "load_config",
    "predict",
    "report",
    "suggest",
    "train",
    "tune_process",
]

# Imported late, so that `fullmatch_jax.losses` needs neither Flax nor Orbax.
_MODULES = {
    "config": ("Config", "load_config"),
    "fitting": ("embed", "fit", "suggest"),
    "inference": ("Predictor", "evaluate", "export", "predict"),
    "experiment.process": ("tune_process",),
    "reporting": ("report",),
    "training": ("train",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
