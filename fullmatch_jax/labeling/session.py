"""What the page shows, and the thread that keeps the model up to date."""

import collections
import dataclasses
import itertools
import shlex
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from fullmatch_jax import files, fitting, progress, terminal
from fullmatch_jax.data.photos import Photo
from fullmatch_jax.data.photos.label_file import Entry
from fullmatch_jax.errors import InputError
from fullmatch_jax.fitting import embedding
from fullmatch_jax.labeling import advice
from fullmatch_jax.labeling.catalog import Catalog, Entries
from fullmatch_jax.labeling.editor import Editor
from fullmatch_jax.runs import earlier

_RANDOM_AHEAD, _GRID, _REVIEWED = 12, 24, 240


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `fullmatch label`. With no `folder`, the table lists all."""

    folder: Path | None
    labels: Path
    workdir: files.PathLike | None = None
    classes: Sequence[str] = ()
    backbone: str | None = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class _Findings:
    """The worker's latest results. Rows are those of this catalog."""

    catalog: Catalog
    model: advice.Model
    suggested: list[int]
    version: int  # Of the labels.
    estimate: dict[str, Any] | None = None
    trend: dict[str, Any] | None = None


class Session:
    """Any thread may call it. The worker does what is slow, without the lock."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._editor = Editor(options.labels, options.classes)
        self._lock, self._wake = threading.RLock(), threading.Event()
        self._findings: _Findings | None = None
        self._phase, self._fault = "preparing", ""
        self._result: dict[str, Any] | None = None
        self._showing: list[str] = []
        self._serial = itertools.count()

    def start(self) -> None:
        self._wake.set()
        threading.Thread(target=self._work, daemon=True).start()

    def edit[T](self, change: Callable[[Editor, Catalog], T], showing: str | None) -> T:
        """Makes a change, after which the page is `showing` an image."""
        with self._lock:
            if self._phase == "fitting":
                raise InputError("The run is being fitted. Wait until it is done.")
            outcome = change(self._editor, self.catalog)
            self._showing = [showing] if showing else []
            self._wake.set()
            return outcome

    def finish(self) -> None:
        """Starts to fit the run folder."""
        with self._lock:
            kinds = set(self._editor.entries.values())
            if lone := [
                x.label for x in kinds if x.label and Entry(x.label) not in kinds
            ]:
                raise InputError(
                    f"Every photo of {lone[0]!r} is held out. Label one more, or clear "
                    "one's split in the file."
                )
            self._phase, self._fault = "fitting", ""
            self._wake.set()

    def resume(self) -> None:
        """Goes back to labeling after a fit, or tries again after a failure."""
        with self._lock:
            if self._phase != "fitting":
                self._phase = "labeling" if self._findings else "preparing"
                self._fault = ""
                self._wake.set()

    @property
    def catalog(self) -> Catalog:
        return self._require_findings().catalog

    def state(self) -> dict[str, Any]:
        """Returns all that the page shows."""
        with self._lock:
            editor, found, file_fault = self._editor, self._findings, ""
            try:
                editor.refresh()
            except (InputError, OSError) as error:
                file_fault = str(error)
            if found and found.version != editor.version:
                self._wake.set()
            counts = collections.Counter(editor.entries.values())
            state = {
                "serial": next(self._serial),
                "phase": self._phase,
                "fault": self._fault,
                "file_fault": file_fault,
                "progress": progress.current(),
                "file": str(self._options.labels).removeprefix(f"{Path.cwd()}/"),
                "overwritten": len(editor.ledger.overwritten),
                "result": self._result,
                "classes": [
                    {
                        "name": name,
                        "learned": counts[Entry(name)],
                        "held_out": sum(
                            counts[Entry(name, x)] for x in ("val", "test")
                        ),
                    }
                    for name in editor.classes
                ],
            }
            return state | (self._describe(found) if found else {})

    def alike(self, image_id: str) -> list[dict[str, Any]]:
        """Returns an image, and the unlabeled ones that are most like it."""
        with self._lock:
            found = self._require_findings()
            rows = advice.find_alike(
                found.catalog.pool, found.model, found.catalog.row(image_id)
            )
            return self._open_images(found, rows.tolist(), _GRID)

    def labeled(self, name: str) -> list[dict[str, Any]]:
        """Returns the latest images of a class."""
        with self._lock:
            entries = self.catalog.by_row(self._editor.ledger.by_age())
            rows = [row for row, x in entries.items() if x.label == name][::-1]
            return [
                {**self.catalog.describe(x), "label": name} for x in rows[:_REVIEWED]
            ]

    def _require_findings(self) -> _Findings:
        if not self._findings:
            raise InputError("The photos are not ready yet.")
        return self._findings

    def _describe(self, found: _Findings) -> dict[str, Any]:
        catalog, entries = found.catalog, self._editor.entries
        has_labels = any(x.label for x in entries.values())
        folders = (
            {} if has_labels else collections.Counter(catalog.folder_labels.values())
        )
        return {
            "suggested": self._open_images(
                found, found.suggested, len(found.suggested)
            ),
            "random": self._open_images(
                found, advice.reserve(catalog.pool), _RANDOM_AHEAD
            ),
            "is_current": found.version == self._editor.version,
            "num_learned": len(found.model.learned),
            "estimate": found.estimate,
            "trend": found.trend,
            "num_listed": catalog.num_listed,
            "num_unreadable": len(catalog.pool.skipped),
            "folders": list(folders.items()),
        }

    def _open_images(
        self, found: _Findings, rows: Sequence[int], count: int
    ) -> list[dict[str, Any]]:
        """Describes the first of some rows that are neither labeled nor skipped."""
        catalog, editor = found.catalog, self._editor
        labeled = catalog.by_row(editor.entries)
        left = (
            x for x in rows if x not in labeled and catalog.id(x) not in editor.skipped
        )
        return [
            {**catalog.describe(row), "guess": found.model.guess(row)}
            for row in itertools.islice(left, count)
        ]

    def _work(self) -> None:
        while self._wake.wait():
            self._wake.clear()
            phase = self._phase
            try:
                if phase == "fitting":
                    self._fit()
                elif phase in ("preparing", "labeling"):
                    self._advise()
            except Exception as error:  # The page must say what happened.
                if not isinstance(error, InputError | OSError):
                    traceback.print_exc()
                terminal.note(f"error: {error}")
                with self._lock:
                    self._phase, self._fault = "failed", str(error) or repr(error)

    def _advise(self) -> None:
        with self._lock:
            editor, before = self._editor, self._findings
            version, entries = editor.version, editor.ledger.by_age()
            showing, skipped = self._showing, sorted(editor.skipped)
            groups = editor.ledger.file.groups
        if before and before.version == version:
            return
        if before and before.catalog.covers(entries):
            catalog = before.catalog
        else:
            catalog = self._open_catalog(entries, groups)
        pool, labeled = catalog.pool, catalog.by_row(entries)
        model = advice.fit_model(pool, labeled)
        # The image on the page is about to get a label, so the next should differ.
        shown = catalog.rows(showing)
        suggested = shown + advice.suggest(pool, model, shown + catalog.rows(skipped))
        estimate = advice.estimate(pool, model, labeled)
        found = _Findings(catalog, model, suggested, version, estimate)
        with self._lock:
            self._findings = dataclasses.replace(
                found, trend=before.trend if before else None
            )
            self._phase = "labeling" if self._phase == "preparing" else self._phase
        if editor.version == version:  # Otherwise new suggestions are more urgent.
            trend = advice.measure_trend(pool, model)
            self._findings = dataclasses.replace(found, trend=trend)

    def _open_catalog(self, entries: Entries, groups: Mapping[str, str]) -> Catalog:
        options = self._options
        related = [self._find_workdir(entries)]
        network = embedding.create_network(options.backbone, options.overrides, related)
        table = [
            Photo(path, x.label, group=groups.get(path)) for path, x in entries.items()
        ]
        return Catalog(options.folder, table, network)

    def _find_workdir(self, entries: Entries) -> epath.Path:
        """By default runs/NAME, with a number if other photos have that name too."""
        options, rows = self._options, [(None, path, None) for path in entries]
        if options.workdir:
            return files.absolute_path(options.workdir)
        name = options.folder.name if options.folder else options.labels.stem
        names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
        folders = (files.absolute_path(x, "runs") for x in names)
        return next(
            x for x in folders if not x.exists() or earlier.shares_photos(x, rows)
        )

    def _fit(self) -> None:
        options = self._options
        result = fitting.fit(
            options.labels,
            options.folder,
            workdir=self._find_workdir(self._editor.entries),
            backbone=options.backbone,
            **options.overrides,
        )
        run, photos = result["workdir"], str(options.folder or "PHOTOS")
        commands = [
            ["predict", run, photos, "--output", "predictions.csv"],
            ["export", run, "--output", "model.onnx"],
            ["report", run],
        ]
        result["commands"] = [shlex.join(["fullmatch", *x]) for x in commands]
        with self._lock:
            self._phase, self._result = "finished", result
