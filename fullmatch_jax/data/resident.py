"""The resident feed: the whole training set on every device, sampled in the step."""

import jax
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from fullmatch_jax.data.images import Shape
from fullmatch_jax.data.sampling import Pool, Sampler
from fullmatch_jax.methods.interface import Batch


def resident_batch(
    sampler: Sampler, shape: Shape, mesh: Mesh, pool: Pool, pixels: Array, step: Array
) -> Batch:
    """Makes a step's batch, each device its own shard.

    Args:
        sampler: Chooses and augments.
        shape: An image's height, width and channels.
        mesh: The devices, on one axis.
        pool: The labels and the seed.
        pixels: uint8 `[images, height * width * channels]`. Flat rows keep an
            accelerator from padding the three channels or laying images out across.
        step: An integer scalar.
    """
    (axis,) = mesh.axis_names

    def make_shard(pool: Pool, pixels: Array, step: Array) -> Batch:
        draws = sampler.draw(pool, step, lax.axis_index(axis), mesh.size)
        labeled, unlabeled = (pixels[d.indices].reshape(-1, *shape) for d in draws)
        return sampler.augment(pool.seed, draws, (labeled, unlabeled))

    return jax.shard_map(
        make_shard,
        mesh=mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(axis),
        check_vma=False,
    )(pool, pixels, step)
