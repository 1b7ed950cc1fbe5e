import dataclasses
import types

import flax.linen as nn
import jax
import numpy as np
import pytest
import scipy.special
from jax.sharding import Mesh

from benchmarks import parts
from fullmatch_jax.config import as_config
from fullmatch_jax.data.dataset import Split
from fullmatch_jax.data.sampling import Pool
from fullmatch_jax.errors import InputError
from fullmatch_jax.evaluation import scores as evaluation
from fullmatch_jax.methods import objectives
from fullmatch_jax.models.layers import BatchNorm
from fullmatch_jax.runtime import devices
from fullmatch_jax.training import batch_stats, dispatch, feeds, step
from tests import helpers

IMAGES, LABELS = helpers.stripes(60)


def prepare(num_devices, **changes):
    """Returns a mesh, a step, its first state and its data."""
    config = as_config(helpers.TINY | changes)
    mesh = Mesh(jax.devices()[:num_devices], ("batch",))
    learner, sampler = parts.create_learner(config, mesh, 3, 60)
    state = jax.jit(learner.init)(0)
    data = Pool(1, LABELS, np.arange(12)), IMAGES.reshape(60, -1)
    state, data = jax.device_put((state, data), devices.replicated(mesh))
    return mesh, feeds.resident_step(learner, sampler, (8, 8, 3), mesh), state, data


def assert_close(actual, expected):
    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)

    jax.tree.map(check, actual, expected)


@pytest.mark.parametrize("weak_pass", ["separate", "joint"])
def test_a_loop_on_four_devices_agrees_with_single_steps_on_one(weak_pass):
    mesh, one_step, state, data = prepare(1, weak_pass=weak_pass)
    compiled = dispatch.compile_step(one_step, mesh, state, data)
    expected = dispatch.step_by_step(compiled, iter([data] * 9))(state, 9)
    assert state.step.is_deleted()
    assert (expected[0].method_state.table >= 0).any()

    mesh, one_step, state, data = prepare(4, weak_pass=weak_pass)
    assert_close(
        dispatch.in_one_dispatch(one_step, mesh)(state, data)(state, 9), expected
    )


def test_full_memory_gets_advice():
    advice = pytest.raises(InputError, match="rematerialize=true")
    with advice, devices.explaining_full_memory():
        jax.numpy.ones((2**24, 2**23)).block_until_ready()


def test_hidden_labels_never_reach_the_weights():
    mesh, one_step, state, (pool, pixels) = prepare(1)
    compiled = dispatch.compile_step(one_step, mesh, state, (pool, pixels))
    hidden = pool._replace(labels=pool.labels.at[12:].set(-1))
    states = [
        dispatch.step_by_step(compiled, iter([(p, pixels)] * 9))(prepare(1)[2], 9)[0]
        for p in (pool, hidden)
    ]
    jax.tree.map(np.testing.assert_array_equal, *states)


def test_averages_drop_their_initial_values_and_reach_the_recipes_decay():
    assert step.update_ema(100.0, 1.0, 0.999, np.int32(0)) == 1
    late = step.update_ema(0.0, 1.0, 0.999, np.int32(10_000))
    assert late == pytest.approx(0.001, rel=1e-3)

    mesh, one_step, state, data = prepare(1)
    compiled = dispatch.compile_step(one_step, mesh, state, data)
    spoiled = prepare(1)[2]
    spoiled = spoiled._replace(
        averaged_params=jax.tree.map(lambda x: x + 9, spoiled.averaged_params),
        batch_stats=jax.tree.map(lambda x: x + 9, spoiled.batch_stats),
    )
    assert_close(compiled(spoiled, data), compiled(state, data))


@dataclasses.dataclass(frozen=True)
class TopRow:
    """A model whose logits are an image's first pixels."""

    def apply(self, variables, images):
        return images[:, 0, :, 0] / 16


@pytest.mark.parametrize(("num_devices", "per_device"), [(1, 100), (4, 2)])
@pytest.mark.parametrize("keep", [True, False])
def test_evaluation_counts_every_image_once(num_devices, per_device, keep):
    images, labels = IMAGES[:23], np.arange(23) % 8
    mesh = Mesh(jax.devices()[:num_devices], ("batch",))
    splits = {
        "test": Split(images, labels, ""),
        "val": Split(images[:1], labels[:1], ""),
    }
    scores = evaluation.create_evaluator(
        TopRow(), splits, (8, 8, 3), mesh, per_device, keep
    )({})

    logits = TopRow().apply({}, images)
    hits = np.argsort(-logits, kind="stable") == labels[:, None]
    loss = -scipy.special.log_softmax(logits, axis=1)[np.arange(23), labels]
    assert scores["top1"] == pytest.approx(100 * hits[:, 0].mean())
    assert scores["top5"] == pytest.approx(100 * hits[:, :5].sum() / 23)
    assert scores["test_loss"] == pytest.approx(loss.mean(), rel=1e-5)
    assert scores["val_loss"] == pytest.approx(loss[0], rel=1e-5)


def test_measured_statistics_are_those_of_the_ema_weights():
    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            scale = self.param("scale", nn.initializers.ones, ())
            return BatchNorm(train, 1e-3, name="norm")(scale * x)

    mesh = Mesh(jax.devices(), ("batch",))
    variables = Scaled().init(jax.random.key(0), IMAGES, False)
    averaged = variables["params"] | {"scale": 0.01}
    state = step.TrainState(
        0, variables["params"], averaged, variables["batch_stats"], (), ()
    )
    measure = batch_stats.create_recomputation(
        Scaled(), IMAGES, np.arange(8), (8, 8, 3), 4, mesh, None
    )
    pixels = 0.01 * IMAGES[:8].reshape(-1, 3)
    expected = {"mean": pixels.mean(axis=0), "var": pixels.var(axis=0)}
    assert_close(measure(state).batch_stats["norm"], expected)


@pytest.mark.parametrize("run", [dispatch.repeatedly, dispatch.in_one_dispatch])
def test_a_vector_metric_is_averaged_in_either_loop(run, monkeypatch):
    monkeypatch.setattr(
        objectives, "describe_verdict", lambda *_: {"own": np.arange(4)}
    )
    mesh, one_step, state, data = prepare(1)
    _, history = run(one_step, mesh)(state, data)(state, 2)
    assert history["own"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("7.0", False), ("7.5", False), ("8.0", True), ("12.0", True)],
)
def test_bfloat16_is_for_the_gpus_that_have_it(capability, expected):
    gpu = types.SimpleNamespace(platform="gpu", compute_capability=capability)
    assert devices.has_bfloat16(types.SimpleNamespace(devices=[gpu])) == expected
