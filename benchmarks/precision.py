"""Scores `fit` and `predict` on sets of photos, in float32 and in bfloat16.

python -m benchmarks.precision FOLDER...

Each FOLDER has pool/CLASS/ and test/CLASS/. A head learns from 4 labels per class and
no other image, which leaves many test images near a boundary between classes.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np

import fullmatch_jax

LABELS = 4


def score(root, backbone, count):
    """Returns whether each test image is right, as `[precisions, images]`."""
    generator, labeled = np.random.default_rng(0), []
    for folder in sorted(root.glob("pool/*")):
        labeled += list(generator.permutation(sorted(folder.iterdir()))[:LABELS])
    test = list(generator.permutation(sorted(root.glob("test/*/*")))[:count])
    hits = []
    for precision in ("float32", "bfloat16"):
        with tempfile.TemporaryDirectory() as run:
            fullmatch_jax.fit(
                (labeled, [path.parent.name for path in labeled]),
                workdir=run,
                backbone=backbone,
                folds=0,
                precision=precision,
                cached_views=1,
            )
            found = fullmatch_jax.predict(run, test)
        hits.append(np.equal(found.labels, [Path(x).parent.name for x in found.paths]))
    return np.array(hits, float)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", metavar="FOLDER", type=Path, nargs="+")
    parser.add_argument("--backbone", default="dinov2-small")
    parser.add_argument("--count", type=int, default=500, help="test images of a set")
    options = parser.parse_args()
    fullmatch_jax.tune_process()

    def show(name, hits):
        exact, rounded = 100 * hits
        error = np.std(rounded - exact, ddof=1) / len(exact) ** 0.5
        print(
            f"{name}: {exact.mean():.2f} in float32, {rounded.mean():.2f} in bfloat16; "
            f"the gap's standard error is {error:.2f}, of {len(exact)} images",
            flush=True,
        )

    scored = []
    for root in options.roots:
        with contextlib.redirect_stdout(sys.stderr):
            scored.append(score(root, options.backbone, options.count))
        show(root.name, scored[-1])
    show("All", np.concatenate(scored, axis=1))


if __name__ == "__main__":
    main()
