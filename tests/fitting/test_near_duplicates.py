"""Copies, bursts and groups stay on one side of every split, with the real backbone."""

import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

import fullmatch_jax
from fullmatch_jax.fitting import propagation, splitting
from tests import helpers
from tests.fitting.shared import SMALL


def shots(photo, left, top):
    """Returns a part of a photo, a smaller JPEG of it, and a shifted shot."""
    first = photo.crop((left, top, left + 130, top + 130))
    first.resize((100, 100)).save(content := io.BytesIO(), "JPEG", quality=70)
    return [
        first,
        Image.open(content),
        photo.crop((left + 3, top + 2, left + 135, top + 132)),
    ]


def test_copies_and_bursts_do_not_inflate_a_score(tmp_path, monkeypatch):
    helpers.find_backbone(helpers.SIGLIP)
    photo = Image.fromarray(load_sample_images().images[0])
    objects = [shots(photo, x, y) for x in range(0, 500, 125) for y in (20, 155, 290)]
    # The labels mean nothing, so only a twin can tell a held-out image's.
    labels = np.repeat(np.random.default_rng(0).permutation(12) % 2, 3)
    images = [x for each in objects for x in each]
    result = fullmatch_jax.fit((images, labels), workdir=tmp_path / "run")
    assert result["balanced_accuracy"] < 75
    assert np.ptp(result["balanced_interval"]) > 40  # As for 12 images, and not 36.

    train, test = (images[:30:3], labels[:30:3]), (images[1::3], labels[1::3])
    result = fullmatch_jax.fit(train, test=test, workdir=tmp_path / "tested")
    assert result["num_unscored"] == 10
    assert fullmatch_jax.evaluate(tmp_path / "tested")["top1"] == result["top1"]

    monkeypatch.setattr(splitting, "_LOOSENESS", 0)
    assert fullmatch_jax.fit((images, labels), workdir=tmp_path / "naive")["top1"] > 90


@pytest.mark.parametrize("title", ["group", "Group_ID"])
def test_a_group_column_is_honored(tmp_path, title, monkeypatch):
    root = helpers.write_photos(tmp_path)
    rows = [f"path,split,{title},kind"]
    for path in sorted(root.glob("t*/*/*.png")):
        split, label, number = path.parts[-3], path.parent.name, int(path.stem)
        # Two groups for each class's labels, and four images more in some group.
        group = f"{label}{number // 6}" if split == "train" and number < 12 else ""
        given = {("test", 0): "plain0", ("test", 1): "new", ("train", 13): "new"}
        given["train", 15] = "plain1"
        rows.append(f"{path},{split},{given.get((split, number), group)},{label}")
    (root / "labels.csv").write_text("\n".join(rows))
    result = fullmatch_jax.fit(root / "labels.csv", workdir=tmp_path / "run", **SMALL)
    assert (result["num_unscored"], result["num_left_out"]) == (1, 1)

    (root / "labels.csv").write_text("\n".join(x for x in rows if ",test," not in x))
    hidden, solve = [], propagation.propagated_head

    def counting(task, graph, labels):
        hidden.append(np.sum(labels == propagation.HELD_OUT))
        return solve(task, graph, labels)

    monkeypatch.setattr(propagation, "propagated_head", counting)
    result = fullmatch_jax.fit(root / "labels.csv", workdir=tmp_path / "run", **SMALL)
    assert result["balanced_accuracy"] == 100
    assert sorted(hidden) == [0, 6, 7]  # A fold takes its unlabeled twin along.
    assert result["balanced_interval"][0] < 70  # As for 6 images, and not 12.
