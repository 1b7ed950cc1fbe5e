"""Embeds short texts with a sentence model in ONNX, as sentence-transformers does."""

import functools

import numpy as np

from fullmatch_jax.errors import InputError
from fullmatch_jax.models import hub

_MODEL, _TOKENIZER = "onnx/model.onnx", "tokenizer.json"


@functools.cache
def embed(name: str, texts: tuple[str, ...]) -> np.ndarray:
    """Returns `[texts, width]` means over the tokens, by a folder or a hub name."""
    import onnxruntime  # Slow to import, and needed only here.

    try:  # Earlier versions lack the first of these.
        from tokenizers import CompiledTokenizer, Tokenizer
    except ImportError as error:
        raise InputError(
            "A text model needs tokenizers 1. Install the package's [semco] extra."
        ) from error

    folder = hub.find_folder(name, (_MODEL, _TOKENIZER), "The text model")
    try:
        settings = Tokenizer.from_str((folder / _TOKENIZER).read_text("utf-8"))
        settings.padding = None
        tokenizer: CompiledTokenizer = settings.compile()
        session = onnxruntime.InferenceSession((folder / _MODEL).read_bytes())
    except Exception as error:  # Neither library has a class for all of its errors.
        raise InputError(
            f"The text model {name} needs a sound {_MODEL} and {_TOKENIZER}: {error}"
        ) from error

    def embed_one(text: str) -> np.ndarray:
        tokens = tokenizer.encode(text)
        known = {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
        }
        inputs = {x.name: np.array([known[x.name]]) for x in session.get_inputs()}
        return session.run(None, inputs)[0][0].mean(axis=0)

    return np.stack([embed_one(text) for text in texts])
