"""Runs an ONNX model in ONNX Runtime, to check it."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

from fullmatch_jax import progress
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference.to_onnx.converting import INPUT

_BATCH_SIZE = 4
_TOLERANCE = 1e-3


def open_session(model: str | bytes) -> onnxruntime.InferenceSession:
    """Loads a model from its path or its bytes."""
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def batches(pixels: np.ndarray, title: str) -> Iterator[dict[str, np.ndarray]]:
    """Yields a session's inputs, and shows the progress."""
    for chunk in itertools.batched(progress.Bar(title, pixels), _BATCH_SIZE):
        yield {INPUT: np.stack(chunk)}


def predict(path: Path, pixels: np.ndarray) -> np.ndarray:
    """Returns an ONNX file's first output."""
    session = open_session(str(path))
    return np.concatenate(
        [session.run(None, x)[0] for x in batches(pixels, "Checking")]
    )


def check(path: Path, pixels: np.ndarray, expected: np.ndarray) -> None:
    """Refuses a file that is wrong, as that of a user's own code may be."""
    try:
        np.testing.assert_allclose(predict(path, pixels), expected, atol=_TOLERANCE)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise InputError(
            "In ONNX the model does not give JAX's results, so use the format jax or "
            f"savedmodel. {error}"
        ) from error
