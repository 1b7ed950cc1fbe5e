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
        self.overwritten = {
            path: x for path, x in self.overwritten.items() if path not in changes
        }

    def _refresh(self) -> bool:
        if not self.file.refresh():
            return False
        confirmed = {}
        for line in (
            self._journal.read_text().split("\n") if self._journal.exists() else ()
        ):
            with contextlib.suppress(ValueError):  # A kill may have cut a line short.
                for path, *entry in json.loads(line):
                    confirmed[str(self._journal.parent / path)] = Entry(*entry)
        self.overwritten = {
            path: entry
            for path, entry in confirmed.items()
            if entry.label
            and entry.label != self.entry(path).label
            and Path(path).exists()
        }
        return True
