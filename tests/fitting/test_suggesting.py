"""What to label next, against scikit-activeml and on files."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skactiveml.pool import MaxHerding
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize

import fullmatch_jax
from fullmatch_jax import cli
from fullmatch_jax.errors import InputError
from fullmatch_jax.fitting import pool, selection
from tests import helpers
from tests.fitting.shared import SMALL, read_csv
from tests.helpers import class_of

FLAGS = [f"--backbone={SMALL['backbone']}", "--config.image_size=8"]


def clusters(seed, count=120):
    generator = np.random.default_rng(seed)
    centers = generator.standard_normal((5, 8))[generator.integers(5, size=count)]
    return normalize(centers + generator.standard_normal(centers.shape) / 2)


def first(count, *arguments):
    return list(itertools.islice(selection.select(*arguments), count))


@given(st.integers(0, 1000), st.integers(0, 6))
def test_with_no_doubt_the_picks_are_scikit_activemls(seed, num_labeled):
    points, labels = clusters(seed), np.full(120, np.nan)
    labels[:num_labeled] = 0
    theirs = MaxHerding(metric_dict={"gamma": selection.GAMMA}, random_state=0)
    for row in first(8, points, np.ones(120), range(num_labeled)):
        # Two images that cover only each other tie, and either will do.
        _, (utilities,) = theirs.query(points, labels, return_utilities=True)
        assert utilities[row] == pytest.approx(np.nanmax(utilities), abs=1e-7)
        labels[row] = 0


@given(st.integers(0, 1000))
def test_each_pick_adds_most_to_the_weighted_coverage(seed):
    points, taken = clusters(seed), [3, 4]
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(3), 120)
    top = np.sort(probabilities)
    weights, kernel = (
        1.1 - top[:, 2] + top[:, 1],
        rbf_kernel(points, gamma=selection.GAMMA),
    )
    for row in first(
        30, points.astype(np.float32), selection.weigh(probabilities), taken
    ):
        totals = np.maximum(kernel, kernel[taken].max(axis=0)) @ weights
        assert row not in taken and totals[row] > totals.max() - 1e-4
        taken.append(row)


def test_a_sample_changes_little_when_photos_are_added():
    photos = [pool.Photo(f"/{i}.png") for i in range(1010)]
    before, after = (set(pool.sample(x, 100)) for x in (photos[:1000], photos))
    assert (
        len(before) == 100 and len(before & after) >= 90 and before != set(photos[:100])
    )


def test_rounds_of_suggestions_go_straight_into_fit(loose_photos, tmp_path, capsys):
    table = tmp_path / "labels.csv"
    line = ["suggest", str(loose_photos), "--count=3", f"--output={table}", *FLAGS]
    for _ in range(2):
        cli.main(line)
    rows = read_csv(table)
    assert all(list(x) == ["path", "label"] and not x["label"] for x in rows)
    assert sorted(class_of(x["path"]) for x in rows) == [0, 1, 2]

    filled = "path;label;note\n" + "".join(
        f"{x['path']};{class_of(x['path'])};mine\n" for x in rows
    )
    table.write_text(filled)
    with pytest.raises(SystemExit, match="2"):
        cli.main(line)
    assert table.read_text() == filled and "--append" in capsys.readouterr().err
    cli.main([*line, "--append"])
    lines = table.read_text().replace('"', "").splitlines()
    assert (
        lines[:4] == filled.splitlines() and len({x.split(";")[0] for x in lines}) == 7
    )

    run = tmp_path / "run"
    cli.main(
        ["fit", str(table), f"--unlabeled={loose_photos}", f"--workdir={run}", *FLAGS]
    )
    printed = capsys.readouterr().out
    assert "3 labeled and 57 unlabeled" in printed and "copies" not in printed
    found = fullmatch_jax.predict(run, loose_photos)
    assert (
        np.mean(
            [
                y == str(class_of(x))
                for x, y in zip(found.paths, found.labels, strict=True)
            ]
        )
        > 0.9
    )


def test_a_class_that_has_no_label_comes_first(loose_photos):
    paths = sorted(loose_photos.iterdir())
    labels = [
        class_of(x) if class_of(x) and i % 4 == 0 else None for i, x in enumerate(paths)
    ]
    (chosen,) = fullmatch_jax.suggest((paths, labels), 1, **SMALL)
    assert class_of(chosen) == 0


def test_copies_near_duplicates_and_test_images_are_passed_over(
    loose_photos, tmp_path, capsys
):
    for number in range(6):
        pixels = np.array(Image.open(loose_photos / f"{number}.png"))
        Image.fromarray(pixels).save(loose_photos / f"{number}.copy.bmp")
        pixels[0, 0] += 2
        Image.fromarray(pixels).save(loose_photos / f"{number}.near.png")
    rows = [
        f"{x},,{'test' if x.name == '0.png' else 'train'}\n"
        for x in loose_photos.iterdir()
    ]
    (table := tmp_path / "table.csv").write_text("path,label,split\n" + "".join(rows))
    chosen = fullmatch_jax.suggest(table, 100, **SMALL)
    objects = [x.rpartition("/")[2].partition(".")[0] for x in chosen]
    assert len(objects) == len(set(objects)) > 40 and "0" not in objects
    assert f"Only {len(chosen)} images" in capsys.readouterr().err


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("count", [2, 3])
def test_a_few_images_are_all_suggested(count):
    assert len(fullmatch_jax.suggest(helpers.stripes(count)[0], 5, **SMALL)) == count


def test_arrays_and_folders_that_are_no_classes_are_pools(tmp_path):
    chosen = fullmatch_jax.suggest(helpers.stripes(30)[0], 2, **SMALL)
    assert len(set(chosen)) == 2 and all(x.startswith("images[") for x in chosen)
    root = helpers.write_photos(tmp_path)
    assert len(fullmatch_jax.suggest(root / "test", 5, **SMALL)) == 5
    assert all("/unlabeled/" in x for x in fullmatch_jax.suggest(root, 20, **SMALL))
    with pytest.raises(InputError, match="the only image"):
        fullmatch_jax.suggest(helpers.stripes(1)[0], 1, **SMALL)
    with pytest.raises(InputError, match="count must be"):
        fullmatch_jax.suggest(root, 0, **SMALL)
