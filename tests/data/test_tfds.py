"""The real TFDS builders, on small files. Nothing is downloaded."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

import fullmatch_jax
from fullmatch_jax.data import images
from fullmatch_jax.data.sources import load_dataset
from fullmatch_jax.data.tfds import record_index
from fullmatch_jax.errors import InputError
from tests import helpers, source_files

TRAIN, TEST = helpers.stripes(60), helpers.stripes(23, seed=1)


@pytest.fixture(autouse=True)
def download(monkeypatch, tmp_path):
    """Stands in for the network. Set the result of a download with it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    results = []

    def fetch(manager, urls):
        if not results:
            raise ConnectionError("no network")
        return results[0]

    for name in ("download", "download_and_extract"):
        monkeypatch.setattr(tfds.download.DownloadManager, name, fetch)
    return results.append


def decoded(split, side=8):
    return images.load_images(split.images, range(len(split.labels)), (side, side, 3))


def as_set(pixels, labels):
    return {(x.tobytes(), y) for x, y in zip(pixels, labels.tolist(), strict=True)}


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn", "stl10"])
def test_a_shipped_config_finds_its_files_own_order_and_trains(
    name, tmp_path, download
):
    downloaded, pixels, labels = getattr(source_files, name)(tmp_path)
    download(downloaded)
    config = fullmatch_jax.load_config(
        name,
        data_dir=tmp_path / "data",
        num_labels=labels.max() + 1,
        model="wrn-10-0.25",
        batch_size=4,
        unlabeled_ratio=1,
        num_steps=2,
    )
    assert fullmatch_jax.train(config, tmp_path / "run")["step"] == 2
    dataset = load_dataset(config.dataset, config.data_dir)
    np.testing.assert_array_equal(dataset.train.labels, labels)
    np.testing.assert_array_equal(decoded(dataset.train, config.image_size), pixels)
    assert [len(split.labels) for split in dataset.held_out.values()] == [7]


def test_the_imagenet_command_trains_evaluates_saves_and_resumes(tmp_path):
    colors = source_files.imagenet(tmp_path / "data")
    run = tmp_path / "run"
    arguments = [
        f"--config={Path(__file__).parents[2] / 'configs/imagenet.py'}",
        f"--config.data_dir={tmp_path / 'data'}",
        "--config.num_labels=1000",
        "--config.batch_size=2",
        "--config.num_steps=2",
        "--config.checkpoint_every=1",
        "--config.feed=streaming",  # As it is for the whole set.
    ]
    output = helpers.finish(helpers.start({}, run, *arguments))
    assert "resnet-50 with fullmatch at 224 px on 1005 streamed images" in output
    result = json.loads((run / "result.json").read_text())
    assert {"top1", "top5", "anl", "eml"} <= result.keys()

    (run / "checkpoints/2").rename(tmp_path / "2")
    output = helpers.finish(helpers.start({}, run, *arguments))
    assert "Resuming from step 1" in output
    assert json.loads((run / "result.json").read_text()) == result

    dataset = load_dataset("tfds:imagenet2012", str(tmp_path / "data"))
    np.testing.assert_allclose(decoded(dataset.train)[:, 4, 4], colors, atol=3)
    assert dataset.held_out["test"].labels.tolist() == [65, 970, 230]


@pytest.mark.parametrize("form", ["tfrecord", "array_record"])
def test_any_set_is_indexed_once_and_a_damaged_record_is_named(
    tmp_path, monkeypatch, form
):
    unlabeled = (TEST[0], np.full(23, -1))
    splits = {"train": TRAIN, "validation": TEST, "test": unlabeled}
    source_files.store(tmp_path, splits, form=form)
    dataset = load_dataset("tfds:toy", str(tmp_path))
    assert dataset.class_names == ("a", "b", "c") and list(dataset.held_out) == ["test"]
    for split, expected in ((dataset.train, TRAIN), (dataset.held_out["test"], TEST)):
        assert as_set(decoded(split), split.labels) == as_set(*expected)
    with monkeypatch.context() as patch:
        patch.delattr(record_index, "_build_index")
        again = load_dataset("tfds:toy", str(tmp_path))
    assert again.train.fingerprint == dataset.train.fingerprint

    (shard,) = tmp_path.glob("toy/*/*train*-00001-of-*")
    content = shard.read_bytes()
    for damaged in (content[:300] + b"xy" + content[302:], content[:300], b""):
        shard.write_bytes(damaged)
        with pytest.raises(InputError, match=f"Damaged.*{shard.name}"):
            decoded(dataset.train)
        with pytest.raises(InputError, match=f"Damaged.*{shard.name}"):
            load_dataset("tfds:toy", str(tmp_path))
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing"):
        load_dataset("tfds:toy", str(tmp_path))


def test_a_set_with_one_split_gives_up_a_fifth_and_needs_no_tensorflow(tmp_path):
    source_files.store(tmp_path, {"train": TRAIN})
    (tmp_path / "toy/1.0.0/fullmatch-index").write_text("No folder can be made here.")
    dataset = load_dataset("tfds:toy", str(tmp_path))
    assert len(list(tmp_path.glob("cache/**/*.npy"))) == 1
    splits = (dataset.train, dataset.held_out["test"])
    train, test = (as_set(decoded(split), split.labels) for split in splits)
    assert len(test) == 12 and train ^ test == as_set(*TRAIN)

    program = (
        "import sys; from fullmatch_jax.data.sources import load_dataset; "
        f"load_dataset('tfds:toy', {str(tmp_path)!r}).train.images.read(0); "
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("imagenet2012", "Put ILSVRC2012_img_train.tar and .*val.tar in .*/manual/"),
        ("cifar10", r"no network.*put cifar-10-binary.tar.gz \(from .* in .*/manual/"),
        ("fashionmnist", r"Did you mean tfds:fashion_mnist\?"),
        ("cifar10/large", "Cannot open tfds:cifar10/large"),
        ("iris", "not an image classification set"),
    ],
)
def test_says_what_is_missing(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        load_dataset(f"tfds:{name}", str(tmp_path))
