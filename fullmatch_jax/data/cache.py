"""Bytes by key, in one file that all of a user's runs share and any may add to."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator, Mapping

from fullmatch_jax import files
from fullmatch_jax.errors import InputError


class Cache:
    """Decoded photos and their features. Any thread may use it."""

    def __init__(self) -> None:
        folder = files.cache_folder() / "photos"
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)  # The photos may be private.
        self._path, self._lock = folder / "cache.sqlite", threading.Lock()
        with self._alone():
            self._database = sqlite3.connect(
                self._path, timeout=600, check_same_thread=False
            )
            self._database.execute("PRAGMA page_size = 16384")
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)"
            )

    def get(self, key: str) -> bytes | None:
        """Returns the value, or None if there is none."""
        with self._alone():
            query = "SELECT value FROM entries WHERE key = ?"
            rows = self._database.execute(query, (key,)).fetchall()
        return rows[0][0] if rows else None

    def put(self, entries: Mapping[str, bytes]) -> None:
        """Stores all of the entries or none."""
        with self._alone(), self._database:
            query = "INSERT OR IGNORE INTO entries VALUES (?, ?)"
            self._database.executemany(query, entries.items())

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise InputError(
                f"Cannot use the cache {self._path}: {error}. It is safe to delete, "
                "and XDG_CACHE_HOME moves it."
            ) from error
