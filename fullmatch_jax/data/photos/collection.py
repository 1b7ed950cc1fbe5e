"""Turns listed photos into a dataset: decoded once, and told apart by content.

The images are put in the order of their hashes. The same pictures thus make the same
run, whatever their names and formats, and however they were listed.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fullmatch_jax import files, progress
from fullmatch_jax.data import decoding, images
from fullmatch_jax.data.cache import Cache
from fullmatch_jax.data.dataset import UNLABELED, Dataset, Reading, Split, fingerprint
from fullmatch_jax.data.photos.inputs import Photo
from fullmatch_jax.errors import InputError, UnreadableImageError
from fullmatch_jax.runtime import hardware

_VERSION = 3  # Raise it when decoding changes, so that no cache supplies old pixels.
_CHUNK = 256


class Collection(NamedTuple):
    """What became of the listed photos."""

    # `side`, `class_names`, and by split each image's hash, name and class. If any
    # were given, also `groups` by hash, and the classes' `descriptions`.
    manifest: dict[str, Any]
    recipe: decoding.PixelRecipe
    skipped: list[UnreadableImageError]
    num_copies: int  # Further copies of an image within one split.
    num_left_out: int  # Images that a held-out split has too.

    def open(self) -> Dataset:
        """Returns the photos as a dataset."""
        return reopen(self.manifest, self.recipe)

    @property
    def descriptions(self) -> list[str]:
        """The words for each class, if the user gave any."""
        return self.manifest.get("descriptions", [])

    def group_numbers(self) -> dict[str, np.ndarray]:
        """Returns by split a number for each image's group, or -1 for none."""
        groups = self.manifest.get("groups", {})
        numbers = {name: i for i, name in enumerate(sorted(set(groups.values())))}
        return {
            name: np.array([numbers.get(groups.get(row[0]), -1) for row in rows])
            for name, rows in self.manifest["splits"].items()
        }

    def labeled_part(self) -> "Collection":
        """Returns the same without the unlabeled images."""
        splits = self.manifest["splits"]
        train = [row for row in splits["train"] if row[2] != UNLABELED]
        manifest = self.manifest | {"splits": splits | {"train": train}}
        return self._replace(manifest=manifest)


class CachedImages:
    """Decoded photos, as PPM files. One that the cache has lost is decoded again."""

    def __init__(
        self,
        rows: Sequence[Sequence[Any]],
        side: int,
        recipe: decoding.PixelRecipe,
        cache: Cache,
    ) -> None:
        self._rows, self._side, self._recipe, self._cache = rows, side, recipe, cache
        self.digests = [digest for digest, _, _ in rows]

    def read(self, index: int) -> bytes:
        digest, name, _ = self._rows[index]
        if content := self._cache.get(digest):
            return content
        content = images.thumbnail(self.open_original(index, self._side), self._side)
        if images.digest(content) != digest:
            raise InputError(f"{name} has changed since the run was made.")
        self._cache.put({digest: content})
        return content

    def name(self, index: int) -> str:
        return self._rows[index][1]

    def open_original(self, index: int, side: int) -> Image.Image:
        """Decodes the file itself, as for a network of `side` pixels."""
        return Photo(self.name(index)).open(side, self._recipe)

    def take(self, indices: Sequence[int]) -> "CachedImages":
        rows = [self._rows[i] for i in indices]
        return CachedImages(rows, self._side, self._recipe, self._cache)


def collect(
    splits: dict[str, list[Photo]],
    side: int,
    recipe: decoding.PixelRecipe | None = None,
    descriptions: Mapping[str, str] | None = None,
) -> Collection:
    """Decodes "train" and perhaps "val" and "test", for a network of `side` pixels.

    Unless a stored run gives the `recipe`, the training images choose it. With
    `descriptions`, their keys are the classes.
    """
    order = [name for name in ("test", "val", "train") if name in splits]
    listed = [(name, photo) for name in order for photo in splits[name]]
    labeled: dict[str, Photo] = {}
    kept: dict[str, dict[str, Photo]] = {name: {} for name in order}
    skipped, num_copies, left_out, groups = [], 0, set(), {}
    recipe, digests = _store(listed, side, recipe)
    for (name, photo), digest in zip(listed, digests, strict=True):
        if isinstance(digest, UnreadableImageError):
            skipped.append(digest)
            continue
        if (
            photo.label
            and (first := labeled.setdefault(digest, photo)).label != photo.label
        ):
            raise InputError(
                f"One image has two labels: {first.label!r} as {first.name}, and "
                f"{photo.label!r} as {photo.name}."
            )
        if photo.group:
            groups[digest] = photo.group
        if any(digest in kept[other] for other in order[: order.index(name)]):
            left_out.add(digest)
            continue
        # A labeled file may be listed again with the rest of its folder.
        num_copies += kept[name].get(digest, photo).name != photo.name
        if photo.label or digest not in kept[name]:
            kept[name][digest] = photo
    known = {x.label for x in kept["train"].values() if x.label}
    given = {x.label for x in splits["train"] if x.label}
    if descriptions and (unnamed := sorted(given - descriptions.keys())):
        raise InputError(
            f"Images have the label {unnamed[0]!r}, which is none of the classes. Name "
            "it too or, if they are in a folder that is no class, move them out of it."
        )
    known = set(descriptions or known)
    _check_classes(kept, known, given, skipped, len(left_out))

    class_names = sorted(known, key=_natural)
    classes = {None: UNLABELED} | {name: i for i, name in enumerate(class_names)}
    rows = {
        name: [
            (digest, x.name, classes[x.label]) for digest, x in sorted(photos.items())
        ]
        for name, photos in kept.items()
    }
    manifest = {"side": side, "class_names": class_names, "splits": rows}
    if groups:
        manifest["groups"] = dict(sorted(groups.items()))
    if descriptions:
        manifest["descriptions"] = [descriptions[name] for name in class_names]
    return Collection(manifest, recipe, skipped, num_copies, len(left_out))


def decode(
    photos: Sequence[Photo], side: int, recipe: decoding.PixelRecipe | None = None
) -> tuple[CachedImages, list[UnreadableImageError]]:
    """Returns the photos that can be read, in their order, and the others' errors."""
    recipe, digests = _store([("train", x) for x in photos], side, recipe)
    rows = [
        (digest, photo.name, UNLABELED)
        for digest, photo in zip(digests, photos, strict=True)
        if isinstance(digest, str)
    ]
    skipped = [x for x in digests if isinstance(x, UnreadableImageError)]
    return CachedImages(rows, side, recipe, Cache()), skipped


def reopen(manifest: dict[str, Any], recipe: decoding.PixelRecipe) -> Dataset:
    """Returns the dataset that a manifest lists, which was decoded by `recipe`.

    It leaves out the held-out rows that a stored manifest has as `unscored`.
    """
    splits, cache = {}, Cache()
    given = [manifest[x] for x in ("groups", "descriptions") if x in manifest]
    extras = [np.frombuffer(json.dumps(x).encode(), np.uint8) for x in given]
    for name, listed in manifest["splits"].items():
        unscored = set(manifest.get("unscored", {}).get(name, ()))
        rows = [row for i, row in enumerate(listed) if i not in unscored]
        if not rows and name != "train":
            continue
        labels = np.array([label for _, _, label in rows], np.int32)
        digests = np.array([digest for digest, _, _ in rows], "S")
        pixels = CachedImages(rows, manifest["side"], recipe, cache)
        splits[name] = Split(
            pixels, labels, fingerprint(labels, digests.view(np.uint8), *extras)
        )
    names, train = tuple(manifest["class_names"]), splits.pop("train")
    return Dataset(names, 3, train, splits, Reading(recipe))


def _check_classes(
    splits: dict[str, dict[str, Photo]],
    known: set[str],
    given: set[str],
    skipped: list[UnreadableImageError],
    num_left_out: int,
) -> None:
    hint = ""
    if num_left_out:
        hint += f" {num_left_out} were also test or validation images."
    if skipped:
        hint += f" {len(skipped)} were unreadable, such as: {skipped[0]}"
    if lost := sorted(given - known):
        raise InputError(f"The class {lost[0]!r} has no training image left.{hint}")
    if len(known) < 2:
        found = f"only the class {known.pop()!r}" if known else "no labels"
        raise InputError(
            f"The training images have {found}, and two classes are needed. Put each "
            f"class's images in a folder of its own, label them in a CSV file, or "
            f"name the classes with --classes.{hint}"
        )
    for name, photos in splits.items():
        if not photos:
            raise InputError(f"There are no {name} images.{hint}")
        for photo in photos.values() if name != "train" else ():
            if photo.label not in known:
                fault = (
                    "no label"
                    if photo.label is None
                    else f"the class {photo.label!r}, which no training image has"
                )
                raise InputError(f"The {name} image {photo.name} has {fault}.{hint}")


def _store(
    listed: Sequence[tuple[str, Photo]], side: int, recipe: decoding.PixelRecipe | None
) -> tuple[decoding.PixelRecipe, list[str | UnreadableImageError]]:
    """Decodes each photo that is new to the cache. Returns the recipe and the hashes.

    One pass serves all but deep and transparent photos, which must choose the recipe
    before it can decode them.
    """

    def decode_one(
        photo: Photo, content: decoding.Content
    ) -> tuple[str, dict[str, bytes]]:
        image = decoding.open_image(
            content, photo.name, side, recipe or decoding.PixelRecipe()
        )
        digest = images.digest(thumbnail := images.thumbnail(image, side))
        return digest, {digest: thumbnail}

    def decode_or_survey(photo: Photo, content: decoding.Content) -> tuple[Any, Any]:
        survey = decoding.survey(content, photo.name)
        return (survey, {}) if survey else decode_one(photo, content)

    splits, photos = zip(*listed, strict=True) if listed else ((), ())
    found = list(_each_once(decode_or_survey, photos, f"{side}"))
    waiting = [i for i, x in enumerate(found) if isinstance(x, list)]
    recipe = recipe or decoding.choose_recipe(
        decoding.Survey(*found[i]) for i in waiting if splits[i] == "train"
    )
    late = _each_once(decode_one, [photos[i] for i in waiting], f"{side} {recipe}")
    for i, digest in zip(waiting, late, strict=True):
        found[i] = digest
    return recipe, found


def _each_once(
    function: Callable[[Photo, decoding.Content], tuple[Any, dict[str, bytes]]],
    photos: Sequence[Photo],
    purpose: str,
) -> Iterator[Any]:
    """Yields each photo's error, or the JSON value that `function` makes of it.

    The cache keeps that value, and the further entries that `function` returns.
    """

    def key_of(photo: Photo) -> str | None:
        if photo.in_memory is not None:
            return None
        return f"{_VERSION} {purpose} {files.stamp(photo.name)}"

    def recall(photo: Photo) -> Any:
        with contextlib.suppress(OSError):  # `compute` will name it.
            if (key := key_of(photo)) and (known := cache.get(key)):
                cache.keep(str(value := json.loads(known)))  # It may be an entry's key.
                return value
        return None

    def compute(photo: Photo) -> tuple[Any, dict[str, bytes]]:
        try:
            key = key_of(photo)
            value, entries = function(photo, photo.content())
        except UnreadableImageError as error:
            return error.with_traceback(None), {}
        except OSError as error:
            return UnreadableImageError(photo.name, error.strerror or str(error)), {}
        text = json.dumps(value).encode()
        return json.loads(text), entries | ({key: text} if key else {})

    bar = progress.Bar("Reading", total=len(photos))
    pool = ThreadPoolExecutor(hardware.num_cores())
    with contextlib.closing(Cache()) as cache, bar, pool:
        for start in range(0, len(photos), _CHUNK):
            chunk = photos[start : start + _CHUNK]
            # On a disk, threads would spend this short step waiting for each other.
            is_remote = files.in_bucket(chunk[0].name)
            values = list(pool.map(recall, chunk) if is_remote else map(recall, chunk))
            missing = [i for i, value in enumerate(values) if value is None]
            entries: dict[str, bytes] = {}
            for i, (value, new) in zip(
                missing, pool.map(compute, [chunk[i] for i in missing]), strict=True
            ):
                values[i] = value
                entries |= new
            cache.put(entries)
            bar.update(len(chunk))
            yield from values


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts "2" before "10"."""
    parts = re.split(r"([0-9]+)", name)
    return [int(x) if i % 2 else x for i, x in enumerate(parts)], name
