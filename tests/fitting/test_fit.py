"""From photos to a finished run, on a tiny random backbone."""

import collections
import hashlib
import json
import shutil

import numpy as np
import optax
import pytest
from PIL import Image

import fullmatch_jax
from fullmatch_jax import files
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference import stored
from fullmatch_jax.runtime import hardware
from fullmatch_jax.training import loop
from tests import helpers
from tests.fitting.shared import NAMES, QUICK, SMALL, read_csv


def test_the_result_is_what_predict_and_evaluate_find(root):
    result = json.loads((root / "run" / "result.json").read_text())
    found = fullmatch_jax.predict(root / "run", root / "test")
    truth = [path.split("/")[-2] for path in found.paths]
    top1 = 100 * np.mean(np.array(found.labels) == truth)
    assert top1 > 90 and found.calibrated
    assert result["top1"] == pytest.approx(top1) == result["semi_supervised_top1"]
    assert fullmatch_jax.evaluate(root / "run")["top1"] == pytest.approx(top1)
    low, high = result["labels_only_interval"]
    assert low < result["labels_only_top1"] <= high
    assert "no clear difference" in result["verdict"]
    assert result["accepted"] > 0.5 and result["consistency"] > 0
    assert "accepted" not in helpers.logged(root / "run/labels_only")[-1]
    held_out = np.load(root / "run/cross_validation.npy").argmax(axis=1)
    assert np.bincount(held_out).tolist() == [4, 4, 4]
    assert "pseudo_label_accuracy" not in result  # No label was hidden to measure by.
    (skipped,) = read_csv(root / "run" / "skipped.csv")
    assert skipped["path"].endswith("broken.jpg") and result["num_skipped"] == 1


def test_a_run_from_scratch_resumes_with_the_recipe_of_its_optimizer(root, tmp_path):
    settings = {"mode": "scratch", "image_size": 8, "num_steps": 2, "folds": 0}
    settings |= {"model": "wrn-10-0.25", "workdir": tmp_path}
    first = fullmatch_jax.fit(root / "train", optimizer="sgd", **settings)
    config = json.loads((tmp_path / "run.json").read_text())["config"]
    assert (config["method"], config["weight_decay"]) == ("fullmatch", 1e-3)
    assert fullmatch_jax.fit(root / "train", **settings) == first


@pytest.mark.parametrize("method", ["simpro", "npmatch"])
def test_a_head_trains_with_a_methods_own_priors_or_layers(root, tmp_path, method):
    settings = QUICK | {"method": method, "folds": 0, "keep": "semi_supervised"}
    result = fullmatch_jax.fit(
        root / "train", test=root / "test", workdir=tmp_path, **settings
    )
    assert result["top1"] > 80 and ("alignment" in result) == (method != "simpro")
    assert fullmatch_jax.evaluate(tmp_path)["top1"] == pytest.approx(result["top1"])


def test_a_finished_fit_stays_as_it_is_without_its_backbone(root, tmp_path):
    run = shutil.copytree(root / "run", tmp_path / "run")
    kept = {name: (run / name).read_text() for name in ("choice.json", "result.json")}
    settings = QUICK | {"backbone": str(root / "backbone"), "folds": 0}
    fullmatch_jax.fit(root / "train", test=root / "test", workdir=run, **settings)
    assert kept == {name: (run / name).read_text() for name in kept}


def test_twelve_bit_photos_give_the_run_of_their_eight_bit_copies(root, tmp_path):
    runs = {}
    for bits, dtype in {8: np.uint8, 12: np.uint16}.items():
        for path in root.glob("train/*/*.png"):
            grey = np.asarray(Image.open(path).convert("L"), dtype) << bits - 8
            copy = tmp_path / str(bits) / path.parent.name / path.name
            copy.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(grey).save(copy)
        run = tmp_path / f"run{bits}"
        fullmatch_jax.fit(tmp_path / str(bits), workdir=run, **QUICK | {"folds": 0})
        runs[bits] = fullmatch_jax.predict(run, tmp_path / str(bits)).probabilities
    np.testing.assert_array_equal(runs[12], runs[8])
    about = json.loads(fullmatch_jax.export(run, tmp_path / "model.jax").read_text())
    assert about["resize"]["deep_range"] == [0, 4095]


def test_test_labels_change_nothing_but_the_score(root, tmp_path):
    test = shutil.copytree(root / "test", tmp_path / "test")
    for old, new in ((NAMES[0], "spare"), (NAMES[1], NAMES[0]), ("spare", NAMES[1])):
        (test / old).rename(test / new)
    result = fullmatch_jax.fit(
        root / "train", test=test, workdir=tmp_path / "run", **QUICK
    )
    assert result["top1"] < 50
    ours, theirs = (fullmatch_jax.predict(x / "run", test) for x in (tmp_path, root))
    np.testing.assert_array_equal(ours.probabilities, theirs.probabilities)


def test_the_labels_only_model_is_kept_when_validation_favors_it(root, tmp_path):
    # So large a weight on wrong negatives and early guesses wrecks the other model.
    wrecked = {
        "anl_weight": 0,
        "eml_weight": 1e4,
        "threshold": 0.34,
        "alignment": False,
    }
    run = tmp_path / "run"
    result = fullmatch_jax.fit(
        root / "train", val=root / "test", workdir=run, **QUICK, **wrecked
    )
    assert result["kept"] == "labels_only" and "hurt" in result["reason"]
    assert result["top1"] == result["labels_only_top1"] > result["semi_supervised_top1"]
    kept, inner = (
        fullmatch_jax.predict(x, root / "test") for x in (run, run / "labels_only")
    )
    np.testing.assert_allclose(kept.probabilities, inner.probabilities, atol=1e-6)


@pytest.mark.parametrize("settings", [SMALL, QUICK], ids=["solved", "trained"])
def test_two_arrays_with_one_label_each_are_enough(tmp_path, settings):
    pixels = np.uint8([np.full((5, 7), 30), np.full((5, 7), 220)])
    result = fullmatch_jax.fit((pixels, [7, 3]), workdir=tmp_path / "run", **settings)
    found = fullmatch_jax.predict(tmp_path / "run", pixels)
    assert (found.labels, found.calibrated, result["top1"]) == (["7", "3"], False, None)


def test_fine_tuning_resumes_exactly_and_improves(root, tmp_path, monkeypatch, capsys):
    settings = SMALL | {"mode": "finetune", "num_steps": 40, "learning_rate": 0.03}
    settings["tuned_blocks"] = 1
    settings |= {"val": root / "test", "eval_every": 1, "checkpoint_every": 20}
    fullmatch_jax.fit(root / "train", workdir=tmp_path / "whole", **settings)
    losses = [x["val_loss"] for x in helpers.logged(tmp_path / "whole")]
    assert losses[-1] < losses[0] < np.log(3) / 3  # It starts from the fitted head.

    def interrupt(bar, step, values):
        if step == 25:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_show", interrupt)
        fullmatch_jax.fit(root / "train", workdir=tmp_path / "broken", **settings)
    fullmatch_jax.Predictor(tmp_path / "broken")
    assert "is unfinished" in capsys.readouterr().err
    run = stored.open_run(tmp_path / "broken")
    start = run.network.pretrained_variables(frozen=False)["params"]["backbone"]
    moved = {
        name: optax.tree.norm(optax.tree.sub(x, start[name]), ord="inf")
        for name, x in run.variables["params"]["backbone"].items()
    }
    assert run.step == 20 and run.temperature
    assert max(moved["stem"], moved["block1"]) < 1e-6 and 1e-4 < moved["block2"] < 0.05
    with pytest.raises(InputError, match="another experiment: seed"):
        fullmatch_jax.fit(root / "train", workdir=run.folder, seed=1, **settings)
    fullmatch_jax.fit(root / "train", workdir=tmp_path / "broken", **settings)
    helpers.assert_same_state(
        *(helpers.saved_state(tmp_path / x) for x in ("broken", "whole"))
    )


def test_a_photo_is_read_and_hashed_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root, calls = helpers.write_photos(tmp_path / "photos"), collections.Counter()
    read, sha256 = files.read, hashlib.sha256

    def counting_read(path, *span):
        calls["read"] += path.endswith(".png")
        return read(path, *span)

    def counting_hash(content=b"", **options):
        calls["hashed"] += bytes(content).startswith((b"P6", b"\x89PNG"))
        return sha256(content, **options)

    monkeypatch.setattr(files, "read", counting_read)
    monkeypatch.setattr(hashlib, "sha256", counting_hash)
    monkeypatch.setattr(hardware, "num_cores", lambda: 1)  # Or counts could be lost.
    fullmatch_jax.fit(root, workdir=tmp_path / "run", **QUICK)
    assert calls == {"read": 81, "hashed": 81}


def test_a_start_from_another_run_may_not_inflate_cross_validation(root, tmp_path):
    settings = QUICK | {"init_from": root / "run", "workdir": tmp_path / "run"}
    with pytest.raises(InputError, match="inflate cross-validation"):
        fullmatch_jax.fit(root / "train", **settings)
    settings |= {"folds": 0, "learning_rate": 0}
    assert (
        fullmatch_jax.fit(root / "train", test=root / "test", **settings)["top1"] > 90
    )


def test_with_minutes_the_intervals_follow_the_steps(root, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "time_a_step", lambda *_: 0.5)
    settings = SMALL | {"cached_views": 2, "folds": 0, "minutes": 0.5, "eval_every": 30}
    fullmatch_jax.fit(root / "train", workdir=tmp_path, **settings)
    for run in (tmp_path, tmp_path / "labels_only"):
        config = fullmatch_jax.load_config(run / "run.json")
        assert (config.num_steps, config.log_every, config.eval_every) == (60, 2, 30)
