"""Finds a model's files: in a local folder, or else on the Hugging Face hub."""

import functools

from etils import epath

from fullmatch_jax import files
from fullmatch_jax.errors import InputError


def find_folder(name: str, needed: tuple[str, ...], kind: str) -> epath.Path:
    """Returns the folder `name`, or downloads the `needed` files. Errors say `kind`."""
    folder = files.absolute_path(name)
    return folder if folder.is_dir() else _download(name, needed, kind)


@functools.cache
def _download(name: str, needed: tuple[str, ...], kind: str) -> epath.Path:
    import huggingface_hub  # Slow to import, and needed only here.

    try:
        return epath.Path(
            huggingface_hub.snapshot_download(name, allow_patterns=list(needed))
        )
    except Exception as error:  # The hub's client raises its HTTP library's too.
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"{kind} {name} is no folder, and the Hugging Face hub did not "
            f"supply it ({reason}). Check the name. A gated or private model needs "
            "its terms accepted, and a token in HF_TOKEN."
        ) from error
