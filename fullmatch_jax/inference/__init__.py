"""Using a trained model: opening a run to score it, predict with it or export it."""

from fullmatch_jax.inference.exporting import export
from fullmatch_jax.inference.prediction import Predictions, Predictor, predict
from fullmatch_jax.inference.scoring import evaluate

__all__ = ["Predictions", "Predictor", "evaluate", "export", "predict"]
