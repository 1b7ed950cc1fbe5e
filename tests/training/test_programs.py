"""What the compiler makes of the step, for devices that the tests do not have."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh

from benchmarks import parts
from fullmatch_jax.config import as_config, load_config
from fullmatch_jax.data.sampling import Pool
from fullmatch_jax.experiment import data as experiment
from fullmatch_jax.runtime import devices
from fullmatch_jax.training import dispatch, feeds
from tests import helpers


def trace(config, feed, mesh, num_classes, num_images):
    """Traces the step of one feed, without making any array."""
    learner, sampler = parts.create_learner(config, mesh, num_classes, num_images)
    shape = experiment.source_shape(config, 3)
    pool = Pool(
        0, np.zeros(num_images, np.int32), np.zeros(config.num_labels, np.int32)
    )

    def draw(pool):
        draws = sampler.draw(pool, 0)
        return draws, tuple(np.empty((len(d.indices), *shape), np.uint8) for d in draws)

    def placed(sharding, function, *arguments):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh)),
            jax.eval_shape(function, *arguments),
        )

    arguments = [placed(devices.replicated, learner.init, 0)]
    if feed == "resident":
        step = dispatch.looped(feeds.resident_step(learner, sampler, shape, mesh))
        pixels = np.empty((num_images, math.prod(shape)), np.uint8)
        arguments += [placed(devices.replicated, lambda *x: x, pool, pixels), 1]
    elif feed == "augmented in the step":
        step = feeds.augmenting_step(learner, sampler, mesh)
        arguments += [placed(devices.sharded, draw, pool)]
    else:
        step = learner.step
        arguments += [
            placed(devices.sharded, lambda p: sampler.augment(0, *draw(p)), pool)
        ]
    return jax.jit(step, out_shardings=devices.replicated(mesh)).trace(*arguments)


def moved_arrays(compiled):
    """Returns the type and size of what devices send each other, apart from sums."""
    pattern = r"= (.*?) (?:all-gather|all-to-all|collective-permute)(?:-start)?\("
    return {
        (kind, math.prod(map(int, filter(None, shape.split(",")))))
        for results in re.findall(pattern, compiled.as_text())
        for kind, shape in re.findall(r"(\w+)\[([\d,]*)\]", results)
    }


@pytest.mark.parametrize(
    ("platform", "feed"), [("tpu", "augmented"), ("cuda", "augmented in the step")]
)
def test_the_imagenet_step_lowers_for_64_accelerators(platform, feed, monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda mesh: platform)
    config = load_config("imagenet", method="fullflex")
    traced = trace(
        config, feed, AbstractMesh((64,), ("batch",), (AxisType.Auto,)), 1000, 1_281_167
    )
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "num_partitions = 64" in text and "256x56x56x256xbf16" in text
    assert "callback" not in text


@pytest.mark.parametrize(
    ("method", "feed"),
    [
        ("fullmatch", "resident"),
        ("fullflex", "resident"),
        ("fullmatch", "augmented"),
        ("fullflex", "augmented in the step"),
    ],
)
def test_no_images_or_activations_travel_between_devices(method, feed):
    config = as_config(helpers.TINY, method=method)
    traced = trace(config, feed, Mesh(jax.devices(), ("batch",)), 3, 60)
    compiled = traced.lower().compile()
    # FlexMatch's table needs an index and a label for each of 8 unlabeled images.
    assert moved_arrays(compiled) == ({("s32", 8)} if method == "fullflex" else set())
    # A gather can also be written as a sum. No sum is larger than a parameter.
    sums = re.findall(r"= (.*?) all-reduce(?:-start)?\(", compiled.as_text())
    shapes = set(re.findall(r"\w+\[([\d,]+)\]", " ".join(sums)))
    state = traced.in_avals[0][0]
    allowed = {math.prod(x.shape) for x in jax.tree.leaves(state.params)} | {1, 2}
    assert shapes and {math.prod(map(int, s.split(","))) for s in shapes} <= allowed
