import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score

import fullmatch_jax
from fullmatch_jax.data import subset
from fullmatch_jax.errors import InputError
from fullmatch_jax.methods import Method
from fullmatch_jax.methods.objectives import labeled_loss
from tests import helpers

LABELS = np.random.default_rng(0).permutation(np.arange(50_000) % 10)
NAMES = list("abcdefghij")


def test_the_counts_are_those_of_cifar10_lt():
    published = [500, 299, 179, 107, 64, 38, 23, 13, 8, 5]  # They are rounded down.
    for imbalance, order in ((100, 1), (0.01, -1)):
        chosen = subset.choose_labeled(LABELS, NAMES, 1236, 0, imbalance)
        np.testing.assert_allclose(
            np.bincount(LABELS[chosen])[::order], published, 0.005, 1
        )
    pool = subset.choose_pool(LABELS, NAMES, chosen[:0], 0, 100)
    published = [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]
    np.testing.assert_allclose(np.bincount(LABELS[pool]), published, atol=1)


@given(
    st.integers(400, 3000), st.floats(0.02, 50), st.floats(0.02, 50), st.integers(0, 9)
)
def test_the_total_stays_and_the_pool_holds_the_labels(total, imbalance, ratio, seed):
    total -= total % 10 if imbalance == 1 else 0
    labeled = subset.choose_labeled(LABELS, NAMES, total, seed, imbalance)
    pool = subset.choose_pool(LABELS, NAMES, labeled, seed, ratio)
    assert len(set(labeled)) == total and len(set(pool)) == len(pool)
    assert set(labeled) <= set(pool)
    counts, sizes = (
        imbalance ** -np.linspace(0, 1, 10),
        ratio ** -np.linspace(0, 1, 10),
    )
    found = np.bincount(LABELS[labeled])
    np.testing.assert_allclose(found, total * counts / counts.sum(), atol=1)
    expected = np.maximum(5000 * sizes / sizes.max(), found)
    np.testing.assert_allclose(np.bincount(LABELS[pool]), expected, atol=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"imbalance": 100}, "leaves a class with no label. 112 would"),
        ({"imbalance": 2, "num_labels": None}, "imbalance needs num_labels"),
        (
            {"imbalance": 2, "num_labels": 59},
            "27 labeled images of class '0', which has 20",
        ),
        (
            {
                "unlabeled_imbalance": 2,
                "model": "pretrained:x",
                "freeze_backbone": True,
            },
            "draw on every",
        ),
        ({"imbalance": 0}, "imbalance must be"),
    ],
)
def test_a_tail_that_cannot_be_made_is_refused(changes, message, tiny, tmp_path):
    with pytest.raises(InputError, match=message):
        fullmatch_jax.train(tiny | changes, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_report_does_not_take_balanced_predictions_for_collapse(tiny, tmp_path):
    settings = tiny | {"method": "supervised", "logit_adjustment": True}
    images, labels = helpers.stripes(60)
    arrays = {"images": images[labels > 0], "labels": labels[labels > 0] - 1}
    both = {f"{split}_{k}": x for k, x in arrays.items() for split in ("train", "test")}
    data = helpers.write_npz(tmp_path / "data.npz", **both)
    settings |= {"dataset": f"npz:{data}", "num_labels": 16, "imbalance": 7}
    result = fullmatch_jax.train(settings | {"average_decay": 0.5}, tmp_path / "run")
    assert result["balanced_accuracy"] > 90
    assert "signs of collapse" not in fullmatch_jax.report(tmp_path / "run").read_text()


def test_a_pool_needs_every_images_class():
    with pytest.raises(InputError, match="class of every"):
        subset.choose_pool(np.array([0, 1, -1]), "ab", np.arange(2), 0, 2)


@pytest.mark.parametrize("feed", ["resident", "streaming"])
def test_a_run_draws_from_its_pool_and_reports_balanced_accuracy(feed, tiny, tmp_path):
    def count_classes(task):
        assert task.num_images == 5 + 10 + 20 and np.bincount(task.labels).tolist() == [
            4,
            2,
            1,
        ]

        def loss(forward, seen, batch, step, key):
            (output,) = forward([batch.labeled])
            seen = seen.at[batch.indices].set(batch.hidden_labels)
            return labeled_loss(output.logits, batch.labels), seen, {}

        return Method(("weak",), lambda: jnp.full(35, -1), loss)

    images, labels = helpers.stripes(23, seed=1)
    labels[:9] = 0  # Now the classes are uneven, and some answers wrong.
    data = helpers.write_npz(tmp_path / "data.npz", test_labels=labels)
    settings = tiny | {"num_labels": 7, "imbalance": 4, "unlabeled_imbalance": 0.25}
    settings |= {"dataset": f"npz:{data}", "feed": feed, "num_steps": 20}
    settings |= dict.fromkeys(("log_every", "eval_every"))
    run = tmp_path / "run"
    result = fullmatch_jax.train(settings, run, method=count_classes)
    assert np.bincount(helpers.saved_state(run)["method_state"]).tolist() == [5, 10, 20]

    guesses = fullmatch_jax.predict(run, images).probabilities.argmax(axis=1)
    expected = 100 * balanced_accuracy_score(labels, guesses)
    assert result["balanced_accuracy"] == pytest.approx(expected) != result["top1"]
    # With no intervals given, they follow the run's length.
    lines = helpers.logged(run)
    assert len(lines) == 20
    assert [x["step"] for x in lines if "top1" in x] == [4, 8, 12, 16, 20]
