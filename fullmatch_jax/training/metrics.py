"""Averages the steps' metrics, and writes them to metrics.jsonl and TensorBoard."""

import json
import time
from collections.abc import Sequence

import jax
import numpy as np
import tensorboardX
from etils import epath

from fullmatch_jax.methods.interface import Metrics, Ratio
from fullmatch_jax.training import run_folder


def summarize(dispatches: Sequence[Metrics]) -> dict[str, float]:
    """Averages each metric over all the steps. A ratio of nothing is left out."""
    joined = jax.tree.map(
        lambda *parts: np.concatenate(parts, dtype=float), *dispatches
    )
    summary = {}
    for name, values in joined.items():
        if not isinstance(values, Ratio):
            summary[name] = float(values.mean())
        elif values.denominator.any():
            summary[name] = float(values.numerator.sum() / values.denominator.sum())
    return summary


class MetricsLog:
    """A run's logs, cut back to `step`, the step from which it goes on."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        self._path = folder / "metrics.jsonl"
        # What follows the last newline is empty, or a line that a kill cut short.
        lines = self._path.read_bytes().split(b"\n")[:-1] if self._path.exists() else []
        kept = [line + b"\n" for line in lines if json.loads(line)["step"] <= step]
        run_folder.write_whole(self._path, b"".join(kept))
        self.evaluations = [json.loads(line) for line in kept if b'"top1"' in line]
        self._events = tensorboardX.SummaryWriter(
            str(folder / "tensorboard"),
            purge_step=step + 1,
            # Its own names count whole seconds, so a quick resume could reuse one.
            filename_suffix=f".{time.time_ns()}",
            comet_config={"disabled": True},
        )

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds one line."""
        line = {"step": step, **values}
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        if "top1" in line:
            self.evaluations.append(line)
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()

    def close(self) -> None:
        self._events.close()
