"""The steps of `fit`: list, decode, embed, fit two models, judge them, and write."""

import dataclasses
from pathlib import Path
from typing import Any, get_args

import numpy as np
from etils import epath

from fullmatch_jax import files, terminal
from fullmatch_jax.config import PROPAGATION, Config, as_config
from fullmatch_jax.data import photos
from fullmatch_jax.data.dataset import UNLABELED
from fullmatch_jax.data.photos import collection, label_table, spreadsheet
from fullmatch_jax.errors import InputError
from fullmatch_jax.experiment.data import Data, with_absolute_paths
from fullmatch_jax.experiment.network import Network, choose_precision
from fullmatch_jax.fitting import judging, names, settings, solving, summary
from fullmatch_jax.fitting.problem import Problem, prepare
from fullmatch_jax.models.pretrained import Pretrained
from fullmatch_jax.runs import claiming, earlier, layout, records
from fullmatch_jax.runtime import devices


def fit(
    labeled: photos.LabeledImages,
    unlabeled: photos.Images | None = None,
    *,
    val: photos.LabeledImages | None = None,
    test: photos.LabeledImages | None = None,
    workdir: files.PathLike | None = None,
    mode: settings.Mode = "head",
    backbone: str | None = None,
    classes: names.Classes | None = None,
    keep: judging.Kept | None = None,
    folds: int | None = None,
    encoding: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    image_folder: files.PathLike | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Learns with and without the unlabeled images, and keeps the better model.

    Calling it again with the same arguments resumes. With other labels or settings for
    the same photos, it moves the folder's model to `earlier/N` and fits a new one.

    Args:
        labeled: Class folders, a CSV file of paths and labels, or a tuple
            `(images, labels)`. A label that is blank, None or -1 means unlabeled.
        unlabeled: A folder, or a sequence of paths, uint8 arrays or Pillow images.
        val: Like `labeled`. It picks the model and calibrates it, which otherwise
            cross-validation on the labels does.
        test: Like `labeled`. It is only scored.
        workdir: The run folder; by default `runs/NAME-fit-LABELS-SEED`.
        mode: Fit a "head" on the backbone's features, "finetune" the backbone too, or
            train a small network from "scratch".
        backbone: "siglip", "dinov2-small", "dinov2-base", a model of the Hugging Face
            hub, or a folder with one. By default that of the run folder, or SigLIP.
        classes: The names of all classes, or a mapping from each to a description.
            SigLIP learns from them, so a class then needs no label.
        keep: "semi_supervised" or "labels_only", whichever scores better.
        folds: For cross-validation; 0 for none. By default 5 for a head, or else 2.
        encoding: Of CSV files that are not UTF-8 and have no byte order mark.
        path_column: The title of a CSV file's images, if it is not clear.
        label_column: That of its labels, likewise.
        image_folder: Where its images are; by default in its own folder.
        **overrides: Settings of `Config`, such as `seed`.

    Returns:
        What it writes to `result.json`: `workdir`, `kept`, `balanced_accuracy`
        and more.
    """
    devices.use_every_core()
    if keep not in (None, *get_args(judging.Kept)):
        raise InputError(f"keep must be semi_supervised or labels_only, not {keep!r}.")
    name = (
        files.absolute_path(str(labeled)).stem if photos.is_path(labeled) else "arrays"
    )
    options = label_table.TableOptions(
        encoding, path_column, label_column, image_folder
    )
    listed, notes = photos.list_splits(labeled, unlabeled, val, test, options)
    for note in notes:
        print(terminal.printable(note))
    related = _related_runs(name, workdir, overrides, listed["train"])
    chosen, source = settings.first_settings(
        mode, backbone, overrides, related, classes is not None
    )
    chosen["dataset"] = f"photos:{name}"
    overrides = {key: x for key, x in overrides.items() if key != "model"}
    config = as_config(chosen, **overrides)
    descriptions = {} if classes is None else names.parse_classes(classes)
    folds = settings.FOLDS[mode] if folds is None else folds
    _check_arguments(config, source, folds, bool(descriptions))
    if config.init_from and folds and "val" not in listed:
        raise InputError(
            "The run in init_from may have learned these labels, which would inflate "
            "cross-validation. Give validation images, or set folds to 0."
        )
    found, folder = _collect(listed, descriptions, config, workdir)
    if config.init_from and files.absolute_path(config.init_from) in (
        folder,
        folder / layout.LABELS_ONLY,
    ):
        raise InputError(
            "A fit cannot start from its own folder. Choose a new --workdir."
        )
    data, stored = _open(found), records.find_record(folder)
    same_data = stored.config if stored and _has_data(stored, data) else None
    config = settings.final_settings(mode, chosen, overrides, data.dataset, same_data)
    summary.describe(found, data.dataset, config)

    record = _create_record(with_absolute_paths(config), data, source, stored)
    replacing = bool(
        stored
        and records.differ(stored, record)
        and earlier.may_replace(folder, found.manifest)
    )
    if not replacing:
        records.check_settings(folder, record.config)
        records.check_data(folder, record)
        keep = keep or files.read_json(folder / layout.CHOICE).get("asked_for")
    if not replacing and _is_settled(folder, keep):
        print("The run is finished, and stays as it is.")
        result = files.read_json(folder / layout.RESULT) | {"workdir": str(folder)}
    else:
        network = Network.from_record(record, None, source, None)
        problem = prepare(network, found, data.dataset, folds)
        problem = problem if replacing else _with_stored_folds(problem, folder)
        summary.describe_separation(problem)
        if problem.is_in_memory:
            result = _solve(problem, record, folder, replacing, keep)
        else:
            result = _train(problem, mode, overrides, folder, replacing, keep)
    summary.conclude(result)
    summary.advise(config, len(data.dataset.train.labels))
    return result


def _solve(
    problem: Problem,
    record: records.Record,
    folder: epath.Path,
    replacing: bool,
    keep: judging.Kept | None,
) -> dict[str, Any]:
    """Does all the work in memory, and only then touches the folder."""
    named = None
    if descriptions := problem.found.descriptions:
        named = names.name_head(problem.network, descriptions)
    solvers = solving.create_solvers(problem, named)
    solved = {name: solving.solve(problem, x) for name, x in solvers.items()}
    candidates = {name: candidate for name, (_, candidate) in solved.items()}
    judgment, rows = judging.judge(candidates, problem, keep), problem.labeled_rows
    with claiming.claim(folder, record, rows, problem.labels[rows], replacing):
        _write_photos(folder, problem)
        solving.store(folder, record, problem, solved)
        return _write_judgment(folder, problem, candidates, judgment)


def _train(
    problem: Problem,
    mode: settings.Mode,
    overrides: dict[str, Any],
    folder: epath.Path,
    replacing: bool,
    keep: judging.Kept | None,
) -> dict[str, Any]:
    # Slow to import, and the default method needs none of them.
    from fullmatch_jax.fitting import stepping
    from fullmatch_jax.training import setup, trainer

    config, source = problem.network.config, problem.network.source
    semi = trainer.create_trainer(
        setup.open_experiment(
            config, folder, problem.dataset, source=source, replacing=replacing
        )
    )
    if config.minutes:  # Only now is the length known.
        intervals = settings.for_length(mode, semi.experiment.config.num_steps)
        intervals |= {name: config[name] for name in intervals if name in overrides}
        semi = semi._replace(experiment=semi.experiment.with_settings(**intervals))
        print("The labels-only model and each fold take as many steps again.")
    with setup.claim(semi.experiment, replacing):
        if "folds" not in files.read_json(folder / layout.PHOTOS):
            # An earlier release's folds may part near-duplicates.
            for run in (folder, folder / layout.LABELS_ONLY):
                files.remove(run / layout.CROSS_VALIDATION)
        _write_photos(folder, problem)
        candidates = stepping.train_both(semi, problem)
        judgment = judging.judge(candidates, problem, keep)
        return _write_judgment(folder, problem, candidates, judgment)


def _check_arguments(
    config: Config, source: Pretrained | None, folds: int, has_names: bool
) -> None:
    if folds < 0 or folds == 1:
        raise InputError(f"folds must be 0, or 2 or more, not {folds}.")
    if config.method == "supervised":
        raise InputError("fit makes the labels-only model anyway. Set another method.")
    if config.crop_fraction != 1:
        raise InputError("fit decodes at image_size, so crop_fraction must be 1.")
    if has_names and config.method != PROPAGATION:
        raise InputError("Class names need a head, and no setting of training.")
    if has_names and not (source and source.architecture.embed_text):
        raise InputError("Class names need a backbone that reads text, such as siglip.")


def _related_runs(
    name: str,
    workdir: files.PathLike | None,
    overrides: dict[str, Any],
    train: list[photos.Photo],
) -> list[epath.Path]:
    """Returns the folder, or else the default ones of these files, the latest first."""
    if workdir:
        return [files.absolute_path(workdir)]
    config = as_config({"dataset": f"photos:{name}", "seed": overrides.get("seed", 0)})
    found = Path().glob(records.default_path(config, "fit", "*"))
    folders = map(files.absolute_path, sorted(found, key=lambda x: -x.stat().st_mtime))
    rows = [(None, x.name, None) for x in train]
    return [x for x in folders if earlier.shares_photos(x, rows)]


def _with_stored_folds(problem: Problem, folder: epath.Path) -> Problem:
    """A run that has been cross-validated, wholly or in part, keeps its folds."""
    folds = files.read_json(folder / layout.PHOTOS).get("folds")
    if folds and (folder / layout.CROSS_VALIDATION).exists():
        return problem._replace(folds=np.array(folds))
    return problem


def _collect(
    listed: dict[str, list[photos.Photo]],
    descriptions: dict[str, str],
    config: Config,
    workdir: files.PathLike | None,
) -> tuple[collection.Collection, epath.Path]:
    """Decodes the photos, as the folder's run did if it has the same ones."""
    side = config.image_size
    found = collection.collect(listed, side, descriptions=descriptions)
    # The default's name counts the labels that are left.
    count = len(found.labeled_part().manifest["splits"]["train"])
    folder = files.absolute_path(
        workdir or records.default_path(config, "fit", str(count))
    )
    stored = records.find_record(folder)
    if stored and stored.reading.pixels != found.recipe:
        as_before = collection.collect(
            listed, side, stored.reading.pixels, descriptions
        )
        found = as_before if _has_data(stored, _open(as_before)) else found
    return found, folder


def _open(found: collection.Collection) -> Data:
    dataset = found.open()
    return Data(dataset, np.flatnonzero(dataset.train.labels != UNLABELED))


def _has_data(record: records.Record, data: Data) -> bool:
    return data.dataset.fingerprints().items() <= record.fingerprints.items()


def _create_record(
    config: Config, data: Data, source: Pretrained | None, stored: records.Record | None
) -> records.Record:
    dataset, fingerprints = data.dataset, data.fingerprints()
    if source:
        fingerprints["backbone"] = source.fingerprint
    sizes = dataset.num_channels, len(dataset.train.labels)
    record = records.Record(
        config,
        dataset.class_names,
        *sizes,
        fingerprints,
        dataset.reading,
        precision=choose_precision(config),
    )
    if stored and not records.differ(stored, record):
        return dataclasses.replace(record, precision=stored.precision)
    return record


def _is_settled(folder: epath.Path, keep: judging.Kept | None) -> bool:
    """Other folds would replace a finished run's choice and its calibration."""
    choice = files.read_json(folder / layout.CHOICE)
    return (
        layout.is_finished(folder)
        and choice.get("temperature") is not None
        and keep in (None, choice["kept"])
    )


def _write_photos(folder: epath.Path, problem: Problem) -> None:
    files.write_json(folder / layout.PHOTOS, problem.manifest())
    skipped = [("path", "reason"), *((x.name, x.reason) for x in problem.found.skipped)]
    files.write_whole(
        folder / layout.SKIPPED, spreadsheet.format_rows(skipped).encode()
    )


def _write_judgment(
    folder: epath.Path,
    problem: Problem,
    candidates: dict[str, judging.Candidate],
    judgment: judging.Judgment,
) -> dict[str, Any]:
    result = judgment.result | {
        "workdir": str(folder),
        "num_skipped": len(problem.found.skipped),
        "num_left_out": problem.found.num_left_out
        + int(problem.separation.withheld.sum()),
        "num_unscored": sum(map(len, problem.separation.unscored.values())),
        "has_every_class": problem.has_every_class,
    }
    prefix = f"{layout.LABELS_ONLY}_"
    plain = candidates[layout.LABELS_ONLY].result | {
        name.removeprefix(prefix): x
        for name, x in result.items()
        if name.startswith(prefix) and result["scored_on"] == "test"
    }
    files.write_json(folder / layout.LABELS_ONLY / layout.RESULT, plain)
    if judgment.novelty:
        files.write_arrays(folder / layout.NOVELTY, judgment.novelty._asdict())
    files.write_json(folder / layout.CHOICE, judgment.choice)
    files.write_json(folder / layout.RESULT, result)
    return result
