"""Logits for a dataset's images, from cached features where a run has them."""

from typing import Any

import numpy as np
import tqdm

from fullmatch_jax.data.images import load_images
from fullmatch_jax.training import batches, devices, features
from fullmatch_jax.training.network import Network

# Enough to judge a pool by, and few enough to stay quick on a CPU.
_MOST_ROWS = 10_000


def sample_rows(count: int) -> np.ndarray:
    """Returns all of `range(count)`, or of a large one a fixed random part."""
    return np.sort(np.random.RandomState(0).permutation(count)[:_MOST_ROWS])


class Scorer:
    """Runs a network's trained part, with whichever variables it is given."""

    def __init__(self, network: Network) -> None:
        self._network, self._mesh = network, devices.create_mesh()
        self._apply = batches.batched(
            network.trained_part(self._mesh).apply, self._mesh
        )
        frozen = network.config.freeze_backbone
        self.encoder = features.Encoder(network, self._mesh) if frozen else None

    def logits(self, variables: Any, images: features.Images, rows: Any) -> np.ndarray:
        """Returns `[len(rows), classes]`."""
        shape, parts = self._network.input_shape, []
        size = batches.batch_size(
            self._network, self._mesh, side=1 if self.encoder else None
        )
        variables = devices.replicate(variables, self._mesh)
        if self.encoder:
            return self._apply(variables, self.encoder.encode(images, rows), size=size)
        shown = tqdm.tqdm(rows, "Predicting", unit="image", delay=2, leave=False)
        for chunk in batches.chunks(shown, 4 * size):
            parts.append(
                self._apply(variables, load_images(images, chunk, shape), size=size)
            )
        return np.concatenate(parts)
