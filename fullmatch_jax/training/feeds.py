"""Joins the step to a feed: data resident on the devices, or streamed from the host."""

import collections
import contextlib
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from fullmatch_jax import hardware
from fullmatch_jax.config import Config
from fullmatch_jax.data import streaming, tensorflow
from fullmatch_jax.data.dataset import Dataset
from fullmatch_jax.data.images import Shape, load_images
from fullmatch_jax.data.resident import resident_batch
from fullmatch_jax.data.sampling import Pool, Sampler
from fullmatch_jax.errors import InputError
from fullmatch_jax.gpu import runtime as gpu
from fullmatch_jax.training import devices, dispatch, experiment
from fullmatch_jax.training.step import Learner, TrainState

# Enough for STL-10, the largest of the paper's small datasets.
RESIDENT_BYTES = 3 * 2**30

# Compiles the step for a state and the labeled images' indices, and supplies it from
# that state's step onward.
Feed = Callable[
    [TrainState, np.ndarray], contextlib.AbstractContextManager[dispatch.Advance]
]


def is_resident(config: Config, dataset: Dataset) -> bool:
    """Says whether the images are decoded once and kept, or streamed."""
    if config.feed != "auto" or config.freeze_backbone:
        return config.feed == "resident" or config.freeze_backbone
    # A TPU is slow at RandAugment's scatters and gathers, so its host makes the views.
    if jax.default_backend() == "tpu" and importlib.util.find_spec("tensorflow"):
        return False
    count = sum(len(s.labels) for s in (dataset.train, *dataset.held_out.values()))
    shape = experiment.source_shape(config, dataset.num_channels)
    return count * math.prod(shape) <= RESIDENT_BYTES


def create_feed(config: Config, dataset: Dataset, learner: Learner, mesh: Mesh) -> Feed:
    """Builds the config's feed. A resident one decodes all of its images now."""
    train = dataset.train
    shape = experiment.source_shape(config, dataset.num_channels)
    if config.freeze_backbone:
        shape = np.shape(train.images)[1:]  # type: ignore[arg-type]
    sampler = experiment.create_sampler(config, learner.method.views)

    def pool(labeled_indices: np.ndarray) -> Pool:
        indices = labeled_indices.astype(np.int32)
        return Pool(np.int32(config.seed), train.labels, indices)

    if is_resident(config, dataset):
        pixels = load_images(
            train.images, range(len(train.labels)), shape, config.reader_threads
        )
        step = resident_step(learner, sampler, shape, mesh)
        # Inside a loop, XLA's CPU backend runs a convolution's gradient far slower.
        if devices.platform(mesh) == "cpu" and not config.freeze_backbone:
            run = dispatch.repeatedly(step, mesh)
        else:
            run = dispatch.in_one_dispatch(
                step, mesh, gpu.is_on(config.cuda_graph, mesh)
            )
        return _resident_feed(run, mesh, pool, pixels)

    tensorflow.import_tensorflow("The streaming feed")
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        raise InputError("The streaming feed needs cpu in JAX_PLATFORMS.") from error
    on_host = config.augment_on == "host" or (
        config.augment_on == "auto" and devices.platform(mesh) != "gpu"
    )
    step = learner.step if on_host else augmenting_step(learner, sampler, config, mesh)

    @contextlib.contextmanager
    def feed(state: TrainState, labeled: np.ndarray) -> Iterator[dispatch.Advance]:
        shares = streaming.stream(
            train.images,
            shape,
            sampler,
            pool(labeled),
            range(int(state.step), config.num_steps),
            augment=on_host,
            num_threads=config.reader_threads or hardware.num_cores(),
            host=jax.process_index(),
            num_hosts=jax.process_count(),
        )
        with contextlib.closing(shares):
            batches = _one_ahead(devices.shard(share, mesh) for share in shares)
            first = next(batches)
            compiled = dispatch.compile_step(step, mesh, state, first)
            yield dispatch.step_by_step(compiled, itertools.chain([first], batches))

    return feed


def resident_step(
    learner: Learner, sampler: Sampler, shape: Shape, mesh: Mesh
) -> dispatch.Step:
    """Returns the step that draws its own batch from `(pool, pixels)`."""

    def step(state: TrainState, data: tuple[Pool, Array]) -> dispatch.Outcome:
        batch = resident_batch(sampler, shape, mesh, *data, state.step)
        return learner.step(state, batch)

    return step


def augmenting_step(
    learner: Learner, sampler: Sampler, config: Config, mesh: Mesh
) -> dispatch.Step:
    """Returns the step that is given `(draws, images)`, and makes their views."""
    augment = devices.on_each_share(lambda x: sampler.augment(config.seed, *x), mesh)
    return lambda state, drawn: learner.step(state, augment(drawn))


def _resident_feed(
    run: Callable[[TrainState, Any], dispatch.Advance],
    mesh: Mesh,
    pool: Callable[[np.ndarray], Pool],
    pixels: np.ndarray,
) -> Feed:
    rows = devices.replicate(pixels.reshape(len(pixels), -1), mesh)

    def feed(state: TrainState, labeled: np.ndarray) -> Any:
        data = devices.replicate(pool(labeled), mesh), rows
        return contextlib.nullcontext(run(state, data))

    return feed


def _one_ahead(batches: Iterator[Any]) -> Iterator[Any]:
    """Starts each batch on its way to the devices a step before it is needed."""
    queue = collections.deque(itertools.islice(batches, 1))
    for batch in batches:
        queue.append(batch)
        yield queue.popleft()
    yield from queue
