"""Methods on a toy network: against their authors' code, or else against NumPy."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util
from scipy.special import log_softmax, softmax

from fullmatch_jax import methods, models
from fullmatch_jax.config import Config
from fullmatch_jax.methods import (
    Batch,
    Task,
    balanced_classifier,
    npmatch,
    regmixmatch,
    ups,
)
from fullmatch_jax.training.step import Learner
from tests.methods import toy

# tests/references/authors.py recorded this, and describes it.
AUTHORS = dict(np.load(Path(__file__).parents[1] / "testdata" / "authors.npz"))
TASK = Task(toy.CLASSES, toy.IMAGES, toy.LABELS, 2**20, toy.LABELED, toy.UNLABELED)
MIXING = {"method": "regmixmatch", "regmixmatch_threshold": 0.99}
CASES = {
    "ups": ({"method": "ups", "alignment": False}, {}),
    "npmatch": (
        {
            "method": "npmatch",
            "threshold": 0.5,
            "npmatch_entropy": 1,
            "npmatch_width": toy.CODE_WIDTH,
        },
        {"labels": np.arange(toy.CLASSES)},  # Its authors align with a uniform target.
    ),
    "semco": ({"method": "semco"}, {}),
    "shrinkmatch": ({"method": "shrinkmatch"}, {"labels": np.arange(toy.CLASSES)}),
    "regmixmatch": (MIXING, {}),
    "regmixmatch with many labels": (MIXING, {"labels": np.arange(700) % toy.CLASSES}),
    "simpro": (
        {"method": "simpro", "simpro_form": "authors", "simpro_strength": 2},
        {"num_steps": 2 * 86},
    ),
    "abc": ({"method": "fixmatch", "abc": True}, {"num_steps": toy.STEPS}),
}


class Backbone(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        kernel = self.param(
            "kernel", nn.initializers.zeros, (toy.SIDE**2, toy.FEATURES)
        )
        bias = self.param("bias", nn.initializers.zeros, (toy.FEATURES,))
        return jnp.tanh(x.reshape(len(x), -1) @ kernel + bias)


def flatten(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(k, simple=True, separator="/"): x for k, x in leaves}


def use_choices(x, monkeypatch):
    """Puts a toy batch's random choices in place of the methods' own."""
    boxes = map(regmixmatch.Box, 0.1 + 0.7 * x["areas"] ** 0.5, x["centers"])
    picks = jnp.full_like(x["order"], x["pick"])
    for module, draws in {
        ups: x["kept"],
        npmatch: x["noise"],
        regmixmatch: regmixmatch.Draws(*boxes, x["by_class"], x["order"], picks),
        balanced_classifier: jnp.split(x["uniform"], [toy.LABELED]),
    }.items():
        monkeypatch.setattr(module, "draw", lambda *_, draws=draws: draws)


def run(settings, task, monkeypatch):
    """Takes steps that change no weight. Returns the state, weights and findings."""
    method = methods.create_method(settings["method"], task, Config(**settings))
    if settings["method"] == "alphamatch":  # The formulas have no clipping.
        method = method._replace(clip_norm=None)
    head = method.head or models.linear_head(toy.CLASSES)
    model = models.Classifier(
        Backbone(), head, projector=method.projector, predict=method.predict
    )
    # Its state is the latest gradient.
    watcher = optax.GradientTransformation(
        optax.tree.zeros_like, lambda x, *_: (optax.tree.zeros_like(x), x)
    )
    learner = Learner(model, method, watcher, (toy.SIDE, toy.SIDE, 1), 0, 0, True, 1, 0)
    state = jax.jit(learner.init)(0)
    params = {k: toy.weights(k, x.shape) for k, x in flatten(state.params).items()}
    state = state._replace(params=traverse_util.unflatten_dict(params, sep="/"))
    if settings["method"] == "shrinkmatch":
        state.method_state["alignment"] += 1 / toy.CLASSES

    def step(state, x):
        use_choices(x, monkeypatch)
        batch = Batch(
            x["labeled"], x["labels"], x, x["indices"], x["indices"] % 7, None
        )
        state, metrics = learner.step(state, batch)
        return state, (metrics, state.optimizer_state)

    batches = jax.tree.map(lambda *x: np.stack(x), *map(toy.batch, range(toy.STEPS)))
    state, (found, gradients) = jax.lax.scan(step, state, batches)
    for path, each in flatten(gradients).items():
        found[f"gradient/{path}"] = [toy.sketch(path, x) for x in each]
    found["prediction"] = model.apply(state.variables, batches["weak"][-1])
    return state, params, found | flatten({"state": state.method_state})


def assert_close(found, expected, name=""):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_a_method_follows_its_authors_code(case, monkeypatch, tmp_path):
    monkeypatch.setattr(npmatch, "_QUEUE_LENGTH", toy.QUEUE_LENGTH)
    np.save(tmp_path / "vectors.npy", toy.VECTORS)
    settings = CASES[case][0] | {"semco_vectors": str(tmp_path / "vectors.npy")}
    state, params, found = run(settings, TASK._replace(**CASES[case][1]), monkeypatch)
    if case == "npmatch":
        found |= {
            name: state.method_state[name].mean for name in ("contexts", "latents")
        }

    expected = {
        k.partition("/")[2]: x for k, x in AUTHORS.items() if k.startswith(f"{case}/")
    }
    assert {f"gradient/{path}" for path in params} < expected.keys()
    if case.startswith("regmixmatch"):
        assert found["sure_mix"].all() and found["unsure_mix"].all()
    else:
        assert 0.1 < found["accepted"].mean() < 0.95
    for name, x in expected.items():
        assert_close(found[name], x, name)


def outputs(params, images):
    """The toy's features and logits, in NumPy."""
    pixels = 4 * (images.reshape(len(images), -1) / 255 - 0.5)
    features = np.tanh(pixels @ params["backbone/kernel"] + params["backbone/bias"])
    return features, features @ params["head/kernel"] + params["head/bias"]


def labeled_loss(params, x, offset=0):
    logits = outputs(params, x["labeled"])[1] + offset
    return -log_softmax(logits, axis=1)[range(toy.LABELED), x["labels"]].mean()


def alphamatch_loss(params, x):
    """The divergence at its best target has a closed form, which needs no target."""
    q, p = (softmax(outputs(params, x[view])[1], axis=1) for view in ("weak", "strong"))
    normalizer = np.sum((0.5 * q**-0.5 + 0.5 * p**-0.5) ** -2, axis=1)
    return labeled_loss(params, x) + np.mean(normalizer**-0.5 - 1) / 0.75


def cr_loss(params, x):
    q = np.tile(softmax(outputs(params, x["weak"])[1], axis=1), (2, 1))
    features, logits = outputs(
        params, np.concatenate([x["strong"], x["second_strong"]])
    )
    u = features
    for i in (0, 1):
        layer = f"projector/Dense_{i}"
        u = (u.clip(0) if i else u) @ params[f"{layer}/kernel"] + params[
            f"{layer}/bias"
        ]
    u /= np.linalg.norm(u, axis=1, keepdims=True)
    total, guesses = 0, q.argmax(axis=1)
    for n in np.flatnonzero(q.max(axis=1) >= 0.95):
        others = np.arange(len(u)) != n
        matches = log_softmax(u[others] @ u[n] / 0.01)[guesses[others] == guesses[n]]
        total -= matches.mean() + log_softmax(logits[n])[guesses[n]]
    return labeled_loss(params, x) + total / len(u)


def adjusted_loss(params, x):
    return labeled_loss(params, x, np.log(np.bincount(toy.LABELS) / len(toy.LABELS)))


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        (
            {"method": "alphamatch", "alignment": False, "alphamatch_temperature": 1},
            alphamatch_loss,
        ),
        ({"method": "cr"}, cr_loss),
        ({"method": "supervised", "logit_adjustment": True}, adjusted_loss),
        (
            {"method": "fixmatch", "logit_adjustment": True, "unlabeled_weight": 0},
            adjusted_loss,
        ),
    ],
)
def test_a_method_with_no_code_follows_its_formulas(settings, loss, monkeypatch):
    _, params, found = run(settings, TASK, monkeypatch)
    for step in range(toy.STEPS):
        x = toy.batch(step)
        assert_close(found["loss"][step], loss(params, x))
        for path, value in params.items():
            # The sketch's first number is the slope in one direction.
            shift = 1e-7 * toy.directions(path, value.size)[0].reshape(value.shape)
            up, down = (loss(params | {path: value + d}, x) for d in (shift, -shift))
            assert_close(found[f"gradient/{path}"][step][0], (up - down) / 2e-7, path)


def test_alphamatchs_target_is_aligned_and_sharpened(monkeypatch):
    _, params, found = run({"method": "alphamatch"}, TASK, monkeypatch)
    average = 0
    for step in range(toy.STEPS):
        x = toy.batch(step)
        q, p = (softmax(outputs(params, x[k])[1], axis=1) for k in ("weak", "strong"))
        average += (0.001 if step else 1) * (q.mean(axis=0) - average)
        sharp = (q * (TASK.label_frequencies + 1e-6) / (average + 1e-6)) ** 2
        target = ((sharp / sharp.sum(axis=1)[:, None]) ** -0.5 + p**-0.5) ** -2
        target /= target.sum(axis=1)[:, None]
        sums = np.sum(target**1.5 * (q**-0.5 + p**-0.5) / 2, axis=1)
        assert_close(found["consistency"][step], (sums.mean() - 1) / 0.75)
        assert_close(
            found["loss"][step] - found["consistency"][step], labeled_loss(params, x)
        )
    assert_close(found["state/alignment"], average)


def test_the_stable_simpro_counts_every_image(monkeypatch):
    task = TASK._replace(num_steps=86, num_images=1000)  # An update in each step.
    _, params, found = run({"method": "simpro"}, task, monkeypatch)
    pool, overall = np.full(toy.CLASSES, 1 / toy.CLASSES), task.label_frequencies
    for step in range(toy.STEPS):
        x, offset = toy.batch(step), np.log(overall)
        targets = softmax(outputs(params, x["weak"])[1] + np.log(pool), axis=1)
        total = labeled_loss(params, x, offset)
        total += labeled_loss(params, x | {"labeled": x["labeled_strong"]}, offset)
        for view in ("strong", "second_strong"):
            costs = -targets * log_softmax(outputs(params, x[view])[1] + offset, axis=1)
            total += costs[targets.max(axis=1) >= 0.95].sum() / toy.UNLABELED
        assert_close(found["loss"][step], total / 2)
        counts = targets.sum(axis=0) + np.bincount(x["labels"], minlength=toy.CLASSES)
        pool = 0.9 * pool + 0.1 * targets.sum(axis=0) / (toy.UNLABELED + 1)
        overall = 0.9 * overall + 0.1 * counts / counts.sum()
    assert_close([found["state/pool"], found["state/overall"]], [pool, overall])


def test_a_queue_keeps_the_last_of_more_codes_than_it_holds():
    queue = npmatch.Queue(jnp.zeros((3, 1)), 1, 1)
    queue = queue.push(jnp.arange(8.0)[:, None], jnp.arange(8) != 6)
    assert sorted(queue.rows[:, 0]) == [4, 5, 7] and queue.size == 3
