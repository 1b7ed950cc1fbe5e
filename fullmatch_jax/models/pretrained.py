"""Pretrained backbones, from the files that transformers and timm save."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.errors import InputError
from fullmatch_jax.models import registry
from fullmatch_jax.models.family import PretrainedArchitecture

_CONFIG, _PREPROCESSOR = "config.json", "preprocessor_config.json"
WEIGHTS = "model.safetensors"
_FILES = [_CONFIG, _PREPROCESSOR, WEIGHTS]
_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A folder with a backbone's weights, and what its files say of them."""

    folder: epath.Path
    architecture: PretrainedArchitecture

    def load_variables(self, image_size: int) -> dict[str, Any]:
        """Returns the backbone's variables for square images, as a classifier's."""
        path = self.folder / WEIGHTS
        try:
            # Its loader for NumPy does not know bfloat16.
            tensors = {
                name: np.frombuffer(x["data"], _FLOATS[x["dtype"]])
                .reshape(x["shape"])
                .astype(np.float32)
                for name, x in safetensors.deserialize(path.read_bytes())
                if x["dtype"] in _FLOATS
            }
            variables = self.architecture.convert(tensors, image_size)
        except (safetensors.SafetensorError, KeyError) as error:
            raise InputError(f"Cannot use the weights in {path}: {error!r}") from error
        return {kind: {"backbone": tree} for kind, tree in variables.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the backbone's output."""
        digest = hashlib.sha256((self.folder / WEIGHTS).read_bytes())
        kind = self.architecture
        digest.update(repr((kind.sizes, kind.mean, kind.std)).encode())
        return digest.hexdigest()[:16]

    def copy_to(self, folder: epath.Path) -> None:
        """Copies the files. The weights come last, and so mark a whole copy."""
        folder.mkdir(exist_ok=True)
        for name in _FILES:
            if (self.folder / name).exists() and not (folder / name).exists():
                files.write_whole(folder / name, (self.folder / name).read_bytes())


def find(name: str, always_normalize: bool = False) -> Pretrained:
    """Opens a local folder, or else a model of the Hugging Face hub."""
    folder = files.absolute_path(name)
    if not folder.is_dir():
        folder = _download(name)
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"The backbone {name} has no {WEIGHTS}.")
    try:
        settings: dict[str, Any] = {}
        for path in (folder / _PREPROCESSOR, folder / _CONFIG):
            settings |= json.loads(path.read_bytes()) if path.exists() else {}
        if always_normalize:
            settings.pop("do_normalize", None)
        return Pretrained(folder, registry.find_pretrained(settings))
    except (ValueError, KeyError) as error:
        raise InputError(
            f"Cannot use the backbone {name}, by its {_CONFIG}: {error}. It must be "
            f"{registry.HUB_NAMES}."
        ) from error


@functools.cache
def _download(name: str) -> epath.Path:
    import huggingface_hub  # Slow to import, and needed only here.

    try:
        return epath.Path(
            huggingface_hub.snapshot_download(name, allow_patterns=_FILES)
        )
    except Exception as error:  # The hub's client raises its HTTP library's too.
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"The backbone {name} is no folder, and the Hugging Face hub did not "
            f"supply it ({reason}). Check the name. A gated or private model needs "
            "its terms accepted, and a token in HF_TOKEN."
        ) from error
