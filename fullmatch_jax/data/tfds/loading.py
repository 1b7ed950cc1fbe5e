"""Datasets from TensorFlow Datasets, prepared on first use and then read by index."""

import re
from typing import Any

import numpy as np
from etils import epath

from fullmatch_jax.data import tensorflow
from fullmatch_jax.data.dataset import UNLABELED, Dataset, Split, fingerprint
from fullmatch_jax.errors import InputError

_TRAINING_SPLITS = ("train", "extra", "unlabelled", "unlabeled")
# TFDS would go on without one of these, and then keep the incomplete dataset.
_MANUAL_FILES = {
    "imagenet2012": ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"),
}


def load_tfds(name: str, data_dir: str | None) -> Dataset:
    """Opens an image classification set, in `~/tensorflow_datasets` by default.

    The training images are those of `train`, then `extra` and `unlabelled`. The test
    images are those of `test`; if that has no labels, those of `validation`; and if
    there is neither, every fifth of `train`.
    """
    tfds = tensorflow.import_optional("tensorflow_datasets", f"tfds:{name}")
    from fullmatch_jax.data.tfds import record_index

    builder = _find_builder(tfds, name, data_dir)
    keys = _image_and_label(tfds, builder.info)
    if not builder.is_prepared():
        _prepare(tfds, builder)
        builder = _find_builder(tfds, name, data_dir)
    shards, lengths = _open_shards(builder.info)

    def index(split: str) -> np.ndarray:
        rows = record_index.load_index(shards, lengths[split], keys)
        return rows[_source_order(tfds, builder.name, split, rows["rank"])]

    def is_labeled(split: str) -> bool:
        _, first = next(shards.scan(min(lengths[split])))
        return record_index.parse(first)[keys[1]].int64_list.value[0] != UNLABELED

    def as_split(rows: np.ndarray) -> Split:
        labels = rows["label"].copy()
        images = record_index.RecordImages(shards, rows["place"].copy(), keys[0])
        return Split(images, labels, fingerprint(labels, rows["checksum"]))

    if "train" not in lengths:
        raise InputError(
            f"tfds:{name} has no train split in {builder.data_dir}, "
            f"only {', '.join(lengths)}."
        )
    train = np.concatenate([index(s) for s in _TRAINING_SPLITS if s in lengths])
    scored = [s for s in ("test", "validation", "val") if s in lengths]
    held_out = [index(split) for split in scored if is_labeled(split)]
    if not held_out:
        fifth = (np.arange(len(train)) % 5 == 4) & (train["label"] != UNLABELED)
        train, held_out = train[~fifth], [train[fifth]]
    image, label = (builder.info.features[key] for key in keys)
    return Dataset(
        tuple(label.names),
        1 if image.shape[-1] == 1 else 3,
        as_split(train),
        {
            split: as_split(rows[rows["label"] != UNLABELED])
            for split, rows in zip(("test", "val"), held_out, strict=False)
        },
    )


def _find_builder(tfds: Any, name: str, data_dir: str | None) -> Any:
    try:
        return tfds.builder(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError as error:
        similar = re.search(r"Did you mean: .* -> (\S+)", str(error))
        hint = f" Did you mean tfds:{similar[1]}?" if similar else ""
        raise InputError(f"TFDS has no dataset {name!r}.{hint}") from error
    except (ValueError, AssertionError) as error:  # A wrong config, version or form.
        raise InputError(f"Cannot open tfds:{name}: {error}") from error


def _image_and_label(tfds: Any, info: Any) -> tuple[str, str]:
    """Returns the names of the two features, which are nearly always the same."""
    for image, label, *_ in (info.supervised_keys or ("", ""), ("image", "label")):
        if (
            {str(image), str(label)} <= set(info.features.keys())
            and isinstance(info.features[image], tfds.features.Image)
            and isinstance(info.features[label], tfds.features.ClassLabel)
            and info.features[image].np_dtype != np.float32
        ):
            return image, label
    raise InputError(
        f"tfds:{info.name} is not an image classification set: its features are "
        f"{', '.join(info.features.keys())}."
    )


def _prepare(tfds: Any, builder: Any) -> None:
    manual = epath.Path(builder.data_dir_root) / "downloads" / "manual"
    needed = _MANUAL_FILES.get(builder.name, ())
    if missing := [name for name in needed if not (manual / name).exists()]:
        raise InputError(
            f"tfds:{builder.name} is not in {builder.data_dir_root}, and cannot be "
            f"downloaded for you. Put {' and '.join(missing)} in {manual}/, or set "
            "data_dir to where it is prepared."
        )
    tensorflow.import_tensorflow(f"Preparing tfds:{builder.name}")
    try:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    except Exception as error:  # Downloads, archives and builders raise many kinds.
        sources = (builder.url_infos or {}).items()
        wanted = ", ".join(f"{info.filename} (from {url})" for url, info in sources)
        advice = f" To do without a download, put {wanted} in {manual}/."
        raise InputError(
            f"Cannot prepare tfds:{builder.name}: {error}.{advice if wanted else ''}"
        ) from error


def _open_shards(info: Any) -> tuple[Any, dict[str, dict[int, int]]]:
    """Returns the files, and for each split its files' numbers and lengths."""
    from fullmatch_jax.data.tfds import records

    readers = {
        "tfrecord": records.TFRecordShards,
        "array_record": records.ArrayRecordShards,
    }
    form = info.file_format.value if info.file_format else "tfrecord"
    if form not in readers:
        raise InputError(
            f"{info.data_dir} holds {form} files. Prepare the dataset as "
            f"{' or '.join(readers)}."
        )
    paths: list[str] = []
    lengths = {}
    for name, split in sorted(info.splits.items()):
        lengths[str(name)] = dict(enumerate(split.shard_lengths, len(paths)))
        paths += map(str, split.filepaths)
    return readers[form](paths), lengths


def _source_order(tfds: Any, dataset: str, split: str, ranks: np.ndarray) -> np.ndarray:
    """Undoes TFDS's shuffle, on which TorchSSL's and USB's labeled subsets depend."""
    if dataset == "stl10":
        # Its records have no names, but TFDS sorts them by a hash of their numbers.
        hash_key = tfds.core.hashing.Hasher(split).hash_key
        ranks = np.array(sorted(range(len(ranks)), key=hash_key))
    return ranks.argsort()
