import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from fullmatch_jax import methods
from fullmatch_jax.methods import rules
from fullmatch_jax.methods.interface import Batch, Output
from tests.test_losses import STRONG, WEAK, by_hand

FLEXIBLE = rules.flexible_threshold(0.9, num_classes=3, num_images=12)
select = jax.jit(FLEXIBLE.select)


@given(st.integers(0, 10_000))
def test_flexmatch_follows_its_definition_over_several_steps(seed):
    generator = np.random.default_rng(seed)
    state, table = FLEXIBLE.init(), np.full(12, -1)
    for _ in range(6):
        logits = 3 * generator.standard_normal((8, 3), np.float32)
        indices = generator.integers(0, 12, 8)  # Often with repeats.
        (mask, *_), state = select(
            state, rules.Evidence(logits, None, None, indices, 0)
        )

        q = scipy.special.softmax(logits, axis=1)
        counts = np.bincount(table + 1, minlength=4)
        progress = (counts[1:] / counts.max())[q.argmax(axis=1)]
        np.testing.assert_array_equal(
            mask, q.max(axis=1) >= 0.9 * progress / (2 - progress)
        )
        for index, row in zip(indices, q, strict=True):
            if row.max() >= 0.9:
                table[index] = row.argmax()
        np.testing.assert_array_equal(state.table, table)


def run_method(name, hidden_labels):
    """Runs a method on a network whose images are already its logits."""
    method = methods.create_method(
        name,
        methods.Task(10, 64, np.arange(10), 100),
        threshold=0.95,
        unlabeled_weight=2,
    )
    views = {"weak": WEAK, "strong": STRONG}
    batch = Batch(STRONG[:4], np.arange(4), views, np.arange(64), hidden_labels)

    def forward(images, no_gradient=()):
        return [Output(x) for x in (*images, *no_gradient)]

    return jax.jit(method.loss, static_argnums=0)(
        forward, method.init(), batch, 0, None
    )


@pytest.mark.parametrize(
    ("name", "mask", "term"),
    [
        ("supervised", np.zeros(64), 1),
        ("fixmatch", None, 1),
        ("fullmatch", None, 0),
        ("flexmatch", np.ones(64), 1),  # An empty table accepts every image.
        ("fullflex", np.ones(64), 0),
    ],
)
def test_each_methods_loss(name, mask, term):
    labeled = -scipy.special.log_softmax(STRONG[:4], axis=1).diagonal().mean()
    loss, _, _ = run_method(name, np.zeros(64, int))
    assert loss == pytest.approx(
        labeled + 2 * by_hand(WEAK, STRONG, mask)[term], abs=1e-5
    )


def test_label_accuracies_count_only_known_labels():
    truth = np.where(np.arange(64) % 3, WEAK.argmax(axis=1), np.arange(64) % 11 - 1)
    _, _, metrics = run_method("fixmatch", truth)
    accepted = scipy.special.softmax(WEAK, axis=1).max(axis=1) >= 0.95
    right = (truth == WEAK.argmax(axis=1))[accepted & (truth >= 0)]
    negatives = (np.argsort(-WEAK)[:, 6:] != truth[:, None])[truth >= 0]
    assert not right.all() and not negatives.all()
    assert (metrics["k"], metrics["accepted"]) == (6, accepted.mean())
    assert metrics["pseudo_label_accuracy"] == (right.sum(), right.size)
    assert metrics["negative_label_accuracy"] == (negatives.sum(), negatives.size)
