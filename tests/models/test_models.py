import flax.linen as nn
import jax
import numpy as np
import pytest

from fullmatch_jax import models
from fullmatch_jax.errors import InputError
from fullmatch_jax.models import shallow


def classifier(name, num_classes=10, dtype="float32"):
    return models.Classifier(
        models.find_architecture(name).build(models.Layers(dtype), 0),
        models.linear_head(num_classes),
    )


@pytest.mark.parametrize(
    ("name", "num_classes", "expected"),
    [
        # USB's counts, less its unused batch norms and the stem's cancelled bias.
        ("wrn-28-2", 10, 1_467_626 - 2 * (32 + 64) - 16),
        ("wrn-37-2", 10, 5_929_450 - 2 * (32 + 64 + 128) - 16),
        # TorchSSL's count, less those batch norms and a bias on every convolution.
        ("wrn-28-8", 100, 23_409_092 - 2 * (128 + 256) - 16 - 9 * (128 + 256 + 512)),
        # torchvision's counts.
        ("resnet-18", 1000, 11_689_512),
        ("resnet-50", 1000, 25_557_032),
    ],
)
def test_parameter_counts(name, num_classes, expected):
    images = np.zeros((1, 32, 32, 3), np.uint8)
    shapes = jax.eval_shape(
        classifier(name, num_classes).init, jax.random.key(0), images
    )
    assert sum(x.size for x in jax.tree.leaves(shapes["params"])) == expected


def test_every_parameter_has_a_gradient_and_bfloat16_stays_close():
    images = np.random.default_rng(0).integers(0, 256, (8, 9, 12, 1), np.uint8)
    variables = jax.jit(classifier("wrn-10-0.25").init)(jax.random.key(0), images)

    def loss(params, dtype):
        logits, _ = classifier("wrn-10-0.25", dtype=dtype).apply(
            variables | {"params": params}, images, train=True, mutable="batch_stats"
        )
        return (logits**2).mean(), logits

    gradient = jax.jit(jax.grad(loss, has_aux=True), static_argnums=1)
    _, exact = gradient(variables["params"], "float32")
    gradients, logits = gradient(variables["params"], "bfloat16")
    assert all(np.abs(x).max() > 1e-4 for x in jax.tree.leaves(gradients))
    assert logits.dtype == np.float32
    assert 0 < np.abs(logits - exact).max() < 0.05


@pytest.mark.parametrize(
    "name", ["wrn-27-2", "wrn-4-1", "wrn-28-0", "shallow-0", "vgg"]
)
def test_refuses_unknown_models(name):
    with pytest.raises(InputError, match="Unknown model"):
        models.find_architecture(name).build(models.Layers(), 0)


@pytest.mark.parametrize("size", [(8, 8), (7, 4), (1, 1)])
def test_the_shallow_networks_pooling_is_flaxs(size):
    x = np.random.default_rng(0).normal(size=(2, *size, 3)).astype(np.float32)
    expected = nn.max_pool(x, (2, 2), (2, 2), "SAME")
    np.testing.assert_array_equal(shallow._max_pool(x), expected)

    def gradient(pool):  # Rounding makes ties, as the flat parts of an image do.
        return jax.grad(lambda x: (pool(x) ** 3).sum())(x.round())

    flax = gradient(lambda x: nn.max_pool(x, (2, 2), (2, 2), "SAME"))
    np.testing.assert_array_equal(gradient(shallow._max_pool), flax)
