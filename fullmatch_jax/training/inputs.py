"""The stage before training, which gives the step its inputs: pixels, or features."""

import importlib.util
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from fullmatch_jax.config import CUSTOM, Config
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.data.images import Shape, load_images
from fullmatch_jax.data.sampling import Views
from fullmatch_jax.errors import InputError
from fullmatch_jax.experiment.data import create_augmenter, source_shape
from fullmatch_jax.experiment.process import mesh_for
from fullmatch_jax.features.encoder import Encoder
from fullmatch_jax.features.views import CachedViews, make_views
from fullmatch_jax.runtime import devices
from fullmatch_jax.training.setup import Experiment

# Enough for STL-10, the largest of the paper's small datasets.
_MAX_RESIDENT_BYTES = 3 * 2**30


class Inputs(NamedTuple):
    """What the step draws its batches from.

    Attributes:
        mesh: The devices that train.
        dataset: Its images are in the form that the network's trained part reads.
        shape: Of a training example before it is augmented.
        views: Makes an example's weak and strong views.
        resident: All training examples on the devices, as `[count, prod(shape)]`, or
            None if they are streamed.
        loops_on_device: Whether one dispatch runs many steps.
        pool_indices: The examples that serve as unlabeled ones. None is all.
    """

    mesh: Mesh
    dataset: Dataset
    shape: Shape
    views: Views
    resident: Array | None
    loops_on_device: bool
    pool_indices: np.ndarray | None = None


def prepare_inputs(experiment: Experiment) -> Inputs:
    """Decodes or encodes the training images, unless they are to be streamed."""
    config, dataset = experiment.config, experiment.data.dataset
    mesh = mesh_for(config)
    if encoder := experiment.network.encoder(mesh):
        num_strong = config.cached_views if experiment.method.views else 0
        inputs = _features(encoder, dataset, num_strong, config.seed)
    else:
        inputs = _pixels(config, dataset, mesh)
    return inputs._replace(pool_indices=experiment.data.pool_indices)


def is_resident(config: Config, dataset: Dataset) -> bool:
    """Says whether the images are decoded once and kept, or streamed."""
    if config.feed != "auto":
        return config.feed == "resident"
    # A TPU is slow at RandAugment's scatters and gathers, so its host makes the views.
    if jax.default_backend() == "tpu" and importlib.util.find_spec("tensorflow"):
        return False
    count = sum(len(s.labels) for s in (dataset.train, *dataset.held_out.values()))
    shape = source_shape(config, dataset.num_channels)
    return count * math.prod(shape) <= _MAX_RESIDENT_BYTES


def _pixels(config: Config, dataset: Dataset, mesh: Mesh) -> Inputs:
    if config.batch_size % mesh.size:
        raise InputError(
            f"batch_size={config.batch_size} cannot be sharded evenly over {mesh.size} "
            f"devices. Use a multiple of {mesh.size}, or fewer devices."
        )
    shape, resident = source_shape(config, dataset.num_channels), None
    if is_resident(config, dataset):
        rows = range(len(dataset.train.labels))
        pixels = load_images(dataset.train.images, rows, shape, config.reader_threads)
        resident = devices.replicate(pixels.reshape(len(rows), -1), mesh)
    loops = devices.platform(mesh) != "cpu" or _loops_on_a_cpu(config)
    return Inputs(mesh, dataset, shape, create_augmenter(config), resident, loops)


def _loops_on_a_cpu(config: Config) -> bool:
    """A loop gets its memory from the system once, and not for each step."""
    # Inside one, the gradient of any convolution but this package's is far slower.
    has_others = config.model == CUSTOM
    # Collectives between CPU hosts are not known to be safe inside one.
    return not has_others and jax.process_count() == 1


def _features(encoder: Encoder, dataset: Dataset, num_strong: int, seed: int) -> Inputs:
    if jax.process_count() > 1:
        raise InputError("A frozen backbone runs on one host only.")
    train, rows = dataset.train, range(len(dataset.train.labels))
    features = encoder.encode(train.images, rows, range(1 + num_strong))
    views = make_views(features, len(dataset.class_names), seed)
    dataset = dataset._replace(
        train=train._replace(images=views),
        held_out=encoder.encode_splits(dataset.held_out),
    )
    mesh = devices.first_device(encoder.mesh)  # A head is too small to shard.
    resident = devices.replicate(views.reshape(len(views), -1), mesh)
    return Inputs(mesh, dataset, views.shape[1:], CachedViews(), resident, True)
