"""Joins the step to a feed: data resident on the devices, or streamed from the host."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from fullmatch_jax.config import Config
from fullmatch_jax.data import streaming, tensorflow
from fullmatch_jax.data.images import Shape
from fullmatch_jax.data.resident import resident_batch
from fullmatch_jax.data.sampling import Pool, Sampler, Views
from fullmatch_jax.errors import InputError
from fullmatch_jax.runtime import devices, hardware
from fullmatch_jax.runtime.gpu import runtime as gpu
from fullmatch_jax.training import dispatch
from fullmatch_jax.training.inputs import Inputs
from fullmatch_jax.training.step import Learner, TrainState

# Compiles the step for a state and the labeled images' indices, and supplies it with
# batches from that state's step onward.
Feed = Callable[
    [TrainState, np.ndarray], contextlib.AbstractContextManager[dispatch.Advance]
]


def create_feed(config: Config, inputs: Inputs, learner: Learner) -> Feed:
    """Builds the feed that suits the inputs."""
    sampler = create_sampler(config, learner.method.views, inputs.views)
    create = _streaming_feed if inputs.resident is None else _resident_feed
    return create(config, inputs, learner, sampler)


def create_sampler(config: Config, names: tuple[str, ...], views: Views) -> Sampler:
    """Builds the sampler for a method that needs the unlabeled views `names`."""
    num_unlabeled = config.batch_size * config.unlabeled_ratio if names else 0
    hides_labels = bool(config.num_labels or config.labeled_indices)
    return Sampler(config.batch_size, num_unlabeled, names, views, hides_labels)


def resident_step(
    learner: Learner, sampler: Sampler, shape: Shape, mesh: Mesh
) -> dispatch.Step:
    """Returns the step that draws its own batch from `(pool, examples)`."""

    def step(state: TrainState, data: tuple[Pool, Array]) -> dispatch.Outcome:
        batch = resident_batch(sampler, shape, mesh, *data, state.step)
        return learner.step(state, batch)

    return step


def augmenting_step(learner: Learner, sampler: Sampler, mesh: Mesh) -> dispatch.Step:
    """Returns the step that is given `(draws, images)`, and makes their views."""
    augment = devices.on_each_shard(lambda x: sampler.augment(learner.seed, *x), mesh)
    return lambda state, drawn: learner.step(state, augment(drawn))


def _resident_feed(
    config: Config, inputs: Inputs, learner: Learner, sampler: Sampler
) -> Feed:
    step = resident_step(learner, sampler, inputs.shape, inputs.mesh)
    if inputs.loops_on_device:
        cuda_graph = gpu.is_on(config.cuda_graph, inputs.mesh)
        start = dispatch.in_one_dispatch(step, inputs.mesh, cuda_graph)
    else:
        start = dispatch.repeatedly(step, inputs.mesh)

    def feed(state: TrainState, labeled: np.ndarray) -> Any:
        pool = devices.replicate(_pool(config, inputs, labeled), inputs.mesh)
        return contextlib.nullcontext(start(state, (pool, inputs.resident)))

    return feed


def _streaming_feed(
    config: Config, inputs: Inputs, learner: Learner, sampler: Sampler
) -> Feed:
    tensorflow.import_tensorflow("The streaming feed")
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        raise InputError("The streaming feed needs cpu in JAX_PLATFORMS.") from error
    mesh = inputs.mesh
    on_host = config.augment_on == "host" or (
        config.augment_on == "auto" and devices.platform(mesh) != "gpu"
    )
    step = learner.step if on_host else augmenting_step(learner, sampler, mesh)

    @contextlib.contextmanager
    def feed(state: TrainState, labeled: np.ndarray) -> Iterator[dispatch.Advance]:
        shards = streaming.stream(
            inputs.dataset.train.images,
            inputs.shape,
            sampler,
            _pool(config, inputs, labeled),
            range(int(state.step), config.num_steps),
            augment=on_host,
            num_threads=config.reader_threads or hardware.num_cores(),
            host=jax.process_index(),
            num_hosts=jax.process_count(),
        )
        with contextlib.closing(shards):
            batches = _prefetch(devices.shard(rows, mesh) for rows in shards)
            first = next(batches)
            compiled = dispatch.compile_step(step, mesh, state, first)
            yield dispatch.step_by_step(compiled, itertools.chain([first], batches))

    return feed


def _pool(config: Config, inputs: Inputs, labeled: np.ndarray) -> Pool:
    subsets = jax.tree.map(np.int32, (labeled, inputs.pool_indices))
    return Pool(np.int32(config.seed), inputs.dataset.train.labels, *subsets)


def _prefetch(batches: Iterator[Any]) -> Iterator[Any]:
    """Starts each batch on its way to the devices a step before it is needed."""
    queue = collections.deque(itertools.islice(batches, 1))
    for batch in batches:
        queue.append(batch)
        yield queue.popleft()
    yield from queue
