"""`evaluate --test` and `predict --sort_into`."""

import json
import shutil
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

import fullmatch_jax
from fullmatch_jax import cli
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference import sorting
from tests import helpers
from tests.fitting.shared import SMALL, read_csv

NAMES = ("a:b", "_unknown", "été")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = helpers.write_photos(tmp_path_factory.mktemp("photos"), NAMES)
    fullmatch_jax.fit(root / "train", workdir=root / "run", **SMALL)
    return root


def test_scores_are_scikit_learns_of_what_predict_says(root, tmp_path, capsys):
    test = shutil.copytree(root / "test", tmp_path / "test")
    (test / "été" / "2.png").rename(test / "a:b" / "2.png")
    (test / "new").mkdir()
    (test / "été" / "5.png").rename(test / "new" / "5.png")
    found = fullmatch_jax.predict(root / "run", test)
    truth = [Path(x).parent.name for x in found.paths]
    # None of these may count.
    shutil.copy(root / "train" / "été" / "2.png", test / "été" / "learned.png")
    shutil.copy(test / "été" / "8.png", test / "été" / "copy.png")
    shutil.copy(root / "train" / "unlabeled" / "20.png", test / "loose.png")
    (test / "été" / "broken.png").write_text("no image")

    cli.main(["evaluate", f"{root}/run", f"--test={test}"])
    output, notes = capsys.readouterr()
    scores = json.loads(output)
    assert scores["count"] == 21 and next(iter(scores["classes"])) == "new"
    assert scores["top1"] == pytest.approx(
        100 * metrics.accuracy_score(truth, found.labels)
    )
    expected = metrics.classification_report(
        truth, found.labels, output_dict=True, zero_division=0
    )
    assert scores["balanced_accuracy"] == pytest.approx(
        100 * expected["macro avg"]["recall"]
    )
    for name, x in scores["classes"].items():
        assert x["count"] == expected[name]["support"]
        assert x["recall"] == pytest.approx(100 * expected[name]["recall"])
        assert (x["precision"] or 0) == pytest.approx(100 * expected[name]["precision"])
    assert scores["classes"]["a:b"]["mistaken_for"] == {"été": 1}
    assert all(x in notes for x in ("broken.png", "no label", "fitted with", "'new'"))


def test_a_trained_run_is_scored_on_a_table_and_needs_its_classes(root, tmp_path):
    run, paths = (
        helpers.BACKBONES.with_name("run_format_1"),
        sorted(root.glob("test/*/*")),
    )
    labels = fullmatch_jax.predict(run, paths).labels
    table = tmp_path / "test.csv"
    table.write_text("".join(f"{x};{y}\n" for x, y in zip(paths, labels, strict=True)))
    assert fullmatch_jax.evaluate(run, test=table)["top1"] == 100
    with pytest.raises(InputError, match="one of the run's classes"):
        fullmatch_jax.evaluate(run, test=root / "test")


@pytest.mark.parametrize("link", [[], ["--link"]])
def test_sorting_follows_the_table_and_spares_every_file(root, tmp_path, link):
    photos, out = tmp_path / "photos", tmp_path / "out"
    for i, path in enumerate(sorted(root.glob("test/*/*"))):
        (photos / str(i)).mkdir(parents=True)
        shutil.copy(path, photos / str(i) / "same.png")
    Image.new("RGB", (8, 8), "magenta").save(photos / "odd.png")
    (out / "été").mkdir(parents=True)
    (out / "été" / "same.png").write_text("mine")
    before = helpers.contents(photos)
    middle = np.median(fullmatch_jax.predict(root / "run", photos).confidence)
    line = ["predict", f"{root}/run", str(photos), f"--sort_into={out}", *link]
    cli.main([*line, f"--min_confidence={middle}", f"--output={tmp_path}/table.csv"])

    assert helpers.contents(photos) == before
    places = {
        x: str(k.parent.relative_to(out)) for k, x in helpers.contents(out).items()
    }
    assert places.pop(b"mine") == "été" and len(places) == 22
    folders = {"a:b": "a%3Ab", "_unknown": "%5Funknown", "été": "été"}
    for row in read_csv(tmp_path / "table.csv"):
        wanted = folders[row["label"]]
        wanted = f"_doubtful/{wanted}" if float(row["confidence"]) < middle else wanted
        wanted = "_unknown" if row["unknown"] == "true" else wanted
        assert places[before[Path(row["path"])]] == wanted
    assert {"_unknown", "_doubtful"} < {x.split("/")[0] for x in places.values()}
    assert (out / "_unknown" / "odd.png").is_symlink() == bool(link)

    (out / "_unknown" / "odd.png").rename(out / "été" / "corrected.png")
    corrected = helpers.contents(out)
    cli.main(line)
    assert helpers.contents(out) == corrected


def test_an_inbox_is_sorted_into_the_folder_around_it(root, tmp_path):
    inbox = shutil.copytree(root / "test" / "été", tmp_path / "inbox")
    shutil.copytree(inbox, tmp_path / ".partial-of-a-killed-call")
    cli.main(["predict", f"{root}/run", str(inbox), f"--sort_into={tmp_path}"])
    assert len(helpers.contents(tmp_path)) == 3 * 7


def test_sorting_into_the_photos_is_refused(root, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(
            ["predict", f"{root}/run", f"{root}/test", f"--sort_into={root}/test/x"]
        )
    assert "is within" in capsys.readouterr().err and not (root / "test" / "x").exists()


@given(st.text(min_size=1) | st.text("./_%2E\\", min_size=1))
def test_each_class_has_one_folder_of_its_own(label):
    name = sorting.folder_name(label)
    assert urllib.parse.unquote(name) == label
    assert Path(name).parts == (name,) and name[0] not in "._" and "\0" not in name
