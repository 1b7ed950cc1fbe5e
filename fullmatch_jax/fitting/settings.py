"""The settings that `fit` picks, by its mode and by the size of the data."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import numpy as np
from etils import epath

from fullmatch_jax import files, recipes
from fullmatch_jax.config import PRETRAINED, PROPAGATION, SETTINGS, Config, as_config
from fullmatch_jax.data.dataset import UNLABELED, Dataset
from fullmatch_jax.errors import InputError
from fullmatch_jax.experiment.data import with_absolute_paths
from fullmatch_jax.experiment.process import mesh_for
from fullmatch_jax.models import pretrained
from fullmatch_jax.runs import backbones, layout, records

Mode = Literal["head", "finetune", "scratch"]
BACKBONES = {
    "siglip": "google/siglip-base-patch16-224",
    "dinov2-small": "facebook/dinov2-small",
    "dinov2-base": "facebook/dinov2-base",
}
DEFAULT_MODEL = f"{PRETRAINED}{BACKBONES['siglip']}"
CPU_IMAGE_SIZE = 160  # Where the default backbone costs half of what it does at 224.
FOLDS = {"head": 5, "finetune": 2, "scratch": 2}

_SET_BY_ARGUMENTS = (
    "dataset",
    "data_dir",
    "num_labels",
    "labeled_indices",
    "imbalance",
    "unlabeled_imbalance",
)
# What a head that is solved for reads. Any other setting asks for one that is trained.
_NOT_OF_TRAINING = {"method", "model", "image_size", "precision", "seed"}
_NOT_OF_TRAINING |= {name for name, x in SETTINGS.items() if x.may_change}
_SOLVED = {
    "method": PROPAGATION,
    "freeze_backbone": True,
    "rich_features": True,
    "num_labels": None,
}
_TRAINED: dict[str, Any] = {
    "method": "fullmatch",
    "alignment": True,
    "num_labels": None,
}
_TRAINED["num_steps"] = 1  # Until the data is known.
_MODES: dict[str, dict[str, Any]] = {
    "head": {
        "freeze_backbone": True,
        "threshold": 0.9,
        "batch_size": 32,
        "unlabeled_ratio": 4,
    },
    # After USB's recipe, but from the fitted head, and at each backbone's own rate.
    "finetune": {
        "rich_features": True,
        "tuned_blocks": 4,
        "optimizer": "adamw",
        "learning_rate": 2e-3,
        "layer_decay": 0.65,
        "warmup_fraction": 0.025,
        "batch_size": 8,
        "unlabeled_ratio": 1,
        "keep_checkpoints": 1,
    },
    "scratch": recipes.FAST | {"image_size": 32, "batch_size": 16},
}
# How a run that did not start from a fitted head was fine-tuned.
_FINE_TUNING_FROM_ZEROS = {
    "rich_features": False,
    "tuned_blocks": None,
    "stochastic_depth": 0.2,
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


def first_settings(
    mode: str,
    backbone: str | None,
    overrides: dict[str, Any],
    related: Sequence[epath.Path] = (),
    has_names: bool = False,
) -> tuple[dict[str, Any], pretrained.Pretrained | None]:
    """Returns the settings that are known before any image is, and the backbone.

    Args:
        mode: As `fit` takes it.
        backbone: Likewise.
        overrides: The user's settings, which go over the result.
        related: Run folders of the same photos. The first one's backbone is the
            default, since its features are known, and any may have a copy of it.
        has_names: Whether there are class names, which suit a backbone's own size.
    """
    if mode not in get_args(Mode):
        raise InputError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}.")
    if mode == "scratch" and backbone:
        raise InputError("Training from scratch takes no backbone. Set model instead.")
    if given := overrides.keys() & _SET_BY_ARGUMENTS:
        raise InputError(f"fit takes no {min(given)}: its arguments name the data.")
    Config.check_names(overrides)
    chosen = _for_mode(mode, overrides)
    sized: dict[str, int] = {}
    if backbone or "model" in overrides:
        named = f"{PRETRAINED}{BACKBONES.get(str(backbone), backbone)}"
        chosen["model"] = as_config({"model": overrides.get("model", named)}).model
    elif mode != "scratch":
        record = records.find_record(related[0]) if related else None
        before = record.config if record else None
        chosen["model"], sized = _default_backbone(before, has_names)
    if not chosen["model"].startswith(PRETRAINED):
        return chosen | {"rich_features": False, "tuned_blocks": None}, None
    chosen["model"], source = _find_backbone(chosen["model"], related)
    return chosen | for_backbone(mode, source) | sized, source


def final_settings(
    mode: str,
    chosen: dict[str, Any],
    overrides: dict[str, Any],
    dataset: Dataset,
    before: Config | None,
) -> Config:
    """Adds what depends on the data. `before` is the folder's, if it had this data."""
    if before:
        chosen = _continuing(mode, chosen, overrides, before)
    config, labels = as_config(chosen, **overrides), dataset.train.labels
    if config.method == PROPAGATION:
        return config
    chosen = chosen | for_devices(config, chosen["batch_size"], mesh_for(config).size)
    sizes = len(dataset.class_names), int(np.sum(labels != UNLABELED)), len(labels)
    chosen |= for_data(mode, *sizes, as_config(chosen, **overrides).batch_size)
    chosen |= for_length(mode, as_config(chosen, **overrides).num_steps)
    return as_config(chosen | {"crop_padding": config.image_size // 8}, **overrides)


def _for_mode(mode: str, overrides: dict[str, Any]) -> dict[str, Any]:
    of_training = overrides.keys() - _NOT_OF_TRAINING
    if overrides.get("method") == PROPAGATION and (mode != "head" or of_training):
        cause = min(of_training) if of_training else f"the mode {mode}"
        raise InputError(f"{PROPAGATION} trains nothing, so it cannot take {cause}.")
    if (
        mode == "head"
        and not of_training
        and overrides.get("method", PROPAGATION) == PROPAGATION
    ):
        return dict(_SOLVED)
    trained = dict(_TRAINED)
    if overrides.get("method") == "simpro":  # Alignment would skew its own estimate.
        trained["alignment"] = None
    if mode == "scratch" and overrides.get("optimizer", "muon") != "muon":
        return trained | _SCRATCH_WITHOUT_MUON
    return trained | _MODES[mode]


def _continuing(
    mode: str, chosen: dict[str, Any], overrides: dict[str, Any], before: Config
) -> dict[str, Any]:
    """With the same photos and labels, a run goes on in the way that it began."""
    named = {name: chosen[name] for name in ("dataset", "model", "image_size")}
    if mode == "scratch" and not before.model.startswith(PRETRAINED):
        recipe = _for_mode(mode, {"optimizer": before.optimizer} | overrides)
        is_own_model = chosen["model"] != _for_mode(mode, overrides)["model"]
        return recipe | (named if is_own_model else {"dataset": chosen["dataset"]})
    if before.model != with_absolute_paths(as_config(named)).model:
        return chosen
    if mode == "finetune" and not (before.freeze_backbone or before.rich_features):
        return chosen | _FINE_TUNING_FROM_ZEROS
    is_trained_head = before.freeze_backbone and before.method != PROPAGATION
    if mode == "head" and is_trained_head and "method" not in overrides:
        return _TRAINED | _MODES[mode] | named
    return chosen


def _default_backbone(
    before: Config | None, has_names: bool
) -> tuple[str, dict[str, int]]:
    """Returns a model, and an `image_size` unless its own suits."""
    if before and before.model.startswith(PRETRAINED):
        return before.model, {"image_size": before.image_size}
    if jax.default_backend() == "cpu" and not has_names:
        return DEFAULT_MODEL, {"image_size": CPU_IMAGE_SIZE}
    return DEFAULT_MODEL, {}


def _find_backbone(
    model: str, runs: Sequence[epath.Path]
) -> tuple[str, pretrained.Pretrained]:
    """Returns the model's name and files: a run's copy, unless they are local."""
    name = model.removeprefix(PRETRAINED)
    local = files.absolute_path(name)
    for folder in () if local.exists() else filter(backbones.has_copy, runs):
        stored = records.read_record(folder).config.model
        if stored in (model, f"{PRETRAINED}{local}"):
            return stored, pretrained.find(str(folder / layout.BACKBONE))
    return model, pretrained.find(name)


def for_backbone(mode: str, source: pretrained.Pretrained) -> dict[str, Any]:
    """Returns the settings that suit a pretrained network."""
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
