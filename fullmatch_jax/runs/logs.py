"""A run's logs: a file of JSON lines, and TensorBoard's events."""

import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from etils import epath

from fullmatch_jax import files
from fullmatch_jax.runs import layout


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

        self.lines = [line for line in read_lines(folder) if line["step"] <= step]
        text = "".join(json.dumps(line) + "\n" for line in self.lines)
        files.write_whole(epath.Path(self._local / layout.METRICS), text.encode())
        self._events = tensorboardX.SummaryWriter(
            str(self._local / layout.TENSORBOARD),
            purge_step=step + 1,
            # Its own names count whole seconds, so a quick resume could reuse one.
            filename_suffix=f".{time.time_ns()}",
            comet_config={"disabled": True},
        )

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds one line."""
        line = {"step": step, **values}
        with (self._local / layout.METRICS).open("a") as file:
            file.write(json.dumps(line) + "\n")
        self.lines.append(line)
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


def read_lines(folder: epath.Path) -> list[dict[str, Any]]:
    """Reads a run's metrics."""
    path, lines = folder / layout.METRICS, []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # A crash can leave a line broken.
            lines.append(json.loads(line))
    return lines
