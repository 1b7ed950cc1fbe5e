"""Chooses the training images whose labels a run may use."""

import re
from collections.abc import Sequence

import numpy as np
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.errors import InputError

# TorchSSL's and USB's files, which pick equally many images from each class.
_BALANCED_FILE = re.compile(r"sampled_label_idx|lb_labels\d+_1_")


def choose_labeled(
    labels: np.ndarray, class_names: Sequence[str], num_labels: int | None, seed: int
) -> np.ndarray:
    """Draws the subset that TorchSSL and USB draw for `seed`, in their order.

    Args:
        labels: `[count]` classes, or UNLABELED.
        class_names: For messages.
        num_labels: How many to keep, equally many per class. None keeps them all.
        seed: Seeds NumPy's legacy generator, whose stream NumPy never changes.

    Returns:
        `[num_labels]` indices into `labels`.
    """
    if num_labels is None:
        return np.flatnonzero(labels != UNLABELED)
    per_class = _per_class(num_labels, len(class_names))
    order = np.argsort(labels, kind="stable")
    starts = np.searchsorted(labels[order], np.arange(len(class_names)))
    generator = np.random.RandomState(seed)
    chosen = []
    for name, members in zip(class_names, np.split(order, starts)[1:], strict=True):
        if len(members) < per_class:
            raise InputError(
                f"num_labels={num_labels} needs {per_class} labeled images per class, "
                f"but class {name!r} has {len(members)}. Lower it, or set it to none "
                "to use every label."
            )
        chosen.append(generator.permutation(members)[:per_class])
    return np.concatenate(chosen)


def load_labeled(
    path: epath.Path,
    labels: np.ndarray,
    class_names: Sequence[str],
    num_labels: int | None,
) -> np.ndarray:
    """Reads an index file, and checks that it belongs to `labels`."""
    indices = files.read_array(path)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
        raise InputError(f"{path} must hold a list of whole numbers.")
    if indices.min() < 0 or indices.max() >= len(labels):
        raise InputError(f"{path} points outside the {len(labels)} training images.")
    if len(np.unique(indices)) < len(indices):
        raise InputError(f"{path} lists an image twice.")
    if np.any(labels[indices] == UNLABELED):
        raise InputError(f"{path} lists an image that has no label.")
    if num_labels not in (None, len(indices)):
        raise InputError(
            f"{path} lists {len(indices)} images, but num_labels is {num_labels}."
        )
    counts = np.bincount(labels[indices], minlength=len(class_names))
    is_uneven = counts.min() != counts.max()
    if not counts.min() or (is_uneven and _BALANCED_FILE.match(path.name)):
        fewest, most = (class_names[int(i)] for i in (counts.argmin(), counts.argmax()))
        raise InputError(
            f"{path} does not fit this data: it picks {counts.min()} images of class "
            f"{fewest!r} and {counts.max()} of class {most!r}. It was probably made "
            "for another order."
        )
    return indices.astype(np.int64)


def _per_class(num_labels: int, num_classes: int) -> int:
    if num_labels % num_classes:
        raise InputError(
            f"num_labels={num_labels} is not a multiple of the {num_classes} classes."
        )
    return num_labels // num_classes
