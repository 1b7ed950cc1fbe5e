"""Holds what the labeling page says of its model against the test images.

python -m benchmarks.estimates FOLDER [--size N]

FOLDER is as `benchmarks.photos` takes it. A user labels suggestions, three between
refits, in a random part of each pool. The page's estimate has 30 random labels.
"""

import argparse
import contextlib
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import tabulate

import fullmatch_jax
from benchmarks import photos, suggesting
from fullmatch_jax.data.photos import Photo
from fullmatch_jax.data.photos.label_file import Entry
from fullmatch_jax.fitting import embedding
from fullmatch_jax.fitting.pool import open_pool
from fullmatch_jax.labeling import advice

COUNTS, RANDOM_LABELS, DRAWS = (15, 30, 60, 120), 30, 5


def play(root, size, seed, network, folder):
    """Yields for each of `COUNTS` what the page says, and what the test does."""
    paths = photos.pick(
        sorted(root.glob("pool/*/*")), size, np.random.default_rng(seed)
    )
    pool = open_pool([Photo(str(x)) for x in paths], network)
    files = [Path(pool.images.name(row)) for row in range(len(pool.features))]
    entries = {
        row: Entry(files[row].parent.name, advice.VALIDATION)
        for row in advice.reserve(pool)[:RANDOM_LABELS]
    }
    for count in COUNTS:
        while len((model := advice.fit_model(pool, entries)).learned) < count:
            if not (rows := advice.suggest(pool, model, [])[:3]):
                return  # Only near-duplicates are left.
            entries |= {row: Entry(files[row].parent.name) for row in rows}
        if model.probabilities is None:
            continue
        table = suggesting.write_labels(
            folder / "labels.csv", [files[x] for x in model.learned]
        )
        others = [x for row, x in enumerate(files) if row not in entries]
        with contextlib.redirect_stdout(sys.stderr):
            fullmatch_jax.fit(table, others, workdir=folder / "run")
            classes = fullmatch_jax.evaluate(folder / "run", test=root / "test")[
                "classes"
            ]
        estimate = advice.estimate(pool, model, entries)
        tested = {x.label for x in entries.values() if x.split}
        truth = np.mean([classes[name]["recall"] for name in tested])
        trend = advice.measure_trend(pool, model)
        yield {
            "labels": count,
            "estimate": estimate["balanced_accuracy"],
            "test, on its classes": truth,
            "interval holds": 100
            * (estimate["interval"][0] <= truth <= estimate["interval"][1]),
            "test": np.mean([x["recall"] for x in classes.values()]),
            "says little": 100 * bool(trend and trend["is_settled"]),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--size", type=int, default=300)
    options, rows, gains = parser.parse_args(), [], {True: [], False: []}
    fullmatch_jax.tune_process()
    network = embedding.create_network(None, {})
    for name in suggesting.FEW_CLASSES:
        for seed in range(DRAWS):
            with tempfile.TemporaryDirectory() as folder:
                root = (options.root / name).resolve()
                rows += (
                    played := list(
                        play(root, options.size, seed, network, Path(folder))
                    )
                )
            for now, doubled in itertools.pairwise(played):
                gains[bool(now["says little"])].append(doubled["test"] - now["test"])
    means = [photos.means([x for x in rows if x["labels"] == n]) for n in COUNTS]
    print(tabulate.tabulate(means, "keys", "github", floatfmt=".1f"))
    for is_settled, x in gains.items():
        print(
            f"Settled: {is_settled}, {len(x)} times. Doubling gains {np.mean(x):.1f}."
        )


if __name__ == "__main__":
    main()
