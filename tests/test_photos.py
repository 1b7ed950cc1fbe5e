"""Reading a user's photos and labels, as people really save them."""

import csv
import io
import os
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fullmatch_jax.data import collection, images, label_table, photos
from fullmatch_jax.errors import InputError
from tests import helpers

NAMES = ("crème brûlée", "a, b", "=1+1")


def read(source, **others):
    splits = {"train": source, **others}
    return collection.collect(
        {k: photos.list_labeled(x, k) for k, x in splits.items()}, 8
    )


def content(found):
    """Returns all of a collection that training can see."""
    dataset = collection.reopen(found.manifest)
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
    pixels = images.to_pixels(photo.open(8), (8, 8, 3))
    np.testing.assert_allclose(pixels, np.broadcast_to(color, (8, 8, 3)), atol=3)


@pytest.mark.parametrize("size", [(5, 3), (2, 30), (9, 8), (300, 200)])
def test_the_cache_gives_training_the_pixels_that_predict_sees(size, train):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(noise).save(path := train / "new.jpg")
    source = collection.reopen(read(train).manifest).train.images
    index = [source.name(i) for i in range(61)].index(str(path))
    expected = images.to_pixels(photos.Photo(str(path)).open(8), (8, 8, 3))
    np.testing.assert_array_equal(images.load_image(source, index, (8, 8, 3)), expected)


def test_the_cache_decodes_once_and_notices_a_change(train, monkeypatch):
    path = train / "loose.bmp"
    Image.new("RGB", (8, 8), "red").save(path)
    first, opened, original = content(read(train)), [], photos.Photo.open
    monkeypatch.setattr(
        photos.Photo, "open", lambda *x: opened.append(x[0].name) or original(*x)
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
    assert "exceeds limit" in error.reason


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
    for name in ("Training", "train"):
        train = train.rename(train.with_name(name))
        with pytest.raises(InputError, match="holds splits and not classes"):
            read(train.parent)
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
    found = photos.list_labeled(train, "labeled", [str(train / "a, b"), str(test)])
    assert {x.label for x in found} == {None, NAMES[0], NAMES[2]}


@pytest.mark.parametrize(
    ("encoding", "separator", "top", "change"),
    [
        ("utf-8", ",", [], list),
        ("utf-8-sig", ";", [["sep="], [], ["Label ", "File Name"]], lambda x: x[::-1]),
        (
            "cp1252",
            ";",
            [["My photos", ""], ["path", "label"]],
            lambda x: [x[0].replace("/", "\\"), f" {x[1]} "],
        ),
        ("utf-16", "\t", [["", "path", "class", "notes"]], lambda x: [1, *x, "a; b"]),
        ("utf-8", ",", [["path", "label", "mask"]], lambda x: [*x, f"masks/{x[0]}"]),
        ("utf-8", ",", [["Datei", "Art"]], lambda x: [*x, "", ""]),
    ],
)
def test_a_spreadsheets_csv_is_the_same_data(encoding, separator, top, change, train):
    with (train / "labels.csv").open("w", encoding=encoding, newline="") as file:
        table = [*top, *map(change, rows(train)[::-1]), ["", ""]]
        csv.writer(file, delimiter=separator).writerows(table)
    assert content(read(train / "labels.csv")) == content(read(train))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nmissing.png,a", r"Line 2 of .* names missing\.png"),
        ("path,label\nx.png,-1", "Line 2 .* Leave it blank"),
        ("path,label\nx.png,NA", "Line 2 .* Leave it blank"),
        ("path,label\nx.png,Rose\nx.png,rose", "Line 3 .*'rose', but others 'Rose'"),
        ("path,label\nx.png,a,b", "more cells than the header"),
        ("path,label\nx.png,a\n,b", "Line 3 .* no path"),
        ("x.png,a,b", "which column"),
        ("", "must be a CSV file"),
    ],
)
def test_a_fault_in_a_csv_is_named(text, message, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "x.png")
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "labels.csv")


def test_labels_may_differ_in_case_as_their_folders_do(tmp_path):
    (path := tmp_path / "labels.csv").write_text("new/3.png,A\nA/1.png,A\na/2.png,a")
    assert [row[2] for row in label_table.read_labels(str(path))] == ["A", "A", "a"]


@given(st.text("=+-@'\",;NA1 é\n", min_size=1).filter(lambda x: x == x.strip()))
def test_a_written_label_is_no_formula_and_reads_back(tmp_path_factory, label):
    text = label_table.format_rows([("path", "label"), ("-a.png", label)])
    assert all(x[0] not in "=+-@" for row in csv.reader(io.StringIO(text)) for x in row)
    path = tmp_path_factory.mktemp("table") / "labels.csv"
    path.write_text(text)
    assert [row[1:] for row in label_table.read_labels(str(path))] == [
        ("-a.png", label)
    ]


def test_arrays_are_the_same_data_as_files(train):
    paths, labels = zip(*rows(train), strict=True)
    pixels = np.stack([np.asarray(Image.open(train / path)) for path in paths])
    assert content(read((pixels, labels))) == content(read(train))
    numbers = [10, 2, -1, None, np.nan, 2.0] * 10
    assert content(read((pixels, numbers)))[0] == ("2", "10")
    with pytest.raises(InputError, match=r"train\[0\] must be uint8"):
        read((pixels / 255, labels))
    with pytest.raises(InputError, match="Put a single image in a list"):
        list(photos.list_images(pixels[0], "images"))
