"""Saves and restores the training state. Nothing else knows about Orbax."""

import contextlib
import textwrap
import time
import zlib
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from fullmatch_jax import files
from fullmatch_jax.errors import InputError
from fullmatch_jax.runs import layout
from fullmatch_jax.runtime import hosts


class Checkpoints:
    """A run's checkpoints, each of which appears whole or not at all.

    Args:
        folder: The run folder, as an absolute path.
        keep: How many of the latest to keep. None opens the folder for reading only,
            which is safe while a run writes to it.
    """

    def __init__(self, folder: epath.Path, keep: int | None = None) -> None:
        self._directory = folder / layout.CHECKPOINTS
        policies = ocp.training.preservation_policies
        self._checkpointer = ocp.training.Checkpointer(
            self._directory,
            preservation_policy=policies.LatestN(keep) if keep else None,
            cleanup_tmp_directories=keep is not None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Waits for a save in progress."""
        with self._explaining_failed_save():
            self._checkpointer.close()

    @property
    def latest_step(self) -> int | None:
        """The step of the newest checkpoint, or None if there is none."""
        latest = self._checkpointer.latest
        return None if latest is None else latest.step

    @property
    def steps(self) -> list[int]:
        """Those of all the checkpoints."""
        return [checkpoint.step for checkpoint in self._checkpointer.checkpoints]

    def set_latest_aside(self) -> epath.Path:
        """Moves the newest checkpoint out of the way. All hosts must call this."""
        folder = self._directory.parent / layout.DAMAGED_CHECKPOINTS
        place = folder / f"{self.latest_step}-{int(time.time())}"
        hosts.gather(None)  # No host may still be reading it.
        with hosts.together():
            if hosts.is_first():
                files.move(self._directory / str(self.latest_step), place)
        self._checkpointer.reload()
        return place

    def save(self, step: int, state: Any) -> None:
        """Copies `state` off the devices, and writes it in the background."""
        metadata: Any = {"checksum": _checksum(state)}
        with self._explaining_failed_save():
            self._checkpointer.save_async(
                step, state, force=True, custom_metadata=metadata
            )

    def wait(self) -> None:
        """Returns once the last save is on disk."""
        with self._explaining_failed_save():
            self._checkpointer.wait()

    def restore(self, target: Any) -> Any:
        """Loads the newest checkpoint into the shapes and shardings of `target`."""
        with self._explaining_damage():
            return self._load(target)

    def restore_variables(self, method_state: Any = None) -> dict[str, Any]:
        """Loads the newest checkpoint's EMA model, as NumPy arrays.

        With a tree of the shapes of its `method_state`, the model has that state too.
        """
        with self._explaining_damage():
            stored: Any = ocp.metadata(self._directory / str(self.latest_step)).metadata
            if method_state is not None:
                stored = dict(stored) | {"method_state": method_state}
            state = self._load(
                jax.tree.map(lambda x: np.empty(x.shape, x.dtype), stored)
            )
        variables = {
            "params": state["averaged_params"],
            "batch_stats": state["batch_stats"],
        }
        if method_state is not None:
            variables["method"] = {"state": state["method_state"]}
        return variables

    def _load(self, target: Any) -> Any:
        state = self._checkpointer.load(self.latest_step, target)
        path = self._directory / str(self.latest_step)
        saved: Any = ocp.metadata(path).custom_metadata
        # The checkpoints of earlier releases have no checksum.
        if saved and saved["checksum"] != _checksum(state):
            raise ValueError("its checksum is wrong")
        return state

    @contextlib.contextmanager
    def _explaining_failed_save(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # As which TensorStore reports a full disk.
            raise OSError(
                f"Cannot save a checkpoint in {self._directory} ({error}). The earlier "
                "ones are kept, and the same command resumes."
            ) from error

    @contextlib.contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise  # A device's fault or a host's, and not the file's.
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            cause = textwrap.shorten(str(error.__cause__ or error), 300)
            raise InputError(
                f"Cannot read the checkpoint {self._directory / str(self.latest_step)} "
                f"({cause}). If it is damaged, move it out of that folder to fall back "
                "on the one before."
            ) from error


def read_latest(
    folder: epath.Path, method_state: Any = None
) -> tuple[int, dict[str, Any]]:
    """Returns the step and `restore_variables` of a run's newest checkpoint.

    A head that `fit` solved for counts as one of step 0.
    """
    if (folder / layout.HEAD).exists():
        head = files.read_arrays(folder / layout.HEAD)
        return 0, {"params": {"head": head}, "batch_stats": {}}
    # Orbax would create the folder of checkpoints if there were none.
    if not layout.has_checkpoint(folder):
        raise InputError(f"{folder} has no checkpoint.")
    with Checkpoints(folder) as saved:
        return saved.latest_step or 0, saved.restore_variables(method_state)


def _checksum(state: Any) -> int:
    """Sums the leaves' CRCs, since their order depends on how the state is loaded."""
    leaves = jax.device_get(jax.tree.leaves(state))
    return sum(zlib.crc32(np.asarray(leaf).tobytes()) for leaf in leaves)
