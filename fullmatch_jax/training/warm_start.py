"""The variables that a new run starts from, other than random ones."""

from typing import Any

import jax
from etils import epath
from flax import traverse_util

from fullmatch_jax import files
from fullmatch_jax.errors import InputError
from fullmatch_jax.runs import checkpoints, layout, records
from fullmatch_jax.runtime import hosts
from fullmatch_jax.training.setup import Experiment
from fullmatch_jax.training.step import Learner

Shapes = dict[str, tuple[int, ...]]


def initial_variables(experiment: Experiment, learner: Learner) -> dict[str, Any]:
    """Returns the EMA weights of `init_from`, or else any pretrained ones.

    All hosts must call this.
    """
    if not experiment.config.init_from:
        return experiment.network.pretrained_variables(frozen=False)
    folder, ours = files.absolute_path(experiment.config.init_from), experiment.record
    with hosts.together():
        theirs = records.read_record(folder)
    step, stored = checkpoints.read_latest(layout.kept_model(folder))
    hosts.check_equal({"the step of init_from": step})
    wanted = jax.eval_shape(learner.init, 0).variables

    backbones = _shapes(stored, "backbone"), _shapes(wanted, "backbone")
    if theirs.fingerprints.get("backbone") != ours.fingerprints.get("backbone"):
        raise _mismatch(folder, theirs, "its pretrained backbone differs")
    if difference := _find_difference(*backbones):
        raise _mismatch(folder, theirs, difference)
    parts = ["backbone"] if backbones[0] else []
    if theirs.class_names == ours.class_names:
        optional = ("head", "projector")
        parts += [x for x in optional if _shapes(stored, x) == _shapes(wanted, x)]
    if not {"backbone", "head"} & set(parts):
        raise _mismatch(folder, theirs, "it trained only a head, which does not fit")
    if hosts.is_first():
        head = "its head" if "head" in parts else "a new head"
        print(f"Starting from step {step} of {folder}, with {head}", flush=True)
    return {
        kind: {part: x for part, x in stored[kind].items() if part in parts}
        for kind in ("params", "batch_stats")
    }


def _shapes(variables: dict[str, Any], part: str) -> Shapes:
    """Returns the shape of each parameter of the backbone, head or projector."""
    flat = traverse_util.flatten_dict(variables["params"].get(part, {}), sep="/")
    return {name: x.shape for name, x in flat.items()}


def _find_difference(theirs: Shapes, ours: Shapes) -> str | None:
    if bool(theirs) != bool(ours):
        return "only one of the two runs freezes its backbone"
    for name in sorted(theirs | ours):
        if name not in theirs or name not in ours:
            return f"only one of the two has {name}"
        if theirs[name] != ours[name]:
            return f"{name} has the shape {theirs[name]} there and {ours[name]} here"
    return None


def _mismatch(folder: epath.Path, record: records.Record, why: str) -> InputError:
    return InputError(
        f"Cannot start from {folder}, whose model is {record.config.model} at "
        f"{record.config.image_size} px: {why}."
    )
