"""The changes that a user can make to the labels, each of which can be undone."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fullmatch_jax.data.photos.label_file import Entry, clean_name
from fullmatch_jax.data.photos.label_table import spelling_key
from fullmatch_jax.errors import InputError
from fullmatch_jax.labeling.advice import VALIDATION
from fullmatch_jax.labeling.catalog import Catalog
from fullmatch_jax.labeling.ledger import Changes, Ledger


class _Step(NamedTuple):
    before: Changes
    after: Changes
    skipped: Sequence[str] = ()
    classes: Sequence[str] | None = None  # As they were, if the step changed them.


class Editor:
    """Each change returns a name for `undo`. Use it from one thread at a time.

    Attributes:
        ledger: The labels.
        classes: In the order of their keys. Some may have no label yet.
        skipped: The ids of the images that the user passed over.
        version: Grows with each change, from here or from elsewhere.
    """

    def __init__(self, path: Path, classes: Sequence[str]) -> None:
        self.ledger = Ledger(path)
        self.classes: list[str] = []
        self.skipped: set[str] = set()
        self.version = 0
        self._steps: dict[str, _Step] = {}
        self.ledger.refresh()
        self._add_stored_classes()
        # The given ones come first, in the file's spelling.
        self.classes = list(dict.fromkeys([*map(self._spell, classes), *self.classes]))

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self.ledger.file.entries

    def refresh(self) -> None:
        """Takes in any edit of the file from elsewhere."""
        with self._editing():
            pass

    def label(
        self,
        catalog: Catalog,
        seen: Mapping[str, str | None],
        name: str,
        is_random: bool,
    ) -> str:
        """Gives images a class, unless one no longer has the label that the user saw.

        Args:
            catalog: Knows their paths.
            seen: That label by each image's id, or None for none.
            name: Of the class.
            is_random: Whether they were drawn at random, and so are to be held out.
        """
        with self._editing():
            name, changes = self._spell(name), {}
            # `fit` cannot score a class that it has not learned.
            is_learned = Entry(name) in self.entries.values()
            for image_id, label in seen.items():
                for path in catalog.paths(catalog.row(image_id), self.entries):
                    now = self.ledger.entry(path)
                    if now.label not in (None, label, name):
                        raise InputError(
                            f"{Path(path).name} was labeled {now.label!r} meanwhile, "
                            "and stays so. Nothing was changed."
                        )
                    is_held_out = is_random and is_learned and not now.label
                    split = now.split or (VALIDATION if is_held_out else None)
                    changes[path] = Entry(name, split)
            return self._write(changes, None if name in self.classes else self.classes)

    def skip(self, image_ids: Sequence[str]) -> str:
        self.skipped.update(image_ids)
        return self._remember(_Step({}, {}, image_ids))

    def add_class(self, name: str) -> None:
        self.classes = list(dict.fromkeys([*self.classes, self._spell(name)]))

    def rename(self, old: str, new: str) -> str:
        """Renames a class, or merges it into another that has the new name."""
        with self._editing():
            if old not in (before := self.classes):
                raise InputError(f"There is no longer a class {old!r}.")
            others = [x for x in before if x != old]
            new = self._spell(new, others)
            changes = {
                path: x._replace(label=new)
                for path, x in self.entries.items()
                if x.label == old
            }
            step = self._write(changes, before)
            self.classes = (
                others if new in others else [new if x == old else x for x in before]
            )
            return step

    def adopt(self, labels: Mapping[str, str]) -> str:
        """Stores labels by path, for those images that have none."""
        with self._editing():
            for name in dict.fromkeys(labels.values()):
                self.add_class(name)
            names = {x: self._spell(x) for x in set(labels.values())}
            entries = {
                os.path.realpath(path): Entry(names[x]) for path, x in labels.items()
            }
            return self._write(
                {k: x for k, x in entries.items() if not self.ledger.entry(k).label}
            )

    def restore(self) -> str:
        """Writes back what an edit of the file overwrote."""
        with self._editing():
            lost = self.ledger.overwritten.items()
            return self._write(
                {k: x._replace(label=self._spell(str(x.label))) for k, x in lost}
            )

    def accept_edit(self) -> None:
        """Lets that edit stand."""
        with self._editing():
            self.ledger.confirm(
                {x: self.ledger.entry(x) for x in self.ledger.overwritten}
            )

    def undo(self, name: str) -> None:
        with self._editing():
            step = self._steps.get(name)
            if not step or any(
                self.ledger.entry(k) != x for k, x in step.after.items()
            ):
                raise InputError(
                    "Those labels have changed since, so that is not undone."
                )
            if step.before:
                self.ledger.write(step.before)
            self.skipped.difference_update(step.skipped)
            if step.classes is not None:
                self.classes = list(step.classes)
            self._add_stored_classes()
            del self._steps[name]
            self.version += 1

    @contextlib.contextmanager
    def _editing(self) -> Iterator[None]:
        with self.ledger.editing() as was_edited:
            if was_edited:
                self._add_stored_classes()
                self.version += 1
            yield

    def _write(self, changes: Changes, classes: Sequence[str] | None = None) -> str:
        before = {path: self.ledger.entry(path) for path in changes}
        if changes:
            self.ledger.write(changes)
        self._add_stored_classes()
        return self._remember(_Step(before, changes, classes=classes))

    def _remember(self, step: _Step) -> str:
        self._steps[name := secrets.token_hex(8)] = step
        self.version += 1
        return name

    def _add_stored_classes(self) -> None:
        stored = dict.fromkeys(x.label for x in self.entries.values() if x.label)
        # One that has no label gives way to the file's spelling of it.
        spelled = {spelling_key(x): x for x in stored}
        kept = (
            x if x in stored else spelled.get(spelling_key(x), x) for x in self.classes
        )
        self.classes = list(dict.fromkeys(itertools.chain(kept, stored)))

    def _spell(self, name: str, classes: Sequence[str] | None = None) -> str:
        """Returns the class that a name means: `Cat` is `cat` if there is one."""
        classes = self.classes if classes is None else classes
        if name in classes:
            return name
        key = spelling_key(name := clean_name(name))
        return next((x for x in classes if spelling_key(x) == key), name)
