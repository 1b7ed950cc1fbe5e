"""Paths and files, on a local disk or in a bucket."""

import contextlib
import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
import numpy as np
import platformdirs
from etils import epath

from fullmatch_jax.errors import InputError

PathLike = str | os.PathLike[str]


class Entry(NamedTuple):
    """A file or folder in a listing."""

    path: str
    is_folder: bool
    size: int
    modified: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def in_bucket(path: PathLike) -> bool:
    """Says whether a path is a URL, such as gs://BUCKET/FOLDER."""
    return "://" in str(path)


def absolute_path(path: PathLike, start: PathLike = "") -> epath.Path:
    """Resolves a local or bucket path, which if relative begins at `start`."""
    if not in_bucket(path):
        # Unlike pathlib's, this leaves alone `./~`, and `~name` if it is no user's.
        expand = os.path.expanduser
        path = epath.Path(expand(start) or ".") / expand(path)
    if not in_bucket(path):
        return epath.Path(Path(path).resolve())
    if not str(path).startswith("gs://"):
        raise InputError(
            f"Cannot open {path}: a path must be local, or start with gs://"
        )
    try:
        fsspec.get_filesystem_class("gs")
    except ImportError as error:
        raise InputError(f"Cannot open {path}: {error}") from error
    # TensorStore and other hosts write there too, so a kept listing would go stale.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(path)


def local_path(path: PathLike) -> Path:
    """Resolves a path that must not be in a bucket."""
    if in_bucket(path):
        raise InputError(f"Cannot write to {path}: this output must be local.")
    return Path(absolute_path(path))


def cache_folder() -> Path:
    """Returns the user's folder for what the package can make again."""
    return platformdirs.user_cache_path("fullmatch-jax")


def list_folder(folder: PathLike) -> list[Entry]:
    """Lists a folder with its files' sizes, which epath would ask for one by one."""
    prefix = str(folder).rstrip("/")
    entries = []
    for info in _system(prefix).ls(prefix, detail=True):
        # A bucket may list the folder itself.
        if not prefix.endswith(name := info["name"].rstrip("/")):
            path = f"{prefix}/{name.rpartition('/')[2]}"
            # A listing describes a link, and not its target.
            if info.get("islink") and Path(path).exists():
                info = _system(path).info(os.path.realpath(path))
            is_folder = info["type"] == "directory"
            entries.append(Entry(path, is_folder, info["size"], str(info.get("mtime"))))
    return entries


def read(path: str, start: int | None = None, end: int | None = None) -> bytes:
    """Reads a file or a part of it. In a bucket, epath would read megabytes ahead."""
    return _system(path).cat_file(path, start=start, end=end)


def open_binary(path: str) -> IO[bytes]:
    """Opens a file to read."""
    return _system(path).open(path, "rb")


@contextlib.contextmanager
def on_disk(path: PathLike) -> Iterator[str]:
    """Yields a local file's path, or that of a temporary copy of one in a bucket."""
    if not in_bucket(path):
        yield str(path)
        return
    with tempfile.NamedTemporaryFile() as copy:
        _system(str(path)).get_file(str(path), copy.name)
        yield copy.name


def stamp(path: str) -> str:
    """Returns text that changes when a file is rewritten, replaced or renamed."""
    return _system(path).ukey(path)


def move(source: epath.Path, target: epath.Path) -> None:
    """Moves a folder. A bucket has no way to do that at once, so it copies first."""
    if in_bucket(source):
        _system(str(source)).copy(str(source), str(target), recursive=True)
        source.rmtree()
    else:
        target.parent.mkdir(exist_ok=True)
        source.rename(target)


def link_folder(
    source: epath.Path, target: epath.Path, names: Collection[str] | None = None
) -> None:
    """Makes a new folder with another's files, or its entries of those `names`.

    On a disk it appears whole or not at all, and as hard links that take no space.
    """
    entries = [x for x in source.iterdir() if names is None or x.name in names]
    if in_bucket(source) or in_bucket(target):
        target.mkdir(parents=True, exist_ok=True)
        # The largest file comes last, and so can mark a whole copy.
        for entry in sorted(entries, key=lambda x: x.is_file() and x.stat().length):
            if entry.is_dir():
                link_folder(entry, target / entry.name)
            else:
                (target / entry.name).write_bytes(entry.read_bytes())
        return
    with replacing(Path(target)) as partial:
        partial.mkdir()
        for entry in entries:
            if entry.is_dir():
                shutil.copytree(entry, partial / entry.name, copy_function=_link)
            else:
                _link(str(entry), str(partial / entry.name))


def remove(path: epath.Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if path.is_dir():
        path.rmtree()
    else:
        path.unlink(missing_ok=True)


def write_whole(path: epath.Path, content: bytes) -> None:
    """Writes a file whole or not at all."""
    if in_bucket(path):
        path.write_bytes(content)
    else:
        with replacing(Path(path)) as partial:
            partial.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a file or folder, which then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        yield (partial := Path(folder, path.name))
        partial.replace(path)


def read_json(path: epath.Path) -> dict[str, Any]:
    """Reads a JSON file. One that is not there is empty."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def write_json(path: epath.Path, value: Any) -> None:
    """Writes a JSON file whole or not at all."""
    write_whole(path, json.dumps(value, indent=2).encode() + b"\n")


def read_array(path: epath.Path) -> np.ndarray:
    """Reads a .npy file, and unpickles nothing."""
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as a .npy file: {error}") from error


def write_array(path: epath.Path, array: np.ndarray) -> None:
    """Writes a .npy file whole or not at all."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    write_whole(path, buffer.getvalue())


def read_arrays(path: epath.Path) -> dict[str, np.ndarray]:
    """Reads a .npz file, which has checksums, and unpickles nothing."""
    try:
        return dict(np.load(io.BytesIO(path.read_bytes()), allow_pickle=False))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} as a .npz file: {error}") from error


def write_arrays(path: epath.Path, arrays: dict[str, Any]) -> None:
    """Writes a .npz file whole or not at all."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_whole(path, buffer.getvalue())


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, target)


def _system(path: str) -> fsspec.AbstractFileSystem:
    return fsspec.filesystem("gs" if in_bucket(path) else "file")
