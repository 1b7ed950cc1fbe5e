"""Saves a run's model so that it runs without this package."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import flax.linen as nn
import jax
import numpy as np

from fullmatch_jax import files, outputs
from fullmatch_jax.data import decoding, images, tensorflow
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference import stored
from fullmatch_jax.inference.prediction import deployed_model
from fullmatch_jax.methods import OwnMethod

Format = Literal["jax", "savedmodel"]

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_MAKER = "fullmatch-jax"
# The endings of other programs' formats, which would promise what the file is not.
_FOREIGN_ENDINGS = {".onnx", ".ort", ".tflite", ".pb", ".h5", ".keras", ".pt", ".pth"}
_FOREIGN_ENDINGS |= {
    ".safetensors",
    ".mlmodel",
    ".mlpackage",
    ".engine",
    ".npz",
    ".pkl",
}


def export(
    workdir: files.PathLike,
    output: files.PathLike,
    format: Format | None = None,
    model: nn.Module | None = None,
    method: OwnMethod | None = None,
) -> Path:
    """Exports a function from a batch of uint8 images to class probabilities.

    They are those of `predict` in float32.

    Args:
        workdir: The run folder.
        output: A local file for "jax", or a folder for "savedmodel". An earlier
            export there is replaced if it is unchanged, and anything else is refused.
        format: "jax" for `jax.export`, or "savedmodel" for TensorFlow. By default
            the one that `output` ends in, or else "jax".
        model: The run's own backbone, if `train` got one.
        method: Its own method, if that has its own head or prediction.

    Returns:
        The path of `OUTPUT.json`, which has the class names and the resize recipe.
    """
    path = files.local_path(output)
    format = _choose_format(path, format)
    description = path.with_name(f"{path.name}.json")
    outputs.check(path, description)

    run = stored.open_run(workdir, model, method)
    run.warn_if_unfinished()
    classify, variables = deployed_model(run)

    def function(variables: Any, pixels: jax.Array) -> jax.Array:
        return classify(variables, pixels)[0]

    with outputs.writing(path) as partial, _without_source_paths():
        _SAVERS[format](function, variables, run.network.image_shape, partial)
    text = json.dumps(_describe(run, format), indent=2)
    outputs.write(description, f"{text}\n".encode())
    return description


def _choose_format(path: Path, given: Format | None) -> Format:
    formats, ending = get_args(Format), path.suffix.lower()
    named = next((name for name in formats if ending == f".{name}"), None)
    format = given or named or "jax"
    if format not in formats:
        raise InputError(f"format must be {' or '.join(formats)}, not {format!r}.")
    if named != format and (named or ending in _FOREIGN_ENDINGS):
        raise InputError(
            f"An export in the format {format} cannot end in {ending}. The formats are "
            f"{' and '.join(formats)}, and so are their endings."
        )
    return format


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """Keeps JAX from writing this machine's paths into a program, for debugging."""
    name = "jax_traceback_in_locations_limit"
    limit = jax.config.values[name]
    jax.config.update(name, 0)
    try:
        yield
    finally:
        jax.config.update(name, limit)


def _save_jax(function: Any, variables: Any, shape: images.Shape, path: Path) -> None:
    pixels = jax.ShapeDtypeStruct(
        (*jax.export.symbolic_shape("batch"), *shape), np.uint8
    )
    model = jax.jit(functools.partial(function, variables))
    path.write_bytes(jax.export.export(model, platforms=_PLATFORMS)(pixels).serialize())


def _save_tensorflow(
    function: Any, variables: Any, shape: images.Shape, path: Path
) -> None:
    tf = tensorflow.import_tensorflow("A SavedModel")
    from jax.experimental import jax2tf

    leaves, structure = jax.tree.flatten(variables)
    converted = jax2tf.convert(
        lambda weights, pixels: function(
            jax.tree.unflatten(structure, weights), pixels
        ),
        polymorphic_shapes=[None, "batch, ..."],
        with_gradient=False,
        native_serialization_platforms=_PLATFORMS,
    )
    module = tf.Module()
    module.weights = weights = [tf.Variable(x, trainable=False) for x in leaves]
    signature = [tf.TensorSpec((None, *shape), tf.uint8, "images")]
    trace = functools.partial(tf.function, input_signature=signature, autograph=False)
    module.__call__ = trace(lambda images: converted(weights, images))
    serve = trace(lambda images: {"probabilities": module.__call__(images)})
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), serve, options)


_SAVERS = {"jax": _save_jax, "savedmodel": _save_tensorflow}


def _describe(run: stored.StoredRun, format: str) -> dict[str, Any]:
    side, _, num_channels = run.network.image_shape
    mode, draft = "L" if num_channels == 1 else "RGB", decoding.DRAFT_FACTOR * side
    low, high, background = run.record.reading.pixels
    span = "its own range"
    if low is not None:
        span = f"{low:g} to {high:g} (or {span}, if that would flatten it)"
    return {
        "made_by": _MAKER,
        "format": format,
        "class_names": run.record.class_names,
        "input": {"dtype": "uint8", "shape": [None, side, side, num_channels]},
        "output": "float32 probabilities, [batch, classes]",
        "calibrated": run.temperature is not None,
        "resize": {
            "width": side,
            "height": side,
            "mode": mode,
            "resample": "bilinear",
            "crop": None,
            "jpeg_draft": [draft, draft],
            "deep_range": None if low is None else [low, high],
            "background": [background] * 3,
            "steps_in_pillow": [
                f"image.draft(None, ({draft}, {draft})), for large JPEGs",
                "ImageOps.exif_transpose(image)",
                f"For more than 8 bits, cut {span} into 256 equal levels",
                f"Lay a transparent image on the grey level {background}",
                f'image.convert("RGB").resize(({side}, {side}), Image.BILINEAR)',
                f'image.convert("{mode}"); the model normalizes the pixels itself',
            ],
        },
    }
