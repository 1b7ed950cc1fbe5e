"""Whether EML and ANL help in a fast recipe: on CIFAR-100, or else on CIFAR-10.

fullmatch sweep terms --config.num_steps=2000
fullmatch sweep terms --config=cifar10_fast --config.num_steps=1200

The outcome is top-1 at the last step, less FixMatch's with the same seed.
"""

from fullmatch_jax.sweeping import Cell, Sweep

ROWS = {
    "FixMatch": {"method": "fixmatch"},
    "With EML": {"method": "fixmatch", "eml": True},
    "With ANL": {"method": "fixmatch", "anl": True},
    "FullMatch": {"method": "fullmatch"},
    "FullMatch, k from 90%": {"method": "fullmatch", "anl_coverage": 0.9},
}


def get_sweep() -> Sweep:
    return Sweep([Cell(name, "", "cifar100_fast", x) for name, x in ROWS.items()])
