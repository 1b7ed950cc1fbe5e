"""Run folders that a release wrote. Never change or remake one: add another.

`run_format_N` holds the checkpoint of step 10 of 20, beside the result that its run
went on to. `fit_format_N` is a finished `fit`, whose photos and backbone have gone.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fullmatch_jax
from fullmatch_jax.runs import migrations
from tests import helpers


@pytest.mark.parametrize("version", range(1, migrations.FORMAT_VERSION + 1))
def test_a_stored_run_is_scored_and_resumed_as_it_was(version, tmp_path):
    stored = Path(__file__).parents[1] / "testdata" / f"run_format_{version}"
    run = shutil.copytree(stored, tmp_path / "run")
    halfway, last = helpers.logged(stored)

    scores = fullmatch_jax.evaluate(run)
    assert scores["step"] == 10
    assert scores["test_loss"] == pytest.approx(halfway["test_loss"], rel=1e-4)

    settings = json.loads((run / "run.json").read_text())["config"]
    result = fullmatch_jax.train(settings, run)
    for name in ("step", "loss", "accepted", "test_loss"):
        assert result[name] == pytest.approx(last[name], rel=1e-3)


@pytest.mark.parametrize("version", [2, 6])
def test_a_stored_fit_predicts_as_it_did(version, tmp_path):
    stored = Path(__file__).parents[1] / "testdata" / f"fit_format_{version}"
    run = shutil.copytree(stored, tmp_path / "run")
    found = fullmatch_jax.predict(run, helpers.stripes(6)[0])
    np.testing.assert_allclose(
        found.probabilities, np.load(run / "expected.npy"), atol=1e-4
    )
    assert found.calibrated and found.class_names == ("0", "1", "2")
    assert found.detects_unknown == (version > 5) and not found.unknown.any()
    assert "Labels only" in fullmatch_jax.report(run).read_text()
