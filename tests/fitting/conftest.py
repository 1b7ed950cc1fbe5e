"""A finished `fit`, on a tiny random backbone."""

import shutil

import pytest

import fullmatch_jax
from fullmatch_jax import cli
from tests import helpers
from tests.fitting.shared import NAMES, QUICK, SMALL


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Photos, and in `run` what the command made of them."""
    root = helpers.write_photos(tmp_path_factory.mktemp("photos"), NAMES)
    (root / "train" / "broken.jpg").write_bytes(b"no image")
    backbone = shutil.copytree(SMALL["backbone"], root / "backbone")
    settings = [
        f"--config.{k}={QUICK[k]}" for k in ("image_size", "num_steps", "cached_views")
    ]
    paths = [f"--test={root}/test", f"--workdir={root}/run", f"--backbone={backbone}"]
    cli.main(["fit", f"{root}/train", "--folds=2", *paths, *settings])
    shutil.rmtree(backbone)  # The run must need it no more.
    return root


@pytest.fixture(autouse=True, scope="module")
def leave_the_process_alone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fullmatch_jax, "tune_process", lambda *_: None)
        yield
