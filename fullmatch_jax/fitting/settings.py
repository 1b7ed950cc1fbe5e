"""The settings that `fit` picks, by its mode and by the size of the data."""

import math
from typing import Any, Literal, get_args

from fullmatch_jax import recipes
from fullmatch_jax.config import PRETRAINED, Config
from fullmatch_jax.errors import InputError
from fullmatch_jax.models.pretrained import Pretrained

Mode = Literal["head", "finetune", "scratch"]
BACKBONE = "facebook/dinov2-small"
FOLDS = {"head": 5, "finetune": 2, "scratch": 2}

_SHARED: dict[str, Any] = {"method": "fullmatch", "alignment": True, "num_labels": None}
_SHARED["num_steps"] = 1  # Until the data is known.
_MODES: dict[str, dict[str, Any]] = {
    "head": {
        "freeze_backbone": True,
        "threshold": 0.9,
        "batch_size": 32,
        "unlabeled_ratio": 4,
    },
    # USB's recipe, but each backbone has a learning rate of its own.
    "finetune": {
        "optimizer": "adamw",
        "learning_rate": 2e-3,
        "layer_decay": 0.65,
        "warmup_fraction": 0.025,
        "stochastic_depth": 0.2,
        "batch_size": 8,
        "unlabeled_ratio": 1,
        "keep_checkpoints": 1,
    },
    "scratch": recipes.FAST | {"image_size": 32, "batch_size": 16},
}
# The fast recipe's rates and weight decay suit Muon alone.
_SCRATCH_WITHOUT_MUON = {
    "model": "wrn-10-2",
    "image_size": 32,
    "learning_rate": 0.05,
    "weight_decay": 1e-3,
    "batch_size": 16,
    "unlabeled_ratio": 3,
}
# Features of this many strong views take about a minute on two cores.
_STRONG_VIEWS = 6000


def for_mode(
    mode: str, backbone: str | None, optimizer: str | None = None
) -> dict[str, Any]:
    """Returns the settings that depend on neither the data nor the weights."""
    if mode not in get_args(Mode):
        raise InputError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}.")
    if mode == "scratch" and backbone:
        raise InputError("Training from scratch takes no backbone. Set model instead.")
    if mode == "scratch" and optimizer not in (None, "muon"):
        return _SHARED | _SCRATCH_WITHOUT_MUON
    return _SHARED | {"model": f"{PRETRAINED}{backbone or BACKBONE}"} | _MODES[mode]


def for_backbone(mode: str, source: Pretrained) -> dict[str, Any]:
    """Returns those for a pretrained network."""
    settings: dict[str, Any] = {"image_size": source.architecture.image_size}
    if mode == "finetune":
        settings["backbone_rate"] = source.architecture.backbone_rate
    return settings


def for_devices(config: Config, batch_size: int, num_devices: int) -> dict[str, Any]:
    """Rounds a batch up so that it shards evenly. A head trains on one device."""
    if config.freeze_backbone:
        return {}
    return {"batch_size": num_devices * math.ceil(batch_size / num_devices)}


def for_data(
    mode: str, num_classes: int, num_labeled: int, num_images: int, batch_size: int
) -> dict[str, Any]:
    """Returns those that grow or shrink with the data."""
    # A class gets a smaller fraction of each batch as there are more of them.
    growth = math.sqrt(max(num_classes / 5, 1))
    base = {"head": 600, "finetune": 300, "scratch": 1500}[mode] * growth
    steps = max(base, 10 * num_labeled / batch_size, num_images / batch_size)
    settings: dict[str, Any] = {"num_steps": 100 * math.ceil(steps / 100)}
    if mode == "head":
        settings["learning_rate"] = round(0.02 * growth, 3)
        settings["weight_decay"] = float(f"{3e-3 / growth**2:.2g}")
        settings["cached_views"] = min(max(_STRONG_VIEWS // num_images, 2), 4)
    return settings


def for_length(mode: str, num_steps: int) -> dict[str, Any]:
    """Returns the intervals for a run of that length."""
    tenth = max(num_steps // 10, 1)
    return {
        "log_every": max(num_steps // 30, 1),
        "eval_every": num_steps if mode == "finetune" else tenth,
        "checkpoint_every": num_steps if mode == "head" else tenth,
    }
