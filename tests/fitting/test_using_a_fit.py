"""From a finished run to predictions, exports and a report."""

import dataclasses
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
from fullmatch_jax import cli
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference import stored
from fullmatch_jax.runtime import devices, hardware
from tests import helpers
from tests.fitting.shared import NAMES, QUICK, read_csv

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


@pytest.mark.parametrize(
    "setting", [{"dataset": "folder:/no"}, {"statistics": "running"}]
)
def test_evaluate_refuses_a_setting_that_would_do_nothing(root, setting):
    with pytest.raises(InputError, match="would change nothing"):
        fullmatch_jax.evaluate(root / "run", **setting)


def test_predict_writes_text_and_spares_other_files(root, tmp_path, capsys):
    output = tmp_path / "out.csv"
    arguments = ["predict", f"{root}/run", f"{root}/train", f"--output={output}"]
    cli.main([*arguments, "--every_class"])
    assert "broken.jpg" in capsys.readouterr().err
    rows = read_csv(output)
    classes = ["<b>x", "'=1+1", "été"]
    assert list(rows[0]) == ["path", "label", "confidence", *classes, "unknown"]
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
    with pytest.raises(InputError, match=r"cannot end in \.tflite"):
        fullmatch_jax.export(root / "run", tmp_path / "model.tflite")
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


def test_a_fits_report_opens_with_its_users_questions(root, tmp_path):
    photos = helpers.write_photos(tmp_path)
    (photos / "test" / "rows" / "1.png").rename(photos / "test" / "plain" / "1.png")
    run = tmp_path / "my run"
    fullmatch_jax.fit(photos / "train", test=photos / "test", workdir=run, **QUICK)
    page = fullmatch_jax.report(run).read_text()
    parts = ["How good", "Where does it fail", "plain/1.png", "do next", "svg+xml"]
    assert sorted(parts, key=page.index) == parts
    text = Page(run / "report.html").text
    assert "It takes 1 image of plain for rows." in text
    assert f"fullmatch export '{run}' --output model.onnx" in text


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
