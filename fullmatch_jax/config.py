"""The config: every setting but the methods' own, and the files that hold configs."""

import contextlib
import json
import math
import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, Literal

from fullmatch_jax import models
from fullmatch_jax.errors import InputError
from fullmatch_jax.methods.interface import SWITCHES
from fullmatch_jax.methods.registry import METHODS, AllOptions
from fullmatch_jax.runs import migrations
from fullmatch_jax.settings import setting

PRETRAINED = "pretrained:"
# What a run records in place of a method, a model or a dataset that Python passed.
CUSTOM = "custom"
# The method by which `fit` solves for a head in memory. It takes no training steps.
PROPAGATION = "propagation"
# What `statistics=None` means in a new run.
NEW_STATISTICS: Final = "measured"

Precision = Literal["float32", "bfloat16"]


class Config(AllOptions):
    """An experiment's settings, as a locked `ml_collections.ConfigDict`.

    The defaults are the paper's recipe for CIFAR-10's network.
    """

    # Data. Paths may change on a resume because the data's content is compared.
    dataset: str = setting(
        "digits",
        "The data: digits, tfds:NAME, folder:PATH, npz:PATH or idx:PATH.",
        may_change=True,
    )
    data_dir: str | None = setting(
        None, "TFDS's folder, or where a relative PATH starts.", may_change=True
    )
    num_labels: int | None = setting(
        40, "How many labels to keep, in all. None keeps every one.", low=1
    )
    imbalance: float = setting(
        1.0,
        "The first class's labels over the last's, falling geometrically. Below 1, the "
        "tail is reversed.",
        low=1e-6,
        high=1e6,
    )
    unlabeled_imbalance: float | None = setting(
        None,
        "The same for the unlabeled pool, which loses images. None keeps them all.",
        low=1e-6,
        high=1e6,
    )
    labeled_indices: str | None = setting(
        None, "A .npy file with the indices of the labeled images.", may_change=True
    )
    seed: int = setting(0, "Fixes the labeled subset, initial weights and batches.")
    image_size: int = setting(32, "The side of the network's input.", low=1, high=4096)
    mean: tuple[float, ...] = setting(
        (0.5,),
        "The pixel mean for normalization, from 0 to 1: one value or three. A "
        "pretrained model uses its own.",
        high=1,
    )
    std: tuple[float, ...] = setting(
        (0.25,), "The pixel standard deviation, in the same form.", low=1e-3, high=1
    )

    # Augmentation.
    augmentation: Literal["fullmatch", "torchssl", "light"] = setting(
        "fullmatch",
        "The FullMatch authors' RandAugment, TorchSSL's stronger one, or for short "
        "runs `light`: two operations and no Cutout.",
    )
    crop_fraction: float = setting(
        1.0,
        "Training images are resized to image_size / crop_fraction, then cropped.",
        low=0.25,
        high=1,
    )
    crop_padding: int = setting(4, "Pixels of padding for the random crop.", high=4096)
    flip: bool = setting(True, "Flip half of the images horizontally.")

    # Method and network.
    method: str = setting(
        "fullmatch",
        "The learning method. `supervised` uses only the labels, and only `fit` has "
        f"`{PROPAGATION}`.",
        choices=(*METHODS, PROPAGATION, CUSTOM),
    )
    model: str = setting(
        "wrn-28-2", f"The backbone: {PRETRAINED}HUB_NAME_OR_FOLDER, {models.NAMES}."
    )
    init_from: str | None = setting(
        None,
        "A run folder whose EMA weights this run starts from. The head is new if the "
        "classes differ.",
    )
    freeze_backbone: bool = setting(
        False, "Train only a head, on a pretrained backbone's cached features."
    )
    rich_features: bool = setting(
        False, "The head also reads statistics of a pretrained backbone's layers."
    )
    cached_views: int = setting(
        4, "Strong views to cache per image, for a frozen backbone.", low=1, high=64
    )
    stochastic_depth: float = setting(
        0.0, "The drop-path rate of a transformer's last block.", high=0.9
    )
    precision: Literal["auto", Precision] = setting(
        "auto",
        "`auto` trains in bfloat16 where the device has it. On such a CPU, a "
        "pretrained backbone also predicts in it.",
    )
    weak_pass: Literal["separate", "joint"] = setting(
        "separate",
        "`joint` runs the weak view in one batch with the others, as the paper's code "
        "does. `separate` saves its backward pass.",
    )

    # Optimization.
    num_steps: int = setting(2**20, "The length of the run, in steps.", low=1)
    minutes: float | None = setting(
        None,
        "The length of the run in minutes of training, in place of num_steps.",
        low=1e-3,
    )
    batch_size: int = setting(64, "Labeled images per step, over all devices.", low=1)
    unlabeled_ratio: int = setting(7, "Unlabeled images per labeled one.", low=1)
    optimizer: Literal["sgd", "adamw", "muon"] = setting(
        "sgd",
        "`sgd` has Nesterov momentum. `muon` updates the hidden kernels, and leaves "
        "the other parameters to Adam.",
    )
    learning_rate: float = setting(0.03, "The peak learning rate.")
    learning_rate_steps: int | None = setting(
        None,
        "The length of run that learning_rate suits. A run ten times as long gets 0.4 "
        "times the rate. None is any length.",
        low=1,
    )
    adam_learning_rate: float = setting(
        0.01, "With `muon`, the peak rate of the parameters that Adam updates."
    )
    schedule: Literal["cosine", "linear"] = setting(
        "cosine", "FixMatch's cosine ends at a fifth of the peak, and `linear` at 0."
    )
    warmup_fraction: float = setting(
        0.0, "The fraction of the run in which the rate rises from 0.", high=0.9
    )
    backbone_rate: float = setting(1.0, "Multiplies the backbone's learning rate.")
    layer_decay: float = setting(
        1.0, "Layer-wise decay: multiplies the rate per block below the head.", high=1
    )
    tuned_blocks: int | None = setting(
        None, "Train only this many of a pretrained backbone's last blocks.", low=1
    )
    momentum: float = setting(0.9, "SGD's or Muon's momentum, or AdamW's b1.", high=1)
    weight_decay: float = setting(
        5e-4, "Weight decay of the kernels. It is decoupled, except in SGD."
    )
    average_decay: float = setting(0.999, "The decay of the weights' EMA.", high=1)
    batch_norm_decay: float = setting(
        0.999, "The decay of batch norm's running statistics.", high=1
    )
    statistics: Literal["running", "measured"] | None = setting(
        None,
        "Batch-norm statistics for evaluation. `running` uses the training averages, "
        "as the paper does, and `measured` recomputes them for the EMA weights. None "
        "is `measured` in a new run, and what a resumed run began with.",
        may_change=True,
    )

    # Speed and memory. None of these changes the experiment.
    feed: Literal["auto", "resident", "streaming"] = setting(
        "auto",
        "Keep the images on the devices, or stream them. `auto` keeps up to 3 GiB.",
        may_change=True,
    )
    augment_on: Literal["auto", "host", "device"] = setting(
        "auto",
        "Where streamed images are augmented. `auto` is the device on GPUs only.",
        may_change=True,
    )
    reader_threads: int | None = setting(
        None,
        "Threads that decode images. None is one per core.",
        low=1,
        high=4096,
        may_change=True,
    )
    rematerialize: bool = setting(
        False, "Save memory by recomputing activations.", may_change=True
    )
    cuda_graph: bool | None = setting(
        None,
        "Run resident steps as one CUDA graph. None is on for one Hopper GPU.",
        may_change=True,
    )
    fuse_layers: bool | None = setting(
        None,
        "Use a fused kernel for WRN-28-2's layers. None is on for one Hopper GPU.",
        may_change=True,
    )

    # Bookkeeping.
    log_every: int | None = setting(
        None,
        "Steps between log lines. None is a fiftieth of the run, and at most 512.",
        low=1,
        may_change=True,
    )
    eval_every: int | None = setting(
        None,
        "Steps between evaluations. None is a fifth of the run, and at most 5120.",
        low=1,
        may_change=True,
    )
    checkpoint_every: int = setting(
        5120, "Steps between checkpoints.", low=1, may_change=True
    )
    keep_checkpoints: int = setting(
        3, "How many of the latest checkpoints to keep.", low=1, may_change=True
    )
    eval_batch_size: int = setting(
        256, "Images per device in evaluation.", low=1, may_change=True
    )

    def __setitem__(self, name: str, value: Any) -> None:
        # `minutes` takes precedence, so setting `num_steps` clears it.
        if name == "num_steps" and self.get("minutes"):
            self.minutes = None
        super().__setitem__(name, value)

    @property
    def unused_length(self) -> str:
        """The name of the setting that does not decide how long the run is."""
        return "num_steps" if self.minutes else "minutes"

    @property
    def intervals(self) -> tuple[int, int, int]:
        """The steps between log lines, between evaluations and between checkpoints."""
        return (
            self.log_every or min(math.ceil(self.num_steps / 50), 512),
            self.eval_every or min(math.ceil(self.num_steps / 5), 5120),
            self.checkpoint_every,
        )

    @property
    def max_steps(self) -> int:
        """The longest run in which the sampler's 32-bit positions do not overflow."""
        return (2**32 - 1) // (self.batch_size * self.unlabeled_ratio)


SETTINGS = Config.declared()
# Also any other `ConfigDict`, with some of the settings.
ConfigLike = Config | Mapping[str, Any]


def as_config(config: ConfigLike, **overrides: Any) -> Config:
    """Returns a checked copy. Values may be text, as typed on a command line."""
    if "num_steps" in overrides:
        minutes = overrides.setdefault("minutes", None)
        if SETTINGS["minutes"].check(minutes):
            raise InputError("Give either minutes or num_steps.")
    values = dict(config) | overrides
    Config.check_names(values)
    checked = Config(**{name: SETTINGS[name].check(x) for name, x in values.items()})
    _check_together(checked)
    return checked


def load_config(name: str | os.PathLike[str], /, **overrides: Any) -> Config:
    """Loads a shipped config, a Python file with `get_config()`, or a `run.json`."""
    if Path(name).suffix == ".json":
        config = _recorded_config(Path(name))
    else:
        config = call_file(name, "config", shipped_configs())
    if not hasattr(config, "keys"):
        raise InputError(f"get_config() of {name} must return a ConfigDict or a dict.")
    if overrides.get("method") == "supervised":  # So that any config has a baseline.
        overrides = dict.fromkeys(SWITCHES) | overrides
    return as_config(config, **overrides)


def call_file(name: str | os.PathLike[str], kind: str, shipped: dict[str, Path]) -> Any:
    """Calls `get_KIND()` of a shipped file or a user's. `FILE.py:TEXT` passes TEXT."""
    name, *arguments = re.split(r"(?<=\.py):", str(name), maxsplit=1)
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise InputError(
            f"No {kind} {name!r}. Give a file, or one of: {', '.join(shipped)}."
        )
    try:
        with _importing_from(path.absolute().parents[:2]):
            return runpy.run_path(str(path))[f"get_{kind}"](*arguments)
    except Exception as error:
        reason = traceback.format_exception_only(error)[-1].strip()
        raise InputError(f"Cannot call get_{kind}() of {path}: {reason}") from error


def shipped_configs(subfolder: str = "") -> dict[str, Path]:
    """Maps each shipped config's name to its file."""
    package = Path(__file__).parent
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "configs"
    if not folder.is_dir():
        folder = package.parent / "configs"
    return {path.stem: path for path in sorted((folder / subfolder).glob("*.py"))}


@contextlib.contextmanager
def _importing_from(folders: Sequence[Path]) -> Iterator[None]:
    """Lets a config extend its neighbor, as in `from configs import default`."""
    before = list(sys.path)
    sys.path += map(str, folders)
    try:
        yield
    finally:
        sys.path[:] = before


def _recorded_config(path: Path) -> dict[str, Any]:
    try:
        config = migrations.upgrade(json.loads(path.read_bytes()))["config"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {path} as a run's record: {error!r}") from error
    return config | {"minutes": None}  # A repeat takes the steps that the run took.


def _check_together(config: Config) -> None:
    """Refuses settings that are sound one by one, and make no sense together."""
    if not config.minutes and config.num_steps > config.max_steps:
        raise InputError(
            "num_steps * batch_size * unlabeled_ratio must stay below 2^32 images."
        )
    for name in ("freeze_backbone", "rich_features", "tuned_blocks"):
        if config[name] and not config.model.startswith(PRETRAINED):
            raise InputError(f"{name} needs a model named {PRETRAINED}NAME.")
    method = METHODS.get(config.method)
    if config.freeze_backbone and method and method.needs_pixels:
        raise InputError(
            f"{config.method} transforms pixels, so it cannot use freeze_backbone."
        )
    for name, reason in method.refuses.items() if method else ():
        if config[name]:
            raise InputError(f"{config.method} cannot take {name}: {reason}.")
    if config.freeze_backbone and config.unlabeled_imbalance:
        raise InputError(
            "unlabeled_imbalance cannot be used with freeze_backbone, whose views draw "
            "on every training image."
        )
    if config.imbalance != 1 and (config.labeled_indices or not config.num_labels):
        raise InputError("imbalance needs num_labels, and no labeled_indices.")
