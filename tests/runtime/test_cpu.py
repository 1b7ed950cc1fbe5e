"""The CPU's own convolutions and settings, against the plain ones."""

import functools
import os
import platform
import subprocess
import sys

import flax.linen as nn
import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh

from fullmatch_jax import models
from fullmatch_jax.config import as_config
from fullmatch_jax.experiment.network import Network
from fullmatch_jax.models.layers import BatchNorm
from fullmatch_jax.runtime import devices, hardware
from fullmatch_jax.runtime.cpu import bfloat16, convolution, pooling


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for name in ("_MIN_WORK", "_CHUNK_PIXELS"):
        monkeypatch.setattr(convolution, name, 1)


def assert_close(actual, expected, tolerance=3e-5):
    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())

    jax.tree.map(check, actual, expected)


def plain_convolution(stride, x, kernel):
    padding, layouts = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layouts
    )


def with_gradients(function, *inputs):
    def run(*inputs):
        y, backward = jax.vjp(function, *inputs)
        return y, backward(jax.random.normal(jax.random.key(0), y.shape))

    return jax.jit(run)(*inputs)


@pytest.mark.parametrize(
    ("num_devices", "sides", "size", "stride"),
    [
        (1, (8, 12), 3, 1),
        (2, (7, 5), 3, 1),
        (4, (1, 2), 3, 1),
        (2, (8, 7), 3, 2),
        (2, (8, 7), 1, 2),
        (1, (3, 4), 1, 1),
        (1, (6, 9), 5, 2),
    ],
)
@pytest.mark.parametrize("channels", [3, 16])
def test_a_convolution_and_its_gradients_are_xlas(
    num_devices, sides, size, stride, channels
):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((4, *sides, channels), np.float32)
    kernel = generator.standard_normal((size, size, channels, 5), np.float32)
    mesh = Mesh(jax.devices()[:num_devices], ("batch",))
    plain = functools.partial(plain_convolution, stride)

    def ours(x, kernel):
        return convolution.convolve(mesh, False, x, kernel, (stride, stride))

    assert "custom_vjp" in str(jax.make_jaxpr(ours)(x, kernel))
    assert_close(with_gradients(ours, x, kernel), with_gradients(plain, x, kernel))


@pytest.mark.parametrize("name", ["wrn-10-0.5", "shallow-16-8"])
def test_a_network_on_two_devices_learns_what_the_plain_one_does(name):
    mesh = Mesh(jax.devices()[:2], ("batch",))
    plain, ours = (
        models.find_architecture(name).build(layers, 0)
        for layers in (
            models.Layers(),
            models.Layers(rematerialize=True, cpu_mesh=mesh),
        )
    )
    x = np.random.default_rng(0).standard_normal((4, 8, 8, 3), np.float32)
    variables = jax.jit(plain.init, static_argnums=2)(jax.random.key(0), x, False)

    def outcome(model):
        return with_gradients(
            lambda params: model.apply(
                variables | {"params": params}, x, True, mutable="batch_stats"
            )[0],
            variables["params"],
        )

    assert_close(outcome(ours), outcome(plain), 1e-3)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def pulled_back(function, dy, *inputs):
    y, backward = jax.vjp(function, *inputs)
    return y, backward(dy)


def both_convolutions(size, stride, sides, outputs):
    """Returns ours in bfloat16, and XLA's of rounded factors, with their gradients."""
    generator = np.random.default_rng(0)
    shapes = [
        (4, *(-(-side // stride) for side in sides), outputs),
        (4, *sides, 16),
        (size, size, 16, outputs),
    ]
    arrays = [generator.standard_normal(shape, np.float32) for shape in shapes]
    mesh = Mesh(jax.devices()[:2], ("batch",))
    plain = functools.partial(plain_convolution, stride)

    def ours(x, kernel):
        return convolution.convolve(mesh, True, x, kernel, (stride, stride))

    return (
        devices.jit(functools.partial(pulled_back, ours), mesh)(*arrays),
        pulled_back(plain, *map(rounded, arrays)),
    )


@pytest.mark.parametrize(
    ("size", "stride", "sides", "outputs"),
    [(1, 1, (3, 4), 24), (1, 2, (8, 7), 5), (3, 1, (7, 5), 5), (3, 2, (8, 7), 5)],
)
def test_a_bfloat16_convolution_rounds_its_factors_and_nothing_else(
    size, stride, sides, outputs
):
    assert_close(*both_convolutions(size, stride, sides, outputs))


def test_winograds_method_in_bfloat16_errs_by_about_a_hundredth():
    ours, exact = map(jax.tree.leaves, both_convolutions(3, 1, (23, 25), 32))
    for found, expected in zip(ours, exact, strict=True):
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        assert 0.003 < error < 0.012  # The usual points give 0.02.


def test_a_bfloat16_dense_layer_and_its_gradients_are_numpys():
    generator = np.random.default_rng(0)
    shapes = (2, 3, 5), (2, 3, 7), (7, 5)
    arrays = [generator.standard_normal(shape, np.float32) for shape in shapes]
    dense = functools.partial(bfloat16.dot_general, dimensions=None)
    dy, x, kernel = map(rounded, arrays)
    expected = x @ kernel, (dy @ kernel.T, np.tensordot(x, dy, ([0, 1], [0, 1])))
    assert_close(pulled_back(dense, *arrays), expected)


@pytest.mark.parametrize("sides", [(8, 7), (1, 2)])
def test_max_pooling_and_its_gradient_are_flaxs(sides):
    x = np.random.default_rng(0).standard_normal((2, *sides, 3), np.float32)

    def plain(x):
        return nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))

    assert_close(with_gradients(pooling.max_pool, x), with_gradients(plain, x))


@pytest.mark.parametrize(
    ("has_instructions", "precision", "rounds"),
    [(True, "auto", True), (False, "auto", False), (True, "float32", False)],
)
def test_a_step_rounds_where_that_is_faster_and_scoring_does_not(
    monkeypatch, has_instructions, precision, rounds
):
    monkeypatch.setattr(hardware, "has_bfloat16_instructions", lambda: has_instructions)
    network = Network(as_config({"model": "wrn-10-1", "precision": precision}), 2, 3)
    images = np.zeros((4, 8, 8, 3), np.uint8)
    for training in (False, True):
        model = network.whole(devices.create_mesh(), training)
        program = jax.make_jaxpr(model.init_with_output)(jax.random.key(0), images)
        assert ("bf16" in str(program)) == (training and rounds)


def test_a_bfloat16_product_keeps_what_is_not_finite():
    x = np.array([[np.nan], [-np.nan], [np.inf], [-np.inf], [-1.999]], np.float32)
    product = bfloat16.dot_general(x, np.ones((1, 1), np.float32), None)
    np.testing.assert_array_equal(product, x.round(2))


def test_bfloat16_instructions_are_found_by_their_flag(tmp_path):
    path = tmp_path / "cpuinfo"
    assert not hardware.has_bfloat16_instructions(path)
    for flags, expected in {"avx512f avx512_vnni": 0, "avx512_bf16 fma": 1}.items():
        path.write_text(f"flags\t\t: fpu {flags}\n")
        assert hardware.has_bfloat16_instructions(path) == expected


@pytest.mark.parametrize("train", [True, False])
def test_batch_norm_is_flaxs(train):
    generator = np.random.default_rng(0)
    x = 2 + generator.standard_normal((6, 3, 3, 4), np.float32)
    scale, bias, mean, variance = generator.uniform(1, 2, (4, 4)).astype(np.float32)

    def outcome(layer):
        def apply(x, params):
            stored = {"params": params, "batch_stats": {"mean": mean, "var": variance}}
            return layer.apply(stored, x, mutable="batch_stats")

        inputs = (x, {"scale": scale, "bias": bias})
        return apply(*inputs), with_gradients(lambda *a: apply(*a)[0], *inputs)

    flax = nn.BatchNorm(use_running_average=not train, momentum=0, epsilon=1e-3)
    assert_close(outcome(BatchNorm(train, 1e-3)), outcome(flax))


def test_cpu_devices_share_one_copy_of_the_data():
    unaligned = np.zeros(2**20, np.uint8)[1:]
    shards = devices.replicate(unaligned, devices.create_mesh()).addressable_shards
    assert (
        len(shards) == 4 and len({s.data.unsafe_buffer_pointer() for s in shards}) == 1
    )


def run(program, tmp_path, **environment):
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("JAX", "GLIB"))
    }
    inherited |= {"JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": str(tmp_path)}
    return subprocess.check_output(
        [sys.executable, "-c", program], env=inherited | environment, text=True
    ).split()


@pytest.mark.parametrize(
    ("first", "environment", "expected"),
    [
        ("", {}, ["5", "6", "1"]),
        ("jax.devices()", {}, ["1", "1", "1"]),
        ("fullmatch_jax.tune_process({}); jax.devices()", {}, ["5", "6", "1"]),
        ("", {"JAX_NUM_CPU_DEVICES": "2"}, ["2", "2", "2"]),
    ],
)
def test_six_cores_become_devices_that_share_each_runs_batch(
    tmp_path, first, environment, expected
):
    program = f"""
import jax, fullmatch_jax
from fullmatch_jax.runtime import hardware
from fullmatch_jax.training import trainer

def say_devices(made):
    print(made.inputs.mesh.size)
    return {{}}

hardware.num_cores, trainer.run = lambda: 6, say_devices
{first}
for size, side in (20, 32), (18, 32), (20, 8):
    settings = {{"batch_size": size, "image_size": side, "model": "wrn-10-1"}}
    fullmatch_jax.train(settings, f"{tmp_path}/{{size}}-{{side}}")
"""
    assert run(program, tmp_path, **environment) == expected


def test_tune_process_keeps_compiled_programs_in_the_users_cache(tmp_path):
    program = (
        "import jax, fullmatch_jax; fullmatch_jax.tune_process()\n"
        "print(jax.config.jax_compilation_cache_dir)"
    )
    assert run(program, tmp_path) == [f"{tmp_path}/fullmatch-jax/compiled"]


def test_importing_changes_no_setting(tmp_path):
    program = (
        "import os, jax, flax, optax, orbax.checkpoint\n"
        "before = dict(jax.config.values), dict(os.environ)\n"
        "from fullmatch_jax import cli, evaluate, losses, train, tune_process\n"
        "print(before == (jax.config.values, os.environ))"
    )
    assert run(program, tmp_path) == ["True"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_command_restarts_once_and_keeps_the_users_tunables(tmp_path):
    program = (
        "import os; from fullmatch_jax.runtime.cpu import memory\n"
        "print(os.environ['GLIBC_TUNABLES'], flush=True)\n"
        "memory.restart_with_huge_pages()"
    )
    mine = "glibc.malloc.arena_max=2"
    assert run(program, tmp_path, GLIBC_TUNABLES=mine) == [
        mine,
        f"{mine}:glibc.malloc.hugetlb=1",
    ]
