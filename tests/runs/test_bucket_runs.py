"""Whole runs at gs:// paths: real Orbax, TensorStore and gcsfs, on a local emulator."""

import http.server
import socket

import gcsfs
import pytest
from gcp_storage_emulator.server import create_server

import fullmatch_jax
from tests import helpers

# Orbax would ask Google for the bucket's kind, and has no setting that says where.
PROGRAM = """
import sys
from orbax.checkpoint._src.path import gcs_utils
from fullmatch_jax import cli

assert gcs_utils._get_bucket_info
gcs_utils._get_bucket_info = lambda name: gcs_utils._BucketInfo()
cli.main(["train", *sys.argv[1:]])
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server(http.server.ThreadingHTTPServer):
    """The emulator's own takes few connections, and one left idle stops it."""

    request_queue_size = 256

    def handle_error(self, request, address):
        """TensorStore drops connections that it no longer needs."""


@pytest.fixture
def bucket(monkeypatch):
    address = f"http://127.0.0.1:{(port := free_port())}"
    for name, value in {
        "STORAGE_EMULATOR_HOST": address,
        "TENSORSTORE_GCS_HTTP_URL": address,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        # With these, no library looks for credentials.
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "EPATH_USE_TF": "0",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(http.server, "HTTPServer", Server)
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    yield gcsfs.core.GCSFileSystem(token="anon", use_listings_cache=False)
    server.stop()


@pytest.mark.parametrize("num_hosts", [1, 2])
def test_a_run_in_a_bucket_resumes_past_an_unfinished_and_a_damaged_save(
    bucket, tiny, tmp_path, num_hosts
):
    settings = tiny | {"num_steps": 16, "checkpoint_every": 4}

    def train():
        job = [f"--coordinator=127.0.0.1:{free_port()}", f"--num_processes={num_hosts}"]
        processes = [
            helpers.start(
                settings,
                tmp_path / "unused",
                "--workdir=gs://bucket/run",
                *([*job, f"--process_id={i}"] if num_hosts > 1 else []),
                devices=2 // num_hosts,
                program=PROGRAM,
            )
            for i in range(num_hosts)
        ]
        try:
            return "".join(map(helpers.finish, processes))
        finally:
            for process in processes:
                process.kill()

    def download(name):
        for path in bucket.find("bucket/run"):
            if not path.endswith("/"):
                local = tmp_path / name / path.removeprefix("bucket/run/")
                local.parent.mkdir(parents=True, exist_ok=True)
                local.write_bytes(bucket.cat_file(path))
        return tmp_path / name

    train()
    first = download("first")
    assert helpers.saved_steps(first) == [8, 12, 16]
    assert fullmatch_jax.evaluate(first)["top1"] == helpers.logged(first)[-1]["top1"]

    bucket.rm_file("bucket/run/checkpoints/16/commit_success.txt")
    sizes = bucket.du("bucket/run/checkpoints/12", total=False)
    largest = max((path for path in sizes if "/d/" in path), key=sizes.get)
    bucket.pipe_file(largest, bytes(sizes[largest]))
    assert "Resuming from step 8" in train()
    second = download("second")
    helpers.assert_same_state(helpers.saved_state(second), helpers.saved_state(first))
    assert helpers.logged(second) == helpers.logged(first)
    assert len(list(second.glob("damaged/12-*"))) == 1


def test_a_fit_in_a_bucket_is_replaced_and_kept(bucket, tmp_path):
    photos, backbone = helpers.write_photos(tmp_path), helpers.BACKBONES / "dinov2"
    program = f"""
import fullmatch_jax
run = "gs://bucket/fit"
fullmatch_jax.fit("{photos}", workdir=run, backbone="{backbone}", image_size=8)
first = fullmatch_jax.predict(run, "{photos}/test").probabilities
fullmatch_jax.fit("{photos}", workdir=run, image_size=12)
assert (fullmatch_jax.predict(run, "{photos}/test").probabilities != first).any()
kept = fullmatch_jax.predict(run + "/earlier/1", "{photos}/test")
assert (kept.probabilities == first).all()
"""
    helpers.finish(helpers.start({}, tmp_path / "unused", program=program))
