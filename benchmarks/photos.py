"""Scores `fit` on sets of photos, beside the labels alone and scikit-learn.

python -m benchmarks.photos FOLDER [--backbone siglip] [--config.KEY=VALUE ...]

FOLDER has a folder for each set, with pool/CLASS/ and test/CLASS/. With --tune, no test
image is read: other draws are scored on a fifth of the pool, which they do not see.
Accuracies are balanced, and all rates are percentages.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.special
import scipy.stats
import tabulate
from sklearn import linear_model, metrics, preprocessing, semi_supervised

import fullmatch_jax
from fullmatch_jax import files
from fullmatch_jax.commands import flags
from fullmatch_jax.data import photos
from fullmatch_jax.data.photos import collection
from fullmatch_jax.evaluation import balanced
from fullmatch_jax.inference import scoring, stored
from fullmatch_jax.reporting.review import find_doubtful
from fullmatch_jax.runs import layout

SKEW, FLIPPED, STRANGERS = 20, 0.1, 100
# For sets whose folders' names are no words.
WORDS = {
    "aGrass": "grass",
    "bField": "field",
    "cIndustry": "industrial area",
    "dRiverLake": "river or lake",
    "eForest": "forest",
    "fResident": "residential area",
    "gParking": "parking lot",
}
CASES = {
    "plain": "the pool as it is",
    "skewed": f"one class is {SKEW} times each other in the pool",
    "polluted": "half of the pool is from the other sets",
    "flipped": f"{FLIPPED:.0%} of the labels are wrong",
    "withheld": "one class is neither labeled nor in the pool",
    "named": "fit also gets the class names",
}


class Draw(NamedTuple):
    """Lists of files, each in the folder of its true class."""

    labeled: list
    labels: list
    unlabeled: list
    test: list
    strangers: list  # Images that should be unknown.


def truth(paths):
    return np.array([Path(x).parent.name for x in paths])


def pick(paths, count, generator):
    return [paths[i] for i in generator.permutation(len(paths))[:count]]


def draw(root, seed, options):
    generator = np.random.default_rng(seed)
    folders = sorted(root.glob("pool/*"))
    pools = [pick(sorted(x.iterdir()), None, generator) for x in folders]
    if options.tune:
        test = [x for paths in pools for x in paths[len(paths) * 4 // 5 :]]
        pools = [paths[: len(paths) * 4 // 5] for paths in pools]
    else:
        test = sorted(root.glob("test/*/*"))
    others = [
        sorted(x.glob("pool/*/*")) for x in sorted(root.parent.iterdir()) if x != root
    ]
    strangers = [x for paths in others for x in pick(paths, STRANGERS, generator)]
    special = seed % len(pools)
    if options.case == "withheld":
        del pools[special]
        strangers = [x for x in test if x.parent.name == folders[special].name]
        test = [x for x in test if x not in strangers]
    labeled = [x for paths in pools for x in paths[: options.labels]]
    rests = [paths[options.labels :] for paths in pools]
    if options.case == "skewed":
        few = round(len(rests[special]) / SKEW)
        rests = [x if i == special else x[:few] for i, x in enumerate(rests)]
    unlabeled, labels = [x for paths in rests for x in paths], truth(labeled).tolist()
    if options.case == "polluted":
        unlabeled += pick(
            [x for paths in others for x in paths], len(unlabeled), generator
        )
    if options.case == "flipped":
        for i in pick(range(len(labels)), round(FLIPPED * len(labels)), generator):
            labels[i] = generator.choice(
                [x.name for x in folders if x.name != labels[i]]
            )
    return Draw(labeled, labels, unlabeled, test, strangers)


def predict(folder, paths):
    """Returns what `predict` would, but from the cache where there are features."""
    run = stored.open_run(folder)
    listed = list(photos.list_images(paths, "test"))
    images, _ = collection.decode(listed, run.network.config.image_size)
    logits = scoring.create_logits_function(run.network)(
        run.variables, images, range(len(paths))
    )
    return scipy.special.softmax(logits / (run.temperature or 1), axis=1)


def score_fit(drawn, folder, settings):
    """Fits without the test images, and then holds its claims against them."""
    result = fullmatch_jax.fit(
        (drawn.labeled, drawn.labels),
        drawn.unlabeled or None,
        workdir=folder,
        **settings,
    )
    run = stored.open_run(folder)
    labels = np.array([run.record.class_names.index(x) for x in truth(drawn.test)])
    kept, plain = (predict(x, drawn.test) for x in (folder, folder / "labels_only"))
    ours, alone = (accuracy(labels, x.argmax(axis=1)) for x in (kept, plain))
    error = balanced.calibration_error(kept, labels, balanced.class_weights(labels))
    scores = {"fit": ours, "labels only": alone, "calibration error": 100 * error}
    if result["scored_on"]:
        low, high = result["balanced_interval"]
        count = len(drawn.labeled)
        right = round(count * result["balanced_accuracy"] / 100)
        exact = scipy.stats.binomtest(right, count).proportion_ci()
        scores |= {
            "claimed": result["balanced_accuracy"],
            "interval holds": 100 * (low <= ours <= high),
            "its width": high - low,
            "binomial width": 100 * (exact.high - exact.low),
        }
    return run, scores


def score_features(run, drawn, with_peers):
    """Scores `unknown`, and scikit-learn on the run's own features."""
    config = run.network.config

    def embed(paths):
        backbone = config.model.removeprefix("pretrained:")
        return fullmatch_jax.embed(
            paths, backbone, image_size=config.image_size
        ).features

    test, scores = embed(drawn.test), {}
    if run.novelty:
        scores["false alarms"] = 100 * np.mean(run.novelty.score(test) > 1)
        scores["caught"] = 100 * np.mean(run.novelty.score(embed(drawn.strangers)) > 1)
    if not with_peers:
        return scores
    paths, count = drawn.labeled + drawn.unlabeled, len(drawn.labeled)
    train, (names, labels) = embed(paths), np.unique(truth(paths), return_inverse=True)
    # Both peers do better on standardized features than on the raw ones.
    scaler = preprocessing.StandardScaler().fit(train)
    train, test = (preprocessing.normalize(scaler.transform(x)) for x in (train, test))
    regression = linear_model.LogisticRegression(
        C=100, class_weight="balanced", max_iter=300
    )
    spreading = semi_supervised.LabelSpreading(
        "knn", n_neighbors=10, alpha=0.9, max_iter=200
    )
    hidden = np.where(np.arange(len(labels)) < count, labels, -1)
    ridge = linear_model.RidgeClassifier(0.3, class_weight="balanced")
    peers = {
        "logistic": regression.fit(train[:count], labels[:count]),
        "LabelSpreading": spreading.fit(train, hidden),
        "all labels": ridge.fit(train, labels),
    }
    wanted = truth(drawn.test)
    return scores | {
        k: accuracy(wanted, names[x.predict(test)]) for k, x in peers.items()
    }


def score_doubts(run):
    """Counts the labels that the report doubts, and those of them that are wrong."""
    logits = files.read_array(layout.kept_model(run.folder) / layout.CROSS_VALIDATION)
    train = run.load_dataset().train
    rows = np.flatnonzero(train.labels >= 0)[held := ~np.isnan(logits[:, 0])]
    given = np.array(run.record.class_names)[train.labels[rows]]
    is_wrong = given != truth(map(train.images.name, rows))
    probabilities = scipy.special.softmax(logits[held] / run.temperature, axis=1)
    doubted = find_doubtful(probabilities, train.labels[rows])
    return {
        "wrong": is_wrong.sum(),
        "doubted": len(doubted),
        "rightly": is_wrong[doubted].sum(),
    }


def accuracy(labels, predicted):
    return 100 * metrics.recall_score(
        labels, predicted, labels=np.unique(labels), average="macro"
    )


def score_set(root, options, overrides):
    """Returns each figure's mean over the draws."""
    settings = {
        "backbone": options.backbone,
        "mode": options.mode,
        "folds": options.folds,
    }
    if options.case == "named":
        settings["classes"] = {
            x.name: WORDS.get(x.name, "") for x in root.glob("pool/*")
        }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(100 * options.tune, 100 * options.tune + options.draws):
            drawn = draw(root, seed, options)
            with contextlib.redirect_stdout(io.StringIO()):
                run, scores = score_fit(drawn, Path(folder), settings | overrides)
            if options.case == "flipped":
                scores |= score_doubts(run)
            elif run.step == 0:
                scores |= score_features(run, drawn, options.case == "plain")
            print(
                root.name,
                seed,
                *(f"{k}={x:.1f}" for k, x in scores.items()),
                file=sys.stderr,
            )
            rows.append(scores)
    return means(rows)


def means(rows):
    return {name: np.mean([x[name] for x in rows if name in x]) for name in rows[0]}


def main():
    arguments, overrides = flags.parse_overrides(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("root", type=Path)
    add("--sets", nargs="+", help="some of those in the folder")
    add("--case", choices=CASES, default="plain", help=str(CASES).replace("%", "%%"))
    add("--labels", type=int, default=4, help="for each class")
    add("--draws", type=int, default=5)
    add("--tune", action="store_true")
    add("--backbone")
    add("--mode", default="head")
    add("--folds", type=int)
    options = parser.parse_args(arguments)
    fullmatch_jax.tune_process()
    root = options.root.absolute()
    names = options.sets or sorted(x.name for x in root.iterdir())
    table = {name: score_set(root / name, options, overrides) for name in names}
    table["Mean"] = means(list(table.values()))
    rows = [{"Set": name} | row for name, row in table.items()]
    print(tabulate.tabulate(rows, "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
