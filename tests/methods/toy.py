"""A small network and its batches, which the authors' code and ours both run."""

import zlib

import numpy as np

STEPS, LABELED, UNLABELED, CLASSES, IMAGES, SIDE, FEATURES = 6, 4, 16, 7, 32, 12, 64
LABELS = np.repeat(np.arange(CLASSES), [4, 3, 3, 2, 2, 1, 1])
CODE_WIDTH, QUEUE_LENGTH = 5, 40
PROTOTYPES = np.random.default_rng(0).uniform(-1, 1, (CLASSES, SIDE, SIDE, 1))
# Two of the classes are near enough to form a group.
VECTORS = np.random.default_rng(1).standard_normal((CLASSES, 3)).astype(np.float32)
VECTORS[:6] = 2 * np.concatenate([np.eye(3), -np.eye(3)]) + 0.1 * VECTORS[:6]
VECTORS[6] = VECTORS[0] + 0.2 * VECTORS[6]


def weights(path, shape):
    """Returns a parameter, by this package's path for it."""
    if path in ("head/kernel", "head/own/kernel", "head/balanced/kernel"):
        features = np.tanh(
            PROTOTYPES.reshape(CLASSES, -1) @ weights("backbone/kernel", (144, 64))
        )
        # Each class has one that it rules out, so that there are negative labels.
        logits = 14 * np.eye(CLASSES) - 40 * np.roll(np.eye(CLASSES), 1, axis=1)
        return np.linalg.pinv(features) @ logits + 0.1 * _noise(path, shape)
    if len(shape) == 1:
        return path.endswith("scale") + 0.1 * _noise(path, shape)
    gain = 3 if path.startswith(("head/decoder", "head/classifier")) else 1
    return gain * _noise(path, shape) / shape[0] ** 0.5


def sketch(path, array):
    """Returns eight random projections, which stand for a large gradient."""
    return directions(path, array.size) @ np.ravel(array)


def directions(path, size):
    return _noise(f"{path} sketch", (8, size)) / size**0.5


def batch(step):
    """Returns one step's uint8 views and labels, and its random choices."""
    generator = np.random.default_rng([2, step])
    labels = generator.choice(LABELS, LABELED)
    hidden = generator.integers(0, CLASSES, UNLABELED)

    def images(classes):
        signal = generator.uniform(0, 1, (len(classes), 1, 1, 1)) * PROTOTYPES[classes]
        return np.uint8(127 + 70 * signal + generator.uniform(-25, 25, signal.shape))

    return {
        "labels": labels,
        "indices": generator.permutation(IMAGES)[:UNLABELED],
        **{name: images(labels) for name in ("labeled", "labeled_strong")},
        **{name: images(hidden) for name in ("weak", "strong", "second_strong")},
        "kept": generator.random((10, UNLABELED, FEATURES)) < 0.7,
        "noise": generator.standard_normal((3, 10, CODE_WIDTH)),
        "areas": generator.uniform(0.2, 1, 2),
        "centers": generator.random((2, 2)),
        "by_class": step % 2 == 0,
        "order": generator.random(LABELED + UNLABELED),
        "pick": generator.random(),
        "uniform": generator.random(LABELED + UNLABELED),
    }


def _noise(path, shape):
    return np.random.default_rng(zlib.crc32(path.encode())).standard_normal(shape)
