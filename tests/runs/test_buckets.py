"""Data, records and logs at gs:// paths, against a stand-in for the bucket."""

import json

import fsspec
import numpy as np
import pytest
from etils.epath import gpath
from fsspec.implementations.memory import MemoryFileSystem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fullmatch_jax import Config, files
from fullmatch_jax.data import images
from fullmatch_jax.data.dataset import Reading
from fullmatch_jax.data.sources import load_dataset
from fullmatch_jax.errors import InputError
from fullmatch_jax.runs import claiming, logs, records
from tests import helpers


class Bucket(MemoryFileSystem):
    """Like a real one, it names files without a scheme and cannot append."""

    protocol = ("gs", "gcs")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).split("://")[-1])

    def _open(self, path, mode="rb", **options):
        assert "a" not in mode
        return super()._open(path, mode, **options)


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)  # As in a command.
    for protocol in Bucket.protocol:
        fsspec.register_implementation(protocol, Bucket, clobber=True)
    yield Bucket()
    Bucket.store.clear()


@pytest.mark.parametrize("name", ["folder:photos", "npz:stripes.npz"])
def test_data_in_a_bucket_is_the_same_data(bucket, tmp_path, name):
    helpers.write_folder(tmp_path / "photos")
    helpers.write_npz(tmp_path / "stripes.npz")
    bucket.put(f"{tmp_path}/", "gs://bucket/data", recursive=True)
    local, remote = (
        load_dataset(name, place).train for place in (str(tmp_path), "gs://bucket/data")
    )
    assert remote.fingerprint == local.fingerprint
    np.testing.assert_array_equal(
        *(images.load_images(x.images, range(60), (8, 8, 3)) for x in (local, remote))
    )


def test_a_record_and_logs_in_a_bucket_survive_a_resume(bucket, tmp_path):
    folder = files.absolute_path("gs://bucket/run")
    record = records.Record(Config(), ("a", "b"), 3, 10, {}, Reading())
    for first_step in (0, 2):
        with claiming.claim(folder, record, np.arange(2), np.arange(2)):
            log = logs.MetricsLog(folder, first_step)
            for step in range(first_step + 1, first_step + 4):
                log.write(step, {"loss": first_step})
            log.close()
    assert records.read_record(folder) == record

    bucket.get("gs://bucket/run", str(tmp_path / "run"), recursive=True)
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in lines] == [0, 0, 2, 2, 2]
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == [0, 0, 2, 2, 2]


def test_an_unknown_kind_of_url_is_refused():
    with pytest.raises(InputError, match="Cannot open"):
        files.absolute_path("file:///run")
