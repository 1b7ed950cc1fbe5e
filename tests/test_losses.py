import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from fullmatch_jax import losses
from fullmatch_jax.methods import flexmatch

# What the authors' MegEngine code (megvii-research/FullMatch, c54c0b9) computes.
REFERENCE = dict(np.load(Path(__file__).parent / "testdata" / "reference_losses.npz"))
CASES = sorted({key.split("/")[0] for key in REFERENCE})
WEAK = REFERENCE["ten_classes/weak_logits"]
STRONG = REFERENCE["ten_classes/strong_logits"]


@jax.jit
def values_and_gradients(weak, strong, threshold=0.95, mask=None):
    def terms(strong):
        out = losses.fullmatch_loss(weak, strong, threshold, mask=mask)
        return {"consistency": out.consistency, "anl": out.anl, "eml": out.eml}, out

    gradients, out = jax.jacrev(terms, has_aux=True)(strong)
    return out, gradients


def by_hand(
    weak,
    strong,
    mask=None,
    anl_weight=1,
    eml_weight=1,
    anl_images="all",
    eml_classes="top_k",
    eml_form="bce",
):
    """The formulas of docs/losses.md, an image and a class at a time, in float64."""
    q, p = (scipy.special.softmax(np.float64(x), axis=1) for x in (weak, strong))
    weights = np.float64(q.max(axis=1) >= 0.95 if mask is None else mask)
    orders, strong_orders = (
        np.argsort(-x, kind="stable").tolist() for x in (weak, strong)
    )
    k = max(2, *(s.index(w[0]) + 1 for w, s in zip(orders, strong_orders, strict=True)))
    consistency = anl = eml = count = 0
    for order, row, weight in zip(orders, p, weights, strict=True):
        consistency -= weight * np.log(row[order[0]]) / len(p)
        scale = {"all": 1, "accepted": weight, "rejected": 1 - weight}[anl_images]
        anl -= (
            scale * sum(np.log(1 - x) for x in row[order[k:]] if x <= 0.9025) / len(p)
        )
        rivals = row[order[1:k] if eml_classes == "top_k" else order[1:]]
        for x in rivals[rivals <= 0.9025]:
            eml -= weight * rivals.mean() * np.log(x)
            eml -= weight * (1 - rivals.mean()) * np.log(1 - x) * (eml_form == "bce")
            count += weight
    eml /= count or 1
    return consistency + anl_weight * anl + eml_weight * eml, consistency, anl, eml, k


@pytest.mark.parametrize("name", CASES)
def test_matches_the_authors_code(name):
    case = {
        k.split("/")[1]: v for k, v in REFERENCE.items() if k.startswith(name + "/")
    }
    weak, threshold = case["weak_logits"], case["threshold"]
    if "class_progress" in case:
        thresholds = flexmatch.curriculum_thresholds(case["class_progress"], threshold)
        mask = losses.confidence_mask(weak, thresholds[weak.argmax(axis=1)])
        out, gradients = values_and_gradients(
            weak, case["strong_logits"], threshold, mask
        )
    else:
        mask = jax.jit(losses.confidence_mask)(weak, threshold)
        out, gradients = values_and_gradients(weak, case["strong_logits"], threshold)
    np.testing.assert_array_equal(mask, case["mask"])
    assert out.k == case["k"]
    for term, gradient in gradients.items():
        np.testing.assert_allclose(getattr(out, term), case[term], rtol=0, atol=1e-5)
        np.testing.assert_allclose(gradient, case[f"{term}_grad"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"anl_weight": 0, "eml_classes": "all", "eml_form": "ce"},
        {"anl_weight": 0, "eml_classes": "all"},
        {"eml_weight": 0, "anl_images": "accepted"},
        {"eml_weight": 0, "anl_images": "rejected"},
        {"anl_weight": 0.5, "eml_weight": 2},
        {"mask": np.linspace(0, 1, 64), "anl_images": "rejected"},
    ],
)
def test_the_papers_variants(options):
    out = jax.jit(functools.partial(losses.fullmatch_loss, **options))(WEAK, STRONG)
    np.testing.assert_allclose(out, by_hand(WEAK, STRONG, **options), atol=1e-5)


@given(arrays(np.float32, (2, 3, 6), elements=st.sampled_from([-3, -0.0, 0, 1, 7])))
def test_ties_go_to_the_lower_class(logits):
    out, _ = values_and_gradients(*logits)
    np.testing.assert_allclose(out, by_hand(*logits), atol=1e-5)
    negatives = jax.jit(losses.negative_labels)(logits[0], out.k)
    ranks = np.argsort(np.argsort(-logits[0], kind="stable")) + 1
    np.testing.assert_array_equal(negatives, ranks > int(out.k))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 2), "float32"), ((4, 5), "bfloat16")]
)
@given(data=st.data())
def test_stays_finite(shape, dtype, data):
    extremes = st.sampled_from([0, 100, -100, 1e4, 3e38, -3e38, -np.inf])
    elements = extremes | st.floats(-50, 50, width=32)
    weak, strong = data.draw(arrays(np.float64, (2, *shape), elements=elements))
    threshold = data.draw(st.sampled_from([0.0, 0.95, 1.0]))
    out, gradients = values_and_gradients(
        jnp.asarray(weak, dtype), jnp.asarray(strong, dtype), threshold
    )
    assert out.total.dtype == jnp.float32
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((out, gradients)))


def test_a_nan_is_not_hidden():
    out, _ = values_and_gradients(WEAK, np.full_like(STRONG, np.nan))
    assert np.isnan(out.total)


def test_no_gradient_reaches_the_weak_view_or_the_mask():
    def total(weak, mask):
        return losses.fullmatch_loss(weak, STRONG, mask=mask).total

    gradients = jax.jit(jax.grad(total, (0, 1)))(WEAK, np.full(64, 0.5, np.float32))
    assert not any(gradient.any() for gradient in gradients)


def test_vmap_treats_batches_apart():
    weak, strong = WEAK.reshape(4, 16, 10), STRONG.reshape(4, 16, 10)
    out = jax.jit(jax.vmap(losses.fullmatch_loss))(weak, strong)
    expected = [by_hand(*pair) for pair in zip(weak, strong, strict=True)]
    np.testing.assert_allclose(np.transpose(out), expected, atol=1e-5)


@pytest.mark.parametrize("transform", ["pmap", "shard_map", "unchecked shard_map"])
def test_axis_name_gives_the_whole_batchs_loss_and_gradient(transform):
    def step(kernel, weak, strong, axis_name="batch"):
        def loss(kernel):
            out = losses.fullmatch_loss(weak, strong @ kernel, axis_name=axis_name)
            return out.total, out

        gradient, out = jax.grad(loss, has_aux=True)(kernel)
        return jax.lax.pmean(gradient, axis_name) if axis_name else gradient, out

    kernel = np.eye(10, dtype=np.float32)
    if transform == "pmap":
        mapped = jax.pmap(step, "batch", in_axes=(None, 0, 0), out_axes=None)
        actual = mapped(kernel, WEAK.reshape(4, 16, 10), STRONG.reshape(4, 16, 10))
    else:
        whole, split = PartitionSpec(), PartitionSpec("batch")
        mapped = jax.shard_map(
            step,
            mesh=jax.sharding.Mesh(jax.devices(), ("batch",)),
            in_specs=(whole, split, split),
            out_specs=whole,
            check_vma=transform == "shard_map",
        )
        actual = jax.jit(mapped)(kernel, WEAK, STRONG)
    expected = jax.jit(step, static_argnums=3)(kernel, WEAK, STRONG, None)
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-6)
    np.testing.assert_allclose(actual[1], by_hand(WEAK, STRONG), atol=1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_logits_stay_on_their_devices(axis_type):
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(axis_type,))
    logits = jax.device_put((WEAK, STRONG), NamedSharding(mesh, PartitionSpec("batch")))
    function = jax.value_and_grad(lambda *x: losses.fullmatch_loss(*x).total, 1)
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*logits).compile()
    assert "all-gather" not in program.as_text()
    np.testing.assert_allclose(program(*logits)[0], by_hand(WEAK, STRONG)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strong_logits": STRONG[:1]}, "differ in shape"),
        ({"weak_logits": WEAK[:, :1]}, "two classes"),
        ({"mask": np.ones((64, 1))}, "mask must have shape"),
        ({"eml_form": "BCE"}, "form must be"),
        ({"anl_images": "some"}, "anl_images must be"),
    ],
)
def test_refuses_bad_arguments(arguments, message):
    arguments = {"weak_logits": WEAK, "strong_logits": STRONG} | arguments
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: losses.fullmatch_loss(**arguments))


def test_importing_the_losses_loads_only_jax():
    program = "import sys; from fullmatch_jax import losses; print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", program], text=True
    ).split()
    assert "jax" in modules
    assert not {"tensorflow", "flax", "orbax", "sklearn", "PIL"} & set(modules)


@pytest.mark.parametrize("coverage", [0, 0.5, 0.75, 0.9, 0.99, 1])
def test_k_is_the_least_that_covers_a_fraction_of_the_batch(coverage):
    weak, strong = np.random.default_rng(0).standard_normal((2, 60, 30), np.float32)
    held = np.cumsum(np.argsort(-strong) == weak.argmax(axis=1)[:, None], axis=1)
    expected = max(2, 1 + np.argmax(held.mean(axis=0) >= coverage))
    assert losses.fullmatch_loss(weak, strong, anl_coverage=coverage).k == expected
    split = jax.vmap(
        lambda *x: losses.adaptive_k(*x, coverage=coverage, axis_name="shards"),
        axis_name="shards",
    )
    assert (split(weak.reshape(4, 15, 30), strong.reshape(4, 15, 30)) == expected).all()
