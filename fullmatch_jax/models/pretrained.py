"""Pretrained backbones, from the files that transformers and timm save."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from fullmatch_jax import files
from fullmatch_jax.errors import InputError
from fullmatch_jax.models import hub, registry
from fullmatch_jax.models.family import PretrainedArchitecture

_CONFIG, _PREPROCESSOR = "config.json", "preprocessor_config.json"
WEIGHTS, _TOKENIZER = "model.safetensors", "spiece.model"
_FILES = (_CONFIG, _PREPROCESSOR, WEIGHTS, _TOKENIZER)
# Of weights, by `_identity`: a refit has no time to hash them again.
_hashes: dict[Any, Any] = {}


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A folder with a backbone's weights, and what its files say of them."""

    folder: epath.Path
    architecture: PretrainedArchitecture

    def load_variables(self, image_size: int) -> dict[str, Any]:
        """Returns the backbone's variables for square images, as a classifier's."""
        path, kind = self.folder / WEIGHTS, self.architecture
        with _explaining_damage(path):
            variables = kind.convert(_read_tensors(path, kind.prefix), image_size)
        return {name: {"backbone": tree} for name, tree in variables.items()}

    def embed_text(self, texts: Sequence[str]) -> np.ndarray:
        """Returns `[len(texts), width]` features. A run's copy has no text tower."""
        path, tokenizer = self.folder / WEIGHTS, self.folder / _TOKENIZER
        assert self.architecture.embed_text
        if not tokenizer.exists():
            raise InputError(f"Class names need the backbone's {tokenizer}.")
        with _explaining_damage(path):
            tensors = _read_tensors(path)
            return self.architecture.embed_text(tensors, tokenizer.read_bytes(), texts)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the backbone's output."""
        kind, digest = self.architecture, self._hash_weights().copy()
        digest.update(repr((kind.sizes, kind.mean, kind.std)).encode())
        return digest.hexdigest()[:16]

    def copy_to(self, folder: epath.Path) -> None:
        """Copies all but a text tower. The weights come last, and mark a whole copy."""
        folder.mkdir(exist_ok=True)
        for name in (_CONFIG, _PREPROCESSOR):
            if (self.folder / name).exists():
                files.write_whole(folder / name, (self.folder / name).read_bytes())
        path, prefix = self.folder / WEIGHTS, self.architecture.prefix
        files.write_whole(
            folder / WEIGHTS,
            safetensors.numpy.save(_read_tensors(path, prefix))
            if prefix
            else path.read_bytes(),
        )
        _hashes[_identity(folder / WEIGHTS)] = self._hash_weights()

    def _hash_weights(self) -> Any:
        path, prefix = self.folder / WEIGHTS, self.architecture.prefix
        if (key := _identity(path)) in _hashes:
            return _hashes[key]
        digest = hashlib.sha256()
        if prefix:  # The original and a copy without the text tower must agree.
            with _explaining_damage(path):
                for _, tensor in sorted(_read_tensors(path, prefix).items()):
                    digest.update(tensor.data)
        else:
            digest.update(path.read_bytes())
        return _hashes.setdefault(key, digest)


def _identity(path: epath.Path) -> Any:
    """Returns what changes when a file does, but not when it gets a hard link."""
    if files.in_bucket(path):
        return files.stamp(str(path))
    status = Path(path).stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _read_tensors(path: epath.Path, prefix: str = "") -> dict[str, np.ndarray]:
    with (
        files.on_disk(path) as local,
        safetensors.safe_open(local, "numpy") as stored,
    ):
        return {
            name: stored.get_tensor(name).astype(np.float32, copy=False)
            for name in stored.offset_keys()
            if name.startswith(prefix)
        }


@contextlib.contextmanager
def _explaining_damage(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"Cannot use the weights in {path}: {error!r}") from error


def find(name: str, always_normalize: bool = False) -> Pretrained:
    """Opens a local folder, or else a model of the Hugging Face hub."""
    folder = hub.find_folder(name, _FILES, "The backbone")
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
