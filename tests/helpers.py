"""Small data, and ways to run the trainer and read what it wrote."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp
from PIL import Image

from fullmatch_jax.errors import InputError
from fullmatch_jax.models import pretrained

SIGLIP = "google/siglip-base-patch16-224"
BACKBONES = Path(__file__).parent / "testdata" / "backbones"
TINY = {
    "method": "fullflex",
    "model": "wrn-10-0.25",
    "image_size": 8,
    "crop_padding": 1,
    "num_labels": 12,
    "batch_size": 4,
    "unlabeled_ratio": 2,
    "threshold": 0.5,
    "num_steps": 60,
    "log_every": 5,
    "eval_every": 20,
    "checkpoint_every": 10,
}


def find_backbone(name):
    """Opens a tiny backbone or the hub's. Without the hub, it skips the test."""
    try:
        return pretrained.find(name if "/" in name else str(BACKBONES / name))
    except InputError as error:
        if "hub did not supply" not in str(error):
            raise
        pytest.skip(str(error))


def stripes(count, seed=0):
    """Noisy 8x8 color images in three classes: plain, or striped either way."""
    labels = np.arange(count) % 3
    rows = np.tile(np.arange(8)[:, None] // 2 % 2, 8)
    patterns = np.stack([np.full((8, 8), 0.5), rows, rows.T])[labels, ..., None]
    noise = np.random.default_rng(seed).integers(0, 80, (count, 8, 8, 3))
    return (170 * patterns + noise).astype(np.uint8), labels


def stripe_arrays():
    keys = ("train_images", "train_labels", "test_images", "test_labels")
    return dict(zip(keys, (*stripes(60), *stripes(23, seed=1)), strict=True))


def write_npz(path, **changes):
    arrays = stripe_arrays() | changes
    np.savez(path, **{key: x for key, x in arrays.items() if x is not None})
    return path


def write_folder(root):
    arrays = stripe_arrays()
    for split in ("train", "test"):
        for i, label in enumerate(arrays[f"{split}_labels"]):
            path = root / split / str(label) / f"{i:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(arrays[f"{split}_images"][i]).save(path)
    return root


def start(settings, workdir, *arguments, devices=1, environment=(), program=None):
    """Starts the trainer as a process of its own."""
    config = workdir.with_name(f"config{time.time_ns()}.py")
    config.write_text(f"def get_config():\n    return {settings!r}\n")
    program = ["-c", program] if program else ["-m", "fullmatch_jax.main"]
    return subprocess.Popen(
        [
            sys.executable,
            *program,
            f"--config={config}",
            f"--workdir={workdir}",
            *arguments,
        ],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | dict(environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    """Waits for a process, checks its status and returns what it printed."""
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def saved_steps(workdir):
    names = [path.name for path in workdir.glob("checkpoints/*")]
    return sorted(int(name) for name in names if name.isdigit())


def saved_state(workdir, step=None):
    """Reads a checkpoint with Orbax alone, as a map from paths to NumPy arrays."""
    path = workdir / "checkpoints" / str(step or saved_steps(workdir)[-1])
    target = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), ocp.metadata(path).metadata
    )
    leaves = jax.tree.leaves_with_path(ocp.load(path, target))
    return {
        jax.tree_util.keystr(key, simple=True, separator="/"): x for key, x in leaves
    }


def logged(workdir):
    """Returns the lines of metrics.jsonl, without their timings."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in x.items() if k != "steps_per_second"} for x in lines]


def assert_same_state(actual, expected, tolerance=0):
    assert actual.keys() == expected.keys()
    for name in expected:
        # Momentum reaches the weights only times the learning rate.
        limit = tolerance / 0.03 if name.startswith("optimizer") else tolerance
        # Measured statistics sum the errors of many weights.
        slack = 10 if name.startswith("batch_stats") else 1
        np.testing.assert_allclose(
            actual[name],
            expected[name],
            rtol=slack * tolerance,
            atol=slack * limit,
            err_msg=name,
        )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_photos(root, names=("plain", "rows", "columns"), labels_per_class=4):
    """Writes tinted stripes as `train/CLASS/`, `train/unlabeled/` and `test/CLASS/`."""
    for split, count, seed in (("train", 60, 0), ("test", 21, 1)):
        images, labels = stripes(count, seed)
        images = images // 2 + np.uint8(100 * np.eye(3))[labels, None, None]
        for i, label in enumerate(labels):
            hidden = split == "train" and i >= 3 * labels_per_class
            path = root / split / ("unlabeled" if hidden else names[label]) / f"{i}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[i]).save(path)
    return root


def class_of(path):
    """Returns the class of one of `write_photos`, whose name starts with a number."""
    return int(Path(path).name.partition(".")[0]) % 3
