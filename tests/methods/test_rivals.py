"""Every method in the real trainer, with alignment, ANL and EML switched on."""

import shutil

import jax
import numpy as np
import onnxruntime
import pytest

import fullmatch_jax
from fullmatch_jax.training import dispatch
from tests import helpers
from tests.training.test_step import assert_close, prepare

OWN_METRICS = {
    "uda": "sharpening",
    "dash": "loss_limit",
    "freematch": "fairness",
    "softmatch": "threshold",
    "adamatch": "threshold",
    "remixmatch": "rotation",
    "comatch": "contrast",
    "simmatch": "instance",
    "ups": "negative",
    "npmatch": "divergence",
    "semco": "embedding",
    "alphamatch": "weak_divergence",
    "cr": "contrast",
    "shrinkmatch": "shrunk",
    "regmixmatch": "sure_mix",
    "simpro": "pool_imbalance",
}
SETTINGS = {"alignment": True, "anl": True, "eml": True, "uda_threshold": 0.4}
SETTINGS |= {"num_steps": 12, "checkpoint_every": 8, "statistics": "measured"}
SETTINGS |= {"regmixmatch_threshold": 0.6, "npmatch_entropy": 1.05, "npmatch_width": 4}


@pytest.fixture(autouse=True)
def class_vectors(tmp_path, monkeypatch):
    """Keeps SemCo from the hub."""
    np.save(tmp_path / "vectors.npy", np.eye(3))
    monkeypatch.setitem(SETTINGS, "semco_vectors", str(tmp_path / "vectors.npy"))


@pytest.mark.parametrize("name", OWN_METRICS)
def test_a_method_learns_is_active_and_resumes_exactly(name, tiny, tmp_path):
    settings, run = (
        tiny | SETTINGS | {"method": name, "num_steps": 100},
        tmp_path / "run",
    )
    result = fullmatch_jax.train(settings, run)
    assert result["top1"] > 90 and result["pseudo_label_accuracy"] > 0.8
    assert result["accepted"] > 0.2 and result["loss"] > result["supervised"]
    for metric in (OWN_METRICS[name], "alignment", "eml", "consistency"):
        assert any(line[metric] for line in helpers.logged(run)), metric
    state = helpers.saved_state(run)
    shutil.rmtree(run / "checkpoints/100")
    assert fullmatch_jax.train(settings, run) == result
    helpers.assert_same_state(helpers.saved_state(run), state)


@pytest.mark.parametrize("name", OWN_METRICS)
def test_one_device_agrees_with_four_and_with_the_stream(name, tiny, tmp_path):
    # At some rates, rounding can carry an activation across ReLU's kink.
    settings = SETTINGS | {"method": name, "num_steps": 8, "learning_rate": 0.02}
    outcomes = []
    for num_devices in (1, 4):
        mesh, step, state, data = prepare(num_devices, **settings)
        outcomes.append(dispatch.repeatedly(step, mesh)(state, data)(state, 8))
    assert_close(*jax.device_get(outcomes))

    for feed in ("resident", "streaming"):
        changes = {"method": name, "feed": feed}
        fullmatch_jax.train(tiny | SETTINGS | changes, tmp_path / feed)
    states = (
        helpers.saved_state(tmp_path / feed) for feed in ("resident", "streaming")
    )
    helpers.assert_same_state(*states, 1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "npmatch"},
        {"method": "npmatch", "abc": True},
        {"method": "remixmatch", "abc": True, "logit_adjustment": True},
        {"method": "shrinkmatch", "abc": True, "imbalance": 3},
    ],
    ids=lambda changes: "-".join(map(str, changes.values())),
)
def test_a_methods_own_head_predicts_and_exports(changes, tiny, tmp_path):
    run, (images, labels) = tmp_path / "run", helpers.stripes(23, seed=1)
    result = fullmatch_jax.train(
        tiny | SETTINGS | changes | {"num_steps": 100, "checkpoint_every": 100}, run
    )
    assert result["top1"] > 90 and ("abc" in result) == ("abc" in changes)
    assert "params/head/kernel" not in helpers.saved_state(run)
    found = fullmatch_jax.predict(run, images).probabilities
    loss = -np.log(found[range(23), labels]).mean()
    assert loss == pytest.approx(result["test_loss"], rel=1e-3, abs=1e-6)

    fullmatch_jax.export(run, tmp_path / "model.jax")
    exported = jax.export.deserialize((tmp_path / "model.jax").read_bytes())
    np.testing.assert_allclose(exported.call(images), found, atol=1e-5)
    fullmatch_jax.export(run, tmp_path / "model.onnx", format="onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_allclose(
        session.run(None, {"images": images})[0], found, atol=1e-5
    )


def test_the_unlabeled_images_help_on_the_digits(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # These steps are worth optimizing.
    scores = []
    for weight in (1, 0):
        changes = {"num_steps": 700, "eval_every": 700, "unlabeled_weight": weight}
        settings, run = (
            dict(fullmatch_jax.load_config("digits", **changes)),
            tmp_path / str(weight),
        )
        helpers.finish(helpers.start(settings, run))
        scores.append(helpers.logged(run)[-1]["top1"])
    assert scores[0] > max(scores[1] + 4, 92), scores
