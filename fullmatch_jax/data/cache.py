"""Bytes by key, in one file that all of a user's runs share and any may add to."""

import contextlib
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator, Mapping

from fullmatch_jax import files
from fullmatch_jax.errors import InputError

_MAX_BYTES = 20 * 10**9
_DAY_SECONDS = 24 * 3600
# The blobs have a table of their own, since a change to a row rewrites all of it.
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
DROP TABLE IF EXISTS entries;
CREATE TABLE IF NOT EXISTS blobs (key TEXT PRIMARY KEY, checksum INTEGER, value BLOB);
CREATE TABLE IF NOT EXISTS uses (key TEXT PRIMARY KEY, size INTEGER, day INTEGER);
"""


class Cache:
    """Decoded photos and their features. Any thread may use it."""

    def __init__(self) -> None:
        folder = files.cache_folder() / "photos"
        self._path, self._lock = folder / "cache.sqlite", threading.Lock()
        self._used: set[str] = set()
        with self._alone():
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)  # The photos may be private.
            self._database = sqlite3.connect(
                self._path, timeout=600, check_same_thread=False
            )
            self._database.executescript(_SCHEMA)

    def get(self, key: str) -> bytes | None:
        """Returns the value, or None if there is none or it is damaged."""
        with self._alone():
            query = "SELECT checksum, value FROM blobs WHERE key = ?"
            rows = self._database.execute(query, (key,)).fetchall()
            self._used.add(key)
        return next((x for checksum, x in rows if zlib.crc32(x) == checksum), None)

    def put(self, entries: Mapping[str, bytes]) -> None:
        """Stores all of the entries or none."""
        with self._alone(), self._database:
            self._database.executemany(
                "REPLACE INTO blobs VALUES (?, ?, ?)",
                [(key, zlib.crc32(x), x) for key, x in entries.items()],
            )
            self._database.executemany(
                "REPLACE INTO uses VALUES (?, ?, ?)",
                [(key, len(x), _today()) for key, x in entries.items()],
            )

    def keep(self, key: str) -> None:
        """Counts an entry as used, without reading it."""
        with self._lock:
            self._used.add(key)

    def close(self) -> None:
        """Drops the least recently used entries that are over the limit."""
        with self._alone(), contextlib.closing(self._database), self._database:
            self._database.executemany(
                "UPDATE uses SET day = :day WHERE key = :key AND day < :day",
                [{"day": _today(), "key": key} for key in self._used],
            )
            if self._path.stat().st_size <= _MAX_BYTES:
                return
            # What was used since yesterday stays, as a run may still be reading it.
            query = """
                SELECT key FROM (
                    SELECT *, SUM(size) OVER (ORDER BY day DESC, key) AS total FROM uses
                ) WHERE total > ? AND day < ?
            """
            old = self._database.execute(query, (_MAX_BYTES, _today() - 1)).fetchall()
            for table in ("blobs", "uses"):
                self._database.executemany(f"DELETE FROM {table} WHERE key = ?", old)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"Cannot use the cache {self._path}: {error}. It is safe to delete, "
                "and XDG_CACHE_HOME moves it."
            ) from error


def _today() -> int:
    return int(time.time() // _DAY_SECONDS)
