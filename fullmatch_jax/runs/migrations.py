"""Brings a `run.json` of any released format up to date, in memory.

No other code asks for a run's version. To change the format, append a migration, and
add a run of the new format to the tests.
"""

from typing import Any

Json = dict[str, Any]


def _from_version_1(record: Json) -> Json:
    return record | {"config": {"statistics": "running"} | record["config"]}


def _from_version_2(record: Json) -> Json:
    top_8_bits = {"low": 0, "high": 2**16, "background": 255}
    return record | {"reading": {"pixels": top_8_bits, "before_format_3": True}}


def _from_version_3(record: Json) -> Json:
    config, reading = dict(record["config"]), dict(record["reading"])
    if config.get("model") == "custom":  # Its statistics were never recomputed.
        config["statistics"] = "running"
    is_old = reading.pop("before_format_3")
    reading |= {"exact_names": is_old, "always_normalize": is_old}
    return record | {"config": config, "reading": reading, "method_predicts": False}


def _from_version_4(record: Json) -> Json:
    return record | {"precision": "float32"}


def _from_version_5(record: Json) -> Json:
    return record | {"config": {"rich_features": False} | record["config"]}


_MIGRATIONS = (
    _from_version_1,
    _from_version_2,
    _from_version_3,
    _from_version_4,
    _from_version_5,
)
FORMAT_VERSION = len(_MIGRATIONS) + 1


def upgrade(record: Json) -> Json:
    """Returns the record in the current format."""
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError("it was written by a newer fullmatch-jax; upgrade this one")
    for migrate in _MIGRATIONS[record["format_version"] - 1 :]:
        record = migrate(record)
    return record | {"format_version": FORMAT_VERSION}
