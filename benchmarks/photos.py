"""Scores `fullmatch fit` with 4 labels per class, on even, skewed and polluted pools.

python -m benchmarks.photos FOLDER --unrelated OTHER_FOLDER

FOLDER has train/CLASS/ and test/CLASS/. With --tune, no test image is read: other
draws are scored on 50 training images of each class, which they do not train on.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn import linear_model, semi_supervised

from benchmarks.commands import caches_in
from fullmatch_jax.data.photos import spreadsheet
from fullmatch_jax.data.photos.listing import Lister
from fullmatch_jax.inference import stored
from fullmatch_jax.runtime import devices

LABELS, HELD_OUT, SKEW = 4, 50, 20
POOLS = ("even", "graded", "dominant", "unrelated")


def draw(images, pool, seed, unrelated, tune):
    """Returns rows of path and label to train on, and with `tune` to score on."""
    generator, classes, scored = np.random.RandomState(seed), {}, []
    for name in sorted({x.class_name for x in images}):
        paths = generator.permutation([x.path for x in images if x.class_name == name])
        scored += [(path, name) for path in paths[: HELD_OUT * tune]]
        classes[name] = list(paths[HELD_OUT * tune :])
    rows = [(path, name) for name, paths in classes.items() for path in paths[:LABELS]]
    rests = [classes[name][LABELS:] for name in generator.permutation(list(classes))]
    # The classes' sizes fall evenly from 20 to 1, or one is 20 times each of the rest.
    steps = np.linspace(0, 1, len(rests))
    if pool in ("graded", "dominant"):
        sizes = min(map(len, rests)) / SKEW ** (
            steps if pool == "graded" else steps > 0
        )
        rests = [paths[: round(n)] for paths, n in zip(rests, sizes, strict=True)]
    unlabeled = [path for paths in rests for path in paths]
    if pool == "unrelated":
        unlabeled += unrelated[: len(unlabeled)]
    return rows + [(path, "") for path in unlabeled], scored


def scikit_learn(workdir):
    """Scores its two methods on the run's own features."""
    run = stored.open_run(workdir)
    dataset, encoder = run.load_dataset(), run.network.encoder(devices.create_mesh())
    train, test = encoder.encode_splits(
        {0: dataset.train, 1: dataset.held_out["test"]}
    ).values()
    models = {
        "LabelSpreading": semi_supervised.LabelSpreading(
            "knn", n_neighbors=10, alpha=0.9, max_iter=200
        ),
        "SelfTraining": semi_supervised.SelfTrainingClassifier(
            linear_model.LogisticRegression(max_iter=1000)
        ),
    }
    # The length at which the head reads them.
    return {
        name: 100
        * x.fit(10 * train.images, train.labels).score(10 * test.images, test.labels)
        for name, x in models.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--unrelated", type=Path, help="images of other things")
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=POOLS)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--cold", action="store_true", help="start each with no cache")
    options, overrides = parser.parse_known_args()
    images = Lister().classes(options.root.absolute() / "train")
    others = Lister().classes(options.unrelated.absolute()) if options.unrelated else []
    unrelated = list(np.random.RandomState(0).permutation([x.path for x in others]))

    for pool in options.pools:
        results = []
        for seed in range(100 * options.tune, 100 * options.tune + options.draws):
            with tempfile.TemporaryDirectory() as scratch:
                tables = [Path(scratch, name) for name in ("train.csv", "scored.csv")]
                drawn = draw(images, pool, seed, unrelated, options.tune)
                for path, rows in zip(tables, drawn, strict=True):
                    path.write_text(spreadsheet.format_rows([("path", "label"), *rows]))
                results.append(run(options, overrides, Path(scratch), tables, seed))
            print(pool, seed, results[-1], file=sys.stderr)
        for name in results[0]:
            values = np.array([x[name] for x in results], float)
            print(
                f"{pool} {name}: {values.mean():.3f}, of {values.round(3)}", flush=True
            )


def run(options, overrides, scratch, tables, seed):
    test = tables[1] if options.tune else options.root / "test"
    command = [
        Path(sys.executable).with_name("fullmatch"),
        "fit",
        tables[0],
        *overrides,
    ]
    command += [f"--test={test}", f"--workdir={scratch / 'run'}", f"--seed={seed}"]
    cold = caches_in(scratch) if options.cold else {}
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | cold, check=True, capture_output=True)
    seconds = time.perf_counter() - start
    result = json.loads((scratch / "run" / "result.json").read_text())
    names = (
        "top1",
        "semi_supervised_top1",
        "labels_only_top1",
        "test_ece",
        "temperature",
    )
    return (
        {name: result[name] for name in names}
        | scikit_learn(scratch / "run")
        | {"seconds": seconds}
    )


if __name__ == "__main__":
    main()
