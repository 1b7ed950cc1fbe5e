"""Where SemCo's vectors come from."""

import sys

import numpy as np
import pytest

from fullmatch_jax.config import Config
from fullmatch_jax.errors import InputError
from fullmatch_jax.methods import Task, semco
from fullmatch_jax.models import sentences

TASK = Task(3, 9, np.arange(3), 10, 1, 1, ("oak_tree", "maple_tree", "Pickup Truck"))


def test_the_default_model_embeds_names_as_transformers_does():
    name = Config()["semco_vectors"]
    try:
        vectors = semco.find_vectors(name, TASK)
    except InputError as error:
        if "hub did not supply" not in str(error):
            raise
        pytest.skip(str(error))
    # The first numbers of sentence-transformers/all-MiniLM-L6-v2's, in PyTorch.
    expected = [
        [0.16141, 0.21542, -0.30451],
        [-0.39929, -0.01907, -0.16626],
        [-0.26236, 0.04543, 0.01318],
    ]
    found = sentences.embed(name, ("oak tree", "maple tree", "Pickup Truck"))
    np.testing.assert_allclose(found[:, :3], expected, atol=1e-4)
    found = found / np.linalg.norm(found, axis=1)[:, None]
    np.testing.assert_allclose(vectors, found - found.mean(axis=0), atol=1e-6)


def test_without_tokenizers_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r"\[semco\] extra"):
        semco.find_vectors("any/model", TASK)


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (np.eye(4), "a row for each of the 3 classes"),
        (np.full((3, 2), np.nan), "finite numbers"),
        (np.eye(3, 2), "no row of zeros"),
        (np.full((3, 2), "a"), "finite numbers"),
        (np.full((3, 2), None), "vectors.npy"),  # It would need unpickling.
    ],
)
def test_a_file_that_does_not_fit_is_refused(vectors, message, tmp_path):
    np.save(tmp_path / "vectors.npy", vectors)
    with pytest.raises(InputError, match=message):
        semco.find_vectors(str(tmp_path / "vectors.npy"), TASK)


def test_a_folder_with_no_model_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"onnx/model\.onnx"):
        semco.find_vectors(str(tmp_path), TASK)


def test_five_groups_or_fewer_are_no_grouping():
    for count, expected in ((5, [0, 1, 2, 3, 4, 5]), (6, [0, 1, 2, 3, 4, 5, 0])):
        vectors = np.eye(count)[[*range(count), 0]]
        assert semco.find_groups(vectors).tolist() == expected
