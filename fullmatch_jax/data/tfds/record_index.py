"""An index of a TFDS split: each record's place and label, found once and stored."""

import contextlib
import dataclasses
import hashlib
import io
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tqdm
from etils import epath
from tensorflow_datasets.proto import tf_example_pb2

from fullmatch_jax import files
from fullmatch_jax.data.tfds import records
from fullmatch_jax.runtime import hardware

# `rank` sorts a split by its images' names, and `checksum` is that of the image file.
_ROW = np.dtype(
    [("place", "i8", 3), ("label", "i4"), ("rank", "i4"), ("checksum", "u4")]
)


@dataclasses.dataclass(frozen=True)
class RecordImages:
    """Encoded images, one to a `tf.train.Example`."""

    shards: records.Shards
    places: np.ndarray  # [images, 3]
    key: str

    def read(self, index: int) -> bytes:
        example = parse(self.shards.read(self.places[index].tolist()))
        return example[self.key].bytes_list.value[0]

    def name(self, index: int) -> str:
        return self.shards.name(self.places[index].tolist())


def parse(record: bytes) -> Any:
    """Returns a record's features by name."""
    return tf_example_pb2.Example.FromString(record).features.feature


def load_index(
    shards: records.Shards,
    lengths: dict[int, int],
    keys: tuple[str, str],
) -> np.ndarray:
    """Returns a row for each record of one split, in the files' order.

    The index is kept beside the files, for all hosts and users to share, or in the
    user's cache if that folder is read-only.

    Args:
        shards: A dataset's files.
        lengths: The numbers of the split's files, with how many records each holds.
        keys: The names of the image and the label.
    """
    paths = [shards.paths[shard] for shard in lengths]
    folder = epath.Path(paths[0]).parent
    listing = {entry.path: entry for entry in files.list_folder(folder)}
    if missing := [path for path in paths if path not in listing]:
        raise records.damaged(f"{missing[0]} is missing")
    # Without their folder, which each host may see under another path.
    versions = [(e.name, e.size, e.modified) for e in map(listing.__getitem__, paths)]
    digest = hashlib.sha256(repr((versions, lengths, keys, _ROW)).encode()).hexdigest()
    homes = (folder, epath.Path(files.cache_folder()))
    copies = [home / "fullmatch-index" / f"{digest[:32]}.npy" for home in homes]

    for copy in copies:
        with contextlib.suppress(OSError, ValueError, EOFError):
            return np.load(io.BytesIO(files.read(str(copy))))
    index = _build_index(shards, lengths, keys)
    for copy in copies:
        with contextlib.suppress(Exception):  # Each file system has its own refusal.
            copy.parent.mkdir(parents=True, exist_ok=True)
            files.write_array(copy, index)
            break
    return index


def _build_index(
    shards: records.Shards, lengths: dict[int, int], keys: tuple[str, str]
) -> np.ndarray:
    def index_shard(shard: int) -> tuple[np.ndarray, np.ndarray]:
        rows, names = [], []
        for place, record in shards.scan(shard):
            example = parse(record)
            image, label = example[keys[0]].bytes_list, example[keys[1]].int64_list
            rows.append((place, label.value[0], 0, zlib.crc32(image.value[0])))
            name = example["file_name" if "file_name" in example else "id"]
            names.append(b"".join(name.bytes_list.value))
        if len(rows) != lengths[shard]:
            raise records.damaged(
                f"{shards.paths[shard]} has {len(rows)} of {lengths[shard]} records"
            )
        return np.array(rows, _ROW), np.array(names, bytes)

    with ThreadPoolExecutor(min(hardware.num_cores(), 16)) as pool:
        scanned = pool.map(index_shard, lengths)
        parts = list(tqdm.tqdm(scanned, "Indexing", len(lengths), delay=2, unit="file"))
    index, names = map(np.concatenate, zip(*parts, strict=True))
    index["rank"][names.argsort(kind="stable")] = np.arange(len(index))
    return index
