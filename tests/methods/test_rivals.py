"""Every method in the real trainer, with alignment, ANL and EML switched on."""

import shutil

import jax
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
}
SETTINGS = {"alignment": True, "anl": True, "eml": True, "uda_threshold": 0.4}
SETTINGS |= {"num_steps": 12, "checkpoint_every": 8, "statistics": "measured"}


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
