"""The paper's Table 1.

fullmatch sweep table1 --dry_run
"""

from fullmatch_jax.sweeping import Cell, Sweep

COLUMNS = [
    (config, num_labels)
    for config, budgets in {
        "cifar10": (40, 250, 4000),
        "cifar100": (400, 2500, 10000),
        "svhn": (40, 1000),
        "stl10": (1000,),
    }.items()
    for num_labels in budgets
]
PAPER = {
    "UDA": (89.38, 94.84, 95.71, 53.61, 72.27, 77.51, 94.88, 98.11, 93.36),
    "ReMixMatch": (90.12, 93.70, 95.16, 57.25, 73.97, 79.98, 75.96, 94.84, 93.26),
    "SemCo": (92.13, 94.88, 96.20, 55.89, 68.07, 75.55, None, None, 92.51),
    "Dash": (86.78, 95.44, 95.92, 55.24, 72.82, 78.03, 96.97, 97.97, 92.74),
    "UPS": (94.74, 94.89, 95.75, 58.93, 72.86, 78.03, None, None, 93.98),
    "AlphaMatch": (91.35, 95.03, None, 61.26, 74.98, None, 97.03, None, 90.36),
    "CoMatch": (93.12, 95.10, 95.94, 59.98, 72.99, 78.17, None, None, 91.34),
    "SimMatch": (94.40, 95.16, 96.04, 62.19, 74.93, 79.42, None, None, None),
    "CR": (94.31, 94.96, 95.84, 50.77, 72.42, 78.97, 96.33, 97.61, 93.04),
    "NP-Match": (95.09, 95.04, 95.89, 61.08, 73.97, 78.78, None, None, 94.41),
    "FixMatch": (92.53, 95.14, 95.79, 57.45, 71.97, 77.80, 96.19, 98.04, 93.75),
    "FullMatch": (94.11, 95.36, 96.25, 59.42, 73.06, 78.56, 97.65, 98.01, 94.26),
    "FlexMatch": (95.03, 95.02, 95.81, 60.06, 73.51, 78.10, 96.08, 97.37, 94.23),
    "FullFlex": (95.56, 95.61, 96.28, 62.60, 74.60, 79.26, 97.48, 97.58, 94.50),
}
# Where a method's own recipe differs from FixMatch's: everywhere, or on one dataset.
CHANGES = {
    "ReMixMatch": {"unlabeled_ratio": 1},
    "SemCo": {"unlabeled_ratio": 3},
    ("CoMatch", "stl10"): {"penalty_weight": 5},
    ("CR", "cifar100"): {"penalty_weight": 10, "cr_width": 256},
    ("CR", "stl10"): {"penalty_weight": 10},
    ("NP-Match", "cifar100"): {"npmatch_width": 128},
    ("NP-Match", "stl10"): {"npmatch_width": 64},
}


def get_sweep() -> Sweep:
    cells = []
    for name, figures in PAPER.items():
        for (config, num_labels), figure in zip(COLUMNS, figures, strict=True):
            method = name.lower().replace("-", "")
            settings = {"method": method, "num_labels": num_labels}
            settings |= CHANGES.get(name, {}) | CHANGES.get((name, config), {})
            if figure:
                cells.append(
                    Cell(name, f"{config} {num_labels}", config, settings, figure)
                )
    return Sweep(cells, baseline="FixMatch")
