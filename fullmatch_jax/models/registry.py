"""Every family of backbones. To add one, write its file and list it here."""

from collections.abc import Mapping
from typing import Any

from fullmatch_jax.errors import InputError
from fullmatch_jax.models import resnet, shallow, siglip, vit, wide_resnet
from fullmatch_jax.models.family import Architecture, PretrainedArchitecture

FAMILIES = (
    wide_resnet.FAMILY,
    resnet.FAMILY,
    shallow.FAMILY,
    vit.FAMILY,
    siglip.FAMILY,
)
NAMES = ", ".join(family.names for family in FAMILIES if family.names)
HUB_NAMES = ", or ".join(family.hub_names for family in FAMILIES if family.hub_names)


def find_architecture(name: str) -> Architecture:
    """Looks up a backbone to train from scratch."""
    for family in FAMILIES:
        if architecture := family.from_name(name):
            return architecture
    raise InputError(f"Unknown model {name!r}. Use one of: pretrained:NAME, {NAMES}.")


def find_pretrained(settings: Mapping[str, Any]) -> PretrainedArchitecture:
    """Looks up a pretrained backbone by its JSON files, or raises a ValueError."""
    for family in FAMILIES:
        if architecture := family.from_hub(settings):
            return architecture
    kind = settings.get("architecture") or settings.get("model_type")
    raise ValueError(f"its kind is {kind}")
