"""Scores suggested labels against random ones, by `suggest`, `fit` and `evaluate`.

python -m benchmarks.suggesting FOLDER [--sets NAME...] [--figure FILE.png]

FOLDER is as `benchmarks.photos` takes it. Each draw is a random four fifths of a pool,
since `suggest` itself has no randomness. With --tune, the other fifth is the test.
"""

import argparse
import collections
import contextlib
import csv
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import tabulate
from matplotlib.figure import Figure

from fullmatch_jax import cli

FEW_CLASSES = (
    "coffee_leaf",
    "flowers",
    "magnetic_tile",
    "neu_steel",
    "rsscn7",
    "trashnet",
)
# In multiples of the number of classes.
BUDGETS, ROUNDS, HEADLINE = (2, 4, 6, 8), (2, 3, 4, 6, 8), 4
RANDOM_DRAWS = 2  # From each pool.
ARMS = ("at random", "in one round", "in several rounds")


def command(*arguments):
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            cli.main(list(map(str, arguments)))
        except SystemExit:
            raise RuntimeError(errors.getvalue()) from None
    return output.getvalue()


def write_labels(table, paths):
    """Plays the user, who knows that an image's class is the name of its folder."""
    with table.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("path", "label"), *((x, x.parent.name) for x in paths)]
        )
    return table


def read_paths(table):
    with table.open(newline="") as file:
        return [table.parent / row["path"] for row in csv.DictReader(file)]


def score_draw(root, seed, tune, folder):
    """Yields each arm, budget, balanced accuracy, and the one that `fit` claimed."""
    generator, num_classes = np.random.default_rng(seed), len(list(root.glob("pool/*")))
    paths = generator.permutation(sorted(root.glob("pool/*/*")))
    pool, rest = np.split(paths, [len(paths) * 4 // 5])
    test = write_labels(folder / "test.csv", rest) if tune else root / "test"
    (photos := folder / "photos").mkdir()
    for i, path in enumerate(pool):
        (photos / f"{i}{path.suffix}").symlink_to(path)

    def score(labeled):
        if len({x.parent.name for x in labeled}) < 2:
            return 100 / num_classes, np.nan
        table, run = write_labels(folder / "fitted.csv", labeled), folder / "run"
        command("fit", table, "--unlabeled", photos, "--workdir", run)
        claimed = json.loads((run / "result.json").read_text())["balanced_accuracy"]
        scores = json.loads(command("evaluate", run, "--test", test))
        return scores["balanced_accuracy"], np.nan if claimed is None else claimed

    def suggest(table, multiple):
        count = multiple * num_classes
        command("suggest", photos, "--count", count, "--output", table, "--append")
        write_labels(table, labeled := read_paths(table))
        return labeled

    orders = [(ARMS[0], generator.permutation(pool)) for _ in range(RANDOM_DRAWS)]
    # A smaller count gives the start of a larger one's list.
    orders.append((ARMS[1], suggest(folder / "once.csv", max(BUDGETS))))
    rounds = [suggest(folder / "rounds.csv", x) for x in np.diff((0, *ROUNDS))]
    for arm, order in (*orders, (ARMS[2], rounds[-1])):
        for budget in BUDGETS:
            yield arm, budget, *score(order[: budget * num_classes])


def plot(scores, names, path):
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    grid = figure.add_gridspec(2, 2 + (len(names) + 1) // 2)
    panels = {"Mean": (figure.add_subplot(grid[:, :2]), names)}
    for i, name in enumerate(names):
        panels[name] = figure.add_subplot(grid[i % 2, 2 + i // 2]), [name]
    for title, (axes, some) in panels.items():
        for arm, color in zip(ARMS, ("#555555", "#56b4e9", "#0072b2"), strict=True):
            means = [
                np.mean([scores[x, arm, n] for x in some], (0, 1))[0] for n in BUDGETS
            ]
            axes.plot(
                BUDGETS, means, "o-", color=color, markersize=4, label=f"Picked {arm}"
            )
        axes.set(title=title, xticks=BUDGETS)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    mean = panels["Mean"][0]
    mean.set(xlabel="Labels, per class of the set", ylabel="Balanced accuracy (%)")
    mean.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--sets", nargs="+", default=FEW_CLASSES)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--figure", type=Path)
    options, scores = parser.parse_args(), collections.defaultdict(list)
    for name in options.sets:
        for seed in range(100 * options.tune, 100 * options.tune + options.draws):
            with tempfile.TemporaryDirectory() as folder:
                root = (options.root / name).resolve()
                for arm, budget, *found in score_draw(
                    root, seed, options.tune, Path(folder)
                ):
                    print(name, seed, arm, budget, *found, sep=",", file=sys.stderr)
                    scores[name, arm, budget].append(found)

    def row(title, names, budget=HEADLINE, column=0):
        means = (
            [np.nanmean(scores[x, arm, budget], 0)[column] for x in names]
            for arm in ARMS
        )
        return [title, *map(np.mean, means)]

    rows = [row(name, [name]) for name in options.sets]
    rows += [row(f"Mean at {n} per class", options.sets, n) for n in BUDGETS]
    rows.append(row(f"Cross-validation's claim at {HEADLINE}", options.sets, column=1))
    print(tabulate.tabulate(rows, ["Set", *ARMS], "github", floatfmt=".1f"))
    if options.figure:
        plot(scores, options.sets, options.figure)


if __name__ == "__main__":
    main()
