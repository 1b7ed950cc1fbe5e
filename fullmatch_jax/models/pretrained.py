"""Pretrained backbones, from the files that transformers and timm save."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import safetensors
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.errors import InputError
from fullmatch_jax.models import conversion, resnet, vit
from fullmatch_jax.models.layers import Layers

FILES = ["config.json", "preprocessor_config.json", "model.safetensors"]

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
# What transformers' image processors use where their file is silent.
_NORMALIZATION = {"dinov2": _IMAGENET, "vit": dict.fromkeys(_IMAGENET, (0.5,) * 3)}


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A folder with a backbone's weights, and what its files say of them."""

    folder: epath.Path
    architecture: vit.Sizes | resnet.Sizes
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def width(self) -> int:
        """The number of features."""
        if isinstance(self.architecture, vit.Sizes):
            return self.architecture.width
        return 2048 if self.architecture.bottleneck else 512

    @property
    def stride(self) -> int:
        """The side of a patch, or of what a ResNet reduces to one position."""
        return getattr(self.architecture, "patch", 32)

    def create_backbone(self, layers: Layers, stochastic_depth: float = 0) -> nn.Module:
        """Builds the network, without its weights."""
        if isinstance(self.architecture, vit.Sizes):
            return vit.VisionTransformer(self.architecture, stochastic_depth, layers)
        # A fine-tuning batch is too small to give better statistics than these.
        return resnet.ResNet(*self.architecture, layers, frozen_statistics=True)

    def load_variables(self, image_size: int) -> dict[str, Any]:
        """Returns the backbone's `params` and `batch_stats` for square images."""
        path = self.folder / FILES[-1]
        try:
            # Its loader for NumPy does not know bfloat16.
            tensors = {
                name: np.frombuffer(x["data"], _FLOATS[x["dtype"]])
                .reshape(x["shape"])
                .astype(np.float32)
                for name, x in safetensors.deserialize(path.read_bytes())
                if x["dtype"] in _FLOATS
            }
            if isinstance(self.architecture, vit.Sizes):
                return conversion.from_transformers(
                    tensors, self.architecture, image_size
                )
            return conversion.from_timm(tensors, self.architecture)
        except (safetensors.SafetensorError, KeyError) as error:
            raise InputError(f"Cannot use the weights in {path}: {error!r}") from error

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the backbone's output."""
        digest = hashlib.sha256((self.folder / FILES[-1]).read_bytes())
        digest.update(repr((tuple(self.architecture), self.mean, self.std)).encode())
        return digest.hexdigest()[:16]

    def copy_to(self, folder: epath.Path) -> None:
        """Copies the files. The weights come last, and so mark a whole copy."""
        folder.mkdir(exist_ok=True)
        for name in FILES:
            if (self.folder / name).exists() and not (folder / name).exists():
                files.write_whole(folder / name, (self.folder / name).read_bytes())


def find(name: str, always_normalize: bool = False) -> Pretrained:
    """Opens a local folder, or else a model of the Hugging Face hub."""
    folder = files.absolute_path(name)
    if not folder.is_dir():
        folder = _download(name)
    if not (folder / FILES[-1]).is_file():
        raise InputError(f"The backbone {name} has no {FILES[-1]}.")
    try:
        settings: dict[str, Any] = {}
        for path in (folder / FILES[1], folder / FILES[0]):
            settings |= json.loads(path.read_bytes()) if path.exists() else {}
        if always_normalize:
            settings.pop("do_normalize", None)
        return Pretrained(folder, *_describe(settings))
    except (ValueError, KeyError) as error:
        raise InputError(
            f"Cannot use the backbone {name}, by its {FILES[0]}: {error}. It must be "
            f"a DINOv2 or ViT of transformers, or timm's {', '.join(resnet.SIZES)}."
        ) from error


@functools.cache
def _download(name: str) -> epath.Path:
    import huggingface_hub  # Slow to import, and needed only here.

    try:
        return epath.Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    except Exception as error:  # The hub's client raises its HTTP library's too.
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"The backbone {name} is no folder, and the Hugging Face hub did not "
            f"supply it ({reason}). Check the name. A gated or private model needs "
            "its terms accepted, and a token in HF_TOKEN."
        ) from error


def _describe(settings: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """Returns the architecture, and the pixels' mean and deviation."""
    kind = settings.get("architecture") or settings.get("model_type")
    if kind in resnet.SIZES:
        pixels = settings["pretrained_cfg"]
        return resnet.SIZES[kind], tuple(pixels["mean"]), tuple(pixels["std"])
    if kind not in _NORMALIZATION:
        raise ValueError(f"its kind is {kind}")
    if settings.get("use_swiglu_ffn") or settings["hidden_act"] != "gelu":
        raise ValueError("its activation is not GELU")
    width, is_dino = settings["hidden_size"], kind == "dinov2"
    sizes = vit.Sizes(
        patch=settings["patch_size"],
        width=width,
        depth=settings["num_hidden_layers"],
        num_heads=settings["num_attention_heads"],
        hidden_width=math.floor(width * settings["mlp_ratio"])
        if is_dino
        else settings["intermediate_size"],
        epsilon=settings["layer_norm_eps"],
        layer_scale=is_dino,
    )
    pixels = _NORMALIZATION[kind] | dict(settings)
    if not settings.get("do_normalize", True):
        return sizes, (0.0,) * 3, (1.0,) * 3
    return sizes, tuple(pixels["image_mean"]), tuple(pixels["image_std"])
