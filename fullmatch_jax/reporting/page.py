"""`report`: one HTML page, which needs no other file, for one run or several."""

import base64
import collections
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import scipy.special
from PIL import Image

from fullmatch_jax import files, outputs
from fullmatch_jax.data import decoding, images, photos
from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.data.photos import spreadsheet
from fullmatch_jax.errors import InputError
from fullmatch_jax.evaluation.collapse import class_fractions, find_collapse
from fullmatch_jax.features.encoder import Images
from fullmatch_jax.inference import stored
from fullmatch_jax.reporting import charts
from fullmatch_jax.reporting.next_steps import next_steps
from fullmatch_jax.reporting.review import Guess, HeldOut, Review, review
from fullmatch_jax.runs import layout, logs, records
from fullmatch_jax.runtime import devices

_THUMBNAILS, _THUMBNAIL_SIDE = 12, 96
_MAX_CLASSES, _COMMONEST = 20, 3
_NOTHING_ACCEPTED = 0.01


def report(
    workdirs: files.PathLike | Sequence[files.PathLike],
    output: files.PathLike | None = None,
    figures: files.PathLike | None = None,
) -> Path:
    """Writes a page, and beside it for each run of files a CSV of what to label next.

    Args:
        workdirs: A run folder, or several to set side by side.
        output: By default `report.html`, in the run folder if there is just one.
        figures: A folder in which to save each chart as a PDF file too.

    Returns:
        The page's path.
    """
    devices.use_every_core()
    given: Any = [workdirs] if photos.is_path(workdirs) else workdirs
    folders = list(dict.fromkeys(map(files.absolute_path, given)))
    recorded = [records.read_record(folder) for folder in folders]
    in_run = len(folders) == 1 and not files.in_bucket(folders[0])
    path = files.local_path(
        output or (folders[0] if in_run else Path()) / layout.REPORT
    )
    outputs.check(path)
    path.parent.mkdir(parents=True, exist_ok=True)

    names = [folder.name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    runs, curves = [], {}
    for i, (name, folder, record) in enumerate(
        zip(names, folders, recorded, strict=True), 1
    ):
        curves[name] = [
            x | {"negative_labels": len(record.class_names) - x["k"]} if "k" in x else x
            for x in logs.read_lines(folder)
        ]
        if lines := logs.read_lines(folder / layout.LABELS_ONLY):
            curves[f"{name}, labels only"] = lines
        number = f"-{i}" if len(names) > 1 else ""
        table = path.with_name(f"{path.stem}-to-label{number}.csv")
        runs.append(_describe(folder, record, curves[name], table) | {"name": name})

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
    )
    entropies = {x["name"]: x["entropies"] for x in runs if "entropies" in x}
    drawn = []
    for name, figure in charts.draw(curves, entropies):
        source = _embed(charts.render(figure, "svg"), "svg+xml")
        drawn.append((figure.axes[0].get_title(), source))
        if figures:
            place = files.local_path(figures) / f"{name}.pdf"
            outputs.write(place, charts.render(figure, "pdf"))
    page = pages.get_template("page.html").render(runs=runs, figures=drawn)
    outputs.write(path, page.encode(errors="replace"))
    return path


def _describe(
    folder: Any, record: records.Record, lines: charts.Lines, table: Path
) -> dict[str, Any]:
    """Returns what the page shows of one run."""
    last = lines[-1] if lines else {}
    shown: dict[str, Any] = {
        "record": record,
        "step": last.get("step", 0),
        "result": files.read_json(folder / layout.RESULT),
        "is_fit": (folder / layout.PHOTOS).exists(),
        "warnings": [],
    }
    shown["warnings"] += shown["result"].get("warnings", [])
    if last.get("accepted", 1) < _NOTHING_ACCEPTED:
        shown["warnings"].append(
            f"Almost nothing is accepted: {last['accepted']:.1%} of the unlabeled "
            "images get a pseudo-label. Train longer, or lower the threshold."
        )
    try:
        findings = review(stored.open_run(folder))
    except InputError as error:  # The curves are still worth having.
        return shown | {"missing": str(error)}

    names, train = record.class_names, findings.dataset.train
    # A benchmark knows every image's class, and its labeled subset may be long-tailed.
    given = train.labels[train.labels != UNLABELED]
    collapse = len(set(given)) == len(names) and find_collapse(
        findings.fractions, class_fractions(given, len(names)), names, "the labels have"
    )
    if collapse:
        shown["warnings"].append(
            f"The model {collapse}. Unless the images are that uneven, label more of "
            "the classes that lose."
        )
    if held_out := findings.held_out:
        shown["entropies"] = scipy.special.entr(held_out.probabilities).sum(axis=1)
    return shown | {
        "num_labeled": len(findings.labeled_indices),
        "classes": held_out and _confusion(held_out, names),
        "views": {k: list(map(_thumbnail, v)) for k, v in findings.views.items()},
        "confident": _gallery(train.images, names, findings.confident),
        "doubtful": _gallery(train.images, names, findings.doubtful),
        "uncertain": _gallery(train.images, names, findings.uncertain),
        "mistakes": held_out and _gallery(held_out.images, names, findings.mistakes),
        "steps": next_steps(str(folder), shown["result"], len(findings.doubtful)),
        "table": _write_table(findings, table),
    }


def _confusion(held_out: HeldOut, names: Sequence[str]) -> dict[str, Any]:
    """Returns each class's recall, and the confusion among the hardest classes."""
    labels, predicted = held_out.labels, held_out.probabilities.argmax(axis=1)
    counts = np.bincount(labels, minlength=len(names))
    recall = np.bincount(labels, labels == predicted, len(names)) / counts.clip(1)
    hardest = np.sort(np.lexsort((recall, counts == 0))[:_MAX_CLASSES])
    mistakes = collections.Counter(
        (names[i], names[j]) for i, j in zip(labels, predicted, strict=True) if i != j
    )
    return {
        "commonest": mistakes.most_common(_COMMONEST),
        "scored_on": held_out.name,
        "count": len(labels),
        "columns": [names[i] for i in hardest],
        "rows": [
            {
                "name": names[i],
                "count": counts[i],
                "recall": recall[i],
                "cells": np.bincount(predicted[labels == i], minlength=len(names))[
                    hardest
                ],
            }
            for i in hardest
        ],
        "all": [x for x in zip(names, recall, counts, strict=True) if x[2]],
    }


def _gallery(
    source: Images, names: Sequence[str], guesses: list[Guess]
) -> list[dict[str, Any]]:
    shape = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE, 3)
    return [
        {
            "source": _thumbnail(images.load_image(source, x.row, shape)),
            "name": f"Image {x.row}"
            if isinstance(source, np.ndarray)
            else source.name(x.row),
            "best": names[x.best],
            "confidence": x.confidence,
            "given": None if x.given == UNLABELED else names[x.given],
        }
        for x in guesses[:_THUMBNAILS]
    ]


def _write_table(findings: Review, path: Path) -> str | None:
    """Lists the training files, the most useful to label first. Returns the name."""
    dataset, labeled = findings.dataset, findings.labeled_indices
    source, names = dataset.train.images, dataset.class_names
    if isinstance(source, np.ndarray):
        return None
    ranked = [x.row for x in findings.uncertain]
    others = np.setdiff1d(np.arange(len(dataset.train.labels)), [*ranked, *labeled])
    rows: list[Any] = [
        *(
            (source.name(x.row), "", names[x.best], round(x.confidence, 3))
            for x in findings.uncertain
        ),
        *((source.name(row), "") for row in others),
        *((source.name(row), names[dataset.train.labels[row]]) for row in labeled),
    ]
    # An image may have been an array or a record, or have gone since.
    rows = [row for row in rows if files.absolute_path(row[0]).is_file()]
    if all(row[1] for row in rows):
        return None
    text = "path,label,guess,confidence\n" + spreadsheet.format_rows(
        (*x, "", "")[:4] for x in rows
    )
    # Without this mark of UTF-8, Excel would garble the accents in the paths.
    content = text.encode("utf-8-sig")
    # One that was changed holds someone's labels, so the new one goes beside it.
    for number in range(1, 10**6):
        place = path.with_stem(f"{path.stem} ({number})") if number > 1 else path
        if outputs.is_replaceable(place):
            break
    outputs.write(place, content)
    print(f"Wrote {place}")
    return place.name


def _thumbnail(pixels: np.ndarray) -> str:
    image = decoding.open_image(pixels, "", 0, decoding.TOP_8_BITS)
    image = image.resize(
        (_THUMBNAIL_SIDE,) * 2, Image.Resampling.NEAREST if len(pixels) < 48 else None
    )
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85)
    return _embed(content.getvalue(), "jpeg")


def _embed(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
