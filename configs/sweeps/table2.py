"""The paper's Table 2: ImageNet with 100 labels per class.

fullmatch sweep table2 --dry_run
"""

from fullmatch_jax.sweeping import Cell, Sweep

PAPER = {
    "FixMatch": (56.34, 78.20),
    "FullMatch": (57.44, 79.26),
    "FlexMatch": (58.15, 80.52),
    "FullFlex": (59.58, 81.38),
}


def get_sweep() -> Sweep:
    cells = [
        Cell(name, f"Top-{k}", "imagenet", {"method": name.lower()}, figure, f"top{k}")
        for name, figures in PAPER.items()
        for k, figure in zip((1, 5), figures, strict=True)
    ]
    return Sweep(cells, seeds=(0,))
