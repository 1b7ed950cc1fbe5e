"""A method with its own head, labeled loss and prediction."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import fullmatch_jax
from fullmatch_jax.augment import Augmenter
from fullmatch_jax.data.sampling import Pool, Sampler
from fullmatch_jax.errors import InputError
from fullmatch_jax.methods import Method, Options, Rule, Verdict, objectives
from tests import helpers

IMAGES, LABELS = helpers.stripes(23, seed=1)


class State(NamedTuple):
    shift: jax.Array


class Head(nn.Module):
    def setup(self):
        self.hidden, self.out = nn.Dense(8), nn.Dense(3)

    def __call__(self, features):
        return self.out(self.hidden(features))


def shifted(task):
    """Learns each label as the next class, and predicts with its state to undo that."""
    assert task.class_names == ("0", "1", "2")

    def select(state, evidence):
        def labeled_loss(output):
            targets = (evidence.labels + 1) % 3
            costs = optax.softmax_cross_entropy_with_integer_labels(
                output.logits, targets
            )
            return costs.mean()

        metrics = {"draw": jax.random.uniform(evidence.key)}
        nothing = jnp.zeros(len(evidence.logits))
        verdict = Verdict(nothing, evidence.logits, None, metrics, None, labeled_loss)
        return verdict, State(jnp.full((), -1))

    def predict(state, output, head):
        return jnp.roll(head(output.features), state.shift, axis=1)

    return Rule(lambda: State(jnp.full((), 0)), select, head=Head(), predict=predict)


@pytest.mark.parametrize("alignment", [False, True])
def test_they_reach_evaluation_predictions_and_exports(tiny, tmp_path, alignment):
    run = tmp_path / "run"
    result = fullmatch_jax.train(tiny | {"alignment": alignment}, run, method=shifted)
    assert result["top1"] > 90 and len({x["draw"] for x in helpers.logged(run)}) == 12
    assert "params/head/hidden/kernel" in helpers.saved_state(run)
    assert fullmatch_jax.evaluate(run, method=shifted)["top1"] == result["top1"]

    found = fullmatch_jax.predict(run, IMAGES, method=shifted).probabilities
    assert -np.log(found[range(23), LABELS]).mean() == pytest.approx(
        result["test_loss"], 1e-3
    )
    fullmatch_jax.export(run, tmp_path / "model.jax", method=shifted)
    exported = jax.export.deserialize((tmp_path / "model.jax").read_bytes())
    np.testing.assert_allclose(exported.call(IMAGES), found, atol=1e-5)
    with pytest.raises(InputError, match="method of its own"):
        fullmatch_jax.predict(run, IMAGES)


def test_a_whole_method_trains_its_head_by_calling_its_parts(tiny, tmp_path):
    def loss(forward, state, batch, step, key):
        (labeled,) = forward([batch.labeled])
        logits = forward.head.out(forward.head.hidden(labeled.features))
        costs = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        return costs.mean(), state, {}

    def create(task):
        return Method((), dict, loss, head=Head())

    assert fullmatch_jax.train(tiny, tmp_path, method=create)["top1"] > 90
    assert fullmatch_jax.evaluate(tmp_path, method=create)["top1"] > 90


def test_a_reopened_method_gets_the_labels_in_their_order(tiny, tmp_path):
    given = []

    def create(task):
        given.append(task.labels.tolist())
        return shifted(task)

    fullmatch_jax.train(
        tiny | {"num_labels": None, "num_steps": 1}, tmp_path, method=create
    )
    fullmatch_jax.evaluate(tmp_path, method=create)
    assert given == [[0, 1, 2] * 20] * 2


def test_an_offset_shifts_the_strong_views_logits():
    strong, offset = np.float32([[1, 2, 3]]), np.float32([3, 0, -1])
    verdict = Verdict(np.ones(1), np.float32([[9, 0, 0]]), strong_offset=offset)
    loss, _ = objectives.Terms(False, False, 0.95, Options()).loss(verdict, strong)
    assert loss == pytest.approx(-scipy.special.log_softmax([4, 2, 2])[0])


def test_the_labeled_images_can_have_a_strong_view():
    sampler = Sampler(4, 8, ("labeled_strong",), Augmenter(padding=0, flip=False))
    draws = sampler.draw(Pool(0, jnp.array(LABELS), jnp.arange(4)), 0)
    images = np.zeros((4, 8, 8, 3), np.uint8), np.full((8, 8, 8, 3), 255, np.uint8)
    batch = sampler.augment(0, draws, images)
    # Only Cutout's grey shows on black.
    assert set(np.unique(batch.views["labeled_strong"])) == {0, 127}
    assert batch.views["labeled_strong"].shape == batch.labeled.shape
