import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from fullmatch_jax import methods
from fullmatch_jax.config import Config, as_config, load_config
from fullmatch_jax.errors import InputError
from fullmatch_jax.methods import (
    Batch,
    Evidence,
    Output,
    Task,
    comatch,
    flexmatch,
    objectives,
    remixmatch,
    simmatch,
)
from tests.test_losses import STRONG, WEAK, by_hand

# tests/references/methods.py recorded this, and describes it.
USB = dict(np.load(Path(__file__).parents[1] / "testdata" / "usb.npz"))
USB_TASK = Task(4, 16, np.arange(8) % 4, num_steps=160, batch_size=4, num_unlabeled=8)
RIVALS = sorted({key.split("/")[0] for key in USB if "/" in key})
FLEXIBLE = flexmatch.create_rule(Task(3, 12, np.arange(3), 6, 1, 8), 0.9)
select = jax.jit(FLEXIBLE.select)


@pytest.mark.parametrize("name", RIVALS)
def test_a_method_follows_usb_over_36_steps(name, monkeypatch):
    for module in (comatch, simmatch):
        narrow = functools.partial(module.create_rule, width=3)
        monkeypatch.setattr(module, "create_rule", narrow)
    method = methods.create_method(name, USB_TASK, Config())
    # The draws, and the verdict, travel as the key and as the metrics.
    monkeypatch.setattr(remixmatch, "draw", lambda draws, _: draws)
    monkeypatch.setattr(
        objectives,
        "describe_verdict",
        lambda verdict, *_: {
            "weights": verdict.weights,
            "targets": jax.nn.one_hot(verdict.logits.argmax(1), 4)
            if verdict.targets is None
            else verdict.targets,
        },
    )

    def output(images):
        values = images.reshape(len(images), -1)
        if len(images) > 8:  # USB mixes its images with no gradient.
            values = jax.lax.stop_gradient(values)
        embedding = values[:, 4:7] / jnp.linalg.norm(values[:, 4:7], axis=1)[:, None]
        return Output(
            values[:, :4], values[:, -4:] if name == "remixmatch" else embedding
        )

    def step(state, x):
        def loss(strong):
            views = {
                "weak": x["weak"],
                "strong": strong,
                "second_strong": x["second_strong"],
            }
            value, *rest = method.loss(
                lambda images, no_gradient=(): list(
                    map(output, [*images, *no_gradient])
                ),
                state,
                Batch(x["labeled"], x["labels"], views, x["indices"], None, x["slots"]),
                x["step"],
                remixmatch.Draws(x["share"], x["partners"], x["turns"]),
            )
            return value, rest

        (value, (state, found)), gradient = jax.value_and_grad(loss, has_aux=True)(
            x["strong"]
        )
        return state, found | {"loss": value, "gradient": gradient}

    state = method.init()
    if name == "simmatch":
        state["rule"]["embeddings"] = USB["simmatch/first_bank"]
    inputs = {key: x for key, x in USB.items() if "/" not in key}
    state, found = jax.lax.scan(step, state, inputs | {"step": np.arange(36)})
    if name == "dash":  # USB makes no targets in the warm-up.
        found["targets"] = found["targets"].at[:10].set(0)
    for path, x in jax.tree.leaves_with_path(state):
        found[f"state/{jax.tree_util.keystr(path, simple=True, separator='/')}"] = x

    expected = {
        k.partition("/")[2]: x
        for k, x in USB.items()
        if k.startswith(f"{name}/") and "first" not in k
    }
    assert name == "remixmatch" or 0.05 < expected["weights"].mean() < 0.95
    for key, x in expected.items():
        np.testing.assert_allclose(
            np.reshape(found[key], x.shape), x, rtol=0, atol=1e-5, err_msg=key
        )


def test_warm_ups_and_averages_are_the_papers_at_full_length():
    task = USB_TASK._replace(num_steps=2**20)
    assert (task.warmup(2048), task.average(1.0, 0.0)) == (2048, 0.999)
    assert task._replace(num_steps=2**21).warmup(2048) == 4096


@given(st.integers(0, 10_000))
def test_flexmatch_follows_its_definition_over_several_steps(seed):
    generator = np.random.default_rng(seed)
    state, table = FLEXIBLE.init(), np.full(12, -1)
    for _ in range(6):
        logits = 3 * generator.standard_normal((8, 3), np.float32)
        indices = generator.integers(0, 12, 8)  # Often with repeats.
        verdict, state = select(
            state, Evidence(logits, None, None, None, indices, None, 0)
        )

        q = scipy.special.softmax(logits, axis=1)
        counts = np.bincount(table + 1, minlength=4)
        progress = (counts[1:] / counts.max())[q.argmax(axis=1)]
        np.testing.assert_array_equal(
            verdict.weights, q.max(axis=1) >= 0.9 * progress / (2 - progress)
        )
        for index, row in zip(indices, q, strict=True):
            if row.max() >= 0.9:
                table[index] = row.argmax()
        np.testing.assert_array_equal(state.table, table)


def run_method(name, hidden_labels=None, **options):
    """Runs a method on a network whose images are already its logits."""
    task = Task(10, 64, np.arange(10), 100, 4, 64)
    method = methods.create_method(name, task, Config(unlabeled_weight=2, **options))
    views = {"weak": WEAK, "strong": STRONG}
    hidden_labels = np.zeros(64, int) if hidden_labels is None else hidden_labels
    batch = Batch(
        STRONG[:4], np.arange(4), views, np.arange(64), hidden_labels, np.arange(4)
    )

    def forward(images, no_gradient=()):
        return [Output(x) for x in (*images, *no_gradient)]

    return jax.jit(method.loss, static_argnums=0)(
        forward, method.init(), batch, 0, None
    )


@pytest.mark.parametrize(
    ("name", "switches", "mask", "term"),
    [
        ("supervised", {}, np.zeros(64), 1),
        ("fullmatch", {}, None, 0),
        ("fixmatch", {"anl": True, "eml": True}, None, 0),
        ("fullmatch", {"anl": False, "eml": False}, None, 1),
        ("fullflex", {}, np.ones(64), 0),  # An empty table accepts every image.
    ],
)
def test_each_methods_loss(name, switches, mask, term):
    labeled = -scipy.special.log_softmax(STRONG[:4], axis=1).diagonal().mean()
    loss, _, _ = run_method(name, **switches)
    assert loss == pytest.approx(
        labeled + 2 * by_hand(WEAK, STRONG, mask)[term], abs=1e-5
    )


def test_the_terms_rank_classes_by_the_aligned_probabilities():
    aligned = WEAK - np.log(scipy.special.softmax(WEAK, axis=1).mean(axis=0))
    assert (aligned.argmax(axis=1) != WEAK.argmax(axis=1)).any()
    loss, _, metrics = run_method("fullmatch", alignment=True)
    assert loss - metrics["supervised"] == pytest.approx(
        2 * by_hand(aligned, STRONG, None)[0], abs=1e-4
    )


def test_eml_without_anl_spreads_over_all_classes():
    alone, top_k = run_method("fixmatch", eml=True)[2], run_method("fullmatch")[2]
    everywhere = run_method("fullmatch", eml_classes="all")[2]
    assert "anl" not in alone and alone["eml"] == everywhere["eml"] != top_k["eml"]


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "supervised", "anl": True},
        {"method": "supervised", "alignment": True},
        {"method": "simpro", "logit_adjustment": True},
        {"method": "regmixmatch", "model": "pretrained:x", "freeze_backbone": True},
        {"method": "remixmatch", "model": "pretrained:x", "freeze_backbone": True},
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(settings):
    with pytest.raises(InputError, match=settings["method"]):
        as_config(settings)


def test_a_config_with_a_switch_still_has_a_labels_only_baseline(tmp_path):
    path = tmp_path / "aligned.py"
    path.write_text("def get_config():\n    return {'alignment': True}\n")
    assert load_config(path).alignment
    assert not load_config(path, method="supervised").alignment


@pytest.mark.parametrize("name", ["cifar10_fast", "cifar100_fast", "fashion"])
def test_a_fast_recipe_adds_no_term_to_another_method(name):
    config = load_config(name, method="fixmatch")
    assert not (config.anl or config.eml or config.alignment)


def test_label_accuracies_count_only_known_labels():
    truth = np.where(np.arange(64) % 3, WEAK.argmax(axis=1), np.arange(64) % 11 - 1)
    _, _, metrics = run_method("fixmatch", truth)
    accepted = scipy.special.softmax(WEAK, axis=1).max(axis=1) >= 0.95
    right = (truth == WEAK.argmax(axis=1))[accepted & (truth >= 0)]
    hits = (np.argsort(-WEAK) == truth[:, None])[truth >= 0]
    assert not right.all() and hits[:, 6:].any()
    assert (metrics["k"], metrics["accepted"]) == (6, accepted.mean())
    assert metrics["pseudo_label_accuracy"] == (right.sum(), right.size)
    assert metrics["negative_label_accuracy"] == ((~hits[:, 6:]).sum(), 4 * len(hits))
    assert metrics["unlabeled_top3"] == (hits[:, :3].sum(), len(hits))
