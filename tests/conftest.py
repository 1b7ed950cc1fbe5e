import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

# Set before JAX starts, and inherited by the processes that tests run.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Compiling is most of the suite's time, and many tests compile the same step.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_cache.name}/compiled"
    # Keep the tests' photos out of the user's cache, and downloaded models in it.
    _home = os.environ.get("XDG_CACHE_HOME", Path("~/.cache").expanduser())
    os.environ.setdefault("HF_HOME", f"{_home}/huggingface")
    os.environ["XDG_CACHE_HOME"] = _cache.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"

hypothesis.settings.register_profile(
    "quick", max_examples=30, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The settings of a short FullFlex run, with its data."""
    from tests import helpers

    path = tmp_path_factory.mktemp("data") / "stripes.npz"
    helpers.write_npz(path)
    return helpers.TINY | {"dataset": f"npz:{path}"}


@pytest.fixture
def loose_photos(tmp_path):
    """Sixty stripes in one folder, with no label. `helpers.class_of` knows them."""
    from tests import helpers

    (folder := tmp_path / "photos").mkdir()
    for path in helpers.write_photos(tmp_path / "classes").glob("train/*/*"):
        shutil.copy(path, folder)
    return folder
