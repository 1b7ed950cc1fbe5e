"""`suggest`: the images that are most worth labeling next."""

from typing import Any

from fullmatch_jax import files, outputs, terminal
from fullmatch_jax.config import Precision
from fullmatch_jax.data import photos
from fullmatch_jax.data.photos import Photo
from fullmatch_jax.data.photos.label_file import Entry, LabelFile
from fullmatch_jax.errors import InputError
from fullmatch_jax.fitting import embedding
from fullmatch_jax.fitting.pool import MAX_UNLABELED, open_pool, sample

_MAX_COUNT = 10_000


def suggest(
    images: photos.Images | photos.LabeledImages,
    count: int,
    *,
    unlabeled: photos.Images | None = None,
    output: files.PathLike | None = None,
    append: bool = False,
    backbone: str | None = None,
    image_size: int | None = None,
    precision: Precision | None = None,
) -> list[str]:
    """Picks images that cover the others and, given labels, those that are in doubt.

    Args:
        images: Unlabeled images, or anything that `fit` takes as labeled ones. If a
            folder has no unlabeled image, its subfolders do not count as classes.
        count: How many. Near-duplicates are passed over, so there may be fewer.
        unlabeled: More images to pick from.
        output: A CSV file to write, with their paths and blank labels.
        append: Whether to add rows to that file, and to learn from its labels.
        backbone: As `fit` takes it, and with the same default.
        image_size: The side at which it runs; by default as in `fit`.
        precision: Of its products; by default as in `fit`.

    Returns:
        Each one's absolute path or its place among those given, the best first.
    """
    if not 0 < count <= _MAX_COUNT:
        raise InputError(f"count must be 1 to {_MAX_COUNT}, not {count}.")
    if append and not output:
        raise InputError("append needs an output.")
    table = LabelFile(files.local_path(output)) if output else None
    if table and not append and not outputs.is_replaceable(table.path):
        raise InputError(
            f"{table.path} exists, and may hold labels. Add to it with --append, or "
            "choose another output."
        )
    train, held_out = _list(images, unlabeled)
    listed: list[Photo] = []
    if table and append:
        table.refresh()
        for path, (label, split) in table.entries.items():
            photo = Photo(path, label, group=table.groups.get(path))
            (held_out if split else listed).append(photo)
    if table and any(x.in_memory is not None for x in train):
        raise InputError("Images in memory have no paths to write. Leave out output.")

    known = listed + [x for x in train if x.label]
    others = sample([x for x in train if not x.label], max(MAX_UNLABELED, 2 * count))
    network = embedding.create_network(
        backbone, {"image_size": image_size, "precision": precision}
    )
    pool = open_pool(known + held_out + others, network)
    named = {
        pool.rows[x.name]: x.label for x in known if x.label and x.name in pool.rows
    }
    if classes := sorted(set(named.values())):
        terminal.note(f"Learning from {len(named)} labels, of {len(classes)} classes.")
    labels = pool.number_labels(named, classes)
    taken, barred = (
        {pool.rows[x.name] for x in part if x.name in pool.rows}
        for part in (known, held_out)
    )
    rows = pool.choose(count, pool.predict(labels), sorted(taken), barred)
    if not rows:
        raise InputError(
            "No image is left to suggest. Name a folder of more with --unlabeled."
        )
    if len(rows) < count:
        terminal.note(
            f"Only {len(rows)} images are left that are no near-duplicate of another."
        )
    names = list(map(pool.images.name, rows))
    if table:
        _write(table, names, append)
        terminal.note(f"Wrote {len(names)} images to {table.path}")
        if any(x.label for x in train):
            terminal.note("Label them, and add them to the labels that you have.")
        else:
            terminal.note(
                "Label them, and fit that file with the photos as --unlabeled."
            )
    return names


def _list(images: Any, unlabeled: Any) -> tuple[list[Photo], list[Photo]]:
    """Returns the training photos, and those of validation and test splits."""
    is_path = photos.is_path(images)
    if not is_path and not isinstance(images, tuple):
        more = [] if unlabeled is None else photos.list_images(unlabeled, "unlabeled")
        return [*photos.list_images(images, "images"), *more], []
    splits, notes = photos.list_splits(images, unlabeled)
    train = splits.pop("train")
    if (
        train
        and is_path
        and files.absolute_path(images).is_dir()
        and all(x.label for x in train)
    ):
        notes.append("Every image is in a subfolder, so these do not count as classes.")
        train = [x._replace(label=None) for x in train]
    for note in notes:
        terminal.note(note)
    return train, [x for part in splits.values() for x in part]


def _write(table: LabelFile, names: list[str], append: bool) -> None:
    paths = [str(files.absolute_path(name)) for name in names]
    if not append:
        outputs.write(table.path, table.format_new(paths))
        return
    with table.locked():
        table.refresh()
        table.write({x: Entry() for x in paths if x not in table.entries})
