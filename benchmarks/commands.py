"""Times `fit`, `predict`, `export` and `report` as commands, start-up included."""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import data

COUNTS = (10, 10_000)
BACKBONE = "--backbone=dinov2-small"


def caches_in(folder):
    """Returns the variables that move every cache but that of downloaded models."""
    hub = os.environ.get("HF_HOME", Path("~/.cache/huggingface").expanduser())
    return {"XDG_CACHE_HOME": str(folder), "HF_HOME": str(hub)}


def time_commands(scratch):
    """Yields each command's seconds with empty caches, and again with full ones."""
    for count in COUNTS:
        folder = scratch / f"commands-{count}"
        photos = data.distinct_photos(folder / "photos", count)
        caches = caches_in(folder / "cache")
        lines = {
            "fit": ["fit", photos, "--workdir=run", BACKBONE],
            "fit again, in a new folder": ["fit", photos, "--workdir=again", BACKBONE],
            "predict one photo": ["predict", "run", next(photos.glob("0/*"))],
            "predict one photo again": ["predict", "run", next(photos.glob("0/*"))],
            "predict all": ["predict", "run", photos, "--output=predictions.csv"],
            "export": ["export", "run", "--output=model.jax"],
            "report": ["report", "run"],
        }
        yield (
            f"seconds of each command, {count} photos",
            {name: seconds(line, folder, caches) for name, line in lines.items()},
        )


def seconds(arguments, folder, environment):
    start = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("fullmatch"), *arguments],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start
