"""The streaming feed: tf.data makes this host's shard of each batch, by index."""

import functools
import math
from collections.abc import Generator
from typing import Any

import jax
import numpy as np

from fullmatch_jax.data import tensorflow
from fullmatch_jax.data.dataset import EncodedImages
from fullmatch_jax.data.images import Shape, load_image
from fullmatch_jax.data.sampling import Pool, Sampler
from fullmatch_jax.errors import InputError

# Each task decodes about this much: enough to hide its overhead, and little enough
# that a task for each core takes little memory.
_TASK_BYTES = 2**22


def stream(
    images: np.ndarray | EncodedImages,
    shape: Shape,
    sampler: Sampler,
    pool: Pool,
    steps: range,
    *,
    augment: bool,
    num_threads: int,
    host: int = 0,
    num_hosts: int = 1,
) -> Generator[Any, None, None]:
    """Yields NumPy arrays for each of `steps`. Close it to stop its threads.

    Args:
        images: The training images.
        shape: What they are squashed to before the crop.
        sampler: Chooses and augments.
        pool: The labels and the seed.
        steps: No earlier step is read, so a resume costs nothing.
        augment: Whether to yield a `Batch`, or the draws and images from which
            `sampler.augment` makes one.
        num_threads: How many tasks run at once.
        host: Which shard of each batch to make.
        num_hosts: Into how many shards it is split.
    """
    tf = tensorflow.import_tensorflow("The streaming feed")
    tasks_per_host = _tasks_per_host(sampler, shape, num_hosts)
    pool = jax.device_put(pool, jax.local_devices(backend="cpu")[0])
    draw = jax.jit(
        functools.partial(sampler.draw, num_shards=num_hosts * tasks_per_host)
    )
    make_views = jax.jit(sampler.augment)

    def make_part(number: int) -> Any:
        step, task = divmod(int(number), tasks_per_host)
        draws = jax.device_get(draw(pool, step, host * tasks_per_host + task))
        pixels = tuple(np.empty((len(d.indices), *shape), np.uint8) for d in draws)
        for rows, chosen in zip(pixels, draws, strict=True):
            for row, index in enumerate(chosen.indices):
                rows[row] = load_image(images, index, shape)
        return make_views(pool.seed, draws, pixels) if augment else (draws, pixels)

    # Making one part here compiles the functions once, and not once in each thread.
    example, structure = jax.tree.flatten(make_part(steps.start * tasks_per_host))

    def run_task(number: int) -> list[Any]:
        # An error travels as data, so that it is raised at its step and in its words.
        try:
            return [b"", *map(np.asarray, jax.tree.leaves(make_part(number)))]
        except (InputError, OSError) as error:
            return [str(error).encode(errors="replace"), *map(np.zeros_like, example)]

    dtypes = [tf.string, *(tf.as_dtype(leaf.dtype) for leaf in example)]
    options = tf.data.Options()
    options.autotune.enabled = False  # It would grow buffers into half of the memory.
    options.threading.private_threadpool_size = num_threads
    dataset = (
        tf.data.Dataset.range(steps.start * tasks_per_host, steps.stop * tasks_per_host)
        .map(lambda n: tuple(tf.numpy_function(run_task, [n], dtypes)), num_threads)
        .batch(tasks_per_host)
        .prefetch(2)
        .with_options(options)
    )
    for errors, *leaves in dataset.as_numpy_iterator():
        for message in filter(None, errors):
            raise InputError(message.decode())
        joined = [x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for x in leaves]
        yield jax.tree.unflatten(structure, joined)


def _tasks_per_host(sampler: Sampler, shape: Shape, num_hosts: int) -> int:
    """Splits a host's shard into equal tasks, as large as `_TASK_BYTES` allows."""
    limit = math.gcd(sampler.num_labeled, sampler.num_unlabeled) // num_hosts
    size = (sampler.num_labeled + sampler.num_unlabeled) * math.prod(shape) / num_hosts
    fitting = (n for n in range(1, limit) if limit % n == 0 and size / n <= _TASK_BYTES)
    return next(fitting, limit)
