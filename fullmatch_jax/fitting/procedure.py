"""The steps of `fit`: read, train two models, judge them, and calibrate the better."""

import dataclasses
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from fullmatch_jax import files, terminal
from fullmatch_jax.config import PRETRAINED, SWITCHES, Config, as_config
from fullmatch_jax.data import collection, label_table, photos, spreadsheet
from fullmatch_jax.data.dataset import UNLABELED, Dataset
from fullmatch_jax.errors import InputError
from fullmatch_jax.fitting import comparison, settings
from fullmatch_jax.inference import scoring
from fullmatch_jax.models import pretrained
from fullmatch_jax.training import calibration, devices, network, run_folder, stored
from fullmatch_jax.training.trainer import Trainer

_SEMI, _LABELS_ONLY = "semi_supervised", stored.LABELS_ONLY
_SET_BY_ARGUMENTS = ("dataset", "data_dir", "num_labels", "labeled_indices")
_SKIPPED = "skipped.csv"


class _Candidate(NamedTuple):
    """One of the two trained models."""

    result: dict[str, Any]
    variables: dict[str, Any]
    logits: np.ndarray  # Of the images on which it is judged,
    labels: np.ndarray  # and their labels.

    @property
    def right(self) -> np.ndarray:
        return self.logits.argmax(axis=1) == self.labels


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
    name = (
        files.absolute_path(str(labeled)).stem if photos.is_path(labeled) else "arrays"
    )
    chosen = settings.for_mode(mode, backbone) | {"dataset": f"photos:{name}"}
    chosen = _first_settings(mode, chosen, overrides, workdir)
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
    found, workdir = _collect(listed, as_config(chosen, **overrides), workdir)
    dataset = collection.reopen(found.manifest)
    config = _final_settings(mode, chosen, overrides, dataset)
    _describe(found, dataset, config)

    semi = Trainer(config, workdir, dataset)
    scorer = scoring.Scorer(semi.network)
    with semi.claim():
        result = run_folder.read_json(semi.folder / run_folder.RESULT)
        if result and (semi.folder / stored.CROSS_VALIDATION).exists():
            # Other folds would replace its choice and its calibration.
            print("The run is finished and cross-validated, and stays as it is.")
            _conclude(result := result | {"workdir": str(semi.folder)})
            return result
        skipped = [("path", "reason"), *((x.name, x.reason) for x in found.skipped)]
        text = spreadsheet.format_rows(skipped).encode()
        files.write_whole(semi.folder / _SKIPPED, text)
        candidates = {_SEMI: _train(semi, found.manifest, scorer, folds)}

        manifest = collection.labeled_part(found.manifest)
        plain = Trainer(
            as_config(config, method="supervised", **dict.fromkeys(SWITCHES)),
            semi.folder / _LABELS_ONLY,
            collection.reopen(manifest),
        )
        with plain.claim():
            candidates[_LABELS_ONLY] = last = _train(plain, manifest, scorer, folds)
            run_folder.write_json(plain.folder / run_folder.RESULT, last.result)

        choice = _choose(candidates, dataset, scorer)
        run_folder.write_json(semi.folder / stored.CHOICE, choice)
        result = _result(candidates, choice, dataset, scorer) | {
            "workdir": str(semi.folder),
            "num_skipped": len(found.skipped),
            "num_left_out": found.num_left_out,
        }
        run_folder.write_json(semi.folder / run_folder.RESULT, result)
    _conclude(result)
    return result


def _first_settings(
    mode: str,
    chosen: dict[str, Any],
    overrides: dict[str, Any],
    workdir: files.PathLike | None,
) -> dict[str, Any]:
    """Returns the settings that must be known before any image is decoded."""
    for name in filter(overrides.__contains__, _SET_BY_ARGUMENTS):
        raise InputError(f"fit takes no {name}: its arguments name the data.")
    config = as_config(chosen, **overrides)
    chosen = chosen | {"model": config.model}
    if config.method == "supervised":
        raise InputError("fit trains the labels-only model anyway. Set another method.")
    if config.crop_fraction != 1:
        raise InputError("fit decodes at image_size, so crop_fraction must be 1.")
    if config.model.startswith(PRETRAINED):
        chosen["model"], source = _find_backbone(config, workdir)
        chosen |= settings.for_backbone(mode, source)
    if not config.freeze_backbone:
        count = devices.create_mesh().size
        chosen["batch_size"] = count * -(-chosen["batch_size"] // count)
    return chosen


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
    """Returns the model's name and files: a run's copy, if the original has gone."""
    name = config.model.removeprefix(PRETRAINED)
    local = files.absolute_path(name)
    defaults = Path().glob(run_folder.default_path(config, "fit", "*"))
    for folder in map(files.absolute_path, [workdir] if workdir else defaults):
        record, copy = run_folder.find_record(folder), folder / network.BACKBONE
        is_its_own = record and record.config.model == f"{PRETRAINED}{local}"
        if is_its_own and copy.exists() and not local.exists():
            return f"{PRETRAINED}{local}", pretrained.find(str(copy))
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
        workdir = run_folder.default_path(config, "fit", num_labeled)
    if record := run_folder.find_record(files.absolute_path(workdir)):
        found = collection.collect(listed, config.image_size, record.reading.pixels)
    return found or collection.collect(listed, config.image_size), workdir


def _train(
    trainer: Trainer, manifest: dict[str, Any], scorer: scoring.Scorer, num_folds: int
) -> _Candidate:
    """Finishes a run, and has it predict labels that it did not learn from."""
    run_folder.write_json(trainer.folder / collection.MANIFEST, manifest)
    result, dataset = trainer.run(), collection.reopen(manifest)
    variables = stored.restore_variables(trainer.folder)[1]
    if val := dataset.held_out.get("val"):
        logits = scorer.logits(variables, val.images, range(len(val.labels)))
        return _Candidate(result, variables, logits, val.labels)

    indices, path = trainer.labeled_indices, trainer.folder / stored.CROSS_VALIDATION
    labels = dataset.train.labels[indices]
    folds = comparison.assign_folds(labels, num_folds, trainer.config.seed)
    logits = np.full((len(labels), len(dataset.class_names)), np.nan, np.float32)
    logits = files.read_array(path) if path.exists() else logits
    for fold in range(num_folds):
        if np.isnan(logits[held := folds == fold]).any():
            name = f"Cross-validation, fold {fold + 1} of {num_folds}"
            rehearsed = trainer.rehearse(indices[~held], name)
            logits[held] = scorer.logits(rehearsed, dataset.train.images, indices[held])
            files.write_array(path, logits)
    return _Candidate(result, variables, logits[folds >= 0], labels[folds >= 0])


def _choose(
    candidates: dict[str, _Candidate], dataset: Dataset, scorer: scoring.Scorer
) -> dict[str, Any]:
    """Picks a model and its temperature, from no test image."""
    semi, plain = candidates[_SEMI], candidates[_LABELS_ONLY]
    rows = scoring.sample_rows(len(dataset.train.labels))
    semi_classes, plain_classes = (
        scorer.logits(x.variables, dataset.train.images, rows).argmax(axis=1)
        for x in (semi, plain)
    )
    collapse = comparison.find_collapse(
        semi_classes, plain_classes, dataset.class_names
    )
    has_pool = UNLABELED in dataset.train.labels
    cause = "The unlabeled images" if has_pool else "Strong views of the labeled images"
    choice = comparison.choose(semi.right, plain.right, collapse, cause)
    kept = _LABELS_ONLY if choice.keep_labels_only else _SEMI
    _, _, logits, labels = candidates[kept]
    temperature = None
    if len(labels):
        costs = np.asarray(calibration.costs(logits, labels))
        temperature = calibration.best_temperature(costs.sum(axis=1, dtype=float))
    return {"kept": kept, "reason": choice.reason, "temperature": temperature}


def _result(
    candidates: dict[str, _Candidate],
    choice: dict[str, Any],
    dataset: Dataset,
    scorer: scoring.Scorer,
) -> dict[str, Any]:
    """Scores both models on the test images, or else on those that judged them."""
    kept, test = candidates[choice["kept"]], dataset.held_out.get("test")
    result = kept.result | choice | {"top1": None, "scored_on": None}
    if not (count := len((test or kept).labels)):
        return result
    for name, x in candidates.items():
        top1 = x.result["top1"] if test else 100 * float(x.right.mean())
        result[f"{name}_top1"] = top1
        result[f"{name}_interval"] = comparison.interval(top1, count)
    judged_on = "validation" if "val" in dataset.held_out else "cross-validation"
    result["scored_on"] = "test" if test else judged_on
    result["top1"] = result[f"{choice['kept']}_top1"]
    if test:
        logits = scorer.logits(kept.variables, test.images, range(count))
        probabilities = scipy.special.softmax(logits / (choice["temperature"] or 1), 1)
        result["test_ece"] = comparison.calibration_error(probabilities, test.labels)
    return result


def _describe(found: collection.Collection, dataset: Dataset, config: Config) -> None:
    for error in found.skipped[:20]:
        print(terminal.printable(f"Skipped {error.name}: {error.reason}"))
    unlabeled, *counts = np.bincount(dataset.train.labels + 1)
    names = map(terminal.printable, dataset.class_names)
    classes = [f"{name} ({n})" for name, n in zip(names, counts, strict=True)]
    notes = {
        f"unreadable images were skipped, and {_SKIPPED} lists them": len(
            found.skipped
        ),
        "repeated copies of an image were dropped": found.num_copies,
        "test or validation images were left out of training": found.num_left_out,
    }
    for note, count in notes.items():
        if count:
            print(f"{count} {note}.")
    print(
        f"{sum(counts)} labeled and {unlabeled} unlabeled images. {len(classes)} "
        f"classes: {', '.join(classes[:20])}{', ...' * (len(classes) > 20)}"
    )
    for name, split in dataset.held_out.items():
        print(f"{len(split.labels)} {name} images.")
    defaults = dataclasses.asdict(Config(dataset=config.dataset, num_labels=None))
    changed = [
        f"{k}={v}" for k, v in dataclasses.asdict(config).items() if v != defaults[k]
    ]
    print(
        textwrap.fill(
            f"Settings: {' '.join(changed)}",
            88,
            break_on_hyphens=False,
            break_long_words=False,
        ),
        flush=True,
    )


def _conclude(result: dict[str, Any]) -> None:
    titles = {_SEMI: "semi-supervised", _LABELS_ONLY: "labels-only"}
    if result["scored_on"]:
        print(f"\nTop-1 accuracy by {result['scored_on']}, with 95% intervals:")
        for name, title in titles.items():
            low, high = result[f"{name}_interval"]
            print(
                f"  {title:16}{result[f'{name}_top1']:5.1f}% ({low:.1f} to {high:.1f})"
            )
    print(textwrap.fill(terminal.printable(result["reason"]), 88))
    calibrated = "" if result["temperature"] else ", uncalibrated,"
    print(f"Kept the {titles[result['kept']]} model{calibrated} in {result['workdir']}")
