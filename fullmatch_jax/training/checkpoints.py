"""Saves and restores the training state. Nothing else knows about Orbax."""

import contextlib
import textwrap
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from fullmatch_jax.errors import InputError


class Checkpoints:
    """A folder of checkpoints, each of which appears whole or not at all.

    Args:
        directory: An absolute path.
        keep: How many of the latest to keep. None opens the folder for reading only,
            which is safe while a run writes to it.
    """

    def __init__(self, directory: epath.Path, keep: int | None = None) -> None:
        self._directory = directory
        policies = ocp.training.preservation_policies
        self._checkpointer = ocp.training.Checkpointer(
            directory,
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
        self._checkpointer.close()

    @property
    def latest_step(self) -> int | None:
        """The step of the newest checkpoint, or None if there is none."""
        latest = self._checkpointer.latest
        return None if latest is None else latest.step

    def save(self, step: int, state: Any) -> None:
        """Copies `state` off the devices, and writes it in the background."""
        self._checkpointer.save_async(step, state, force=True)

    def wait(self) -> None:
        """Returns once the last save is on disk."""
        self._checkpointer.wait()

    def restore(self, target: Any) -> Any:
        """Loads the newest checkpoint into the shapes and shardings of `target`."""
        with self._explaining_damage():
            return self._checkpointer.load(self.latest_step, target)

    def restore_variables(self) -> dict[str, Any]:
        """Loads the newest checkpoint's averaged model alone, as NumPy arrays."""
        with self._explaining_damage():
            stored = ocp.metadata(self._directory / str(self.latest_step)).metadata
            target = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), stored)
            state = self._checkpointer.load(self.latest_step, target)
        return {"params": state["averaged_params"], "batch_stats": state["batch_stats"]}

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
