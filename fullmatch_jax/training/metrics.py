"""Averages the steps' metrics, and writes them to metrics.jsonl and TensorBoard."""

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.methods.interface import Metrics, Ratio

_LINES = "metrics.jsonl"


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
        import tensorboardX  # Late, because it sets an environment variable.

        self._folder = folder
        # A file in a bucket cannot grow, so those logs are written here and copied.
        self._staging = (
            tempfile.TemporaryDirectory() if files.in_bucket(folder) else None
        )
        self._local = Path(self._staging.name if self._staging else folder)

        stored = (folder / _LINES).read_bytes() if (folder / _LINES).exists() else b""
        kept = [line for line in _parse_lines(stored) if line["step"] <= step]
        text = "".join(json.dumps(line) + "\n" for line in kept)
        files.write_whole(epath.Path(self._local / _LINES), text.encode())
        self.evaluations = [line for line in kept if "top1" in line]
        self._events = tensorboardX.SummaryWriter(
            str(self._local / "tensorboard"),
            purge_step=step + 1,
            # Its own names count whole seconds, so a quick resume could reuse one.
            filename_suffix=f".{time.time_ns()}",
            comet_config={"disabled": True},
        )

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds one line."""
        line = {"step": step, **values}
        with (self._local / _LINES).open("a") as file:
            file.write(json.dumps(line) + "\n")
        if "top1" in line:
            self.evaluations.append(line)
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()

    def publish(self) -> None:
        """Brings the logs in a bucket up to date. Local ones always are."""
        if self._staging:
            for path in filter(Path.is_file, self._local.rglob("*")):
                copy = self._folder / path.relative_to(self._local)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(path.read_bytes())

    def close(self) -> None:
        self._events.close()
        self.publish()
        if self._staging:
            self._staging.cleanup()


def _parse_lines(content: bytes) -> Iterator[dict[str, Any]]:
    for line in content.splitlines():
        with contextlib.suppress(ValueError):  # A crash can leave a line broken.
            yield json.loads(line)
