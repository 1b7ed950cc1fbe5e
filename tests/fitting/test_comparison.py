import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fullmatch_jax.evaluation import balanced, calibration
from fullmatch_jax.evaluation.collapse import find_collapse
from fullmatch_jax.fitting import comparison, splitting
from fullmatch_jax.reporting.review import find_doubtful

PAIRS = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=1)


@given(PAIRS, st.integers(2, 6))
def test_no_fold_takes_a_class_away_from_training_or_parts_a_group(pairs, num_folds):
    labels, groups = np.array(pairs).T
    folds = splitting.assign_folds(labels, groups, num_folds, seed=0)
    assert all(len(set(folds[groups == x])) == 1 for x in groups)
    for fold in range(num_folds):
        assert set(labels[folds != fold]) == set(labels)


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(2, 6))
def test_only_a_class_with_one_image_is_never_held_out(labels, num_folds):
    labels = np.array(labels)
    folds = splitting.assign_folds(labels, np.arange(len(labels)), num_folds, seed=0)
    np.testing.assert_array_equal(folds < 0, np.bincount(labels)[labels] == 1)


def compare(semi, plain, labels):
    return comparison.compare(semi, plain, labels, np.arange(len(labels)))


@pytest.mark.parametrize(
    ("wins", "losses", "words"),
    [
        (0, 3, "too few"),
        (5, 1, "too few"),
        (500, 501, "no clear difference"),
        (0, 4, "hurt: -"),
        (30, 50, "hurt: -"),
        (6, 1, "helped: +"),
    ],
)
def test_with_even_classes_the_verdict_is_the_exact_sign_tests(wins, losses, words):
    semi = np.repeat([True, False, True], [wins, losses, 10])
    plain = np.repeat([False, True, True], [wins, losses, 10])
    found = compare(semi, plain, np.zeros(len(semi), int))
    assert words in found.describe("They", "images")
    chance = scipy.stats.binom.cdf(min(wins, losses), wins + losses, 0.5)
    assert found.is_clear == (chance <= 0.1)


def test_more_right_answers_in_the_large_class_are_no_gain():
    labels = np.repeat([0, 1], [400, 20])
    semi, plain = labels == 0, np.arange(420) >= 100
    assert semi.sum() > plain.sum()
    assert "hurt: -37.5" in compare(semi, plain, labels).describe("They", "images")


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(PAIRS)
def test_balanced_accuracy_is_scikit_learns(pairs):
    labels, predicted = np.array(pairs).T
    expected = 100 * metrics.balanced_accuracy_score(labels, predicted)
    assert balanced.accuracy(labels == predicted, labels) == pytest.approx(expected)


def test_the_interval_holds_the_truth_with_uneven_classes_and_groups():
    generator, recalls = np.random.default_rng(0), np.array([0.9, 0.6, 0.7])
    classes = np.repeat([0, 1, 2], [200, 10, 30])
    groups = np.repeat(np.arange(len(classes)), 3)  # Each is right or wrong as one.
    labels, holds = classes[groups], []
    count = balanced.effective_count(labels, groups)
    for _ in range(400):
        right = (generator.random(len(classes)) < recalls[classes])[groups]
        low, high = balanced.interval(balanced.accuracy(right, labels), count)
        holds.append(low <= 100 * recalls.mean() <= high)
    assert 0.9 < np.mean(holds) < 0.99


def test_most_doubted_labels_are_wrong_and_a_mere_disagreement_is_no_doubt():
    generator = np.random.default_rng(0)
    logits = 2 * generator.standard_normal((5000, 6))
    truth = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)
    labels = (
        truth + (generator.random(5000) < 0.1) * generator.integers(1, 6, 5000)
    ) % 6
    doubted = find_doubtful(scipy.special.softmax(logits, 1), labels)
    assert len(doubted) > 100 and np.mean((labels != truth)[doubted]) > 0.6
    assert np.mean((labels != truth)[logits.argmax(axis=1) != labels]) < 0.3


def test_a_takeover_is_a_collapse_and_an_uneven_pool_is_not():
    def find(*counts):
        return find_collapse(*np.divide(counts, 100), "abcd", "the other gives")

    assert "90% of the images to 'b'" in find([5, 90, 3, 2], [25, 25, 25, 25])
    assert "dropped" in find([50, 50, 0, 0], [25, 25, 25, 25])
    assert find([5, 88, 4, 3], [10, 72, 9, 9]) is None


def test_calibration_finds_the_true_temperature_and_a_few_labels_move_it_little():
    generator = np.random.default_rng(0)
    logits = 6 * generator.standard_normal((5000, 4))
    labels = (logits / 3 + generator.gumbel(size=logits.shape)).argmax(axis=1)
    found = calibration.best_temperature(np.sum(calibration.costs(logits, labels), 1))
    assert found == pytest.approx(3, rel=0.05)
    assert calibration.fit_temperature(logits, labels) == pytest.approx(found, rel=0.02)
    errors = [
        balanced.calibration_error(
            scipy.special.softmax(logits / t, 1), labels, np.ones(5000)
        )
        for t in (1, found)
    ]
    overconfidence = scipy.special.softmax(logits, 1).max(1) - (
        logits.argmax(1) == labels
    )
    assert errors[0] == pytest.approx(overconfidence.mean(), abs=0.01)
    assert errors[1] < 0.03

    all_right = calibration.costs(logits[:10], logits[:10].argmax(axis=1))
    assert 0.7 < calibration.best_temperature(np.sum(all_right, 1)) <= 1
