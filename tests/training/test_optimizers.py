import shutil

import jax
import numpy as np
import optax
import pytest

import fullmatch_jax
from fullmatch_jax import models
from fullmatch_jax.config import as_config
from fullmatch_jax.runtime import devices
from fullmatch_jax.training import optimizers

MUON = {"optimizer": "muon", "learning_rate": 0.04, "adam_learning_rate": 0.003}


def create(**settings):
    return optimizers.create_optimizer(as_config(settings))


def test_sgd_is_the_recipes():
    optimizer = create(num_steps=5, weight_decay=0.1)
    params = {"kernel": np.ones((1, 1)), "bias": np.ones(1)}
    state, expected, velocity = optimizer.init(params), np.ones(2), np.zeros(2)
    for t in range(5):
        updates, state = optimizer.update(jax.tree.map(np.sin, params), state, params)
        params = optax.apply_updates(params, updates)
        gradient = np.sin(expected) + [0.1, 0] * expected
        velocity = 0.9 * velocity + gradient
        expected -= 0.03 * np.cos(7 * np.pi * t / 80) * (gradient + 0.9 * velocity)
    actual = [params["kernel"].item(), params["bias"].item()]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_the_linear_schedule_rises_and_falls_to_nothing():
    settings = {"schedule": "linear", "warmup_fraction": 0.25, "num_steps": 8}
    optimizer = create(learning_rate=6, momentum=0, **settings)
    params = {"bias": np.ones(())}
    state, rates = optimizer.init(params), []
    for _ in range(8):
        updates, state = optimizer.update(params, state, params)
        rates.append(-updates["bias"])
    np.testing.assert_allclose(rates, [0, 3, 6, 5, 4, 3, 2, 1], rtol=1e-6)


def test_muon_evens_out_a_kernels_singular_values():
    kernel, gradient = np.random.default_rng(0).normal(size=(2, 3, 3, 4, 8))
    params, gradients = ({"conv": {"kernel": x}} for x in (kernel, gradient))
    optimizer = create(weight_decay=0.5, **MUON)
    updates, _ = optimizer.update(gradients, optimizer.init(params), params)

    left, values, right = np.linalg.svd(gradient.reshape(36, 8), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(3):  # Jordan et al.'s polynomial.
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = -0.04 * ((left * values @ right).reshape(kernel.shape) + 0.5 * kernel)
    np.testing.assert_allclose(updates["conv"]["kernel"], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["shallow-4-8", "wrn-10-0.25"])
def test_muon_leaves_the_stem_the_head_and_the_norms_to_adam(name):
    model = models.Classifier(
        models.find_architecture(name).build(models.Layers(), 0), models.linear_head(3)
    )
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 8, 8, 3)))
    params = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes["params"])

    def first_step(learning_rate):
        optimizer = create(**MUON | {"learning_rate": learning_rate})
        return jax.jit(optimizer.update)(params, optimizer.init(params), params)[0]

    def check(path, with_muon, without):
        name = jax.tree_util.keystr(path)
        is_hidden = "conv" in name or "shortcut" in name
        assert np.all(with_muon < 0) and np.all((without == 0) == is_hidden), name

    jax.tree.map_with_path(check, first_step(0.04), first_step(0))


def test_a_run_ten_times_as_long_gets_four_tenths_of_the_rate():
    def first_update(**settings):
        optimizer, params = create(momentum=0, **settings), {"bias": np.ones(1)}
        return optimizer.update(params, optimizer.init(params), params)[0]["bias"]

    assert first_update(num_steps=50, learning_rate_steps=50) == pytest.approx(-0.03)
    longer = first_update(num_steps=500, learning_rate_steps=50)
    assert longer == pytest.approx(-0.012, rel=0.01)


def test_the_fast_recipe_grows_on_an_accelerator(monkeypatch):
    small = fullmatch_jax.load_config("cifar100_fast")
    monkeypatch.setattr(devices, "expects_accelerator", lambda: True)
    large = fullmatch_jax.load_config("cifar100_fast")
    assert (small.batch_size, large.batch_size) == (32, 128)
    assert small.model != large.model


def test_the_fast_recipe_learns_and_resumes_exactly(tiny, tmp_path):
    changes = {name: tiny[name] for name in ("dataset", "num_labels", "batch_size")}
    changes |= {"image_size": 7, "model": "shallow-8-8", "checkpoint_every": 30}
    config = fullmatch_jax.load_config("cifar10_fast", num_steps=60, **changes)
    result = fullmatch_jax.train(config, tmp_path)
    assert result["top1"] > 90
    shutil.rmtree(tmp_path / "checkpoints/60")
    assert fullmatch_jax.train(config, tmp_path) == result
