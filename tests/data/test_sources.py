import gzip
import shutil
import struct
import unicodedata

import numpy as np
import pytest
import sklearn.datasets
from PIL import Image

from fullmatch_jax.data import images
from fullmatch_jax.data.dataset import Reading
from fullmatch_jax.data.decoding import PixelRecipe
from fullmatch_jax.data.photos.folder import ImageFiles
from fullmatch_jax.data.sources import load_dataset
from fullmatch_jax.errors import InputError
from tests import helpers

IMAGES, LABELS = helpers.stripes(60)


def pixels_of(split, shape=(8, 8, 3)):
    return images.load_images(split.images, range(len(split.labels)), shape)


def test_digits_are_split_without_overlap():
    dataset = load_dataset("digits")
    train, test = dataset.train, dataset.held_out["test"]
    assert (len(train.labels), len(test.labels)) == (1297, 500)
    assert not {x.tobytes() for x in train.images} & {x.tobytes() for x in test.images}
    np.testing.assert_array_equal(
        np.bincount(train.labels) + np.bincount(test.labels),
        np.bincount(sklearn.datasets.load_digits().target),
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"train_labels": LABELS.astype(np.uint8)[:, None]},  # As in MedMNIST.
        {"train_labels": LABELS.astype(float), "train_images": IMAGES.astype(float)},
        {"train_images": np.asfortranarray(IMAGES.astype(">i4"))},
    ],
)
def test_an_npz_saved_another_way_is_the_same_data(tmp_path, changes):
    clean = load_dataset(f"npz:{helpers.write_npz(tmp_path / 'clean.npz')}")
    helpers.write_npz(tmp_path / "other.npz", **changes)
    other = load_dataset("npz:other.npz", data_dir=str(tmp_path))
    np.testing.assert_array_equal(pixels_of(other.train), IMAGES)
    assert other.train.fingerprint == clean.train.fingerprint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test_labels": None}, "test_labels is missing"),
        ({"val_images": IMAGES}, "val_labels is missing"),
        ({"train_images": IMAGES / 255}, "whole numbers from 0 to 255"),
        ({"train_images": IMAGES > 100}, "scale its pixels"),
        ({"train_images": IMAGES.astype(np.uint16) * 256}, "from 0 to 255"),
        ({"train_images": IMAGES.transpose(0, 3, 1, 2)}, r"not \[60, 3, 8, 8\]"),
        ({"train_labels": LABELS[:-1]}, "each of 60 images"),
        ({"train_labels": np.where(LABELS, LABELS, np.nan)}, "whole numbers"),
        ({"train_labels": LABELS.astype(str)}, "whole numbers"),
        ({"train_labels": LABELS.astype(object)}, "allow_pickle"),
        ({"train_labels": LABELS + 1}, "no class 0"),
        ({"train_labels": LABELS * 0}, "two classes"),
        ({"test_labels": np.full(23, -1)}, "test_labels holds -1"),
        ({"test_images": IMAGES[:0]}, "test_images is empty"),
    ],
)
def test_refuses_a_bad_npz(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_dataset(f"npz:{helpers.write_npz(tmp_path / 'bad.npz', **changes)}")


def test_refuses_a_truncated_npz(tmp_path):
    path = helpers.write_npz(tmp_path / "cut.npz")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"cut\.npz"):
        load_dataset(f"npz:{path}")


def test_a_folder_is_read_in_sorted_order_whatever_else_is_in_it(tmp_path):
    clean = load_dataset(f"folder:{helpers.write_folder(tmp_path / 'clean')}")
    order = np.argsort(LABELS, kind="stable")
    np.testing.assert_array_equal(pixels_of(clean.train), IMAGES[order])
    np.testing.assert_array_equal(clean.train.labels, LABELS[order])

    root = helpers.write_folder(tmp_path / "messy")
    for name in (
        "0/._000.png",
        "0/Thumbs.db",
        "__MACOSX/a.png",
        ".cache/a.png",
        "0/a.txt",
    ):
        (root / "train" / name).parent.mkdir(exist_ok=True)
        (root / "train" / name).write_text("not an image")
    (root / "train/1/001.png").rename(root / "train/1/001.PNG")
    for split, form in (("train", "NFD"), ("test", "NFC")):
        (root / split / "2").rename(root / split / unicodedata.normalize(form, "é, b"))
    messy = load_dataset(f"folder:{root}")
    assert messy.class_names == ("0", "1", "é, b")
    assert messy.train.fingerprint == clean.train.fingerprint


@pytest.mark.parametrize("place", ["unlabeled/a", "train/Unlabelled", "train"])
def test_a_folders_unlabeled_images_make_no_class(tmp_path, place):
    root = helpers.write_folder(tmp_path)
    (root / place).mkdir(parents=True, exist_ok=True)
    shutil.copy(root / "train/0/000.png", root / place / "extra.png")
    dataset = load_dataset(f"folder:{root}")
    assert dataset.class_names == ("0", "1", "2")
    assert np.bincount(dataset.train.labels + 1).tolist() == [1, 20, 20, 20]


@pytest.mark.parametrize("name", ["train", "train/2", "test/2", "train/1/001.png"])
def test_a_link_counts_as_what_it_points_to(tmp_path, name):
    root = helpers.write_folder(tmp_path / "data")

    def fingerprints():
        dataset = load_dataset(f"folder:{root}")
        return dataset.train.fingerprint, dataset.held_out["test"].fingerprint

    expected = fingerprints()
    (root / name).symlink_to((root / name).rename(tmp_path / "elsewhere"))
    (root / "train/dangling").symlink_to(tmp_path / "nowhere")
    assert fingerprints() == expected


def test_held_out_images_are_left_out_of_training(tmp_path):
    root = helpers.write_folder(tmp_path / "data")
    clean = load_dataset(f"folder:{root}")
    shutil.copy(root / "test/0/000.png", root / "train/0/copy.png")
    Image.open(root / "test/1/001.png").save(root / "train/1/converted.bmp")
    found = load_dataset(f"folder:{root}")
    assert found.train.fingerprint == clean.train.fingerprint
    assert "Left out 2 train images" in found.notes[-1]
    assert found.reading.copies == ("train/0/copy.png", "train/1/converted.bmp")
    moved = shutil.copytree(root, tmp_path / "moved")
    again = load_dataset(f"folder:{moved}", reading=found.reading)
    assert again.train.fingerprint == clean.train.fingerprint
    shutil.rmtree(root / "test")
    shutil.copytree(root / "train", root / "test")
    with pytest.raises(InputError, match="class '0' has none left"):
        load_dataset(f"folder:{root}")


def test_a_run_of_an_earlier_format_lists_its_folder_as_it_did(tmp_path):
    root = helpers.write_folder(tmp_path)
    shutil.copy(root / "test/0/000.png", root / "train/0/copy.png")
    shutil.copy(root / "train/0/000.png", root / "train/0/no ending")
    shutil.copytree(root / "test", root / "valid")
    found = load_dataset(f"folder:{root}", reading=Reading(exact_names=True))
    assert len(found.train.labels) == 61 and list(found.held_out) == ["test"]


def test_a_folders_fingerprint_follows_content(tmp_path):
    root = helpers.write_folder(tmp_path)
    fingerprints = set()
    for shade in ("red", "blue"):  # The two files have one name and one size.
        Image.new("RGB", (8, 8), shade).save(root / "train/0/a.bmp")
        fingerprints.add(load_dataset(f"folder:{root}").train.fingerprint)
    assert len(fingerprints) == 2


def test_refuses_a_bad_folder(tmp_path):
    root = helpers.write_folder(tmp_path)
    broken = root / "train/0/000.png"
    broken.write_bytes(broken.read_bytes()[:100])
    with pytest.raises(InputError, match=r"Cannot decode .*000\.png"):
        pixels_of(load_dataset(f"folder:{root}").train)
    shutil.rmtree(root / "train/2")
    with pytest.raises(InputError, match=r"test/2/002\.png is not in a class"):
        load_dataset(f"folder:{root}")
    shutil.rmtree(root / "train/1")
    with pytest.raises(InputError, match="at least two class folders"):
        load_dataset(f"folder:{root}")
    with pytest.raises(InputError, match="no folder"):
        load_dataset(f"folder:{root / 'train'}")


@pytest.mark.parametrize(
    "form", ["turned", "16-bit", "P", "RGBA", "LA", "CMYK", "clear"]
)
def test_an_image_saved_another_way_gives_the_same_pixels(tmp_path, form):
    grey = IMAGES[1, ..., 0].copy()
    grey[0] = 255
    image, exif = Image.fromarray(grey), Image.Exif()
    if form == "turned":
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    elif form == "16-bit":
        image = Image.fromarray(grey.astype(np.uint16) * 257)
    elif form == "clear":  # Transparent black in place of white.
        image = Image.fromarray(np.dstack([grey % 255, (grey < 255) * np.uint8(255)]))
    else:
        image = image.convert(form)
    path = tmp_path / ("image.tif" if form == "CMYK" else "image.png")
    image.save(path, exif=exif)
    actual = images.load_image(ImageFiles([str(path)], PixelRecipe()), 0, (8, 8, 3))
    np.testing.assert_array_equal(actual, np.dstack([grey] * 3))


def test_mnists_format(tmp_path):
    images, labels = helpers.stripes(6)
    for prefix in ("train", "t10k"):
        for name, x in {"images-idx3": images[..., 0], "labels-idx1": labels}.items():
            header = struct.pack(f">HBB{x.ndim}I", 0, 8, x.ndim, *x.shape)
            path = tmp_path / f"{prefix}-{name}-ubyte.gz"
            path.write_bytes(gzip.compress(header + np.uint8(x).tobytes()))
    dataset = load_dataset(f"idx:{tmp_path}")
    np.testing.assert_array_equal(dataset.train.images, images[..., :1])
    np.testing.assert_array_equal(dataset.held_out["test"].labels, labels)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=path.name):
        load_dataset(f"idx:{tmp_path}")
