"""Reading a user's photos and labels, as people really save them."""

import os
import shutil
import sqlite3
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from fullmatch_jax.data import cache, images, photos
from fullmatch_jax.data.decoding import PixelRecipe
from fullmatch_jax.data.photos import collection
from fullmatch_jax.errors import InputError
from tests import helpers

NAMES = ("crème brûlée", "a, b", "=1+1")


def read(source, **others):
    return collection.collect(photos.list_splits(source, **others)[0], 8)


def content(found):
    """Returns all of a collection that training can see."""
    dataset = found.open()
    return dataset.class_names, dataset.train.fingerprint


@pytest.fixture
def train(tmp_path):
    return helpers.write_photos(tmp_path, NAMES) / "train"


def rows(train):
    return [
        [str(path.relative_to(train)), path.parent.name.replace("unlabeled", "")]
        for path in sorted(train.rglob("*.png"))
    ]


def test_a_messy_folder_is_the_same_data_as_a_clean_one(train):
    clean = content(read(train))
    formats = {"PNG": {}, "bmp": {}, "Tiff": {}, "webp": {"lossless": True}}
    for i, path in enumerate(list(train.rglob("*.png"))):
        suffix, options = list(formats.items())[i % 4]
        image, new = Image.open(path).copy(), path.with_name(f"é {i}, x.{suffix}")
        if suffix == "PNG":  # Stored on its side, with an alpha channel.
            exif = Image.Exif()
            exif[0x0112] = 6
            image, options = image.rotate(90).convert("RGBA"), {"exif": exif}
        path.unlink()
        image.save(new, **options)
    (train / NAMES[0]).rename(train / unicodedata.normalize("NFD", NAMES[0]))
    (train / "unlabeled").rename(train / "Unlabelled")
    shutil.move(next((train / "Unlabelled").iterdir()), train)
    shutil.copy(next((train / "a, b").iterdir()), train / "Unlabelled")
    for litter in ("__MACOSX/a.png", ".git/a.png", "a, b/._a.png", "a, b/Thumbs.db"):
        (train / litter).parent.mkdir(exist_ok=True)
        (train / litter).write_bytes(b"litter")
    (train / "a, b" / "broken.jpg").write_bytes(b"")
    (train / "a, b" / "gone.jpg").symlink_to("nowhere")

    messy = read(train)
    assert content(messy) == clean
    assert [x.name.rpartition("/")[2] for x in messy.skipped] == [
        "broken.jpg",
        "gone.jpg",
    ]
    assert messy.num_copies == 1


@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGB", "a.HEIC"), ("CMYK", "a.jpg"), ("P", "a.png"), ("I;16", "a.tif")],
)
def test_a_format_keeps_its_colors(mode, name, tmp_path):
    color = (51, 51, 51) if mode == "I;16" else (204, 102, 51)
    image = Image.new("RGB", (64, 48), color)
    image = (
        Image.new(mode, (64, 48), 51 * 257) if mode == "I;16" else image.convert(mode)
    )
    image.save(tmp_path / name)
    (photo,) = photos.list_images(tmp_path, "images")
    pixels = images.to_pixels(photo.open(8, PixelRecipe()), (8, 8, 3))
    np.testing.assert_allclose(pixels, np.broadcast_to(color, (8, 8, 3)), atol=3)


@pytest.mark.parametrize("size", [(5, 3), (2, 30), (9, 8), (300, 200)])
def test_the_cache_gives_training_the_pixels_that_predict_sees(size, train):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(noise).save(path := train / "new.jpg")
    source = read(train).open().train.images
    index = [source.name(i) for i in range(61)].index(str(path))
    expected = images.to_pixels(
        photos.Photo(str(path)).open(8, PixelRecipe()), (8, 8, 3)
    )
    np.testing.assert_array_equal(images.load_image(source, index, (8, 8, 3)), expected)


def test_the_cache_decodes_once_and_notices_a_change(train, monkeypatch):
    path = train / "loose.bmp"
    Image.new("RGB", (8, 8), "red").save(path)
    first, opened, original = content(read(train)), [], photos.Photo.content
    monkeypatch.setattr(
        photos.Photo, "content", lambda *x: opened.append(x[0].name) or original(*x)
    )
    assert content(read(train)) == first and not opened
    before = path.stat()
    Image.new("RGB", (8, 8), "blue").save(path)  # Of the same size, and the same date.
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert content(read(train)) != first and opened == [str(path)]


def test_an_image_past_the_pixel_limit_is_refused_by_its_header(train):
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    real = (train / "a, b" / "1.png").read_bytes()
    checksum = struct.pack(">I", zlib.crc32(header))
    (train / "huge.png").write_bytes(real[:12] + header + checksum + real[33:])
    (error,) = read(train).skipped
    assert "exceed" in error.reason


def test_a_held_out_image_is_left_out_of_training(train):
    test = train.with_name("test")
    clean = content(read(train, test=test))
    Image.open(test / "a, b" / "1.png").save(train / "unlabeled" / "other name.bmp")
    shutil.copy(test / "a, b" / "4.png", train / "a, b" / "copy.png")
    found = read(train, test=test)
    assert (content(found), found.num_left_out) == (clean, 2)
    with pytest.raises(InputError, match="no val images"):
        read(train, test=test, val=test)


def test_faults_in_a_folder_are_named(train):
    (train / "lost").mkdir()
    (train / "lost" / "only.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"class 'lost' has no .*only\.png"):
        read(train)
    shutil.rmtree(train / "lost")
    with pytest.raises(InputError, match=r"test image .*png has no label"):
        read(train, test=train / "unlabeled")
    shutil.copy(train / "a, b" / "1.png", train / "=1+1" / "again.png")
    with pytest.raises(InputError, match=r"two labels: .*again\.png.*a, b/1\.png"):
        read(train)
    shutil.rmtree(train / "=1+1")
    shutil.rmtree(train / "a, b")
    with pytest.raises(InputError, match="only the class 'crème brûlée'"):
        read(train)


def test_a_folder_given_as_another_role_is_no_class(train):
    (train / "pool").symlink_to(test := train.with_name("test"))
    found, _ = photos.list_splits(train, train / "a, b", test=test)
    assert {x.label for x in found["train"]} == {None, NAMES[0], NAMES[2]}


def test_arrays_are_the_same_data_as_files(train):
    paths, labels = zip(*rows(train), strict=True)
    pixels = np.stack([np.asarray(Image.open(train / path)) for path in paths])
    assert content(read((pixels, labels))) == content(read(train))
    numbers = [10, "2.0", "-1.0", None, np.nan, 2.0] * 10
    assert content(read((pixels, numbers)))[0] == ("2", "10")
    with pytest.raises(InputError, match=r"labeled\[0\] must be uint8"):
        read((pixels / 255, labels))
    with pytest.raises(InputError, match="Put a single image in a list"):
        list(photos.list_images(pixels[0], "images"))


@pytest.mark.parametrize(
    ("train_name", "test_name", "role"),
    [
        ("train", "test", "test"),
        ("training_set", "test_set", "test"),
        ("Training", "Testing", "test"),
        ("train", "dev", "val"),
        ("train2017", "valid", "val"),
        ("train_cropped", "test_cropped", "test"),
        ("Training Data", "Test Data (1)", "test"),
        ("seg_train/seg_train", "seg_test/seg_test", "test"),
    ],
)
def test_splits_are_used_as_splits(train, train_name, test_name, role):
    test, root = train.with_name("test"), train.with_name("root")
    expected = read(train, **{role: test}).open()
    shutil.copytree(train, root / train_name)
    shutil.copytree(test, root / test_name)
    found = read(root).open()
    assert found.class_names == expected.class_names
    assert found.train.fingerprint == expected.train.fingerprint
    assert found.held_out[role].fingerprint == expected.held_out[role].fingerprint
    assert f"{role} split is {root}" in " ".join(photos.list_splits(root)[1])
    with pytest.raises(InputError, match=f"a {role} split of their own"):
        read(root, **{role: test})


@pytest.mark.parametrize(
    "names", [["train"], ["freight_train", "covid_test"], ["bad_test", "good_test"]]
)
def test_a_class_may_have_a_splits_word_in_its_name(train, names):
    for old, new in zip(NAMES, names, strict=False):
        (train / new).mkdir()
        (train / old).rename(train / new / "part")
    assert set(content(read(train))[0]) == {*names, *NAMES[len(names) :]}


def test_a_folder_that_could_be_a_split_or_a_class_is_refused(train):
    train.with_name("test").rename(train.with_name("samples"))
    with pytest.raises(InputError, match="or a class beside samples"):
        read(train.parent)


def test_a_plainly_named_split_wins(train):
    for name in ("test2", "eval", "masks_train"):
        shutil.copytree(train, train.with_name(name))
    found, notes = photos.list_splits(train.parent)
    assert (len(found["train"]), len(found["test"])) == (60, 21)
    assert sum(note.startswith("Left out") for note in notes) == 3


@pytest.mark.parametrize(
    ("ending", "form"), [(".jp2", "JPEG2000"), ("", "PNG"), (".001", "TIFF")]
)
def test_an_image_is_found_whatever_its_ending(train, ending, form):
    clean = content(read(train))
    for path in list((train / "a, b").iterdir()):
        Image.open(path).save(path.with_suffix(ending), form)
        path.unlink()
    for name in ("a.txt", "b.txt", "README"):
        (train / name).write_text("notes")
    assert content(read(train)) == clean
    assert "2 .txt, 1 no ending" in photos.list_splits(train)[1][-1]


def test_a_class_with_no_readable_file_is_an_error(train):
    (train / "scans").mkdir()
    (train / "scans" / "1.dcm").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(InputError, match=r"scans has no image .*\.dcm"):
        read(train)


def test_links_that_loop_give_each_file_once(train):
    clean = photos.list_splits(train)[0]
    for name, target in {"a": ".", "b": ".", "c": ".."}.items():
        (train / "a, b" / name).symlink_to(target)
    assert photos.list_splits(train)[0] == clean


def test_a_damaged_cache_entry_is_made_again(train):
    source = read(train).open().train.images
    expected = source.read(0)
    with sqlite3.connect(cache.Cache()._path) as database:
        damaged = expected[:-64] + bytes(64)
        query = "UPDATE blobs SET value = ? WHERE value = ?"
        assert database.execute(query, (damaged, expected)).rowcount == 1
    assert source.read(0) == expected


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_MAX_BYTES", 3_000_000)
    for day, new, used in [(0, "a", ""), (5, "b", ""), (10, "c", "a"), (15, "d", "")]:
        monkeypatch.setattr(cache, "_today", lambda day=day: day)
        entries = cache.Cache()
        entries.put({new: bytes(1_000_000)})
        entries.get(used)
        entries.close()
    assert [key for key in "abcd" if cache.Cache().get(key)] == ["a", "c", "d"]
    assert entries._path.stat().st_size < 3_500_000
