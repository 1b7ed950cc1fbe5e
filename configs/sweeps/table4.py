"""The paper's Table 4: the two loss weights, on CIFAR-100 with 10,000 labels.

fullmatch sweep table4 --config=digits
"""

from fullmatch_jax.sweeping import Cell, Sweep

WEIGHTS = (0.5, 1, 2)
PAPER = ((78.43, 78.36, 78.50), (78.38, 78.46, 78.48), (78.49, 78.31, 78.47))


def get_sweep() -> Sweep:
    cells = []
    for anl, figures in zip(WEIGHTS, PAPER, strict=True):
        for eml, figure in zip(WEIGHTS, figures, strict=True):
            settings = {"num_labels": 10000, "anl_weight": anl, "eml_weight": eml}
            names = f"anl_weight={anl}", f"eml_weight={eml}"
            cells.append(Cell(*names, "cifar100", settings, figure))
    return Sweep(cells)
