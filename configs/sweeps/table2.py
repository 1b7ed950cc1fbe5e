"""The paper's Table 2: ImageNet with 100 labels per class.

fullmatch sweep table2 --dry_run
"""

from fullmatch_jax.sweeping import Cell, Sweep

PAPER = {
    "UPS": (57.31, 79.77),
    "NP-Match": (58.22, 80.67),
    "FixMatch": (56.34, 78.20),
    "FullMatch": (57.44, 79.26),
    "FlexMatch": (58.15, 80.52),
    "FullFlex": (59.58, 81.38),
}
NP_MATCH = {"method": "npmatch", "npmatch_width": 256, "npmatch_entropy": 1.2}


def get_sweep() -> Sweep:
    settings = {name: {"method": name.lower()} for name in PAPER} | {
        "NP-Match": NP_MATCH
    }
    cells = [
        Cell(name, f"Top-{k}", "imagenet", settings[name], figure, f"top{k}")
        for name, figures in PAPER.items()
        for k, figure in zip((1, 5), figures, strict=True)
    ]
    return Sweep(cells, seeds=(0,), baseline="FixMatch")
