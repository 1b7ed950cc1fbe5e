"""The steps of `fit`: read, train two models, judge them, and calibrate the better."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from fullmatch_jax import files, terminal
from fullmatch_jax.config import PRETRAINED, Config, as_config
from fullmatch_jax.data import photos
from fullmatch_jax.data.dataset import UNLABELED, Dataset
from fullmatch_jax.data.photos import collection, label_table, spreadsheet
from fullmatch_jax.errors import InputError
from fullmatch_jax.experiment.process import mesh_for
from fullmatch_jax.fitting import comparison, judging, settings, summary
from fullmatch_jax.fitting.judging import LABELS_ONLY, SEMI_SUPERVISED, Candidate
from fullmatch_jax.inference import stored
from fullmatch_jax.inference.scoring import create_logits_function
from fullmatch_jax.methods.interface import SWITCHES
from fullmatch_jax.models import pretrained
from fullmatch_jax.runs import layout, records
from fullmatch_jax.runtime import devices
from fullmatch_jax.training import setup, trainer

_SET_BY_ARGUMENTS = ("dataset", "data_dir", "num_labels", "labeled_indices")


def fit(
    labeled: photos.LabeledImages,
    unlabeled: photos.Images | None = None,
    *,
    val: photos.LabeledImages | None = None,
    test: photos.LabeledImages | None = None,
    workdir: files.PathLike | None = None,
    mode: settings.Mode = "head",
    backbone: str | None = None,
    folds: int | None = None,
    encoding: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    image_folder: files.PathLike | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Trains with and without the unlabeled images, and keeps the better model.

    Calling it again with the same arguments resumes.

    Args:
        labeled: Class folders, a CSV file of paths and labels, or a tuple
            `(images, labels)`. A label that is blank, None or -1 means unlabeled.
        unlabeled: A folder, or a sequence of paths, uint8 arrays or Pillow images.
        val: Like `labeled`. It picks the model and calibrates it, which otherwise
            cross-validation on the labels does.
        test: Like `labeled`. It is only scored.
        workdir: The run folder; by default `runs/NAME-fit-LABELS-SEED`.
        mode: Train a "head" on the backbone's features, "finetune" all of it, or
            train a small network from "scratch".
        backbone: A model of the Hugging Face hub, or a folder with one.
        folds: For cross-validation; 0 for none. By default 5 for a head, or else 2.
        encoding: Of CSV files that are not UTF-8 and have no byte order mark.
        path_column: The title of a CSV file's images, if it is not clear.
        label_column: That of its labels, likewise.
        image_folder: Where its images are; by default in its own folder.
        **overrides: Settings of `Config`, such as `seed`.

    Returns:
        What it writes to `result.json`: `workdir`, `kept`, `top1` and more.
    """
    devices.use_every_core()
    name = (
        files.absolute_path(str(labeled)).stem if photos.is_path(labeled) else "arrays"
    )
    choose = functools.partial(_first_settings, name, mode, backbone, overrides)
    chosen = choose(workdir)
    overrides = {key: x for key, x in overrides.items() if key != "model"}
    folds = settings.FOLDS[mode] if folds is None else folds
    if folds < 0 or folds == 1:
        raise InputError(f"folds must be 0, or 2 or more, not {folds}.")
    options = label_table.TableOptions(
        encoding, path_column, label_column, image_folder
    )
    listed, notes = photos.list_splits(labeled, unlabeled, val, test, options)
    for note in notes:
        print(terminal.printable(note))
    if overrides.get("init_from") and folds and "val" not in listed:
        raise InputError(
            "The run in init_from may have learned these labels, which would inflate "
            "cross-validation. Give validation images, or set folds to 0."
        )
    found, workdir = _collect(listed, as_config(chosen, **overrides), workdir)
    dataset = found.open()
    if mode == "scratch":  # Only now is the folder known, and any run's recipe.
        chosen = choose(workdir)
    config = _final_settings(mode, chosen, overrides, dataset)
    summary.describe(found, dataset, config)

    semi = trainer.create_trainer(setup.open_experiment(config, workdir, dataset))
    if config.minutes:  # Only now is the length known.
        intervals = settings.for_length(mode, semi.experiment.config.num_steps)
        intervals |= {name: config[name] for name in intervals if name in overrides}
        semi = semi._replace(experiment=semi.experiment.with_settings(**intervals))
        print("The labels-only model and each fold take as many steps again.")
    with setup.claim(semi.experiment):
        folder = semi.experiment.folder
        if layout.is_finished(folder) and (folder / layout.CROSS_VALIDATION).exists():
            # Other folds would replace its choice and its calibration.
            print("The run is finished and cross-validated, and stays as it is.")
            result = files.read_json(folder / layout.RESULT) | {"workdir": str(folder)}
        else:
            result = _train_and_judge(semi, found, folds)
    summary.conclude(result)
    return result


def _train_and_judge(
    semi: trainer.Trainer, found: collection.Collection, num_folds: int
) -> dict[str, Any]:
    """Trains both models in a claimed folder, and writes the choice and the result."""
    folder, dataset = semi.experiment.folder, semi.experiment.data.dataset
    skipped = [("path", "reason"), *((x.name, x.reason) for x in found.skipped)]
    files.write_whole(
        folder / layout.SKIPPED, spreadsheet.format_rows(skipped).encode()
    )
    candidates = {SEMI_SUPERVISED: _train(semi, found, num_folds)}

    config, labeled = semi.experiment.config, found.labeled_part()
    changes = {"method": "supervised", "num_steps": config.num_steps}
    config = as_config(config, **changes | dict.fromkeys(SWITCHES))
    experiment = setup.open_experiment(
        config,
        folder / LABELS_ONLY,
        labeled.open(),
        precision=semi.experiment.record.precision,
    )
    plain = trainer.create_trainer(experiment)
    with setup.claim(experiment):
        candidates[LABELS_ONLY] = last = _train(plain, labeled, num_folds)
        files.write_json(experiment.folder / layout.RESULT, last.result)

    choice = judging.choose(candidates, dataset)
    files.write_json(folder / layout.CHOICE, choice)
    result = judging.score(candidates, choice, dataset) | {
        "workdir": str(folder),
        "num_skipped": len(found.skipped),
        "num_left_out": found.num_left_out,
    }
    files.write_json(folder / layout.RESULT, result)
    return result


def _first_settings(
    name: str,
    mode: str,
    backbone: str | None,
    overrides: dict[str, Any],
    workdir: files.PathLike | None,
) -> dict[str, Any]:
    """Returns the settings that must be known before any image is decoded."""
    if given := overrides.keys() & _SET_BY_ARGUMENTS:
        raise InputError(f"fit takes no {min(given)}: its arguments name the data.")
    record = records.find_record(files.absolute_path(workdir)) if workdir else None
    optimizer = overrides.get("optimizer", record and record.config.optimizer)
    chosen = settings.for_mode(mode, backbone, optimizer)
    chosen["dataset"] = f"photos:{name}"
    config = as_config(chosen, **overrides)
    chosen = chosen | {"model": config.model}
    if config.method == "supervised":
        raise InputError("fit trains the labels-only model anyway. Set another method.")
    if config.crop_fraction != 1:
        raise InputError("fit decodes at image_size, so crop_fraction must be 1.")
    if config.model.startswith(PRETRAINED):
        chosen["model"], source = _find_backbone(config, workdir)
        chosen |= settings.for_backbone(mode, source)
    num_devices = mesh_for(as_config(chosen, **overrides)).size
    return chosen | settings.for_devices(config, chosen["batch_size"], num_devices)


def _final_settings(
    mode: str, chosen: dict[str, Any], overrides: dict[str, Any], dataset: Dataset
) -> Config:
    config, labels = as_config(chosen, **overrides), dataset.train.labels
    sizes = len(dataset.class_names), int(np.sum(labels != UNLABELED)), len(labels)
    chosen = chosen | settings.for_data(mode, *sizes, config.batch_size)
    chosen |= settings.for_length(mode, as_config(chosen, **overrides).num_steps)
    return as_config(chosen | {"crop_padding": config.image_size // 8}, **overrides)


def _find_backbone(
    config: Config, workdir: files.PathLike | None
) -> tuple[str, pretrained.Pretrained]:
    """Returns the model's name and files: a run's copy, unless they are local."""
    name = config.model.removeprefix(PRETRAINED)
    local = files.absolute_path(name)
    defaults = Path().glob(records.default_path(config, "fit", "*"))
    for folder in map(files.absolute_path, [workdir] if workdir else defaults):
        record, copy = records.find_record(folder), folder / layout.BACKBONE
        names = (config.model, f"{PRETRAINED}{local}")
        if (
            record
            and record.config.model in names
            and not local.exists()
            and (copy / pretrained.WEIGHTS).exists()
        ):
            return record.config.model, pretrained.find(str(copy))
    return config.model, pretrained.find(name)


def _collect(
    listed: dict[str, list[photos.Photo]],
    config: Config,
    workdir: files.PathLike | None,
) -> tuple[collection.Collection, files.PathLike]:
    """Decodes the photos, as the run in `workdir` did if there is one."""
    found = None
    if not workdir:  # The default's name counts the labels that are left.
        found = collection.collect(listed, config.image_size)
        rows = found.manifest["splits"]["train"]
        num_labeled = sum(label != UNLABELED for _, _, label in rows)
        workdir = records.default_path(config, "fit", num_labeled)
    if record := records.find_record(files.absolute_path(workdir)):
        found = collection.collect(listed, config.image_size, record.reading.pixels)
    return found or collection.collect(listed, config.image_size), workdir


def _train(
    model: trainer.Trainer, found: collection.Collection, num_folds: int
) -> Candidate:
    """Finishes a run, and has it predict labels that it did not learn from."""
    experiment = model.experiment
    folder, (dataset, indices) = experiment.folder, experiment.data
    files.write_json(folder / layout.PHOTOS, found.manifest)
    result = trainer.run(model)
    variables = stored.read_variables(folder, experiment.method)[1]
    compute_logits = create_logits_function(experiment.network)
    predict = functools.partial(compute_logits, variables)
    if val := dataset.held_out.get("val"):
        logits = predict(val.images, range(len(val.labels)))
        return Candidate(result, predict, logits, val.labels)

    labels, path = experiment.data.labels, folder / layout.CROSS_VALIDATION
    folds = comparison.assign_folds(labels, num_folds, experiment.config.seed)
    logits = np.full((len(labels), len(dataset.class_names)), np.nan, np.float32)
    logits = files.read_array(path) if path.exists() else logits
    for fold in range(num_folds):
        if np.isnan(logits[held := folds == fold]).any():
            title = f"Cross-validation, fold {fold + 1} of {num_folds}"
            learned = trainer.train_fold(model, indices[~held], title)
            logits[held] = compute_logits(learned, dataset.train.images, indices[held])
            files.write_array(path, logits)
    return Candidate(result, predict, logits[folds >= 0], labels[folds >= 0])
