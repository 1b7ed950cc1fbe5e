"""Scores and times ONNX exports in ONNX Runtime, in float32 and in int8.

python -m benchmarks.exports FOLDER [--sets NAME...] [--backbone NAME] [--speed]

FOLDER is as `benchmarks.photos` takes it, and each set's model is that of its first
draw. With --speed, one set's model is timed beside `Predictor`, from JPEG files.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tabulate
from PIL import Image, ImageOps

import fullmatch_jax
from benchmarks import photos

BATCH_SIZE, TIMED_IMAGES, TURNS = 8, 64, 5


def open_export(path):
    """Returns a function from files to labels and unknown scores, as a user writes."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    about = json.loads(Path(f"{path}.json").read_text())
    recipe, options = about["resize"], onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)

    def load(path):
        image = Image.open(path)
        image.draft(None, tuple(recipe["jpeg_draft"]))
        image = ImageOps.exif_transpose(image).convert("RGB")
        return image.resize((recipe["width"], recipe["height"]), Image.BILINEAR)

    def predict(paths):
        batches = (paths[i : i + BATCH_SIZE] for i in range(0, len(paths), BATCH_SIZE))
        outputs = [
            session.run(None, {"images": np.stack([*map(load, x)])}) for x in batches
        ]
        probabilities, unknown = map(np.concatenate, zip(*outputs, strict=True))
        return np.array(about["class_names"])[probabilities.argmax(axis=1)], unknown

    return predict


def export_both(drawn, folder, backbone):
    paths = {name: folder / f"{name}.onnx" for name in ("float32", "int8")}
    with contextlib.redirect_stdout(sys.stderr):
        labeled = drawn.labeled, drawn.labels
        fullmatch_jax.fit(
            labeled, drawn.unlabeled, workdir=folder / "run", backbone=backbone
        )
    for name, path in paths.items():
        fullmatch_jax.export(folder / "run", path, quantize=name == "int8")
    return paths


def score(paths, test):
    (exact, usual), (rounded, shifted) = (open_export(x)(test) for x in paths.values())
    before, after = (photos.accuracy(photos.truth(test), x) for x in (exact, rounded))
    return {
        "float32": before,
        "int8": after,
        "change": after - before,
        "same class": 100 * np.mean(exact == rounded),
        "unknown": 100 * np.mean(usual > 1),
        "in int8": 100 * np.mean(shifted > 1),
    }


def time_all(paths, test, run):
    """Yields median images a second. The contestants take turns."""
    contestants = {"Predictor": fullmatch_jax.Predictor(run)}
    contestants |= {name: open_export(path) for name, path in paths.items()}
    for count in (1, TIMED_IMAGES):
        speeds = {name: [] for name in contestants}
        for _ in range(1 + TURNS * (10 if count == 1 else 1)):
            for name, predict in contestants.items():
                start = time.perf_counter()
                predict(test[:count])
                speeds[name].append(count / (time.perf_counter() - start))
        yield {"Images": count} | {name: np.median(x[1:]) for name, x in speeds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--sets", nargs="+", help="some of those in the folder")
    parser.add_argument("--backbone")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--tune", action="store_true", help="read no test image")
    parser.set_defaults(case="plain", labels=4)
    options, rows = parser.parse_args(), []
    fullmatch_jax.tune_process()
    root = options.root.absolute()
    for name in options.sets or sorted(x.name for x in root.iterdir()):
        drawn = photos.draw(root / name, 100 * options.tune, options)
        with tempfile.TemporaryDirectory() as folder:
            paths = export_both(drawn, Path(folder), options.backbone)
            if options.speed:
                print({k: f"{x.stat().st_size / 1e6:.0f} MB" for k, x in paths.items()})
                rows += time_all(paths, drawn.test, Path(folder, "run"))
                break
            rows.append({"Set": name} | score(paths, drawn.test))
        print(rows[-1], file=sys.stderr)
    print(tabulate.tabulate(rows, "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
