"""The photos that the page may show, and how their rows, ids and paths correspond."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fullmatch_jax.data import photos
from fullmatch_jax.data.photos import Photo
from fullmatch_jax.data.photos.label_file import Entry
from fullmatch_jax.data.photos.listing import UNLABELED_NAMES
from fullmatch_jax.errors import InputError
from fullmatch_jax.experiment.network import Network
from fullmatch_jax.fitting.pool import open_pool, sample

Entries = Mapping[str, Entry]  # By an image's resolved path.


class Catalog:
    """The labeled photos, and a sample of the others.

    An image's id is the hash of its pixels, so it means the same after a restart.

    Attributes:
        pool: Their features.
        num_listed: The number of photos, with those outside the sample.
        folder_labels: Each image's subfolder by its path, if those look like classes.
    """

    def __init__(
        self, folder: Path | None, table: Sequence[Photo], network: Network
    ) -> None:
        """Takes a folder of photos, and those that the table of labels lists."""
        listed = list(photos.list_images(folder, "photos")) if folder else []
        if not listed and not table:
            raise InputError(
                f"There are no images in {folder}. Add some, and try again."
            )
        blank = {x.name: x for x in (*listed, *table) if not x.label}
        others = sample(list(blank.values()))
        self.pool = open_pool([x for x in table if x.label] + others, network)
        self.num_listed = len(listed) or len(table)
        self._prefix = f"{folder}/"
        self.folder_labels = self._find_folder_labels(listed)
        self._by_id = {x: row for row, x in enumerate(self.pool.images.digests)}
        self._by_path = {os.path.realpath(x): row for x, row in self.pool.rows.items()}
        self._paths: dict[int, list[str]] = {}
        for path, row in self._by_path.items():
            self._paths.setdefault(row, []).append(path)

    def covers(self, entries: Entries) -> bool:
        """Says whether every labeled image has been read, or found unreadable."""
        return all(
            path in self._by_path or path in self.pool.skipped
            for path, entry in entries.items()
            if entry.label
        )

    def by_row(self, entries: Entries) -> dict[int, Entry]:
        """Returns the entries that have a label or are held out, in their order."""
        rows = self._by_path
        return {rows[path]: x for path, x in entries.items() if any(x) and path in rows}

    def paths(self, row: int, entries: Entries) -> list[str]:
        """Returns those of an image's copies that have an entry, or else the first."""
        return [x for x in self._paths[row] if x in entries] or self._paths[row][:1]

    def row(self, image_id: str) -> int:
        if image_id not in self._by_id:
            raise InputError("That image is not among the photos. Reload the page.")
        return self._by_id[image_id]

    def id(self, row: int) -> str:
        return self.pool.images.digests[row]

    def rows(self, image_ids: Sequence[str]) -> list[int]:
        """Returns the rows of those that are here."""
        return [self._by_id[x] for x in image_ids if x in self._by_id]

    def describe(self, row: int) -> dict[str, str]:
        """Returns an image's id, and its name within the folder."""
        name = self.pool.images.name(row).removeprefix(self._prefix)
        return {"id": self.id(row), "name": name}

    def render(self, image_id: str, side: int) -> bytes:
        """Returns an upright JPEG file of at most that side."""
        image = self.pool.images.open_original(self.row(image_id), side // 2)
        image.thumbnail((side, side))
        content = io.BytesIO()
        image.save(content, "JPEG", quality=92, subsampling=0)
        return content.getvalue()

    def _find_folder_labels(self, listed: Sequence[Photo]) -> dict[str, str]:
        """As in `fit`, classes stand beside loose images or an unlabeled folder."""
        parts = (x.name.removeprefix(self._prefix).partition("/") for x in listed)
        labels = {
            photo.name: first
            for photo, (first, is_folder, _) in zip(listed, parts, strict=True)
            if is_folder and first.lower() not in UNLABELED_NAMES
        }
        is_plausible = len(labels) < len(listed) and len(set(labels.values())) > 1
        return labels if is_plausible else {}
