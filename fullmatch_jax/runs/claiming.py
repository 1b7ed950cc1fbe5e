"""Takes a run folder for one run, on all of its hosts."""

import contextlib
import uuid
from collections.abc import Iterator

import filelock
import jax
import numpy as np
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.errors import InputError
from fullmatch_jax.runs import earlier, layout, records
from fullmatch_jax.runtime import hosts


@contextlib.contextmanager
def claim(
    folder: epath.Path,
    record: records.Record,
    labeled_indices: np.ndarray,
    labels: np.ndarray,
    replacing: bool = False,
) -> Iterator[None]:
    """Locks the folder, and records the experiment unless it holds another.

    With `replacing`, that other is set aside. All hosts must call this, and
    the first one writes.
    """
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_lock(folder))
        if replacing:
            earlier.set_aside(folder, record)
        else:
            records.check_settings(folder, record.config)
            records.check_data(folder, record)
        if jax.process_count() > 1:
            _check_visible_to_all(folder)
        with hosts.together():
            if hosts.is_first():
                # First, as it marks the folder as ours if the process is killed.
                records.write_record(folder, record)
                files.write_array(folder / layout.LABELED_INDICES, labeled_indices)
                files.write_array(folder / layout.LABELS, labels)
        yield


def _check_visible_to_all(folder: epath.Path) -> None:
    """Has every host look for a file that the first one has just written."""
    token = folder / hosts.gather(f".{uuid.uuid4().hex}")[0]
    with hosts.together():
        if hosts.is_first():
            token.write_bytes(b"")
    seen = hosts.gather(token.exists())
    if hosts.is_first():
        token.unlink()
    if not all(seen):
        raise InputError(
            f"Host {seen.index(False)} does not see the run folder of host 0. Give all "
            "hosts one --workdir, on a shared file system or in a bucket."
        )


@contextlib.contextmanager
def _lock(folder: epath.Path) -> Iterator[None]:
    """Holds a lock that the system releases when the process ends, however it ends."""
    if files.in_bucket(folder):
        yield
        return
    # A soft lock would outlive a killed run, and block its resume.
    lock = filelock.FileLock(folder / layout.LOCK, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{folder} is in use by another run.") from None
    except (OSError, NotImplementedError):
        pass  # Some cluster file systems offer no locks.
    try:
        yield
    finally:
        lock.release()
