"""ONNX files, in ONNX Runtime, against JAX."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from PIL import Image

import fullmatch_jax
from fullmatch_jax import cli, models
from fullmatch_jax.data.images import load_images
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference import stored
from fullmatch_jax.inference.to_onnx import converting, running
from tests import helpers

# A user's own program, which has neither JAX nor this package.
WITHOUT_JAX = (
    "import sys; sys.modules.update(jax=None, flax=None, fullmatch_jax=None)\n"
)
DEPLOYED = """
import json, numpy as np, onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession("model.onnx")
pixels = np.stack([np.asarray(Image.open(path)) for path in sys.argv[1:]])
names = ["probabilities", "unknown"]
outputs = [session.run(names, {"images": pixels[:n]}) for n in (1, 7)]
print(json.dumps([[x.tolist() for x in pair] for pair in outputs]))
"""
TRAINED = {"num_steps": 20, "folds": 0}
FITS = {
    "head": {"backbone": str(helpers.BACKBONES / "siglip")},
    "finetune": {"backbone": str(helpers.BACKBONES / "dinov2"), "mode": "finetune"}
    | TRAINED,
    "scratch": {"mode": "scratch", "model": "shallow-8-8"} | TRAINED,
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return helpers.write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module", params=FITS)
def run(request, photos):
    folder = photos / request.param
    fullmatch_jax.fit(
        photos / "train", workdir=folder, image_size=8, **FITS[request.param]
    )
    return folder


def assert_converts(function, variables, x):
    spec = jax.ShapeDtypeStruct(
        (*jax.export.symbolic_shape("batch"), *x.shape[1:]), x.dtype
    )
    model = converting.convert(lambda *y: {"y": function(*y)}, variables, spec)
    onnx.checker.check_model(model, full_check=True)
    session = running.open_session(model.SerializeToString())
    expected = jax.jit(function)(variables, x)
    for count in (1, len(x)):
        (actual,) = session.run(None, {"images": x[:count]})
        np.testing.assert_allclose(actual, expected[:count], rtol=1e-4, atol=1e-5)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_a_file_gives_predicts_results_without_jax(run, photos, tmp_path):
    paths = sorted(photos.glob("test/*/*"))[::3]
    Image.new("RGB", (8, 8), "magenta").save(paths[0].with_name("odd.bmp"))
    paths[-1] = shutil.move(paths[0].with_name("odd.bmp"), tmp_path)
    cli.main(["export", str(run), f"--output={tmp_path}/model.onnx"])
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_JAX + DEPLOYED, *paths], cwd=tmp_path
    )
    expected = fullmatch_jax.predict(run, paths, precision="float32")
    for (probabilities, scores), count in zip(json.loads(printed), (1, 7), strict=True):
        np.testing.assert_allclose(
            probabilities, expected.probabilities[:count], atol=1e-4
        )
        assert list(np.greater(scores, 1)) == list(expected.unknown[:count])
    assert expected.unknown[-1] and not expected.unknown.all()
    assert b"fullmatch_jax" not in (tmp_path / "model.onnx").read_bytes()

    manual = (Path(__file__).parents[2] / "docs" / "deploying.md").read_text()
    (example,) = re.findall(r"```py\n(import json[^`]*onnxruntime[^`]*)```", manual)
    Image.open(paths[0]).resize((90, 60)).save(tmp_path / "photo.jpg")
    label = fullmatch_jax.predict(run, tmp_path / "photo.jpg").labels[0]
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_JAX + example], cwd=tmp_path, text=True
    )
    assert printed.split()[0] == label


def test_int8_agrees_as_often_as_it_says_and_ignores_the_batch(run, tmp_path, capsys):
    exact, rounded = tmp_path / "exact.onnx", tmp_path / "int8.onnx"
    fullmatch_jax.export(run, exact)
    cli.main(["export", str(run), f"--output={rounded}", "--quantize"])
    agreed, checked = map(
        int, re.search(r"(\d+) of (\d+)", capsys.readouterr().out).groups()
    )
    assert checked == 30 and agreed >= 27

    weights = map(onnx.numpy_helper.to_array, onnx.load(rounded).graph.initializer)
    # Two products of larger ones would overflow 16 bits on a CPU without VNNI.
    assert 60 < max(np.abs(x).max() for x in weights if x.dtype == np.int8) <= 64
    train = stored.open_run(run).load_dataset().train
    pixels = load_images(train.images, range(60), (8, 8, 3))
    before, after = (running.predict(x, pixels) for x in (exact, rounded))
    assert 0 < np.abs(before - after).mean() < 0.03
    np.testing.assert_allclose(
        running.predict(rounded, pixels[5:6])[0], after[5], atol=1e-3
    )


class Clipped(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        @jax.jit
        def relu(y):  # The converter knows another function by this name.
            return y.clip(-1, 0)

        return relu(nn.Dense(8)(x.reshape(x.shape[0], -1)))


def test_an_export_that_cannot_be_right_says_why_and_writes_nothing(tmp_path):
    photos = helpers.write_npz(tmp_path / "gone.npz")
    settings = helpers.TINY | {"dataset": f"npz:{photos}", "num_steps": 1}
    settings |= {"method": "supervised"}
    fullmatch_jax.train(settings, tmp_path / "run")
    fullmatch_jax.train(settings, tmp_path / "own", model=Clipped())
    with pytest.raises(InputError, match="does not give JAX's results"):
        fullmatch_jax.export(tmp_path / "own", tmp_path / "model.onnx", model=Clipped())
    photos.unlink()
    with pytest.raises(InputError, match="Only ONNX"):
        fullmatch_jax.export(tmp_path / "run", tmp_path / "model.jax", quantize=True)
    with pytest.raises(InputError, match="needs the run's images"):
        fullmatch_jax.export(tmp_path / "run", tmp_path / "model.onnx", quantize=True)
    assert {x.name for x in tmp_path.iterdir()} == {"own", "run"}
    about = fullmatch_jax.export(tmp_path / "run", tmp_path / "model.onnx")
    assert not json.loads(about.read_text())["detects_unknown"]


@pytest.mark.parametrize(
    "name", ["wrn-10-0.5", "resnet-18", "shallow-4-4-4", "vit", "dinov2", "siglip"]
)
def test_every_family_converts_at_an_odd_size(name):
    is_pretrained = "-" not in name
    kind = (
        helpers.find_backbone(name).architecture
        if is_pretrained
        else models.find_architecture(name)
    )
    backbone = kind.build(models.Layers(), 0)
    backbone = backbone.clone(is_rich=True) if name == "resnet-18" else backbone
    model = models.Classifier(backbone, models.linear_head(3))
    pixels = np.random.default_rng(0).integers(0, 256, (3, 19, 19, 3), np.uint8)
    shapes = jax.eval_shape(model.init, jax.random.key(0), pixels)
    generator = np.random.default_rng(0)

    def draw(path, x):
        if path[-1].key in ("var", "scale"):
            return generator.uniform(0.5, 1.5, x.shape).astype(np.float32)
        return (
            generator.standard_normal(x.shape, np.float32)
            * (x.size / x.shape[-1] + 3) ** -0.5
        )

    assert_converts(model.apply, jax.tree.map_with_path(draw, shapes), pixels)


def elementwise(x):
    positive, sign = jnp.abs(x) + 1, x > 0
    names = ["ceil", "cos", "exp", "floor", "log", "rsqrt", "sin", "sqrt", "square"]
    parts = [getattr(lax, name)(positive) for name in names]
    parts += [
        getattr(lax, name)(x) for name in ("erf", "logistic", "neg", "sign", "tanh")
    ]
    pairs = [
        "add",
        "div",
        "eq",
        "ge",
        "gt",
        "le",
        "lt",
        "max",
        "min",
        "mul",
        "ne",
        "pow",
        "sub",
    ]
    parts += [getattr(lax, name)(jnp.floor(positive), jnp.float32(2)) for name in pairs]
    parts += [sign & (x < 1), sign | (x < -1), ~sign, x**3, jnp.where(sign, x, 7)]
    return jnp.stack([y.astype(jnp.float32) for y in parts], axis=1)


FUNCTIONS = {
    "elementwise": elementwise,
    "activations": lambda x: (
        nn.leaky_relu(x, 0.3) + nn.gelu(x) + nn.silu(x) + nn.relu6(x)
    ),
    "reductions": lambda x: x.min((1, 3)) + x.max((1, 3)) * x.std((1, 3)),
    "slices": lambda x: lax.slice_in_dim(x[:, 1:5, -1], 0, 4, 2, axis=2),
    "flattening": lambda x: x.transpose(0, 3, 1, 2).reshape(x.shape[0], -1),
    "merged batch": lambda x: x.reshape(-1, 4).sum(1).reshape(x.shape[:3]),
    "padding": lambda x: jnp.pad(
        x, ((0, 0), (1, 2), (0, 3), (0, 0)), constant_values=5
    ),
    "average pool": lambda x: nn.avg_pool(x, (3, 2), (2, 1), "SAME"),
    "max pool": lambda x: nn.max_pool(x, (2, 3), (2, 2), "SAME"),
    "remat": jax.checkpoint(lambda x: lax.stop_gradient(x) * x),
    "constant": lambda x: jnp.ones(x.shape[:1]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_a_users_model_may_do_converts(name):
    assert_converts(lambda _, x: FUNCTIONS[name](x), None, normal(3, 6, 5, 4))


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(epsilon=0.1),
        nn.LayerNorm(reduction_axes=(1, 2, 3), use_bias=False),
        nn.GroupNorm(2),
        nn.SelfAttention(2),
    ],
    ids=["layer norm", "wide layer norm", "group norm", "attention"],
)
def test_flaxs_layers_convert(layer):
    x = normal(3, 6, 5, 4)
    assert_converts(
        layer.apply,
        jax.tree.map(lambda y: y + 0.3, layer.init(jax.random.key(0), x)),
        x,
    )


small = st.integers(1, 3)


@settings(max_examples=12)
@given(
    st.tuples(small, small),
    st.tuples(small, small),
    small,
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["SAME", "VALID", ((0, 2), (1, 0))]),
)
def test_any_convolution_converts(sizes, strides, dilation, groups, padding):
    def convolve(kernel, x):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(
            x, kernel, strides, padding, None, (dilation, 1), layout, groups
        )

    assert_converts(convolve, normal(*sizes, 4 // groups, 8), normal(2, 9, 7, 4))


@settings(max_examples=12)
@given(st.permutations("ijk"), st.permutations("jkl"), st.sets(st.sampled_from("ijkl")))
def test_any_product_converts(left, right, kept):
    sizes = {"i": 2, "j": 3, "k": 4, "l": 5}
    formula = f"b{''.join(left)},{''.join(right)}->b{''.join(sorted(kept))}"
    x, kernel = normal(2, *map(sizes.get, left)), normal(*map(sizes.get, right))
    assert_converts(lambda y, x: jnp.einsum(formula, x, y), kernel, x)


@pytest.mark.parametrize(
    ("function", "feature"),
    [
        (lambda x: jnp.sort(x, axis=1), "sort"),
        (lambda x: x[:, np.array([2, 0, 2])], "indexing by an array"),
        (lambda x: lax.pad(x, 0.0, ((0, 0, 0), (0, 0, 1))), "padding between"),
        (lambda x: jnp.sin(x.astype(jnp.bfloat16)).astype(float), "bfloat16"),
    ],
)
def test_what_cannot_be_converted_is_named(function, feature):
    with pytest.raises(InputError, match=feature):
        assert_converts(lambda _, x: function(x), None, normal(2, 3))


def test_the_fused_functions_are_found_in_the_transformers():
    found = set()
    for name in ("dinov2", "siglip"):
        model = models.Classifier(
            helpers.find_backbone(name).architecture.build(models.Layers(), 0),
            models.linear_head(2),
        )
        variables = helpers.find_backbone(name).load_variables(8)
        spec = jax.ShapeDtypeStruct(
            (*jax.export.symbolic_shape("batch"), 8, 8, 3), np.uint8
        )
        converted = converting.convert(
            lambda *x, model=model: {"y": model.apply(*x, method="features")},
            variables,
            spec,
        )
        found |= {x.op_type for x in converted.graph.node}
    assert found >= {"Gelu", "Softmax", "LayerNormalization"} and not found & {
        "Erf",
        "Tanh",
        "Exp",
    }
