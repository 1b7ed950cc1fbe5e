"""The paper's Table 3: each of FullMatch's terms alone, on CIFAR-100 with 400 labels.

fullmatch sweep table3 --config=digits
"""

from fullmatch_jax.sweeping import Cell, Sweep

ROWS = {
    "FixMatch": ({}, 57.68),
    "With EML as CE": ({"eml": True, "eml_form": "ce"}, 58.35),
    "With EML as BCE": ({"eml": True}, 58.47),
    "With ANL on accepted images": ({"anl": True, "anl_images": "accepted"}, 57.83),
    "With ANL on rejected images": ({"anl": True, "anl_images": "rejected"}, 58.59),
    "With ANL on all images": ({"anl": True}, 58.67),
    "FullMatch": ({"method": "fullmatch"}, 59.32),
}


def get_sweep() -> Sweep:
    base = {"method": "fixmatch", "num_labels": 400}
    return Sweep(
        [
            Cell(name, "", "cifar100", base | changes, figure)
            for name, (changes, figure) in ROWS.items()
        ]
    )
