import os

import pytest

from fullmatch_jax import outputs, terminal
from fullmatch_jax.errors import InputError


def write_folder(path):
    with outputs.writing(path) as partial:
        partial.mkdir()
        (partial / "model").write_text("weights")


def test_only_an_unchanged_output_is_replaced(tmp_path):
    path = tmp_path / "out"
    outputs.write(path, b"first")
    write_folder(path)
    outputs.write(path, b"second")
    assert path.read_bytes() == b"second"
    path.write_bytes(b"second, corrected")
    with pytest.raises(InputError, match="changed since"):
        outputs.write(path, b"third")
    assert path.read_bytes() == b"second, corrected"


def test_a_file_added_to_a_folder_is_kept(tmp_path):
    write_folder(path := tmp_path / "out")
    (path / "assets.extra").mkdir()
    with pytest.raises(InputError):
        write_folder(path)
    assert (path / "assets.extra").exists()


def test_a_change_during_the_writing_is_kept(tmp_path):
    with (
        pytest.raises(InputError),
        outputs.writing(path := tmp_path / "out") as partial,
    ):
        partial.write_text("ours")
        path.write_text("theirs")
    assert path.read_text() == "theirs"


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(InputError):
        outputs.write(path, b"text")
    assert path.is_fifo()


def test_a_name_cannot_act_on_a_terminal():
    assert terminal.printable("é\x1b[2J\r\x9b\n") == "é\\x1b[2J\\x0d\\x9b\n"
