"""The flags that the commands for a user's own photos share."""

import argparse
from typing import Any

from fullmatch_jax.config import as_config
from fullmatch_jax.errors import InputError
from fullmatch_jax.fitting import settings
from fullmatch_jax.models.registry import HUB_NAMES

FEATURE_SETTINGS = "--config.image_size and --config.precision are as in fit."


def check_feature_settings(overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns the overrides, having refused all but those that features depend on."""
    if others := overrides.keys() - {"image_size", "precision"}:
        raise InputError(f"This command takes no --config.{min(others)}.")
    as_config(overrides)
    return overrides


def add_unlabeled(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unlabeled",
        "--unlabelled",
        metavar="DIR",
        action="append",
        help="more unlabeled images",
    )


def add_backbone(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backbone",
        metavar="NAME",
        help=f"{', '.join(settings.BACKBONES)}, or from the Hugging Face hub or a "
        f"folder: {HUB_NAMES} (default: a run folder's, or else siglip, on a CPU at "
        f"{settings.CPU_IMAGE_SIZE} pixels)",
    )
