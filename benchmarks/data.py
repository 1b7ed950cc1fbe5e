"""Generated images, which cost as much to decode and distort as photos do."""

import io

import numpy as np
from PIL import Image


def picture(generator, height, width):
    """Returns noise at several scales. At 500x375, its JPEG has 85 kB."""
    total = np.zeros((height, width, 3))
    for cells, weight in ((4, 0.5), (24, 0.25), (160, 0.17), (width, 0.08)):
        noise = Image.fromarray(generator.integers(0, 256, (cells, cells, 3), np.uint8))
        total += weight * np.asarray(noise.resize((width, height)))
    return total.astype(np.uint8)


def jpegs(count, height, width):
    generator = np.random.default_rng(0)
    for _ in range(count):
        buffer = io.BytesIO()
        Image.fromarray(picture(generator, height, width)).save(
            buffer, "JPEG", quality=94
        )
        yield buffer.getvalue()


def arrays(folder, side, count=512):
    """Writes an npz of ten classes unless it exists, and returns its path."""
    path = folder / f"{side}px.npz"
    if not path.exists():
        generator = np.random.default_rng(0)
        images = np.stack([picture(generator, side, side) for _ in range(64)])
        split = {
            "images": images[np.arange(count) % 64],
            "labels": np.arange(count) % 10,
        }
        keys = {f"{s}_{k}": x for s in ("train", "test") for k, x in split.items()}
        np.savez(path, **keys)
    return str(path)


def photos(folder, count=400):
    """Writes class folders as both trainers read them, and returns their parent."""
    root = folder / "imagenet"
    if not root.exists():
        sizes = {"train": count, "test": 10, "val": 10}
        write_classes(root, sizes, list(jpegs(40, 375, 500)), num_classes=10)
    return str(root)


def write_classes(root, sizes, contents, num_classes):
    for number, (split, size) in enumerate(sizes.items()):
        own = contents[number :: len(sizes)]  # Or the trainer would drop the copies.
        for i in range(size):
            path = root / split / str(i % num_classes) / f"{i}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(own[i % len(own)])


def distinct_photos(root, count, num_classes=5, labels_per_class=4):
    """Writes JPEGs of 500x375 that all differ, a few of them in class folders."""
    generator = np.random.default_rng(0)
    scenes = [picture(generator, 500, 660) for _ in range(num_classes)]
    for i in range(count):
        label, (top, left) = i % num_classes, divmod(i // num_classes, 160)
        folder = str(label) if i < num_classes * labels_per_class else "unlabeled"
        (root / folder).mkdir(parents=True, exist_ok=True)
        crop = scenes[label][top : top + 375, left : left + 500]
        Image.fromarray(crop).save(root / folder / f"{i}.jpg", quality=94)
    return root
