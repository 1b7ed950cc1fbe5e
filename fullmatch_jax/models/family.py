"""What the rest of the package needs to know of a family of backbones.

The optimizers know a backbone's input layers by name. Each starts with `stem`, for
layer-wise decay. The first is `stem` itself, which Muon leaves to Adam, and position
embeddings are `stem_positions`, which get no weight decay.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from fullmatch_jax.models.layers import Layers

Tensors = Mapping[str, np.ndarray]  # PyTorch's, by name.
# Takes the layers and the rate of stochastic depth. The module maps normalized
# `[batch, height, width, channels]` images and `train` to `[batch, features]`.
Build = Callable[[Layers, float], nn.Module]


class Architecture(NamedTuple):
    """A backbone to train from scratch.

    Attributes:
        build: Makes its Flax module.
        layer_order: Its blocks' names from input to output, for layer-wise decay.
    """

    build: Build
    layer_order: tuple[str, ...]


class PretrainedArchitecture(NamedTuple):
    """A backbone whose weights PyTorch saved.

    Attributes:
        build: Makes its Flax module, which has the attribute `is_rich`.
        layer_order: Its blocks' names from input to output, for layer-wise decay.
        convert: Maps `(tensors, image_size)` to that module's variables.
        sizes: The numbers that decide its output, for the run's fingerprint.
        width: The number of features.
        rich_width: Their number with `is_rich`.
        stride: The side of the square of pixels that becomes one position.
        mean: Of the pixels that it learned from, from 0 to 1.
        std: Their standard deviation.
        image_size: The side at which `fit` runs it.
        backbone_rate: The fraction of the head's learning rate at which it fine-tunes.
        cpu_batch_pixels: How many pixels a CPU device best takes at once, for each
            precision in which that differs from what suits a float32 convolution.
        prefix: What the names of the tensors that `convert` needs start with.
        embed_text: If it also learned from text, maps `(tensors, SentencePiece
            model, texts)` to `[texts, width]` features like those of their images.
    """

    build: Build
    layer_order: tuple[str, ...]
    convert: Callable[[Tensors, int], dict[str, Any]]
    sizes: tuple[Any, ...]
    width: int
    rich_width: int
    stride: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int
    backbone_rate: float
    cpu_batch_pixels: Mapping[str, int] = {}
    prefix: str = ""
    embed_text: Callable[[Tensors, bytes, Sequence[str]], np.ndarray] | None = None


class Family(NamedTuple):
    """A kind of backbone. Each function returns None for one of another kind.

    Attributes:
        names: The `model` settings that it takes, as a user is told them.
        from_name: Reads such a setting.
        hub_names: The pretrained models that it takes, as a user is told them.
        from_hub: Reads such a model's `config.json` and `preprocessor_config.json`.
    """

    names: str = ""
    from_name: Callable[[str], Architecture | None] = lambda name: None
    hub_names: str = ""
    from_hub: Callable[[Mapping[str, Any]], PretrainedArchitecture | None] = (
        lambda settings: None
    )


def stage_blocks(blocks_per_stage: Sequence[int]) -> tuple[str, ...]:
    """Returns the `layer_order` of a network in stages, such as a ResNet."""
    return tuple(
        f"stage{i + 1}_block{j + 1}"
        for i, count in enumerate(blocks_per_stage)
        for j in range(count)
    )
