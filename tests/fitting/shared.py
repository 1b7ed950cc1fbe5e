"""The settings and the reader that the tests of `fit` share."""

import csv

from tests import helpers

NAMES = ("<b>x", "=1+1", "été")


SMALL = {"backbone": str(helpers.BACKBONES / "dinov2"), "image_size": 8}


QUICK = SMALL | {"num_steps": 60, "cached_views": 2, "folds": 2}


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
