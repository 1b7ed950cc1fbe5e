"""Configs, as ml_collections and its command line give them."""

import copy
import subprocess
import sys

import ml_collections
import pytest

from fullmatch_jax import Config, config
from fullmatch_jax.commands import flags
from fullmatch_jax.errors import InputError
from fullmatch_jax.methods import Options
from fullmatch_jax.settings import setting

FLAX_STYLE = {
    "default.py": """
import ml_collections

def get_config():
    config = ml_collections.ConfigDict()
    config.batch_size = 8
    config.learning_rate = config.get_ref("batch_size") * 0.01
    return config
""",
    "large.py": """
from my_configs import default as default_lib

def get_config(size="16"):
    config = default_lib.get_config()
    config.batch_size = int(size)
    return config
""",
}
OWN_MAIN = """
from absl import app
from ml_collections import config_flags
from fullmatch_jax.config import as_config

CONFIG = config_flags.DEFINE_config_file("config")
names = ("seed", "flip", "data_dir", "anl", "mean")
app.run(lambda _: print([as_config(CONFIG.value)[name] for name in names]))
"""


def test_settings_are_read_as_typed():
    typed = {
        "num_steps": "1e3",
        "mean": "(0.1, 0.2,0.3)",
        "flip": "True",
        "num_labels": "None",
    }
    loaded = config.load_config("digits", **typed)
    assert [getattr(loaded, name) for name in typed] == [
        1000,
        (0.1, 0.2, 0.3),
        True,
        None,
    ]
    assert all(config.load_config(name) for name in config.shipped_configs())


def test_a_config_is_a_locked_config_dict():
    made = Config(seed=3, uda_threshold=0.5)
    assert isinstance(made, ml_collections.ConfigDict) and made.is_locked
    assert copy.deepcopy(made) == made == config.as_config(made.to_dict())
    assert ml_collections.FrozenConfigDict(made).uda_threshold == 0.5
    with pytest.raises(AttributeError, match='Did you mean "num_steps"'):
        made.num_step = 5
    with pytest.raises(InputError, match="Did you mean num_steps"):
        Config(num_step=5)


def test_a_file_written_as_in_flaxs_examples_loads(tmp_path):
    (folder := tmp_path / "my_configs").mkdir()
    for name, text in FLAX_STYLE.items():
        (folder / name).write_text(text)
    loaded = config.load_config(f"{folder}/large.py:32")
    assert (loaded.batch_size, loaded.learning_rate) == (32, 0.32)
    assert config.load_config(folder / "large.py").batch_size == 16


def test_a_shipped_config_works_with_a_users_own_config_flags(tmp_path):
    (tmp_path / "main.py").write_text(OWN_MAIN)
    arguments = [f"--config={config.shipped_configs()['digits']}", "--config.seed=2"]
    arguments += ["--config.flip", "--config.data_dir=x", "--noconfig.anl"]
    arguments += ["--config.mean=(0.1,0.2,0.3)"]
    printed = subprocess.check_output(
        [sys.executable, tmp_path / "main.py", *arguments]
    )
    assert printed.decode().strip() == "[2, True, 'x', False, (0.1, 0.2, 0.3)]"


def test_overrides_are_parted_from_the_other_arguments():
    line = "fit --config.flip photos --config.seed 4 --noconfig.anl --config.eml none"
    line += " --config.num_steps=5 --config=x --config.num_steps=1e3"
    others, overrides = flags.parse_overrides(line.split())
    assert flags.parse_overrides(["--config.anl", "--config.anl=none"])[1] == {
        "anl": "none"
    }
    assert others == ["fit", "photos", "--config=x"]
    found = config.as_config({"flip": False, "eml": True}, **overrides)
    assert [found[name] for name in overrides] == [True, 4, False, None, 1000]


def test_either_length_overrides_the_configs_other():
    timed = config.as_config({"num_steps": 7}, minutes=2)
    assert timed.minutes == config.as_config(timed, seed=1).minutes == 2
    assert config.as_config(timed, num_steps=9).minutes is None
    timed.num_steps = 9
    assert timed.minutes is None
    with pytest.raises(InputError, match="either minutes or num_steps"):
        config.as_config({}, minutes=2, num_steps=9)


def test_a_method_cannot_declare_a_name_that_is_taken():
    class Own(Options):
        momentum: float = setting(0.999, "Of the method's own EMA.")

    with pytest.raises(TypeError, match="momentum is declared twice"):
        type("Both", (Config, Own), {}).declared()
