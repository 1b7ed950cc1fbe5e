"""Chooses the training images whose labels a run may use, and a long-tailed pool."""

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
    labels: np.ndarray,
    class_names: Sequence[str],
    num_labels: int | None,
    seed: int,
    imbalance: float = 1,
) -> np.ndarray:
    """Draws the subset that TorchSSL and USB draw for `seed`, in their order.

    Args:
        labels: `[count]` classes, or UNLABELED.
        class_names: For messages.
        num_labels: How many to keep. None keeps them all.
        seed: Seeds NumPy's legacy generator, whose stream NumPy never changes.
        imbalance: The first class's labels over the last's.

    Returns:
        `[num_labels]` indices into `labels`.
    """
    if num_labels is None:
        return np.flatnonzero(labels != UNLABELED)
    counts = _label_counts(num_labels, len(class_names), imbalance)
    shuffled = _shuffle_classes(labels, len(class_names), seed)
    for name, count, members in zip(class_names, counts, shuffled, strict=True):
        if len(members) < count:
            raise InputError(
                f"num_labels={num_labels} needs {count} labeled images of class "
                f"{name!r}, which has {len(members)}. Lower it, or set it to none to "
                "use every label."
            )
    return np.concatenate([x[:n] for x, n in zip(shuffled, counts, strict=True)])


def choose_pool(
    labels: np.ndarray,
    class_names: Sequence[str],
    labeled_indices: np.ndarray,
    seed: int,
    imbalance: float,
) -> np.ndarray:
    """Returns the indices of the largest pool that has an `imbalance`.

    It holds every labeled image, even in a class that is then larger than its share.
    """
    if np.any(labels == UNLABELED):
        raise InputError("unlabeled_imbalance needs the class of every training image.")
    shuffled = _shuffle_classes(labels, len(class_names), seed)
    shares = _long_tail(len(class_names), imbalance)
    largest = np.min([len(members) for members in shuffled] / shares)
    counts = np.rint(largest * shares).astype(int)
    counts -= np.bincount(labels[labeled_indices], minlength=len(class_names))
    others = [
        members[~np.isin(members, labeled_indices)][: max(count, 0)]
        for members, count in zip(shuffled, counts, strict=True)
    ]
    return np.sort(np.concatenate([labeled_indices, *others]))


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


def _shuffle_classes(
    labels: np.ndarray, num_classes: int, seed: int
) -> list[np.ndarray]:
    """Returns the indices of each class's images, in a random order."""
    order = np.argsort(labels, kind="stable")
    starts = np.searchsorted(labels[order], np.arange(num_classes))
    generator = np.random.RandomState(seed)
    return [generator.permutation(x) for x in np.split(order, starts)[1:]]


def _long_tail(num_classes: int, imbalance: float) -> np.ndarray:
    """Returns each class's share, on the geometric curve of Cui et al. (2019)."""
    sizes = np.geomspace(imbalance, 1, num_classes)
    return sizes / sizes.sum()


def _label_counts(num_labels: int, num_classes: int, imbalance: float) -> np.ndarray:
    if imbalance == 1 and num_labels % num_classes:
        raise InputError(
            f"num_labels={num_labels} is not a multiple of the {num_classes} classes."
        )
    exact = np.round(num_labels * _long_tail(num_classes, imbalance), 6)
    counts = exact.astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: num_labels - counts.sum()]] += 1
    if not counts.all():
        raise InputError(
            f"num_labels={num_labels} with imbalance={imbalance:g} leaves a class with "
            f"no label. {np.ceil(num_labels / exact.min()):.0f} would be enough."
        )
    return counts
