"""The one rule for outputs: replace only what was written here and not changed since.

A hidden file beside each output holds its checksum.
"""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from fullmatch_jax import files
from fullmatch_jax.errors import InputError


def is_replaceable(path: Path) -> bool:
    """Says whether writing to `path` would lose nothing of the user's."""
    if not path.exists():
        return True
    if not (path.is_file() or path.is_dir()):  # A device, or a pipe.
        return False
    if not (any(path.iterdir()) if path.is_dir() else path.stat().st_size):
        return True
    mark = _mark(path)
    return mark.is_file() and checksum(path).encode() in mark.read_bytes().split()


def check(*paths: Path) -> None:
    """Refuses outputs that are not replaceable."""
    for path in paths:
        if not is_replaceable(path):
            raise InputError(
                f"{path} exists, and was made elsewhere or changed since. Choose "
                "another output, or delete it."
            )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields where to write a file or folder, which then takes the place of `path`."""
    check(path)
    with files.replacing(path) as partial:
        yield partial
        check(path)  # Again, since writing can take hours.
        # With both checksums, a kill at any point leaves an output that is known.
        checksums = [checksum(x) for x in (partial, path) if x.exists()]
        with files.replacing(_mark(path)) as mark:
            mark.write_text("\n".join(checksums) + "\n")
        # A file cannot take a folder's place in one step, nor a folder anything's.
        if path.is_dir():
            shutil.rmtree(path)
        elif partial.is_dir():
            path.unlink(missing_ok=True)


def write(path: Path, content: bytes) -> None:
    """Writes a file whole or not at all."""
    with writing(path) as partial:
        partial.write_bytes(content)


def _mark(path: Path) -> Path:
    return path.with_name(f".{path.name}.fullmatch")


def checksum(path: Path) -> str:
    """Returns a hash of a file, or of all that a folder holds."""
    if path.is_dir():
        listing = [(x.name, checksum(x)) for x in sorted(path.iterdir())]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
