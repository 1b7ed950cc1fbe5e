"""From photos to predictions, exports and a report, on a tiny random backbone."""

import collections
import csv
import dataclasses
import hashlib
import html.parser
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fullmatch_jax
from fullmatch_jax import cli, files
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference import stored
from fullmatch_jax.runtime import devices, hardware
from fullmatch_jax.training import loop
from tests import helpers

NAMES = ("<b>x", "=1+1", "été")
SMALL = {"backbone": str(helpers.BACKBONES / "dinov2"), "image_size": 8}
QUICK = SMALL | {"num_steps": 60, "cached_views": 2, "folds": 2}

# What a user's own program does with an export, and with no more than its JSON.
DEPLOYED = """
import json, pathlib, sys
sys.modules["fullmatch_jax"] = sys.modules["flax"] = None
import jax, numpy as np, tensorflow as tf
from PIL import Image, ImageOps

recipe = json.loads(pathlib.Path("model.jax.json").read_text())["resize"]
def load(path):
    image = Image.open(path)
    image.draft(None, tuple(recipe["jpeg_draft"]))
    image = ImageOps.exif_transpose(image).convert(recipe["mode"])
    return np.asarray(image.resize((recipe["width"], recipe["height"]), Image.BILINEAR))

pixels = np.stack([load(path) for path in sys.argv[1:]])
exported = jax.export.deserialize(pathlib.Path("model.jax").read_bytes())
assert {"cpu", "cuda", "tpu"} <= set(exported.platforms)
saved = tf.saved_model.load("saved")
serve = lambda x: saved.signatures["serving_default"](images=x)["probabilities"]
outputs = [f(pixels[:n]) for f in (exported.call, saved, serve) for n in (1, 7)]
print(json.dumps([np.asarray(x).tolist() for x in outputs]))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Photos, and in `run` what the command made of them."""
    root = helpers.write_photos(tmp_path_factory.mktemp("photos"), NAMES)
    (root / "train" / "broken.jpg").write_bytes(b"no image")
    backbone = shutil.copytree(SMALL["backbone"], root / "backbone")
    settings = [
        f"--config.{k}={QUICK[k]}" for k in ("image_size", "num_steps", "cached_views")
    ]
    paths = [f"--test={root}/test", f"--workdir={root}/run", f"--backbone={backbone}"]
    cli.main(["fit", f"{root}/train", "--folds=2", *paths, *settings])
    shutil.rmtree(backbone)  # The run must need it no more.
    return root


@pytest.fixture(autouse=True, scope="module")
def leave_the_process_alone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fullmatch_jax, "tune_process", lambda *_: None)
        yield


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_the_result_is_what_predict_and_evaluate_find(root):
    result = json.loads((root / "run" / "result.json").read_text())
    found = fullmatch_jax.predict(root / "run", root / "test")
    truth = [path.split("/")[-2] for path in found.paths]
    top1 = 100 * np.mean(np.array(found.labels) == truth)
    assert top1 > 90 and found.calibrated
    assert result["top1"] == pytest.approx(top1) == result["semi_supervised_top1"]
    assert fullmatch_jax.evaluate(root / "run")["top1"] == pytest.approx(top1)
    low, high = result["labels_only_interval"]
    assert low < result["labels_only_top1"] <= high and "too few" in result["reason"]
    assert result["accepted"] > 0.5 and result["consistency"] > 0
    assert "accepted" not in helpers.logged(root / "run/labels_only")[-1]
    held_out = np.load(root / "run/cross_validation.npy").argmax(axis=1)
    assert np.bincount(held_out).tolist() == [4, 4, 4]
    assert "pseudo_label_accuracy" not in result  # No label was hidden to measure by.
    (skipped,) = read_csv(root / "run" / "skipped.csv")
    assert skipped["path"].endswith("broken.jpg") and result["num_skipped"] == 1


@pytest.mark.parametrize(
    ("has_instructions", "setting", "recorded"),
    [
        (True, "auto", "bfloat16"),
        (False, "auto", "float32"),
        (True, "float32", "float32"),
    ],
)
def test_a_run_keeps_its_precision_on_another_cpu_unless_told(
    root, tmp_path, monkeypatch, has_instructions, setting, recorded
):
    monkeypatch.setattr(hardware, "has_bfloat16_instructions", lambda: has_instructions)
    run, settings = tmp_path / "run", QUICK | {"folds": 0, "precision": setting}
    fullmatch_jax.fit(root / "train", workdir=run, **settings)
    has_instructions = not has_instructions
    shutil.rmtree(run / "labels_only")
    (run / "result.json").unlink()
    fullmatch_jax.fit(root / "train", workdir=run, **settings)
    for folder in (run, run / "labels_only"):
        assert json.loads((folder / "run.json").read_text())["precision"] == recorded

    found = {
        x: fullmatch_jax.predict(run, root / "test", precision=x).probabilities
        for x in (None, "float32", "bfloat16")
    }
    np.testing.assert_array_equal(found[None], found[recorded])
    assert 0 < np.abs(found["float32"] - found["bfloat16"]).max() < 0.05


def test_each_precision_has_features_of_its_own_in_the_cache(root):
    run, mesh = stored.open_run(root / "run"), devices.create_mesh()
    images = helpers.stripes(4)[0]
    exact, rounded = (
        dataclasses.replace(run.network, precision=x).encoder(mesh).encode(images, [0])
        for x in ("float32", "bfloat16")
    )
    assert 0 < np.abs(exact - rounded).max() < 0.02


def test_predict_takes_a_precision_and_refuses_an_unknown_one(root, tmp_path):
    arguments = ["predict", f"{root}/run", f"{root}/test", "--every_class"]
    for name in ("float32", "bfloat16"):
        cli.main([*arguments, f"--precision={name}", f"--output={tmp_path / name}.csv"])
    assert read_csv(tmp_path / "float32.csv") != read_csv(tmp_path / "bfloat16.csv")
    with pytest.raises(InputError, match="float32 or bfloat16"):
        fullmatch_jax.Predictor(root / "run", precision="int8")


def test_a_run_from_scratch_resumes_with_the_recipe_of_its_optimizer(root, tmp_path):
    settings = {"mode": "scratch", "image_size": 8, "num_steps": 2, "folds": 0}
    settings |= {"model": "wrn-10-0.25", "workdir": tmp_path}
    first = fullmatch_jax.fit(root / "train", optimizer="sgd", **settings)
    config = json.loads((tmp_path / "run.json").read_text())["config"]
    assert (config["method"], config["weight_decay"]) == ("fullmatch", 1e-3)
    assert fullmatch_jax.fit(root / "train", **settings) == first


def test_a_finished_fit_stays_as_it_is_without_its_backbone(root, tmp_path):
    run = shutil.copytree(root / "run", tmp_path / "run")
    kept = {name: (run / name).read_text() for name in ("choice.json", "result.json")}
    settings = QUICK | {"backbone": str(root / "backbone"), "folds": 0}
    fullmatch_jax.fit(root / "train", test=root / "test", workdir=run, **settings)
    assert kept == {name: (run / name).read_text() for name in kept}


@pytest.mark.parametrize(
    "setting", [{"dataset": "folder:/no"}, {"statistics": "running"}]
)
def test_evaluate_refuses_a_setting_that_would_do_nothing(root, setting):
    with pytest.raises(InputError, match="would change nothing"):
        fullmatch_jax.evaluate(root / "run", **setting)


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


def test_two_arrays_with_one_label_each_are_enough(tmp_path):
    pixels = np.uint8([np.full((5, 7), 30), np.full((5, 7), 220)])
    result = fullmatch_jax.fit((pixels, [7, 3]), workdir=tmp_path / "run", **QUICK)
    found = fullmatch_jax.predict(tmp_path / "run", pixels)
    assert (found.labels, found.calibrated, result["top1"]) == (["7", "3"], False, None)


def test_predict_writes_text_and_spares_other_files(root, tmp_path, capsys):
    output = tmp_path / "out.csv"
    arguments = ["predict", f"{root}/run", f"{root}/train", f"--output={output}"]
    cli.main([*arguments, "--every_class"])
    assert "broken.jpg" in capsys.readouterr().err
    rows = read_csv(output)
    assert list(rows[0]) == ["path", "label", "confidence", "<b>x", "'=1+1", "été"]
    assert len(rows) == 60 and {x["label"] for x in rows} == {"<b>x", "'=1+1", "été"}
    assert all(x["confidence"] == x[x["label"]] for x in rows)

    cli.main(arguments)
    output.write_text(output.read_text().replace("été", "mine"))
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert "mine" in output.read_text()


def test_exports_give_predicts_probabilities_without_the_package(root, tmp_path):
    large = Image.open(root / "test" / "été" / "2.png").resize((300, 200))
    large.save(tmp_path / "large.jpg")
    paths = [tmp_path / "large.jpg", *sorted(root.glob("test/*/*"))[::4]]
    for _ in range(2):
        fullmatch_jax.export(root / "run", tmp_path / "model.jax")
    cli.main(
        ["export", f"{root}/run", "--format=savedmodel", f"--output={tmp_path}/saved"]
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", DEPLOYED, *paths],
        cwd=tmp_path,
        env=os.environ | {"XLA_FLAGS": ""},
    )
    expected = fullmatch_jax.predict(
        root / "run", paths, precision="float32"
    ).probabilities
    for actual, count in zip(json.loads(printed), [1, 7] * 3, strict=True):
        np.testing.assert_allclose(actual, expected[:count], atol=1e-4)
    assert json.loads((tmp_path / "saved.json").read_text())["class_names"] == list(
        NAMES
    )
    for path in (tmp_path / "model.jax", tmp_path / "saved" / "saved_model.pb"):
        assert b"fullmatch_jax/" not in path.read_bytes()
    with pytest.raises(InputError, match=r"cannot end in \.onnx"):
        fullmatch_jax.export(root / "run", tmp_path / "model.onnx")
    for occupied in (root / "train", paths[0], root / "run" / "run"):
        with pytest.raises(InputError, match="made elsewhere"):
            fullmatch_jax.export(root / "run", occupied)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_its_table_goes_back_to_fit(root, tmp_path):
    page = Page(fullmatch_jax.report(root / "run", tmp_path / "page.html"))
    assert "<b>x" in page.text and "b" not in dict(page.tags)
    assert (
        "signs of collapse" not in page.text and "nothing is accepted" not in page.text
    )
    sources = [x["src"] for _, x in page.tags if "src" in x]
    assert len(sources) > 30 and all(x.startswith("data:image/") for x in sources)

    table = tmp_path / "page-to-label.csv"
    rows = read_csv(table)
    assert [bool(x["label"]) for x in rows] == [False] * 48 + [True] * 12
    assert float(rows[0]["confidence"]) < float(rows[47]["confidence"])
    filled = table.read_text().replace('"",', f'"{rows[0]["guess"]}",', 1)
    table.write_text(filled)
    fullmatch_jax.report(root / "run", tmp_path / "page.html")
    assert table.read_text() == filled
    fullmatch_jax.fit(table, workdir=tmp_path / "run", **QUICK | {"folds": 0})
    assert len(np.load(tmp_path / "run" / "labeled_indices.npy")) == 13


def test_a_run_from_a_config_is_predicted_and_its_faults_are_reported(root, tmp_path):
    run = shutil.copytree(
        helpers.BACKBONES.with_name("run_format_1"), tmp_path / "$a^$"
    )
    assert not fullmatch_jax.predict(run, root / "test").calibrated
    lines = [x | {"accepted": 0} for x in helpers.logged(run)]
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    text = Page(fullmatch_jax.report([run, root / "run"], tmp_path / "page.html")).text
    assert "nothing is accepted" in text and "signs of collapse" in text
    assert text.count("Recall and confusion") == 2


def test_fine_tuning_resumes_exactly_and_improves(root, tmp_path, monkeypatch, capsys):
    settings = SMALL | {"mode": "finetune", "num_steps": 40, "learning_rate": 0.03}
    settings |= {"val": root / "test", "eval_every": 1, "checkpoint_every": 20}
    fullmatch_jax.fit(root / "train", workdir=tmp_path / "whole", **settings)
    losses = [x["val_loss"] for x in helpers.logged(tmp_path / "whole")]
    assert losses[-1] < losses[0] / 3

    def interrupt(bar, step, values):
        if step == 25:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_show", interrupt)
        fullmatch_jax.fit(root / "train", workdir=tmp_path / "broken", **settings)
    fullmatch_jax.Predictor(tmp_path / "broken")
    assert "is unfinished" in capsys.readouterr().err
    run = stored.open_run(tmp_path / "broken")
    start = run.network.pretrained_variables(frozen=False)["params"]["backbone"][
        "stem"
    ]["kernel"]
    assert run.step == 20 and run.temperature
    assert (
        0
        < np.abs(run.variables["params"]["backbone"]["stem"]["kernel"] - start).max()
        < 0.05
    )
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


def test_predicting_imports_no_training_and_changes_no_file(root):
    before = helpers.contents(root / "run")
    program = f"""
import sys
from fullmatch_jax import cli, files
from fullmatch_jax.runtime import devices, hardware
cli.main(["predict", "{root}/run", "{root}/test"])
assert "fullmatch_jax.inference" in sys.modules
assert "fullmatch_jax.training" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert helpers.contents(root / "run") == before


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
