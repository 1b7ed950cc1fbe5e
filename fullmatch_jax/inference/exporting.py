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
from fullmatch_jax.features.geometry import sample_rows
from fullmatch_jax.inference import stored
from fullmatch_jax.inference.prediction import deployed_model
from fullmatch_jax.methods import OwnMethod

Format = Literal["jax", "onnx", "savedmodel"]

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_MAKER = "fullmatch-jax"
# The endings of other programs' formats, which would promise what the file is not.
_FOREIGN_ENDINGS = {".ort", ".tflite", ".pb", ".h5", ".keras", ".pt", ".pth", ".npz"}
_FOREIGN_ENDINGS |= {".safetensors", ".mlmodel", ".mlpackage", ".engine", ".pkl"}
# Of the run's images, so many set the ranges of int8, and so many others check it.
_CALIBRATION_IMAGES, _CHECKED_IMAGES = 48, 200


def export(
    workdir: files.PathLike,
    output: files.PathLike,
    format: Format | None = None,
    model: nn.Module | None = None,
    method: OwnMethod | None = None,
    *,
    quantize: bool = False,
) -> Path:
    """Exports a function from a batch of uint8 images to class probabilities.

    They are those of `predict` in float32. An ONNX file also gives `unknown`, a score
    that is above 1 for an image unlike all the training images.

    Args:
        workdir: The run folder.
        output: A local file, or a folder for "savedmodel". An earlier export there
            is replaced if it is unchanged, and anything else is refused.
        format: "jax" for `jax.export`, "onnx", or "savedmodel" for TensorFlow. By
            default the one that `output` ends in, or else "jax".
        model: The run's own backbone, if `train` got one.
        method: Its own method, if that has its own head or prediction.
        quantize: Whether to round an ONNX model to int8. That needs the run's images,
            and `OUTPUT.json` then says on how many of them it agrees with the original.

    Returns:
        The path of `OUTPUT.json`, which has the class names and the resize recipe.
    """
    path = files.local_path(output)
    format = _choose_format(path, format)
    if quantize and format != "onnx":
        raise InputError("Only ONNX is quantized. End the output in .onnx.")
    description = path.with_name(f"{path.name}.json")
    outputs.check(path, description)

    run = stored.open_run(workdir, model, method)
    run.warn_if_unfinished()
    about = _describe(run, format)
    with outputs.writing(path) as partial, _without_source_paths():
        if format == "onnx":
            about |= _save_onnx(run, partial, quantize)
        else:
            classify, variables = deployed_model(run)
            save = _save_jax if format == "jax" else _save_tensorflow
            save(
                lambda *x: classify(*x)[0], variables, run.network.image_shape, partial
            )
    text = json.dumps(about, indent=2)
    outputs.write(description, f"{text}\n".encode())
    return description


def _choose_format(path: Path, given: Format | None) -> Format:
    formats, ending = get_args(Format), path.suffix.lower()
    named = next((name for name in formats if ending == f".{name}"), None)
    format = given or named or "jax"
    if format not in formats:
        raise InputError(f"format must be one of {', '.join(formats)}, not {format!r}.")
    if named != format and (named or ending in _FOREIGN_ENDINGS):
        raise InputError(
            f"An export in the format {format} cannot end in {ending}. The formats are "
            f"{', '.join(formats)}, and so are their endings."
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


def _any_batch(shape: images.Shape) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), np.uint8)


def _save_jax(function: Any, variables: Any, shape: images.Shape, path: Path) -> None:
    pixels = _any_batch(shape)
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


def _save_onnx(run: stored.StoredRun, path: Path, quantize: bool) -> dict[str, Any]:
    """Returns what the description says of this format alone."""
    from fullmatch_jax.inference.to_onnx import converting, quantizing, running

    samples = _sample_images(run) if quantize else None
    classify, variables = deployed_model(run)
    model = converting.convert(
        lambda *x: dict(zip(("probabilities", "unknown"), classify(*x), strict=True)),
        variables,
        _any_batch(run.network.image_shape),
    )
    path.write_bytes(model.SerializeToString())
    if run.network.own_backbone or run.network.method:
        shape = run.network.image_shape
        pixels = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
        running.check(path, pixels, np.asarray(jax.jit(classify)(variables, pixels)[0]))
    about: dict[str, Any] = {
        "second_output": "float32 unknown, [batch]: above 1 for an unknown image",
        "detects_unknown": run.novelty is not None,
        "quantized": None,
    }
    if samples:
        calibration, checked = samples
        exact = running.predict(path, checked).argmax(axis=1)
        quantizing.quantize(path, calibration)
        agreed = running.predict(path, checked).argmax(axis=1) == exact
        about["quantized"] = {"checked": len(checked), "agreed": int(agreed.sum())}
    return about


def _sample_images(run: stored.StoredRun) -> list[np.ndarray]:
    """Returns training images to calibrate on, and others to check on."""
    try:
        train = run.load_dataset().train
        rows = sample_rows(len(train.labels), _CALIBRATION_IMAGES + _CHECKED_IMAGES)
        pixels = images.load_images(train.images, list(rows), run.network.image_shape)
    except InputError as error:
        raise InputError(f"Quantizing needs the run's images. {error}") from error
    return np.split(pixels, [min(_CALIBRATION_IMAGES, len(pixels) // 2)])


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
