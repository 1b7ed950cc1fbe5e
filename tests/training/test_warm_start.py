"""Starting from another run's weights."""

import shutil

import numpy as np
import pytest

import fullmatch_jax
from fullmatch_jax import models
from fullmatch_jax.errors import InputError
from tests import helpers


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    fullmatch_jax.train(tiny, run := tmp_path_factory.mktemp("source"))
    return run


@pytest.mark.parametrize("num_classes", [3, 2])
def test_the_ema_weights_carry_over_and_the_head_only_for_its_classes(
    tiny, source, tmp_path, num_classes
):
    arrays = helpers.stripe_arrays()
    arrays |= {k: x % num_classes for k, x in arrays.items() if k.endswith("labels")}
    moving = shutil.copytree(source, tmp_path / "source")
    settings = tiny | {"init_from": moving, "learning_rate": 0, "num_steps": 11}
    result = fullmatch_jax.train(settings, run := tmp_path / "run", dataset=arrays)
    theirs, ours = helpers.saved_state(source), helpers.saved_state(run)
    for name in (name for name in ours if name.startswith("params/")):
        is_same = np.array_equal(ours[name], theirs[f"averaged_{name}"])
        assert is_same == (num_classes == 3 or "head" not in name), name

    shutil.rmtree(moving)  # A resume needs it no more.
    shutil.rmtree(run / "checkpoints/11")
    assert fullmatch_jax.train(settings, run, dataset=arrays) == result


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model": "wrn-10-0.5"},
            "model is wrn-10-0.25 at 8 px: .* the shape",
        ),
        ({"model": "wrn-16-0.25"}, "only one of the two has stage1_block2"),
        ({"model": f"pretrained:{helpers.BACKBONES}/dinov2"}, "backbone differs"),
        ({"init_from": "nowhere"}, "not a run folder"),
    ],
)
def test_a_run_that_does_not_fit_is_refused(tiny, source, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        fullmatch_jax.train(tiny | {"init_from": source} | changes, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_pretrained_weights_merge_around_an_adapter():
    drawn = {"params": {"backbone": {"block1": {"kernel": 0, "adapter": 0}}, "head": 0}}
    loaded = {"params": {"backbone": {"block1": {"kernel": 1}}}}
    expected = {"backbone": {"block1": {"kernel": 1, "adapter": 0}}, "head": 0}
    assert models.merge_variables(drawn, loaded)["params"] == expected
