"""Makes room for a new fit in a run folder, and keeps the one before whole."""

import itertools
from collections.abc import Sequence
from typing import Any

from etils import epath

from fullmatch_jax import files, terminal
from fullmatch_jax.runs import layout, records


def may_replace(folder: epath.Path, manifest: dict[str, Any]) -> bool:
    """Says whether the folder has a fit of these photos, and none in mid-training."""
    is_training = layout.has_checkpoint(folder) and not layout.is_finished(folder)
    return not is_training and shares_photos(folder, manifest["splits"]["train"])


def shares_photos(folder: epath.Path, rows: Sequence[Sequence[Any]]) -> bool:
    """Says whether the folder's fit learned from any of a manifest's rows."""
    stored = files.read_json(folder / layout.PHOTOS)
    return bool(stored and _marks(stored["splits"]["train"]) & _marks(rows))


def set_aside(folder: epath.Path, record: records.Record) -> None:
    """Moves a locked folder's run to `earlier/N`. Other files stay where they are.

    The run is whole there before any of it goes from here. Its record and its list of
    photos stay until the new run's replace them, so a killed fit can be run again.
    """
    if layout.is_finished(folder):
        places = (folder / layout.EARLIER / str(n) for n in itertools.count(1))
        place = next(x for x in places if not x.exists())
        files.link_folder(folder, place, (*layout.KEPT_FILES, *layout.MODEL_FILES))
        print(terminal.printable(f"The earlier model is now in {place}"))
    for name in layout.MODEL_FILES:
        files.remove(folder / name)
    before = records.read_record(folder).fingerprints.get("backbone")
    if before != record.fingerprints.get("backbone"):
        files.remove(folder / layout.BACKBONE)


def _marks(rows: Sequence[Sequence[Any]]) -> set[str]:
    """A photo's hash changes with `image_size`, and its path when it is moved."""
    return {digest for digest, _, _ in rows} | {x for _, x, _ in rows if "/" in x}
