"""The methods on one split and one recipe, by default the digits'.

fullmatch sweep methods
"""

from fullmatch_jax.sweeping import Cell, Sweep

NAMES = "FixMatch FullMatch FlexMatch FullFlex UDA Dash ReMixMatch CoMatch SimMatch"
NAMES += " FreeMatch SoftMatch AdaMatch UPS NP-Match SemCo AlphaMatch CR ShrinkMatch"
NAMES += " RegMixMatch SimPro"


def get_sweep() -> Sweep:
    rows = {"Labels only": {"method": "supervised"}}
    rows |= {name: {"method": name.lower().replace("-", "")} for name in NAMES.split()}
    rows["ReMixMatch"]["unlabeled_ratio"] = 1  # As in its paper.
    cells = [Cell(name, "", "digits", settings) for name, settings in rows.items()]
    return Sweep(cells, seeds=range(5), baseline="FixMatch")
