"""Runs a stored model on a dataset's images: `evaluate`, and logits for any rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tqdm

from fullmatch_jax import files
from fullmatch_jax.config import Config
from fullmatch_jax.data.images import load_images
from fullmatch_jax.errors import InputError
from fullmatch_jax.evaluation.scores import create_evaluator
from fullmatch_jax.experiment.network import Network
from fullmatch_jax.experiment.process import mesh_for
from fullmatch_jax.features.encoder import Images
from fullmatch_jax.inference import stored
from fullmatch_jax.runs import layout
from fullmatch_jax.runtime import batches, devices

# Maps the trained part's variables, images and some rows to `[len(rows), classes]`.
ComputeLogits = Callable[[Any, Images, Any], np.ndarray]


def evaluate(workdir: files.PathLike, **overrides: Any) -> dict[str, Any]:
    """Scores the EMA weights of a run's latest checkpoint, and writes nothing.

    Args:
        workdir: The run folder.
        **overrides: `eval_batch_size`, `reader_threads`, or for moved data `dataset`
            or `data_dir`. A run's own `model`, `method` and `dataset` go here too.

    Returns:
        `step`, `top1`, `top5` and `test_loss`, and the same for a validation split.
    """
    devices.use_every_core()
    own = {
        name: overrides.pop(name)
        for name in ("model", "method", "dataset")
        if not isinstance(overrides.get(name, ""), str)
    }
    allowed = {"eval_batch_size", "reader_threads"}
    if not (files.absolute_path(workdir) / layout.PHOTOS).exists():
        allowed |= {"dataset", "data_dir"}
    Config.check_names(overrides)
    if unused := overrides.keys() - allowed:
        raise InputError(f"{min(unused)} would change nothing in scoring {workdir}.")

    run = stored.open_run(workdir, own.get("model"), own.get("method"), **overrides)
    network, splits = run.network, run.load_dataset(own.get("dataset")).held_out
    if not splits:
        raise InputError(
            f"{run.folder} has no test or validation images, or only those of objects "
            "that it learned."
        )
    # With the run's own devices, the scores repeat to the last digit.
    mesh = mesh_for(network.config)
    if encoder := network.encoder(mesh):
        splits = encoder.encode_splits(splits)
    score = create_evaluator(
        network.trained_part(mesh),
        splits,
        network.input_shape,
        mesh,
        network.config.eval_batch_size,
        keep_decoded=False,
        num_threads=network.config.reader_threads,
    )
    return {"step": run.step, **score(devices.replicate(run.variables, mesh))}


def create_logits_function(network: Network, method: str = "__call__") -> ComputeLogits:
    """Returns what runs the classifier's `method`, from cached features if it can."""
    mesh = devices.create_mesh()
    model = network.trained_part(mesh)
    apply = batches.batched(functools.partial(model.apply, method=method), mesh)
    encoder = network.encoder(mesh)

    def compute_logits(
        variables: Any, images: Images, rows: Sequence[int]
    ) -> np.ndarray:
        variables = devices.replicate(variables, mesh)
        if encoder:
            features = encoder.encode(images, rows)[0]
            return apply(variables, features, size=batches.batch_size(mesh, side=1))
        size, shape = network.batch_size(mesh), network.image_shape
        shown = tqdm.tqdm(rows, "Predicting", unit="image", delay=2, leave=False)
        return np.concatenate(
            [
                apply(variables, load_images(images, chunk, shape), size=size)
                for chunk in batches.chunks(shown, 4 * size)
            ]
        )

    return compute_logits
