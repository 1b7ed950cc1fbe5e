"""The labels that a user has confirmed: the CSV file, and a journal beside it.

An editor that has an old copy of the file open can save over newer labels. The journal
still has those, so the page can offer them again.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from fullmatch_jax.data.photos.label_file import Entry, LabelFile

Changes = Mapping[str, Entry]  # By an image's resolved path.


class Ledger:
    """Use it from one thread at a time.

    Attributes:
        file: The table, which is what counts.
        overwritten: What was confirmed, where an edit has since changed the table.
    """

    def __init__(self, path: Path) -> None:
        self.file = LabelFile(path)
        self.overwritten: dict[str, Entry] = {}
        self._confirmed: dict[str, Entry] = {}  # In the order of their first labels.
        self._journal = path.with_name(f".{path.name}.journal")

    def refresh(self) -> bool:
        """Takes in any edit from elsewhere, and says whether there was one."""
        with self.file.locked():
            return self._refresh()

    @contextlib.contextmanager
    def editing(self) -> Iterator[bool]:
        """Holds the lock that `write` needs, and yields what `refresh` would return."""
        with self.file.locked():
            yield self._refresh()

    def entry(self, path: str) -> Entry:
        return self.file.entries.get(path, Entry())

    def by_age(self) -> dict[str, Entry]:
        """Returns the table's entries, with those last that were labeled here last."""
        entries = self.file.entries
        others = {k: x for k, x in entries.items() if k not in self._confirmed}
        return others | {k: entries[k] for k in self._confirmed if k in entries}

    def write(self, changes: Changes) -> None:
        """Puts the changes on disk."""
        self.file.write(changes)
        self.confirm(changes)

    def confirm(self, changes: Changes) -> None:
        """Notes that the user means these entries."""
        # Relative paths hold when the folder is moved or copied.
        folder = f"{self._journal.parent}/"
        rows = [[path.removeprefix(folder), *entry] for path, entry in changes.items()]
        with self._journal.open("a") as journal:
            journal.write(f"\n{json.dumps(rows)}")
        self._note(changes)
        self.overwritten = {
            path: x for path, x in self.overwritten.items() if path not in changes
        }

    def _note(self, changes: Changes) -> None:
        for path, entry in changes.items():
            self._confirmed[path] = entry
            if not entry.label:
                del self._confirmed[path]

    def _refresh(self) -> bool:
        if not self.file.refresh():
            return False
        self._confirmed, folder = {}, self._journal.parent
        text = self._journal.read_text() if self._journal.exists() else ""
        for line in text.split("\n"):
            with contextlib.suppress(ValueError):  # A kill may have cut a line short.
                self._note({str(folder / x): Entry(*y) for x, *y in json.loads(line)})
        self.overwritten = {
            path: entry
            for path, entry in self._confirmed.items()
            if entry.label != self.entry(path).label and Path(path).exists()
        }
        return True
