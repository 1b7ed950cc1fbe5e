"""The GPU kernel, in Pallas's interpreter. The benchmark checks it on a real GPU."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from fullmatch_jax import models
from fullmatch_jax.runtime.gpu import convolution, kernel, runtime

SLOPE = 0.1


@pytest.fixture
def interpreted(monkeypatch):
    """Runs kernels on the CPU, and fails if two warpgroups race.

    The interpreter cannot reshape a reference, so rows are kept as matrices here.
    """
    buffer = kernel._buffer

    def flat_buffer(dtype, channels, *shape):
        shape = (shape[0], shape[1] * shape[2], channels) if len(shape) == 4 else shape
        return buffer(dtype, channels, *shape)

    def load(tile, row, barrier):
        row[...] = tile[...].swapaxes(0, 1).reshape(row.shape)
        plgpu.commit_smem()
        plgpu.barrier_arrive(barrier)

    def store(row, tile):
        tile[...] = row[...].reshape(-1, 8, row.shape[1]).swapaxes(0, 1)

    monkeypatch.setattr(kernel, "_buffer", flat_buffer)
    monkeypatch.setattr(kernel, "_matrix", lambda row: row)
    monkeypatch.setattr(kernel, "_pixels", lambda x, i, n: x.at[pl.ds(8 * i, 8 * n)])
    monkeypatch.setattr(kernel, "_load", load)
    monkeypatch.setattr(kernel, "_store", store)
    interpret = params.InterpretGPUParams(detect_races=True)
    call = functools.partial(plgpu.kernel, interpret=interpret)
    monkeypatch.setattr(plgpu, "kernel", call)
    yield
    assert not gpu_callbacks.get_races().races_found


def relative_errors(found, expected):
    def error(a, b):
        return np.linalg.norm(np.float32(a) - b) / np.linalg.norm(b)

    return jax.tree.leaves(jax.tree.map(error, found, expected))


def plain_layer(x, factor, offset, weights, residual):
    activation = jax.nn.leaky_relu(x * factor + offset, SLOPE)
    y = jax.lax.conv_general_dilated(
        activation, weights, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    y = y if residual is None else y + residual
    sums = jnp.stack([y.sum((0, 1, 2)), (y**2).sum((0, 1, 2))])
    return convolution.Fused(y, sums, x if residual is None else None)


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(("width", "channels"), kernel.ROW_SHAPES)
def test_a_fused_layer_and_its_gradient_match_xla(
    interpreted, width, channels, has_residual
):
    generator = np.random.default_rng(0)

    def normal(*shape):
        return generator.standard_normal(shape, np.float32)

    def images(wanted=True):
        return normal(16, 10, width, channels).astype(jnp.bfloat16) if wanted else None

    weights = normal(3, 3, channels, channels) / 16
    inputs = images(), normal(channels), normal(channels), weights, images(has_residual)
    cotangent = convolution.Fused(
        images(), normal(2, channels), images(not has_residual)
    )

    def run(layer, inputs, cotangent):
        results, transpose = jax.vjp(layer, *inputs)
        return results, transpose(cotangent)

    fused = functools.partial(convolution.fused_layer, SLOPE)
    found = jax.jit(run, static_argnums=0)(fused, inputs, cotangent)
    jax.block_until_ready(found)  # The interpreter can hang beside other work.
    expected = run(plain_layer, *jax.tree.map(np.float32, (inputs, cotangent)))
    assert max(relative_errors(found, expected)) < 0.005  # bfloat16 rounds by 0.002.


def test_a_fused_network_has_the_plain_ones_variables_and_gradient(
    interpreted, monkeypatch
):
    monkeypatch.setattr(convolution, "_MIN_BATCH", 8)
    images = np.random.default_rng(0).normal(size=(8, 32, 32, 3)).astype(np.float32)
    exact = models.find_architecture("wrn-16-2").build(models.Layers(), 0)
    variables = jax.jit(lambda: exact.init(jax.random.key(0), images[:1], False))()

    def gradient(layers):
        def loss(params):
            features, statistics = (
                models.find_architecture("wrn-16-2")
                .build(layers, 0)
                .apply(
                    variables | {"params": params}, images, True, mutable="batch_stats"
                )
            )
            return jnp.square(features).mean(), (features, statistics)

        return jax.jit(jax.grad(loss, has_aux=True))

    fused = gradient(models.Layers(jnp.bfloat16, fuse=True))
    program = str(jax.make_jaxpr(fused)(variables["params"]))
    assert program.count("name=_forward") == program.count("name=_backward") == 6
    expected = gradient(models.Layers())(variables["params"])
    rounded = gradient(models.Layers(jnp.bfloat16))(variables["params"])
    jax.block_until_ready((expected, rounded))
    errors = relative_errors(fused(variables["params"]), expected)
    assert np.max(np.divide(errors, relative_errors(rounded, expected))) < 2


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((448, 32, 32, 32), jnp.bfloat16, True),
        ((512, 16, 16, 64), jnp.bfloat16, True),
        ((448, 32, 32, 32), jnp.float32, False),
        ((450, 32, 32, 32), jnp.bfloat16, False),
        ((64, 32, 32, 32), jnp.bfloat16, False),
        ((448, 31, 32, 32), jnp.bfloat16, False),
        ((448, 16, 16, 32), jnp.bfloat16, False),
    ],
)
def test_other_layers_are_left_to_xla(shape, dtype, expected):
    assert convolution.fits(shape, dtype) == expected


@pytest.mark.parametrize(
    ("version", "capability", "count", "by_default", "when_asked"),
    [
        ((0, 11, 2), "9.0", 1, True, True),
        ((0, 11, 2), "8.0", 1, False, True),
        ((0, 12, 1), "9.0", 1, False, True),
        ((0, 11, 2), "9.0", 8, False, False),
    ],
)
def test_the_speed_ups_are_on_where_they_were_checked(
    monkeypatch, version, capability, count, by_default, when_asked
):
    monkeypatch.setattr(jax, "__version_info__", version)
    gpu = types.SimpleNamespace(platform="gpu", compute_capability=capability)
    mesh = types.SimpleNamespace(devices=[gpu] * count, size=count)
    found = [runtime.is_on(setting, mesh) for setting in (None, True, False)]
    assert found == [by_default, when_asked, False]
