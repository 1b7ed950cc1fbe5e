"""The default head: its run folder, fitting again, class names and `embed`."""

import json
import shutil

import numpy as np
import pytest

import fullmatch_jax
from fullmatch_jax import cli, files
from fullmatch_jax.errors import InputError
from fullmatch_jax.features.encoder import Encoder
from fullmatch_jax.fitting import graph, solving
from fullmatch_jax.runs import layout
from tests import helpers
from tests.fitting.shared import NAMES, QUICK, SMALL, read_csv

TINY_SIGLIP = {"backbone": str(helpers.BACKBONES / "siglip"), "image_size": 8}


@pytest.fixture
def photos(tmp_path):
    return helpers.write_photos(tmp_path / "photos", NAMES)


def probabilities(run, photos):
    return fullmatch_jax.predict(run, photos / "test").probabilities


def add_a_label(photos):
    (photos / "train/unlabeled/12.png").rename(photos / "train" / NAMES[0] / "12.png")


def test_the_result_is_what_predict_evaluate_and_an_export_find(photos, tmp_path):
    run = tmp_path / "run"
    result = fullmatch_jax.fit(photos, workdir=run, precision="float32", **SMALL)
    found = fullmatch_jax.predict(run, photos / "test")
    right = np.equal(found.labels, [path.split("/")[-2] for path in found.paths])
    assert result["balanced_accuracy"] == pytest.approx(100 * right.mean())
    assert right.mean() > 0.9 and found.calibrated and not result["warnings"]
    scores = fullmatch_jax.evaluate(run)
    for name in ("top1", "top5", "test_loss"):
        assert scores[name] == pytest.approx(result[name], rel=1e-3)
    assert "balanced accuracy by test" in fullmatch_jax.report(run).read_text()
    assert fullmatch_jax.export(run, tmp_path / "model.jax").exists()
    with pytest.raises(InputError, match="Only fit has"):
        fullmatch_jax.train({"method": "propagation"}, tmp_path / "other")

    (run / "head.npz").write_bytes(
        (run / "head.npz").read_bytes().replace(b"\0", b"\1", 99)
    )
    with pytest.raises(InputError, match=r"head\.npz"):
        fullmatch_jax.Predictor(run)


def test_a_new_fit_keeps_the_earlier_one_and_shares_its_backbone(
    photos, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    fullmatch_jax.fit(photos, workdir=run, **SMALL)
    (run / "notes.txt").write_text("mine")
    first, before = probabilities(run, photos), helpers.contents(run)
    fullmatch_jax.fit(photos, workdir=run, **SMALL)
    assert helpers.contents(run) == before

    add_a_label(photos)
    with monkeypatch.context() as patch:
        patch.delattr(Encoder, "_apply")  # No features are computed again.
        fullmatch_jax.fit(photos, workdir=run)
    assert len(np.load(run / "labels.npy")) == 13
    assert (run / "notes.txt").read_text() == "mine"
    assert not np.array_equal(probabilities(run, photos), first)
    weights = list(run.rglob("model.safetensors"))
    assert len(weights) == 4 and len({x.stat().st_ino for x in weights}) == 1

    fullmatch_jax.fit(photos, workdir=run, **TINY_SIGLIP)
    fullmatch_jax.fit(photos, workdir=run, **QUICK)
    assert fullmatch_jax.evaluate(run)["step"] == 60
    np.testing.assert_array_equal(probabilities(run / "earlier/1", photos), first)
    assert fullmatch_jax.evaluate(run / "earlier/3")["step"] == 0


def test_a_trained_head_stays_when_the_same_photos_are_fitted_again(photos, tmp_path):
    settings = SMALL | {"workdir": tmp_path / "run"}
    first = fullmatch_jax.fit(photos, method="fixmatch", **settings | {"num_steps": 60})
    assert (
        fullmatch_jax.fit(photos, method="fixmatch", num_steps=60, **settings) == first
    )
    second = fullmatch_jax.fit(photos, method="fullmatch", folds=2, **settings)
    assert fullmatch_jax.fit(photos, **settings) == second != first
    assert fullmatch_jax.fit(photos, method="propagation", **settings)["step"] == 0
    with pytest.raises(InputError, match="cannot take num_steps"):
        fullmatch_jax.fit(photos, method="propagation", num_steps=5, **settings)


@pytest.mark.parametrize("name", [layout.HEAD, layout.LABELS_ONLY, layout.REPORT])
def test_a_refit_that_is_killed_loses_nothing(photos, tmp_path, monkeypatch, name):
    run, remove = tmp_path / "run", files.remove
    fullmatch_jax.fit(photos, workdir=run, **SMALL)
    first = probabilities(run, photos)
    add_a_label(photos)

    def die(path):
        if path.name == name:
            raise KeyboardInterrupt
        remove(path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "remove", die)
        fullmatch_jax.fit(photos, workdir=run, **SMALL)
    assert fullmatch_jax.fit(photos, workdir=run, **SMALL)["top1"] > 90
    assert [x.name for x in (run / "earlier").iterdir()] == ["1"]
    np.testing.assert_array_equal(probabilities(run / "earlier/1", photos), first)


def test_other_photos_and_bad_input_leave_a_fit_alone(photos, tmp_path):
    run = tmp_path / "run"
    fullmatch_jax.fit(photos, workdir=run, **SMALL)
    before = helpers.contents(run)
    with pytest.raises(InputError, match="another experiment"):
        fullmatch_jax.fit(helpers.stripes(9), workdir=run, **SMALL)
    with pytest.raises(InputError, match="at least a patch"):
        fullmatch_jax.fit(photos, workdir=run, image_size=2)
    with pytest.raises(InputError, match="its own folder"):
        fullmatch_jax.fit(photos, workdir=run, init_from=run, folds=0)
    assert helpers.contents(run) == before


def test_a_pool_past_the_limit_is_sampled(photos, tmp_path, monkeypatch):
    sizes, build = [], graph.build_graph
    monkeypatch.setattr(solving, "_MAX_UNLABELED", 20)
    monkeypatch.setattr(
        graph, "build_graph", lambda x, y: sizes.append(len(x)) or build(x, y)
    )
    assert fullmatch_jax.fit(photos, workdir=tmp_path / "run", **SMALL)["top1"] > 90
    assert sizes == [12 + 20]


def test_keep_overrules_the_choice(photos, tmp_path):
    run = tmp_path / "run"
    assert fullmatch_jax.fit(photos, workdir=run, **SMALL)["kept"] == "semi_supervised"
    semi = probabilities(run, photos)
    cli.main(["fit", str(photos), f"--workdir={run}", "--keep=labels-only"])
    result = json.loads((run / "result.json").read_text())
    plain = probabilities(run / "labels_only", photos) ** (1 / result["temperature"])
    np.testing.assert_allclose(
        probabilities(run, photos), plain / plain.sum(1, keepdims=True), atol=1e-4
    )
    fullmatch_jax.fit(photos, workdir=run, keep="semi_supervised")
    np.testing.assert_array_equal(probabilities(run, photos), semi)


@pytest.mark.parametrize("folds", [0, 2])
def test_a_finished_run_keeps_its_folds_and_the_model_asked_for(
    photos, tmp_path, folds
):
    settings = SMALL | {"workdir": tmp_path / "run", "folds": 0}
    first = fullmatch_jax.fit(photos / "train", **settings | {"folds": folds})
    fullmatch_jax.fit(photos / "train", keep="labels_only", **settings)
    last = fullmatch_jax.fit(photos / "train", **settings)
    assert last["kept"] == "labels_only" and bool(last["temperature"]) == bool(folds)
    assert last.get("labels_only_interval") == first.get("labels_only_interval")


def test_default_folders_of_the_same_files_share_a_backbone(
    photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    backbone = shutil.copytree(SMALL["backbone"], tmp_path / "backbone")
    fullmatch_jax.fit(photos, backbone=str(backbone), image_size=8)
    shutil.rmtree(backbone)
    add_a_label(photos)
    assert fullmatch_jax.fit(photos)["workdir"].endswith("runs/photos-fit-13-0")
    assert len({x.stat().st_ino for x in tmp_path.rglob("*.safetensors")}) == 1


def test_a_model_that_misses_a_class_says_so(photos, tmp_path, capsys):
    for path in list((photos / "test" / NAMES[0]).iterdir()):
        path.rename(photos / "test" / NAMES[1] / path.name)
    (photos / "test" / NAMES[1] / "1.png").rename(photos / "test" / NAMES[0] / "1.png")
    result = fullmatch_jax.fit(photos, workdir=tmp_path / "run", **SMALL)
    printed = " ".join(capsys.readouterr().out.split())
    assert "misses most images of '<b>x' (0 of 1 found)" in printed
    assert "The worst class is '<b>x', with a recall of 0%" in printed
    assert result["balanced_accuracy"] == pytest.approx(100 * (0 + 6 / 13 + 1) / 3)
    assert result["majority_top1"] == pytest.approx(100 * 13 / 21)


def test_predict_flags_an_unknown_image_and_still_labels_it(photos, tmp_path):
    run, output = tmp_path / "run", tmp_path / "out.csv"
    fullmatch_jax.fit(photos, workdir=run, **SMALL)
    noise = np.random.default_rng(0).integers(0, 256, (9, 8, 8, 3), np.uint8)
    found = fullmatch_jax.predict(run, noise)
    assert found.unknown.all() and set(found.labels) <= set(NAMES)
    cli.main(["predict", str(run), str(photos / "test"), f"--output={output}"])
    assert [x["unknown"] for x in read_csv(output)].count("false") >= 19


def test_class_names_need_no_label_and_take_any(photos, tmp_path):
    run, pool = tmp_path / "run", photos / "train/unlabeled"
    backbone = [f"--backbone={TINY_SIGLIP['backbone']}", "--config.image_size=8"]
    cli.main(
        ["fit", str(pool), "--classes=b, a=an apple", f"--workdir={run}", *backbone]
    )
    found = fullmatch_jax.predict(run, pool)
    assert found.class_names == ("a", "b") and not found.calibrated
    assert "Worth labeling" in fullmatch_jax.report(run).read_text()
    assert (
        fullmatch_jax.fit(photos, workdir=run, classes=[*NAMES, "other"])["top1"] > 60
    )
    for classes, settings, words in [
        ("a,b", TINY_SIGLIP, "none of the classes"),
        ("a,a", TINY_SIGLIP, "'a' twice"),
        (NAMES, SMALL, "reads text"),
        (NAMES, TINY_SIGLIP | {"mode": "finetune"}, "need a head"),
    ]:
        with pytest.raises(InputError, match=words):
            fullmatch_jax.fit(photos, workdir=run, classes=classes, **settings)


def test_embed_gives_the_features_that_the_head_reads(photos, tmp_path):
    run, paths = tmp_path / "run", sorted(photos.glob("test/*/*"))
    result = fullmatch_jax.fit(photos, workdir=run, precision="float32", **SMALL)
    broken = shutil.copy(run / "run.json", tmp_path / "broken.png")
    found = fullmatch_jax.embed(
        [broken, *paths, paths[0]], precision="float32", **SMALL
    )
    assert found.paths == list(map(str, [*paths, paths[0]])) and list(
        found.skipped
    ) == [str(broken)]
    head = np.load(run / "head.npz")
    odds = np.exp(
        (10 * np.asarray(found) @ head["kernel"] + head["bias"]) / result["temperature"]
    )
    expected = fullmatch_jax.predict(run, found.paths).probabilities
    np.testing.assert_allclose(odds / odds.sum(1, keepdims=True), expected, atol=1e-3)
