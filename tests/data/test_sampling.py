import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from fullmatch_jax.augment import Augmenter
from fullmatch_jax.data import sampling, subset
from fullmatch_jax.errors import InputError
from fullmatch_jax.files import absolute_path

shuffle = jax.jit(sampling.shuffle, static_argnums=2)
NAMES = tuple("abcdefghij")
LABELS = np.arange(50_000) % 10


@pytest.mark.parametrize("size", [1, 2, 40, 1297])
@given(seed=st.integers(0, 2**31 - 1), first_pass=st.sampled_from([0, 1, 3_000_000]))
def test_each_pass_shows_every_image_once(size, seed, first_pass):
    positions = first_pass * size + np.arange(2 * size, dtype=np.uint32)
    passes = np.reshape(shuffle(jax.random.key(seed), positions, size), (2, size))
    np.testing.assert_array_equal(np.sort(passes), [np.arange(size)] * 2)
    assert size < 40 or (passes[0] != passes[1]).any()


def test_all_orders_are_equally_likely():
    passes = shuffle(jax.random.key(0), np.arange(5 * 24_000, dtype=np.uint32), 5)
    _, counts = np.unique(np.reshape(passes, (-1, 5)), axis=0, return_counts=True)
    assert len(counts) == 120
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_batches_of_data_sorted_by_class_are_well_mixed():
    order = shuffle(jax.random.key(0), np.arange(50_000, dtype=np.uint32), 50_000)
    classes = np.reshape(order, (100, 500)) // 5000
    table = [np.bincount(batch, minlength=10) for batch in classes]
    assert 0.001 < scipy.stats.chi2_contingency(table).pvalue < 0.999


def test_views_are_drawn_independently_and_shares_make_up_the_batch():
    sampler = sampling.Sampler(4, 8, ("weak", "strong"), Augmenter())
    pool = sampling.Pool(0, np.arange(20) % 3, np.array([5, 7, 9]))
    draw = jax.jit(sampler.draw, static_argnums=3)
    whole = draw(pool, 3)
    halves = jax.tree.map(
        lambda *x: np.concatenate(x), draw(pool, 3, 0, 2), draw(pool, 3, 1, 2)
    )
    jax.tree.map(np.testing.assert_array_equal, whole, halves)
    assert set(whole[0].indices.tolist()) == {5, 7, 9}
    assert whole[1].positions.tolist() == list(range(24, 32))

    image = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    batch = jax.jit(sampler.augment)(
        pool.seed, whole, (image.repeat(4, 0), image.repeat(8, 0))
    )
    made = np.concatenate([batch.labeled, *batch.views.values()])
    assert len(np.unique(made, axis=0)) >= 18


def test_the_subset_is_torchssls():
    chosen = subset.choose_labeled(LABELS, NAMES, 40, seed=0)
    assert chosen[:8].tolist() == [3980, 38330, 48360, 45720, 5971, 3321, 5211, 39351]


@given(st.integers(0, 2**31 - 1))
def test_the_subset_of_uneven_partly_labeled_data(seed):
    labels = np.random.default_rng(seed).integers(-1, 3, 200)
    generator = np.random.RandomState(seed)
    expected = [generator.choice(np.where(labels == c)[0], 2, False) for c in range(3)]
    chosen = subset.choose_labeled(labels, NAMES[:3], 6, seed)
    np.testing.assert_array_equal(chosen, np.concatenate(expected))
    everything = subset.choose_labeled(labels, NAMES[:3], None, seed)
    np.testing.assert_array_equal(everything, np.where(labels >= 0)[0])


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        (np.arange(10)[::-1], None),
        (np.arange(0, 20, 2), "0 images of class 'b' and 2 of class 'a'"),
        (np.arange(20), "num_labels is 10"),
        (np.arange(-1, 9), "outside"),
        (np.arange(10) % 9, "twice"),
        (np.arange(10.0), "whole numbers"),
        (np.array([{}]), "Cannot read"),
    ],
)
def test_index_files(tmp_path, indices, message):
    path = absolute_path(tmp_path / "sampled_label_idx.npy")
    np.save(path, indices)
    if message is None:
        np.testing.assert_array_equal(
            subset.load_labeled(path, LABELS, NAMES, 10), indices
        )
    else:
        with pytest.raises(InputError, match=message):
            subset.load_labeled(path, LABELS, NAMES, 10)
