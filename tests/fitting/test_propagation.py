"""The heads that are solved for, on features that NumPy draws."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model, neighbors

from fullmatch_jax.features import geometry, novelty
from fullmatch_jax.fitting import graph, propagation

CLASSES, WIDTH = 4, 60


def blobs(counts, generator, spread=0.45):
    """Returns unit features around one center for each class, and their labels."""
    centers = np.random.default_rng(0).standard_normal((CLASSES, WIDTH))
    labels = np.repeat(np.arange(CLASSES), counts)
    noise = generator.standard_normal((len(labels), WIDTH))
    return geometry.unit_length(np.float32(spread * centers[labels] + noise)), labels


def heads(features, labels, names=None):
    projection = graph.standardize(features, WIDTH, CLASSES)
    task = propagation.create_task(features, CLASSES, projection, names)
    semi = propagation.propagated_head(
        task, lambda: graph.build_graph(features, projection), labels
    )
    return semi, propagation.labels_only_head(task, labels)


def accuracies(pool_counts, seed):
    generator = np.random.default_rng(seed)
    (labeled, labels), (pool, _) = blobs(4, generator), blobs(pool_counts, generator)
    test, truth = blobs(200, generator)
    both = heads(np.r_[labeled, pool], np.r_[labels, np.full(len(pool), -1)])
    return [100 * np.mean(head(test).argmax(axis=1) == truth) for head in both]


@pytest.mark.parametrize(("pool", "gain"), [(150, 6), ([300, 15, 15, 15], -1)])
def test_an_even_pool_helps_and_an_uneven_one_does_no_harm(pool, gain):
    semi, alone = np.mean([accuracies(pool, seed) for seed in range(4)], axis=0)
    assert semi > alone + gain and alone > 60


@given(st.integers(0, 12), st.integers(1, 3), st.sampled_from([0, 1e-6, 1]))
def test_tiny_pools_and_equal_features_give_finite_logits(pool_size, count, spread):
    generator = np.random.default_rng(0)
    labeled, labels = blobs(count, generator)
    features = np.r_[labeled, blobs(3, generator)[0][:pool_size]]
    features = features[0] + spread * (features - features[0])
    for head in heads(features, np.r_[labels, np.full(pool_size, -1)]):
        assert np.isfinite(head(labeled)).all()


def test_the_labels_only_head_is_scikit_learns_balanced_ridge():
    features, labels = blobs([3, 9, 5, 20], np.random.default_rng(1))
    points = graph.standardize(features, WIDTH, CLASSES)(features)
    weights = len(labels) / CLASSES / np.bincount(labels)[labels]
    ridge = linear_model.Ridge(0.1).fit(points, np.eye(CLASSES)[labels], weights)
    found = heads(features, labels)[1](features) / (4.2 * np.log(CLASSES + 1))
    np.testing.assert_allclose(found + 1 / CLASSES, ridge.predict(points), atol=1e-3)


def test_names_stand_in_for_all_labels_or_for_one_classs():
    generator = np.random.default_rng(2)
    (pool, truth), vague = blobs(150, generator), blobs(1, generator, spread=0.8)[0]
    names = geometry.Affine(vague.T, np.zeros(CLASSES, np.float32))
    some = np.where((np.arange(len(pool)) % 150 < 2) & (truth > 0), truth, -1)
    for labels in (np.full(len(pool), -1), some):
        semi, alone = (
            x(pool).argmax(axis=1) == truth for x in heads(pool, labels, names)
        )
        assert semi.mean() > alone.mean() + 0.05 and semi[truth == 0].mean() > 0.7


def test_neighbors_found_in_blocks_are_scikit_learns(monkeypatch):
    monkeypatch.setattr(geometry, "_BLOCK_VALUES", 1000)
    points = blobs(50, np.random.default_rng(3))[0]
    distances, rows = (
        neighbors.NearestNeighbors(metric="cosine").fit(points).kneighbors(points[:33])
    )
    cosines, found = geometry.nearest(points[:33], points, 5)
    np.testing.assert_array_equal(found, rows)
    np.testing.assert_allclose(1 - cosines, distances, atol=1e-5)


def test_novelty_flags_another_subspace_and_few_familiar_images():
    generator = np.random.default_rng(4)

    def draw(basis, count):
        x = generator.standard_normal((count, 8)) @ basis
        return geometry.unit_length(x + generator.standard_normal(x.shape))

    ours, theirs = generator.standard_normal((2, 8, 200))
    found = novelty.fit_novelty(draw(ours, 1000))
    assert 0.005 < np.mean(found.score(draw(ours, 2000)) > 1) < 0.05
    assert np.all(found.score(draw(theirs, 200)) > 1)
    assert novelty.fit_novelty(draw(ours, 10)) is None
