"""The convolution and batch norm that all the networks share."""

import flax.linen as nn
from jax.typing import DTypeLike


def convolution(
    width: int, kernel_size: int, stride: int = 1, *, dtype: DTypeLike, name: str
) -> nn.Module:
    """Returns a square convolution with no bias, which batch norm would cancel."""
    return nn.Conv(
        width,
        (kernel_size, kernel_size),
        stride,
        padding=kernel_size // 2,  # At stride 2, "SAME" would pad one side only.
        use_bias=False,
        kernel_init=nn.initializers.variance_scaling(2, "fan_out", "normal"),
        dtype=dtype,
        name=name,
    )


def batch_norm(train: bool, epsilon: float, dtype: DTypeLike, name: str) -> nn.Module:
    """Returns a batch norm that in training stores the batch's own statistics.

    The training step keeps the running average, as its decay depends on the step.
    """
    return nn.BatchNorm(
        use_running_average=not train,
        momentum=0.0,
        epsilon=epsilon,
        dtype=dtype,
        name=name,
    )
