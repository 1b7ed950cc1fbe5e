"""Every method in the real trainer, with alignment, ANL and EML switched on."""

import shutil

import jax
import numpy as np
import onnxruntime
import pytest

import fullmatch_jax
from fullmatch_jax.runtime import devices
from tests import helpers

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
SETTINGS |= {"num_steps": 100, "checkpoint_every": 92, "statistics": "measured"}
SETTINGS |= {"regmixmatch_threshold": 0.6, "npmatch_entropy": 1.05, "npmatch_width": 4}


@pytest.fixture(autouse=True)
def class_vectors(tmp_path, monkeypatch):
    """Keeps SemCo from the hub."""
    np.save(tmp_path / "vectors.npy", np.eye(3))
    monkeypatch.setitem(SETTINGS, "semco_vectors", str(tmp_path / "vectors.npy"))


@pytest.mark.parametrize("name", OWN_METRICS)
def test_a_method_learns_and_resumes_on_any_devices_and_feed(
    name, tiny, tmp_path, monkeypatch, capsys
):
    settings, run = tiny | SETTINGS | {"method": name}, tmp_path / "run"
    result = fullmatch_jax.train(settings, run)
    assert "4 x cpu" in capsys.readouterr().out
    assert result["top1"] > 90 and result["pseudo_label_accuracy"] > 0.8
    assert result["accepted"] > 0.2 and result["loss"] > result["supervised"]
    for metric in (OWN_METRICS[name], "alignment", "eml", "consistency"):
        assert any(line[metric] for line in helpers.logged(run)), metric
    state = helpers.saved_state(run)
    shutil.rmtree(run / "checkpoints/100")
    assert fullmatch_jax.train(settings, run) == result
    helpers.assert_same_state(helpers.saved_state(run), state)

    # Each change costs a compilation, so the last 8 steps take both at once.
    shutil.rmtree(run / "checkpoints/100")
    monkeypatch.setattr(devices, "for_step", lambda x, *_: devices.first_device(x))
    fullmatch_jax.train(settings | {"feed": "streaming"}, run)
    assert "1 x cpu" in capsys.readouterr().out
    helpers.assert_same_state(helpers.saved_state(run), state, 1e-4)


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
    result = fullmatch_jax.train(tiny | SETTINGS | changes, run)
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
