import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from fullmatch_jax.evaluation import calibration
from fullmatch_jax.evaluation.collapse import find_collapse
from fullmatch_jax.fitting import comparison


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(2, 6))
def test_no_fold_takes_a_class_away_from_training(labels, num_folds):
    labels = np.array(labels)
    folds = comparison.assign_folds(labels, num_folds, seed=0)
    np.testing.assert_array_equal(folds < 0, np.bincount(labels)[labels] == 1)
    for fold in range(num_folds):
        assert set(labels[folds != fold]) == set(labels)


@pytest.mark.parametrize(
    ("wins", "losses", "collapse", "labels_only", "words"),
    [
        (0, 3, None, False, "too few"),
        (500, 500, None, False, "no clear difference"),
        (0, 4, None, True, "hurt"),
        (30, 50, None, True, "hurt"),
        (1, 1, "collapsed", True, "too few.*collapsed"),
        (9, 1, "collapsed", False, "helped"),
    ],
)
def test_the_choice(wins, losses, collapse, labels_only, words):
    semi = np.repeat([True, False, True], [wins, losses, 10])
    plain = np.repeat([False, True, True], [wins, losses, 10])
    choice = comparison.choose(semi, plain, collapse, "They")
    assert choice.keep_labels_only == labels_only
    assert all(part in choice.reason for part in words.split(".*"))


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
    errors = [
        comparison.calibration_error(scipy.special.softmax(logits / t, 1), labels)
        for t in (1, found)
    ]
    overconfidence = scipy.special.softmax(logits, 1).max(1) - (
        logits.argmax(1) == labels
    )
    assert errors[0] == pytest.approx(overconfidence.mean(), abs=0.01)
    assert errors[1] < 0.03

    all_right = calibration.costs(logits[:10], logits[:10].argmax(axis=1))
    assert 0.7 < calibration.best_temperature(np.sum(all_right, 1)) <= 1
