"""Runs a stored model on a dataset's images: `evaluate`, and logits for any rows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fullmatch_jax import files, progress, terminal
from fullmatch_jax.config import Config
from fullmatch_jax.data import photos
from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.data.images import load_images
from fullmatch_jax.data.photos import collection, inputs, label_table
from fullmatch_jax.data.photos.listing import Lister
from fullmatch_jax.errors import InputError
from fullmatch_jax.evaluation.classes import score_classes
from fullmatch_jax.evaluation.scores import create_evaluator
from fullmatch_jax.experiment.network import Network
from fullmatch_jax.experiment.process import mesh_for
from fullmatch_jax.features.encoder import Images
from fullmatch_jax.inference import stored
from fullmatch_jax.runs import layout
from fullmatch_jax.runtime import batches, devices

# Maps the trained part's variables, images and some rows to `[len(rows), classes]`.
ComputeLogits = Callable[[Any, Images, Any], np.ndarray]


def evaluate(
    workdir: files.PathLike,
    *,
    test: photos.LabeledImages | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Scores the EMA weights of a run's latest checkpoint, and writes nothing.

    Args:
        workdir: The run folder.
        test: New labeled photos as `fit` takes them, in place of the run's own.
        **overrides: `eval_batch_size`, `reader_threads`, or for moved data `dataset`
            or `data_dir`. A run's own `model`, `method` and `dataset` go here too.

    Returns:
        `step`, `top1`, `top5`, `balanced_accuracy` and `test_loss`, and the same for a
        validation split. With `test`: both accuracies, each of the `classes` and more.
    """
    devices.use_every_core()
    own = {
        name: overrides.pop(name)
        for name in ("model", "method", "dataset")
        if not isinstance(overrides.get(name, ""), str)
    }
    allowed = {"eval_batch_size", "reader_threads"}
    if test is not None:
        allowed = set()
    elif not (files.absolute_path(workdir) / layout.PHOTOS).exists():
        allowed |= {"dataset", "data_dir"}
    Config.check_names(overrides)
    if unused := overrides.keys() - allowed:
        raise InputError(f"{min(unused)} would change nothing in scoring {workdir}.")

    run = stored.open_run(workdir, own.get("model"), own.get("method"), **overrides)
    if test is not None:
        return _score_photos(run, test)
    network, splits = run.network, run.load_dataset(own.get("dataset")).held_out
    if not splits:
        raise InputError(
            f"{run.folder} has no test or validation images, or only those of objects "
            "that it learned. Give new ones with --test."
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


def _score_photos(run: stored.StoredRun, test: photos.LabeledImages) -> dict[str, Any]:
    run.warn_if_unfinished()
    lister, names = Lister(), run.record.class_names
    listed = inputs.list_held_out(test, "test", lister, label_table.TableOptions())
    labeled = [x for x in listed if x.label]
    side, recipe = run.network.config.image_size, run.record.reading.pixels
    images, skipped = collection.decode(labeled, side, recipe)
    unreadable = {x.name for x in skipped}
    read = [x for x in labeled if x.name not in unreadable]
    splits = files.read_json(run.folder / layout.PHOTOS).get("splits", {})
    learned = {
        digest
        for name in ("train", "val")
        for digest, _, label in splits.get(name, ())
        if label != UNLABELED
    }
    # Copies of one image count once.
    distinct = {(x, read[i].label): i for i, x in enumerate(images.digests)}
    rows = [i for (digest, _), i in distinct.items() if digest not in learned]
    truth = [str(read[i].label) for i in rows]

    notes = [*lister.notes, *(f"Skipped {x.name}: {x.reason}" for x in skipped)]
    if count := len(listed) - len(labeled):
        notes.append(f"Left out {count} images that have no label.")
    if count := len(distinct) - len(rows):
        notes.append(f"Left out {count} images whose labels the run was fitted with.")
    if others := sorted(set(truth) - set(names)):
        notes.append(f"These count as wrong, since the run has no such class: {others}")
    for note in notes:
        terminal.note(note)
    if not set(truth) & set(names):
        raise InputError(
            f"No image left has one of the run's classes, such as {names[0]!r}. "
            "Give a folder for each class, or a CSV file of paths and labels."
        )

    logits = create_logits_function(run.network)(run.variables, images, rows)
    predicted = [names[i] for i in logits.argmax(axis=1)]
    groups = np.unique([read[i].group or f"\n{i}" for i in rows], return_inverse=True)[
        1
    ]
    return {"step": run.step, **score_classes(truth, predicted, groups)}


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
        shown = progress.Bar("Predicting", rows)
        return np.concatenate(
            [
                apply(variables, load_images(images, chunk, shape), size=size)
                for chunk in itertools.batched(shown, 4 * size)
            ]
        )

    return compute_logits
