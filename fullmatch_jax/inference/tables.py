"""Writes a stream of predictions as a table or as a CSV file."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fullmatch_jax import outputs, progress, terminal
from fullmatch_jax.data.photos import spreadsheet
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference.prediction import Predictions

_COLUMNS = ("path", "label", "confidence")


def print_table(stream: Iterable[Predictions]) -> None:
    """Prints each prediction as it comes."""
    for i, part in enumerate(_noting_faults(stream)):
        width = max(map(len, (*part.class_names, "label")))
        if i == 0:
            print(f"{'label':{width}}  confidence  path")
        for (path, label, confidence), unknown in zip(
            _rows(part), part.unknown, strict=True
        ):
            line = f"{label:{width}}  {confidence:10.3f}  {path}"
            print(
                terminal.printable(line + ("  (unknown)" if unknown else "")),
                flush=True,
            )


def write_csv(stream: Iterable[Predictions], output: Path, every_class: bool) -> None:
    """Writes a CSV file whole or not at all."""
    bar = progress.Bar("Predicting")
    with outputs.writing(output) as partial, partial.open("wb") as file, bar:
        for i, part in enumerate(_noting_faults(stream)):
            rows, text = _rows(part), ""
            if i == 0:
                text = ",".join(_COLUMNS) + "\n"
            if i == 0 and every_class:
                text = f"{text.rstrip()},{spreadsheet.format_rows([part.class_names])}"
            if every_class:
                extra = part.probabilities.astype(float).round(6).tolist()
                rows = [(*row, *x) for row, x in zip(rows, extra, strict=True)]
            if part.detects_unknown:
                text = text and f"{text.rstrip()},unknown\n"
                flags = np.where(part.unknown, "true", "false").tolist()
                rows = [(*row, x) for row, x in zip(rows, flags, strict=True)]
            text += spreadsheet.format_rows(rows)
            file.write(text.encode())
            bar.update(len(rows))


def consume(stream: Iterable[Predictions]) -> None:
    """Shows only the progress and the faults."""
    with progress.Bar("Predicting") as bar:
        for part in _noting_faults(stream):
            bar.update(len(part.paths))


def _rows(part: Predictions) -> list[tuple[Any, ...]]:
    confidence = part.confidence.astype(float).round(6).tolist()
    return list(zip(part.paths, part.labels, confidence, strict=True))


def _noting_faults(stream: Iterable[Predictions]) -> Iterator[Predictions]:
    count = 0
    for part in stream:
        for path, reason in part.skipped.items():
            terminal.note(f"Skipped {path}: {reason}")
        if part.paths and not count and not part.calibrated:
            print(
                "The confidence is uncalibrated: the run has no validation or "
                "cross-validation to calibrate on.",
                file=sys.stderr,
            )
        count += len(part.paths)
        if part.paths:
            yield part
    if not count:
        raise InputError("None of the images could be read.")
