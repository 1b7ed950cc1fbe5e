"""What every source of data is turned into."""

import hashlib
from typing import NamedTuple, Protocol

import numpy as np

from fullmatch_jax.data.decoding import TOP_8_BITS, PixelRecipe

UNLABELED = -1


class EncodedImages(Protocol):
    """Image files that can be read in any order, from any thread."""

    def read(self, index: int) -> bytes:
        """Returns one file's content."""

    def name(self, index: int) -> str:
        """Says where one file is, for a message."""


class Split(NamedTuple):
    """The training, validation or test part of a dataset."""

    images: np.ndarray | EncodedImages  # An array is uint8 [count, height, width, 1|3].
    labels: np.ndarray  # int32 [count]; a class's index, or UNLABELED.
    fingerprint: str  # Changes with the content, and not with where it lies.


class Reading(NamedTuple):
    """How a run reads files. It is stored, so that no later default changes the run."""

    pixels: PixelRecipe = TOP_8_BITS
    # A `folder:`'s files that a held-out split has too, by their paths below it.
    copies: tuple[str, ...] = ()
    # Whether a `folder:` knows only the splits train, val and test, and fewer endings.
    exact_names: bool = False
    # Whether a pretrained backbone's `do_normalize: false` is ignored.
    always_normalize: bool = False


class Dataset(NamedTuple):
    """Training images, and the labeled splits on which a model is scored."""

    class_names: tuple[str, ...]
    num_channels: int
    train: Split
    held_out: dict[str, Split]  # "test", and "val" if there is one.
    reading: Reading = Reading()
    notes: tuple[str, ...] = ()  # What the reader found and left out, for the user.

    def fingerprints(self) -> dict[str, str]:
        """Returns a hash of each split."""
        splits = {"train": self.train, **self.held_out}
        return {f"{name} split": split.fingerprint for name, split in splits.items()}


def fingerprint(*arrays: np.ndarray) -> str:
    """Hashes the shapes and bytes of arrays."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
