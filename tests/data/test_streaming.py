"""The streaming feed, against the resident one."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import fullmatch_jax
from fullmatch_jax.augment import POLICIES, Augmenter
from fullmatch_jax.data import streaming
from fullmatch_jax.data.decoding import PixelRecipe
from fullmatch_jax.data.photos.folder import ImageFiles
from fullmatch_jax.data.resident import resident_batch
from fullmatch_jax.data.sampling import Pool, Sampler
from fullmatch_jax.errors import InputError
from tests import helpers

SHAPE = (20, 20, 3)
IMAGES = np.random.default_rng(0).integers(30, 200, (50, *SHAPE), np.uint8)
POOL = Pool(np.int32(7), np.arange(50, dtype=np.int32) % 5, np.arange(10, 20))


def join(*parts):
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


@pytest.mark.parametrize("policy", POLICIES)
def test_two_hosts_stream_the_pixels_that_the_step_makes(policy, monkeypatch):
    monkeypatch.setattr(streaming, "_TASK_BYTES", 20_000)  # Several tasks to a step.
    augmenter = Augmenter(POLICIES[policy], padding=1, size=(16, 16))
    sampler = Sampler(16, 48, ("weak", "strong"), augmenter)
    stream = functools.partial(
        streaming.stream, IMAGES, SHAPE, sampler, POOL, augment=True, num_threads=3
    )
    hosts = [stream(range(5, 9), host=host, num_hosts=2) for host in range(2)]
    mesh = Mesh(jax.devices(), ("batch",))
    in_step = jax.jit(functools.partial(resident_batch, sampler, SHAPE, mesh))
    for step, *shares in zip(range(5, 9), *hosts, strict=True):
        expected = in_step(POOL, IMAGES.reshape(50, -1), step)
        jax.tree.map(np.testing.assert_array_equal, join(*shares), expected)


def test_a_host_reads_only_its_share_of_the_steps_that_remain():
    reads = []

    class Spy(np.ndarray):
        def __getitem__(self, index):
            reads.append(int(index))
            return IMAGES[index]

    sampler = Sampler(2, 10, ("weak",), Augmenter())
    arguments = (IMAGES.view(Spy), SHAPE, sampler, POOL, range(10**6, 10**6 + 5))
    seen = []
    for host in range(2):
        reads.clear()
        options = {"augment": False, "num_threads": 2, "host": host, "num_hosts": 2}
        (labeled, unlabeled), pixels = join(*streaming.stream(*arguments, **options))
        assert set(reads) == {*labeled.indices, *unlabeled.indices}
        np.testing.assert_array_equal(pixels[1], IMAGES[unlabeled.indices])
        seen += unlabeled.indices.tolist()
    assert sorted(seen) == list(range(50))  # Those five steps are one whole pass.


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    paths = sorted(map(str, helpers.write_folder(tmp_path).glob("train/*/*")))
    (tmp_path / "train/1/004.png").write_text("damaged")
    sampler = Sampler(1, 1, ("weak",), Augmenter())
    batches = streaming.stream(
        ImageFiles(paths, PixelRecipe()),
        SHAPE,
        sampler,
        POOL,
        range(50),
        augment=False,
        num_threads=2,
    )
    with pytest.raises(InputError, match=r"^Cannot decode \S*004\.png"):
        list(batches)


def test_a_bad_file_stops_a_streamed_run_before_it_starts(tiny, tmp_path):
    root = helpers.write_folder(tmp_path / "data")
    (root / "test/1/004.png").write_text("damaged")
    settings = tiny | {"dataset": f"folder:{root}", "feed": "streaming"}
    with pytest.raises(InputError, match=r"004\.png"):
        fullmatch_jax.train(settings, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_may_change_its_feed_and_rematerialize(tiny, tmp_path):
    settings = tiny | {"num_steps": 12, "checkpoint_every": 4, "crop_fraction": 0.8}
    fullmatch_jax.train(settings, tmp_path)
    expected = helpers.saved_state(tmp_path)
    for i, changes in enumerate([{"rematerialize": True}, {"augment_on": "device"}]):
        (tmp_path / "checkpoints/12").rename(tmp_path / f".old{i}")
        fullmatch_jax.train(settings | {"feed": "streaming"} | changes, tmp_path)
        helpers.assert_same_state(helpers.saved_state(tmp_path), expected, 1e-4)
