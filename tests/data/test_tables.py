"""CSV files of labels, as people and programs really save them."""

import csv
import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fullmatch_jax.data.photos import label_table, spreadsheet
from fullmatch_jax.errors import InputError

ROWS = [("a/1.png", "crème brûlée"), ("a/2.png", "a, b"), ("b/3.png", "")]


@pytest.fixture
def read(tmp_path):
    """Returns what reads a table beside three images, as `(path, label, split)`."""
    for name, _ in ROWS:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name)

    def read(content, **options):
        path = tmp_path / "labels.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        rows, *_ = label_table.read_labels(
            str(path), label_table.TableOptions(**options)
        )
        return [(os.path.relpath(x.path, tmp_path), *x[1:3]) for x in rows]

    return read


def labels(rows):
    return [label for _, label, _ in rows]


@pytest.mark.parametrize(
    ("encoding", "separator", "top", "change"),
    [
        ("utf-8", ",", [], list),
        ("utf-8-sig", ";", [["sep="], [], ["Label ", "File Name"]], lambda x: x[::-1]),
        (
            "utf-8",
            ";",
            [["My photos", ""], ["Saved on", "Monday"], ["path", "label"]],
            lambda x: [x[0].replace("/", "\\"), f" {x[1]} "],
        ),
        ("utf-16", "\t", [["", "path", "class", "notes"]], lambda x: [1, *x, "a; b"]),
        ("utf-8", ",", [["path", "label", "mask"]], lambda x: [*x, f"masks/{x[0]}"]),
        ("utf-8", ",", [["image", "Leaf.Type"]], list),  # R
        ("utf-8", ",", [["path", "label", "notes"]], lambda x: [*x, "test"]),
        ("utf-8", ",", [["Datei", "Art"]], lambda x: [*x, "", ""]),
        ("utf-8", ",", [["path", "label", "category"]], lambda x: [*x, "food"]),
        ("utf-8", ",", [["", "filepaths", "labels"]], lambda x: [2, *x]),  # pandas
        ("utf-8", ",", [["id", "breed"]], lambda x: [x[0][2], x[1]]),  # Kaggle
        ("utf-8", ",", [["path", "label"]], lambda x: [f"C:/Users/me/{x[0]}", x[1]]),
        (
            "utf-8",
            ",",
            [["annotator", "id", "image", "choice"]],  # Label Studio
            lambda x: [1, 2, f"/data/upload/1/0a1b2c3d-{x[0][2:]}", x[1]],
        ),
        (
            "utf-8",
            ",",
            [["filename", " crème brûlée", "a, b", " Unlabeled"]],  # Roboflow
            lambda x: [x[0][2:], *(f" {int(x[1] == y)}" for _, y in ROWS)],
        ),
    ],
)
def test_a_table_saved_another_way_is_the_same(encoding, separator, top, change, read):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [*top, *map(change, ROWS), ["", ""]]
    )
    expected = [(path, label or None, None) for path, label in ROWS]
    assert read(text.getvalue().encode(encoding)) == expected


@pytest.mark.parametrize(
    ("names", "encoding"),
    [("αβ", "windows-1253"), ("猫狗", "gbk"), ("猫犬", "shift_jis"), ("éè", "latin-1")],
)
def test_no_encoding_is_guessed(names, encoding, read):
    text = f"path,label\na/1.png,{names[0]}\na/2.png,{names[1]}"
    assert labels(read(text)) == list(names)
    with pytest.raises(InputError, match=r"Line [23] .*CSV UTF-8.*--encoding"):
        read(text.encode(encoding))
    assert labels(read(text.encode(encoding), encoding=encoding)) == list(names)


def test_a_one_hot_class_may_have_a_columns_usual_name(read):
    text = "filename,target,photo\na/1.png,True,False\na/2.png,False,True"
    assert labels(read(text)) == ["target", "photo"]


def test_ids_are_not_taken_from_two_splits(read, tmp_path):
    (tmp_path / "a").rename(tmp_path / "train")
    (tmp_path / "b").rename(tmp_path / "test")
    with pytest.raises(InputError, match=r"Line 3 .* of the test folder"):
        read("id,label\n1,x\n3,y")


def test_one_number_is_one_class(read):
    text = "".join(
        f"a/1.png,{x}\n" for x in ("1", "1.0", "01", "2.0", "2", "03", "1.5")
    )
    assert labels(read(text)) == ["1", "1", "1", "2", "2", "03", "1.5"]


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("split", ("", "Valid")),
        ("set", ("training", "dev")),
        ("is_valid", (False, True)),
        ("Is validation", (0, 1)),
        ("any title", ("train", "val")),
    ],
)
def test_a_column_of_splits_is_honored(title, cells, read):
    rows = read(f"path,label,{title}\na/1.png,x,{cells[0]}\na/2.png,x,{cells[1]}")
    assert [split for *_, split in rows] == ["train", "val"]


def test_rows_that_are_not_marked_for_training_are_held_out(read):
    rows = read("path,label,is_train\na/1.png,x,1\na/2.png,x,0")
    assert [split for *_, split in rows] == ["train", "test"]


def test_labels_may_be_named_as_splits_are(read):
    rows = read("path,class\na/1.png,train\na/2.png,test")
    assert [row[1:] for row in rows] == [("train", None), ("test", None)]


def test_two_spellings_of_a_fraction_are_refused(read):
    assert labels(read("a/1.png,1.5\na/2.png,1.05")) == ["1.5", "1.05"]
    with pytest.raises(InputError, match=r"'1\.50', but others '1\.5'"):
        read("a/1.png,1.5\na/2.png,1.50")


def test_options_settle_what_is_ambiguous(read, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "b/1.png")
    text = "left,right,color,shape\n1,3,red,round"
    with pytest.raises(InputError, match="--path_column"):
        read(text.replace("1,", "2,"))
    with pytest.raises(InputError, match="--label_column"):
        read(text, path_column="left")
    columns = {"path_column": "left", "label_column": "shape"}
    with pytest.raises(InputError, match=r"could be .*a/1.png or .*--image_folder"):
        read(text, **columns)
    found = read(text, image_folder=tmp_path / "b", **columns)
    assert found == [("b/1.png", "round", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nmissing.png,a", r"Line 2 of .* names missing\.png"),
        ("path,label\nb/1.png,a", r"names b/1\.png, which is no file"),
        ("img,species\nx.dcm,cat\na/1.png,dog", r"Line 2 of .* names x\.dcm"),
        ("x.dcm,cat\na/1.png,dog", r"Line 1 of .* names x\.dcm"),
        *(
            (f"path,label\na/1.png,{x}", "Line 2 .* Leave it blank")
            for x in ("-1", "-1.0", "NA", "<NA>", "#REF!")
        ),
        (
            "path,label\na/1.png,Rose\na/1.png,rose",
            "Line 3 .*'rose', but others 'Rose'",
        ),
        ("path,label\na/1.png,a,b", "more cells than the header"),
        ("path,label\na/1.png,a\n,b", "Line 3 .* no path"),
        ('path,label\na/1.png,"c\na/2.png,d\nb/3.png,e', "Line 2 .* quote"),
        ('path,label,notes\na/1.png,c,"x\na/2.png,d,y"', "Line 2 .* quote"),
        ('id,label\n1,"c\n2,d', "Line 2 .* quote"),
        ("path,label,split\na/1.png,a,fold 3", "Line 2 .* split 'fold 3'"),
        ("filename,cat,dog\na/1.png,1,1", "several classes: cat, dog"),
        ("a/1.png,a,b", "which column"),
        ("file,name,age\na/1.png,Ann,3", "which column"),
        ('id,label,note\n1,a,"blurry\n2,b,', "Line 2 .* quote"),
        ("7,cat\n1,cat", "Line 1 .* names 7"),
        ("path,label,set\na/1.png,a,test\na/2.png,a,extra", "split 'extra'"),
        ("path,split\na/1.png,train", "which column"),
        ("path,label\na/1.png,a".encode("utf-16-le"), "--encoding"),
        ("", "must be a CSV file"),
    ],
)
def test_a_fault_is_named(text, message, read):
    with pytest.raises(InputError, match=message):
        read(text)


def test_labels_may_differ_in_case_as_their_folders_do(read, tmp_path):
    (tmp_path / "b").rename(tmp_path / "A")
    assert labels(read("A/3.png,A\na/1.png,a")) == ["A", "a"]


def test_a_name_in_no_encoding_is_written_so_that_it_reads_back(read, tmp_path):
    path = (tmp_path / "a/1.png").rename(tmp_path / os.fsdecode(b"caf\xe9 1.png"))
    text = spreadsheet.format_rows([(str(path), "x")])
    assert read(text) == [(path.name, "x", None)]


@given(st.text("=+-@'\",;NA1 é", min_size=1).filter(lambda x: x == x.strip()))
def test_a_written_label_is_no_formula_and_reads_back(tmp_path_factory, label):
    text = spreadsheet.format_rows([("path", "label"), ("-a.png", label)])
    assert all(x[0] not in "=+-@" for row in csv.reader(io.StringIO(text)) for x in row)
    path = tmp_path_factory.mktemp("table") / "labels.csv"
    path.write_text(text)
    path.with_name("-a.png").touch()
    rows, *_ = label_table.read_labels(str(path), label_table.TableOptions())
    assert rows == [(str(path.with_name("-a.png")), label, None, None)]
