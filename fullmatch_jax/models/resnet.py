"""ResNet (He et al., 2016), as torchvision builds it: with the stride in the 3x3."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from fullmatch_jax.models import rich
from fullmatch_jax.models.conversion import convert_layer
from fullmatch_jax.models.family import (
    Architecture,
    Family,
    PretrainedArchitecture,
    Tensors,
    stage_blocks,
)
from fullmatch_jax.models.layers import BatchNorm, Layers

_EPSILON = 1e-5


class Sizes(NamedTuple):
    """What tells one ResNet from another."""

    blocks_per_stage: tuple[int, ...]
    bottleneck: bool


SIZES = {
    "resnet18": Sizes((2, 2, 2, 2), False),
    "resnet34": Sizes((3, 4, 6, 3), False),
    "resnet50": Sizes((3, 4, 6, 3), True),
    "resnet101": Sizes((3, 4, 23, 3), True),
    "resnet152": Sizes((3, 8, 36, 3), True),
}


class Block(nn.Module):
    """Two 3x3 convolutions, or a 3x3 between two 1x1s, beside a shortcut."""

    width: int
    stride: int
    bottleneck: bool
    train: bool
    layers: Layers

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = self.layers.convolution
        norm = functools.partial(BatchNorm, self.train, _EPSILON)
        # Each convolution's width, kernel size and stride.
        plan = [(self.width, 3, self.stride), (self.width, 3, 1)]
        if self.bottleneck:
            plan = [(self.width, 1, 1), plan[0], (4 * self.width, 1, 1)]

        y = x
        for i, sizes in enumerate(plan, 1):
            y = conv(*sizes, name=f"conv{i}")(y if i == 1 else nn.relu(y))
            y = norm(name=f"norm{i}")(y)
        if x.shape != y.shape or self.stride != 1:
            x = conv(y.shape[-1], 1, self.stride, name="shortcut")(x)
            x = norm(name="shortcut_norm")(x)
        return self.layers.store(nn.relu(x + y))


class ResNet(nn.Module):
    """Maps normalized `[batch, height, width, channels]` images to pooled features."""

    blocks_per_stage: Sequence[int]
    bottleneck: bool
    layers: Layers
    frozen_statistics: bool = False
    is_rich: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        train = train and not self.frozen_statistics
        block = self.layers.block(Block)
        x = self.layers.convolution(64, 7, 2, name="stem")(x)
        x = nn.relu(BatchNorm(train, _EPSILON, name="stem_norm")(x))
        x = self.layers.max_pool(x)
        stages = []
        for i, num_blocks in enumerate(self.blocks_per_stage):
            for j in range(num_blocks):
                x = block(
                    64 * 2**i,
                    stride=2 if i > 0 and j == 0 else 1,
                    bottleneck=self.bottleneck,
                    train=train,
                    layers=self.layers,
                    name=f"stage{i + 1}_block{j + 1}",
                )(x)
            stages.append(x.reshape(x.shape[0], -1, x.shape[-1]))
        own = x.mean(axis=(1, 2), dtype=jnp.float32)
        return rich.rich_features(own, *rich.tapped(stages)) if self.is_rich else own


def _from_name(name: str) -> Architecture | None:
    if not (sizes := name.startswith("resnet-") and SIZES.get(name.replace("-", ""))):
        return None
    return Architecture(
        lambda layers, _: ResNet(*sizes, layers), stage_blocks(sizes.blocks_per_stage)
    )


def _from_hub(settings: Mapping[str, Any]) -> PretrainedArchitecture | None:
    if not (sizes := SIZES.get(settings.get("architecture", ""))):
        return None
    width = 2048 if sizes.bottleneck else 512
    return PretrainedArchitecture(
        # A fine-tuning batch is too small to give better statistics than these.
        build=lambda layers, _: ResNet(*sizes, layers, frozen_statistics=True),
        layer_order=stage_blocks(sizes.blocks_per_stage),
        convert=lambda tensors, _: _convert(tensors, sizes),
        sizes=tuple(sizes),
        width=width,
        rich_width=rich.rich_width(width, width // 4, width // 2, width),
        stride=32,
        mean=tuple(settings["pretrained_cfg"]["mean"]),
        std=tuple(settings["pretrained_cfg"]["std"]),
        image_size=224,
        backbone_rate=0.1,
        cpu_batch_pixels={"bfloat16": 2**17},
    )


def _convert(tensors: Tensors, sizes: Sizes) -> dict[str, Any]:
    """Converts timm's ResNet."""
    names = {"stem": "conv1", "stem_norm": "bn1"}
    for i, num_blocks in enumerate(sizes.blocks_per_stage, 1):
        for j in range(num_blocks):
            ours, theirs = f"stage{i}_block{j + 1}", f"layer{i}.{j}"
            for n in range(1, 4 if sizes.bottleneck else 3):
                names[f"{ours}/conv{n}"] = f"{theirs}.conv{n}"
                names[f"{ours}/norm{n}"] = f"{theirs}.bn{n}"
            if f"{theirs}.downsample.0.weight" in tensors:
                names[f"{ours}/shortcut"] = f"{theirs}.downsample.0"
                names[f"{ours}/shortcut_norm"] = f"{theirs}.downsample.1"
    variables = {}
    for ours, theirs in names.items():
        variables[f"params/{ours}"] = convert_layer(tensors, theirs)
        if "norm" in ours:
            variables[f"batch_stats/{ours}"] = {
                name: tensors[f"{theirs}.running_{name}"] for name in ("mean", "var")
            }
    return traverse_util.unflatten_dict(variables, sep="/")


FAMILY = Family(
    names="resnet-DEPTH (18, 34, 50, 101 or 152)",
    from_name=_from_name,
    hub_names=f"timm's {', '.join(SIZES)}",
    from_hub=_from_hub,
)
