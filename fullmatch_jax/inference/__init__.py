"""Using a trained model: predictions, exports, and a review of what it learned."""

from fullmatch_jax.inference.exporting import export
from fullmatch_jax.inference.prediction import Predictions, Predictor, predict

__all__ = ["Predictions", "Predictor", "export", "predict"]
