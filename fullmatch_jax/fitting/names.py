"""Class names as a classifier, through the text tower of a backbone that has one."""

import contextlib
import hashlib
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from fullmatch_jax.config import PRETRAINED
from fullmatch_jax.data.cache import Cache
from fullmatch_jax.errors import InputError
from fullmatch_jax.experiment.network import Network
from fullmatch_jax.features.geometry import Affine, unit_length
from fullmatch_jax.models import pretrained

# Names, with commas between them or as a list, or each class's description by its name.
Classes = str | Sequence[str] | Mapping[str, str]

_PROMPT = "a photo of {}."


def parse_classes(classes: Classes) -> dict[str, str]:
    """Returns each class's description by its name. In text, that is NAME=WORDS."""
    if isinstance(classes, str):
        pairs = [item.partition("=")[::2] for item in classes.split(",")]
    elif isinstance(classes, Mapping):
        pairs = list(classes.items())
    else:
        pairs = [(name, "") for name in classes]
    parsed: dict[str, str] = {}
    for given, words in pairs:
        name = unicodedata.normalize("NFC", str(given).strip())
        if not name or name in parsed:
            fault = f"{name!r} twice" if name else "an empty name"
            raise InputError(f"The classes have {fault}.")
        parsed[name] = words.strip() or name.replace("_", " ")
    if len(parsed) < 2:
        raise InputError("Name two classes or more, with commas between them.")
    return parsed


def name_head(network: Network, descriptions: Sequence[str]) -> Affine:
    """Returns the map from rich features to their cosine with each description."""
    assert network.source
    prompts, kind = (
        [_PROMPT.format(x) for x in descriptions],
        network.source.architecture,
    )
    key = hashlib.sha256(
        repr((network.source.fingerprint, prompts)).encode()
    ).hexdigest()
    with contextlib.closing(Cache()) as cache:
        if not (content := cache.get(key)):
            # A run's copy has only the image tower.
            original = pretrained.find(network.config.model.removeprefix(PRETRAINED))
            content = original.embed_text(prompts).tobytes()
            cache.put({key: content})
    texts = np.frombuffer(content, np.float32).reshape(len(prompts), kind.width)
    kernel = np.zeros((kind.rich_width, len(prompts)), np.float32)
    # The backbone's own features are half of the rich ones' squared length.
    kernel[: kind.width] = 2**0.5 * unit_length(texts).T
    return Affine(kernel, np.zeros(len(prompts), np.float32))
