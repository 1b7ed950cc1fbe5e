"""The CSV file of labels, as people and other processes edit it too."""

import csv
import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from fullmatch_jax.data import photos
from fullmatch_jax.data.photos.label_file import Entry, LabelFile, clean_name
from fullmatch_jax.errors import InputError
from fullmatch_jax.labeling.ledger import Ledger

NASTY = ["=1+1", "NA", "-1", "'x", "'=", "a,b", 'a"b', "a;b", "val", "x.png", "~", "01"]
EXCEL = '\ufeffsep=;\r\nnote;Class;File;is_valid\r\n"Big" =A1; cat;a.png;True\r\n'


def touch(folder, *names):
    for name in names:
        (folder / name).touch()
    return [str(folder / name) for name in names]


def write(path, changes):
    ledger = Ledger(path)
    with ledger.editing():
        ledger.write(changes)


def read_by_fit(path):
    splits, _ = photos.list_splits(path)
    return {x.name: (x.label, name) for name, part in splits.items() for x in part}


@given(
    st.text(min_size=1, max_size=9) | st.sampled_from(NASTY),
    st.text(" \\\n\t=~'\",;é\udcffa", max_size=4),
)
def test_fit_reads_back_any_class_and_any_file_name(label, stem):
    try:
        label = clean_name(label)
    except InputError:
        assume(False)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        first, second = touch(folder, f"{stem}.png", "other.png")
        write(folder / "labels.csv", {first: Entry(label)})
        write(folder / "labels.csv", {second: Entry(label, "val")})
        expected = {first: (label, "train"), second: (label, "val")}
        assert read_by_fit(folder / "labels.csv") == expected
        with (folder / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.reader(file))
        assert set(map(len, rows)) == {3}
        assert not any(x.startswith(tuple("=+-@")) for row in rows for x in row)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", 'path,label\n"./b.png","dog"\n"./c.png","dog"\n'),
        (
            "path,label,split",
            'path,label,split\n"./b.png","dog",""\n"./c.png","dog",""\n',
        ),
        (
            "a.png,cat\nb.png,",
            '"path","label"\na.png,cat\n"b.png","dog"\n"./c.png","dog"\n',
        ),
        (
            f"{EXCEL}x, y;;b;False\r\n",
            f'{EXCEL}"x, y";"dog";"b";"False"\r\n"";"dog";"./c.png";""\r\n',
        ),
        (
            "path,label,split\nb.png,cat,unlabeled\n",
            'path,label,split\nb.png,cat,unlabeled\n"./b.png","dog",""\n"./c.png","dog",""\n',
        ),
    ],
    ids=["empty", "only a header", "no header", "from a spreadsheet", "a hidden label"],
)
def test_the_rest_of_a_file_stays(tmp_path, before, after):
    _, *paths = touch(tmp_path, "a.png", "b.png", "c.png")
    (table := tmp_path / "labels.csv").write_bytes(before.encode())
    table.chmod(0o640)
    write(table, dict.fromkeys(paths, Entry("dog")))
    assert table.read_bytes().decode() == after
    assert table.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "text",
    [
        b'path,label\na.png,"cat',
        b"path,label\ngone.png,cat",
        b"path,label\na.png,caf\xe9",
        b"path,cat,dog\na.png,1,0",
    ],
)
def test_a_file_that_is_not_understood_is_not_written(tmp_path, text):
    (path,) = touch(tmp_path, "a.png")
    (table := tmp_path / "labels.csv").write_bytes(text)
    with pytest.raises(InputError, match=r"labels\.csv"):
        write(table, {path: Entry("dog")})
    assert table.read_bytes() == text


def test_a_deleted_photos_label_does_not_go_to_a_namesake(tmp_path):
    (tmp_path / "later").mkdir()
    first, _ = touch(tmp_path, "a.png", "later/a.png")
    write(tmp_path / "labels.csv", {first: Entry("cat")})
    Path(first).unlink()
    with pytest.raises(InputError, match="is no file"):
        read_by_fit(tmp_path / "labels.csv")


def test_the_journal_knows_which_labels_are_the_latest(tmp_path):
    a, b, c = touch(tmp_path, "a.png", "b.png", "c.png")
    (table := tmp_path / "labels.csv").write_text("path,label\na.png,\nb.png,\nc.png,x")
    for path, label in ((b, "x"), (a, "x"), (b, "renamed")):
        write(table, {path: Entry(label)})
    (ledger := Ledger(table)).refresh()
    assert list(ledger.by_age()) == [c, b, a]


def test_a_failed_write_leaves_no_trace(tmp_path, monkeypatch):
    first, second = touch(tmp_path, "a.png", "b.png")
    table = LabelFile(tmp_path / "labels.csv")
    table.refresh()
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        table.write({first: Entry("cat")})
    table.refresh()
    table.write({second: Entry("dog")})
    assert read_by_fit(table.path) == {second: ("dog", "train")}


def test_an_old_copy_saved_over_the_file_loses_nothing(tmp_path):
    first, second = touch(tmp_path, "a.png", "b.png")
    write(table := tmp_path / "labels.csv", {first: Entry("cat")})
    old = table.read_bytes()
    write(table, {second: Entry("dog", "val")})
    table.write_bytes(old)
    with (tmp_path / ".labels.csv.journal").open("a") as journal:
        journal.write('\n[["a.png", "cut sho')

    moved = tmp_path.rename(tmp_path.with_name(f"{tmp_path.name}-moved"))
    (ledger := Ledger(moved / "labels.csv")).refresh()
    assert ledger.overwritten == {str(moved / "b.png"): Entry("dog", "val")}
    ledger.confirm({str(moved / "b.png"): Entry()})
    (ledger := Ledger(moved / "labels.csv")).refresh()
    assert not ledger.overwritten


def test_processes_that_write_at_once_keep_each_others_labels(tmp_path):
    paths = touch(tmp_path, *(f"{i}.png" for i in range(40)))
    jobs = [(tmp_path / "labels.csv", {x: Entry("cat")}) for x in paths]
    with multiprocessing.get_context("spawn").Pool(2) as workers:
        workers.starmap(write, jobs, chunksize=1)
    assert read_by_fit(tmp_path / "labels.csv").keys() == set(paths)
