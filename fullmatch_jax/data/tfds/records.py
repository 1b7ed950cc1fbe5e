"""Reads single records of TFRecord and ArrayRecord files, in any order."""

import struct
from collections.abc import Iterator, Sequence
from typing import Protocol

import google_crc32c
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.errors import InputError

Place = tuple[int, int, int]  # A shard's number, and a start and an end within it.

# A TFRecord is the length of its content, a checksum of that, the content, and a
# checksum of that.
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


class Shards(Protocol):
    """The files of one split."""

    paths: Sequence[str]

    def scan(self, shard: int) -> Iterator[tuple[Place, bytes]]:
        """Yields each record of one file, with its place."""

    def read(self, place: Place) -> bytes:
        """Returns one record. Any thread may call this."""

    def name(self, place: Place) -> str:
        """Says where a record is, for a message."""


class TFRecordShards:
    """TFRecord files, whose places count bytes."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths

    def scan(self, shard: int) -> Iterator[tuple[Place, bytes]]:
        with epath.Path(self.paths[shard]).open("rb") as file:
            start = 0
            while header := file.read(_HEADER.size):
                self._check((shard, start, start), header)
                length, _ = _HEADER.unpack(header)
                rest = file.read(length + _FOOTER.size)
                place = (shard, start, start + len(header) + len(rest))
                yield place, self._check(place, rest)
                start = place[2]

    def read(self, place: Place) -> bytes:
        shard, start, end = place
        rest = files.read(self.paths[shard], start + _HEADER.size, end)
        return self._check(place, rest)

    def name(self, place: Place) -> str:
        return f"the record at byte {place[1]} of {self.paths[place[0]]}"

    def _check(self, place: Place, checksummed: bytes) -> bytes:
        """Returns what precedes a checksum, if it matches."""
        content = checksummed[: -_FOOTER.size]
        crc = google_crc32c.value(content)
        masked = (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
        if checksummed[-_FOOTER.size :] != _FOOTER.pack(masked):
            raise damaged(self.name(place))
        return content


class ArrayRecordShards:
    """ArrayRecord files, whose places count records."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths

    def scan(self, shard: int) -> Iterator[tuple[Place, bytes]]:
        for number, record in enumerate(self._read((shard, 0, -1))):
            yield (shard, number, number + 1), record

    def read(self, place: Place) -> bytes:
        return self._read(place)[0]

    def name(self, place: Place) -> str:
        shard, start, end = place
        return f"{'a record' if end < 0 else f'record {start}'} of {self.paths[shard]}"

    def _read(self, place: Place) -> list[bytes]:
        from array_record.python import array_record_module  # Not built for Windows.

        shard, start, end = place
        try:
            reader = array_record_module.ArrayRecordReader(
                self.paths[shard], "readahead_buffer_size:0,max_parallelism:0"
            )
            records = reader.read_all() if end < 0 else reader.read([start])
            reader.close()
        except RuntimeError as error:
            raise damaged(self.name(place)) from error
        return records


def damaged(what: str) -> InputError:
    """Returns the error for damaged data."""
    return InputError(
        f"Damaged data: {what}. Restore that file, or delete its folder so that the "
        "dataset is prepared again."
    )
