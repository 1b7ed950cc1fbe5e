"""Every setting, with its default, meaning and limits."""

import dataclasses
import difflib
import json
import math
import numbers
import os
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, Literal, get_args, get_origin

from fullmatch_jax.errors import InputError

PRETRAINED = "pretrained:"
# What a run records in place of a method, a model or a dataset that Python passed.
CUSTOM = "custom"
# What `statistics=None` means in a new run.
NEW_STATISTICS: Final = "measured"
SWITCHES = ("alignment", "anl", "eml")
MethodName = Literal[
    "supervised",
    "fixmatch",
    "fullmatch",
    "flexmatch",
    "fullflex",
    "uda",
    "dash",
    "remixmatch",
    "comatch",
    "simmatch",
    "freematch",
    "softmatch",
    "adamatch",
    "custom",
]


def _setting(
    default: Any,
    meaning: str,
    *,
    low: float = 0,
    high: float = 2**31 - 1,
    may_change: bool = False,
) -> Any:
    """Declares a setting. `may_change` lets a resumed run have another value."""
    metadata = {"meaning": meaning, "limits": (low, high), "may_change": may_change}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(slots=True, kw_only=True)
class Config:
    """An experiment. The defaults are the paper's recipe for CIFAR-10's network."""

    # Data. Paths may change on a resume because the data's content is compared.
    dataset: str = _setting(
        "digits", "digits, tfds:NAME, or folder:, npz: or idx:PATH", may_change=True
    )
    data_dir: str | None = _setting(
        None, "TFDS's folder, or that in which a relative path starts", may_change=True
    )
    num_labels: int | None = _setting(
        40, "labels to keep, equally many per class; none keeps all", low=1
    )
    labeled_indices: str | None = _setting(
        None, "a .npy file that lists the labeled images", may_change=True
    )
    seed: int = _setting(0, "fixes the labeled subset, weights and batches")
    image_size: int = _setting(32, "the side of the network's input", low=1, high=4096)
    mean: tuple[float, ...] = _setting(
        (0.5,),
        "the pixels' mean from 0 to 1, one or three; a pretrained model has its own",
        high=1,
    )
    std: tuple[float, ...] = _setting(
        (0.25,), "their standard deviation, likewise", low=1e-3, high=1
    )

    # Augmentation.
    augmentation: Literal["fullmatch", "torchssl"] = _setting(
        "fullmatch", "the FullMatch authors' policy, or TorchSSL's stronger one"
    )
    crop_fraction: float = _setting(
        1.0,
        "images are squashed to image_size over this, then cropped",
        low=0.25,
        high=1,
    )
    crop_padding: int = _setting(4, "pixels of margin for the random crop", high=4096)
    flip: bool = _setting(True, "mirror half of the images")

    # Method.
    method: MethodName = _setting(  # noqa: RUF009
        "fullmatch", "how to learn; supervised uses the labels only"
    )
    threshold: float = _setting(0.95, "the confidence a pseudo-label needs", high=1)
    uda_threshold: float = _setting(0.8, "the same for UDA", high=1)
    unlabeled_weight: float = _setting(1.0, "scales the whole unlabeled loss")
    penalty_weight: float = _setting(
        1.0, "scales the own term of FreeMatch, CoMatch, SimMatch or ReMixMatch"
    )
    alignment: bool | None = _setting(
        None, "distribution alignment; none leaves it to the method"
    )
    anl: bool | None = _setting(None, "Adaptive Negative Learning, likewise")
    eml: bool | None = _setting(None, "Entropy Meaning Loss, likewise")
    anl_weight: float = _setting(1.0, "scales ANL (the paper's alpha)")
    eml_weight: float = _setting(1.0, "scales EML (the paper's beta)")
    anl_images: Literal["all", "accepted", "rejected"] = _setting(
        "all", "ANL on all images, or those with or without a pseudo-label"
    )
    eml_classes: Literal["top_k", "all"] = _setting(
        "top_k", "EML over the rest of ANL's top k, or all other classes"
    )
    eml_form: Literal["bce", "ce"] = _setting("bce", "EML's kind of cross-entropy")

    # Network and optimizer.
    model: str = _setting(
        "wrn-28-2",
        "wrn-DEPTH-WIDTH, resnet-DEPTH, shallow-WIDTH-WIDTH-WIDTH, or "
        "pretrained:HUB_NAME_OR_FOLDER",
    )
    freeze_backbone: bool = _setting(
        False, "train only a head, on a pretrained model's cached features"
    )
    cached_views: int = _setting(
        4, "strong views of each image for a frozen backbone", low=1, high=64
    )
    stochastic_depth: float = _setting(
        0.0, "the chance of skipping a transformer's last branch", high=0.9
    )
    precision: Literal["auto", "float32", "bfloat16"] = _setting(
        "auto", "of the training passes; auto is bfloat16 on accelerators that have it"
    )
    weak_pass: Literal["separate", "joint"] = _setting(
        "separate", "joint runs the weak view with the others, as the paper's code does"
    )
    num_steps: int = _setting(2**20, "the length of the run", low=1)
    batch_size: int = _setting(64, "labeled images per step, over all devices", low=1)
    unlabeled_ratio: int = _setting(7, "unlabeled images per labeled one", low=1)
    optimizer: Literal["sgd", "adamw", "muon"] = _setting(
        "sgd", "sgd is Nesterov's; muon leaves all but the hidden kernels to Adam"
    )
    learning_rate: float = _setting(0.03, "at the peak of the schedule")
    adam_learning_rate: float = _setting(0.01, "likewise, for what muon leaves to Adam")
    schedule: Literal["cosine", "linear"] = _setting(
        "cosine", "FixMatch's cosine ends at a fifth of the rate, and linear at 0"
    )
    warmup_fraction: float = _setting(
        0.0, "the share of the run in which the rate rises from 0", high=0.9
    )
    backbone_rate: float = _setting(1.0, "scales the rate of all but the head")
    layer_decay: float = _setting(
        1.0, "scales the rate once for each block from the head down", high=1
    )
    momentum: float = _setting(0.9, "of SGD or Muon, or AdamW's first decay", high=1)
    weight_decay: float = _setting(5e-4, "of the kernels; decoupled except in SGD")
    average_decay: float = _setting(0.999, "of the averaged weights", high=1)
    batch_norm_decay: float = _setting(0.999, "of batch norm's statistics", high=1)
    statistics: Literal["running", "measured"] | None = _setting(
        None,
        "batch norm's in scoring: measured for the EMA weights, or the running "
        "averages, as in the paper; none is measured, or what a stored run has",
        may_change=True,
    )

    # Speed and memory. None of these changes the experiment.
    feed: Literal["auto", "resident", "streaming"] = _setting(
        "auto", "auto keeps up to 3 GiB of pixels on each CPU or GPU", may_change=True
    )
    augment_on: Literal["auto", "host", "device"] = _setting(
        "auto", "for streaming; auto is the device on GPUs only", may_change=True
    )
    reader_threads: int | None = _setting(
        None, "for decoding; none is one per core", low=1, high=4096, may_change=True
    )
    rematerialize: bool = _setting(
        False, "save memory by computing activations twice", may_change=True
    )
    cuda_graph: bool | None = _setting(
        None,
        "run resident steps as one CUDA graph; none is on for one Hopper GPU",
        may_change=True,
    )
    fuse_layers: bool | None = _setting(
        None, "a Pallas kernel for WRN-28-2's layers, likewise", may_change=True
    )

    # Bookkeeping.
    log_every: int = _setting(512, "steps between log lines", low=1, may_change=True)
    eval_every: int = _setting(
        5120, "steps between evaluations", low=1, may_change=True
    )
    checkpoint_every: int = _setting(
        5120, "steps between checkpoints", low=1, may_change=True
    )
    keep_checkpoints: int = _setting(
        3, "how many of the latest checkpoints stay", low=1, may_change=True
    )
    eval_batch_size: int = _setting(
        256, "images per device in evaluation", low=1, may_change=True
    )


SETTINGS = {field.name: field for field in dataclasses.fields(Config)}
ConfigLike = Config | Mapping[str, Any]


def as_config(config: ConfigLike, **overrides: Any) -> Config:
    """Returns a checked copy. Values may be text, as typed on a command line."""
    values = dataclasses.asdict(config) if isinstance(config, Config) else dict(config)
    values |= overrides
    for name in values:
        if name not in SETTINGS:
            similar = difflib.get_close_matches(str(name), SETTINGS, n=1)
            hint = f"Did you mean {similar[0]}?" if similar else "--help lists them."
            raise InputError(f"Unknown setting {name!r}. {hint}")
    checked = Config(**{name: _check(name, value) for name, value in values.items()})
    _check_together(checked)
    return checked


def load_config(name: str | os.PathLike[str], /, **overrides: Any) -> Config:
    """Loads a shipped config, a Python file with `get_config()`, or a `run.json`."""
    if Path(name).suffix == ".json":
        config = _recorded_config(Path(name))
    else:
        config = call_file(name, "config", shipped_configs())
    if not isinstance(config, Config) and not hasattr(config, "keys"):
        raise InputError(f"get_config() of {name} must return a Config or a dict.")
    if overrides.get("method") == "supervised":  # So that any config has a baseline.
        overrides = dict.fromkeys(SWITCHES) | overrides
    return as_config(config, **overrides)


def call_file(name: str | os.PathLike[str], kind: str, shipped: dict[str, Path]) -> Any:
    """Calls `get_KIND()` of a shipped file or of the user's."""
    path = shipped.get(str(name), Path(name))
    if not path.is_file():
        raise InputError(
            f"No {kind} {str(name)!r}. Give a file, or one of: {', '.join(shipped)}."
        )
    try:
        return runpy.run_path(str(path))[f"get_{kind}"]()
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


def _recorded_config(path: Path) -> Any:
    try:
        # Format 1 had no such setting, and no other way.
        return {"statistics": "running"} | json.loads(path.read_bytes())["config"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {path} as a run's record: {error!r}") from error


def _check_together(config: Config) -> None:
    """Refuses settings that are sound one by one, and make no sense together."""
    if config.num_steps * config.batch_size * config.unlabeled_ratio >= 2**32:
        raise InputError(
            "num_steps * batch_size * unlabeled_ratio must stay below 2^32 images."
        )
    if config.freeze_backbone and not config.model.startswith(PRETRAINED):
        raise InputError(f"freeze_backbone needs a model named {PRETRAINED}NAME.")
    if config.freeze_backbone and config.method == "remixmatch":
        raise InputError(
            "remixmatch turns images, so it cannot work with freeze_backbone."
        )
    for name in SWITCHES:
        if config.method == "supervised" and getattr(config, name):
            raise InputError(
                f"{name} needs unlabeled images, and supervised uses none."
            )


def _check(name: str, value: Any) -> Any:
    field = SETTINGS[name]
    try:
        return _convert(value, field.type, *field.metadata["limits"])
    except ValueError as expected:
        raise InputError(f"{name} must be {expected}, not {value!r}.") from None


def _convert(value: Any, kind: Any, low: float, high: float) -> Any:
    """Converts to `kind`, or raises a ValueError that says what was expected."""
    options = get_args(kind)
    if type(None) in options:
        if str(value).lower() == "none":
            return None
        return _convert(value, options[0], low, high)
    if get_origin(kind) is Literal:
        if value not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return value
    if get_origin(kind) is tuple:
        parts = str(value).strip("()[], ").replace(",", " ").split()
        parts = list(value) if isinstance(value, tuple | list) else parts
        if len(parts) not in (1, 3):
            raise ValueError("one number or three")
        return tuple(_convert(part, float, low, high) for part in parts)
    if kind is bool:
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise ValueError("true or false")
        return str(value).lower() in ("true", "1")
    if kind is str:
        if not isinstance(value, str | os.PathLike):
            raise ValueError("text")
        return os.fspath(value)
    try:
        number = float(value if isinstance(value, numbers.Real) else str(value))
    except ValueError:
        number = math.nan
    if not low <= number <= high or (kind is int and not number.is_integer()):
        noun = "a whole number" if kind is int else "a number"
        raise ValueError(f"{noun} from {low} to {high}")
    return kind(number)
