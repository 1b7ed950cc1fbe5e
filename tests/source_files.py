"""Small files in the formats in which the paper's datasets are published.

Each writer returns what TFDS's download would, and the training images and labels in
the files' own order.
"""

import io
import tarfile
from pathlib import Path

import numpy as np
import scipy.io
import tensorflow_datasets as tfds
from PIL import Image


def _images(count, side, seed):
    return np.random.default_rng(seed).integers(
        0, 256, (count, side, side, 3), np.uint8
    )


def _labels(count, num_classes):
    return np.random.default_rng(count).permutation(count) % num_classes


def _write_names(path, count):
    path.write_text("".join(f"class{i}\n" for i in range(count)))


def _write_cifar(path, images, *labels):
    planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    np.column_stack([*labels, planes]).astype(np.uint8).tofile(path)


def cifar10(root):
    folder = root / "cifar-10-batches-bin"
    folder.mkdir()
    images, labels = _images(60, 32, 0), _labels(60, 10)
    for i in range(5):
        rows = slice(12 * i, 12 * i + 12)
        _write_cifar(folder / f"data_batch_{i + 1}.bin", images[rows], labels[rows])
    _write_cifar(folder / "test_batch.bin", _images(7, 32, 1), _labels(7, 10))
    _write_names(folder / "batches.meta.txt", 10)
    return root, images, labels


def cifar100(root):
    folder = root / "cifar-100-binary"
    folder.mkdir()
    images, labels = _images(200, 32, 0), _labels(200, 100)
    _write_cifar(folder / "train.bin", images, labels // 5, labels)
    _write_cifar(folder / "test.bin", _images(7, 32, 1), labels[:7] // 5, labels[:7])
    _write_names(folder / "coarse_label_names.txt", 20)
    _write_names(folder / "fine_label_names.txt", 100)
    return root, images, labels


def svhn(root):
    images, labels = _images(67, 32, 0), _labels(67, 10)
    parts = {"train": slice(25), "extra": slice(25, 60), "test": slice(60, 67)}
    for name, rows in parts.items():
        digits = np.where(labels[rows], labels[rows], 10)[:, None]
        scipy.io.savemat(
            root / f"{name}.mat", {"X": images[rows].transpose(1, 2, 3, 0), "y": digits}
        )
    return {name: root / f"{name}.mat" for name in parts}, images[:60], labels[:60]


def stl10(root):
    folder = root / "stl10_binary"
    folder.mkdir()
    images, labels = _images(52, 96, 0), np.append(_labels(30, 10), [-1] * 15)
    parts = {"train": slice(30), "unlabeled": slice(30, 45), "test": slice(45, 52)}
    for name, rows in parts.items():
        images[rows].transpose(0, 3, 2, 1).tofile(folder / f"{name}_X.bin")
    (labels[:30] + 1).astype(np.uint8).tofile(folder / "train_y.bin")
    (labels[:7] + 1).astype(np.uint8).tofile(folder / "test_y.bin")
    _write_names(folder / "class_names.txt", 10)
    return root, images[:45], labels


def _tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def _encoded(color, mode="RGB", form="JPEG"):
    buffer = io.BytesIO()
    Image.new("RGB", (50, 37), color).convert(mode).save(buffer, form)
    return buffer.getvalue()


def imagenet(data_dir):
    """Writes the two archives, and returns each training image's color in order."""
    labels = tfds.core.tfds_path("datasets/imagenet2012/labels.txt").read_text().split()
    images = {f"{s}_1.JPEG": ((i % 256, 99, 200),) for i, s in enumerate(labels)}
    # The builder converts the first two, which it knows by name, and not the rest.
    images["n01739381_1309.JPEG"] = ((200, 30, 60), "CMYK")
    images["n02105855_2933.JPEG"] = ((10, 220, 90), "RGBA", "PNG")
    images["n01440764_2.JPEG"] = ((77, 77, 77), "L")
    images["n01440764_3.JPEG"] = ((20, 130, 240), "CMYK")
    images["n01440764_4.JPEG"] = ((250, 140, 5), "RGB", "PNG")
    classes = {synset: {} for synset in labels}
    for name, description in images.items():
        classes[name[:9]][name] = _encoded(*description)

    manual = Path(data_dir, "downloads", "manual")
    manual.mkdir(parents=True)
    inner = {f"{synset}.tar": _tar(members) for synset, members in classes.items()}
    (manual / "ILSVRC2012_img_train.tar").write_bytes(_tar(inner))
    validation = {
        f"ILSVRC2012_val_{i + 1:08}.JPEG": _encoded((i, 0, 0), mode)
        for i, mode in enumerate(["RGB", "L", "CMYK"])
    }
    (manual / "ILSVRC2012_img_val.tar").write_bytes(_tar(validation))
    return [images[name][0] for name in sorted(images)]


def store(data_dir, splits, name="toy", form="tfrecord"):
    """Prepares a TFDS dataset of three classes from `{split: (images, labels)}`."""

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = "1.0.0"

        def _info(self):
            features = {
                "photo": tfds.features.Image(),
                "kind": tfds.features.ClassLabel(names=["a", "b", "c"]),
            }
            return self.dataset_info_from_configs(
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("photo", "kind"),
            )

        def _split_generators(self, manager):
            return {key: self._generate_examples(*x) for key, x in splits.items()}

        def _generate_examples(self, images, labels):
            for i, (image, label) in enumerate(zip(images, labels, strict=True)):
                yield i, {"photo": image, "kind": label}

    Builder.name = name
    Builder(data_dir=data_dir, file_format=form).download_and_prepare(
        download_config=tfds.download.DownloadConfig(
            try_download_gcs=False, num_shards=2
        )
    )
