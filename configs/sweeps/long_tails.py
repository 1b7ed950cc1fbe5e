"""Long-tailed labels on Fashion-MNIST, with a pool of the same or the reversed tail.

fullmatch sweep long_tails
"""

from fullmatch_jax.sweeping import Cell, Sweep

SHARED = {"num_labels": 500, "imbalance": 20, "num_steps": 2200}
ROWS = {
    "FixMatch": {"method": "fixmatch"},
    "With logit adjustment": {"method": "fixmatch", "logit_adjustment": True},
    "With ABC": {"method": "fixmatch", "abc": True},
    "SimPro": {"method": "simpro"},
}
POOLS = {"Same tail": 20, "Reversed": 1 / 20}


def get_sweep() -> Sweep:
    cells = []
    for row, method in ROWS.items():
        for column, imbalance in POOLS.items():
            settings = SHARED | method | {"unlabeled_imbalance": imbalance}
            cells.append(
                Cell(row, column, "fashion", settings, score="balanced_accuracy")
            )
    return Sweep(cells)
