"""Saves a run's model so that it runs without this package."""

import functools
import json
import shutil
from pathlib import Path
from typing import Any, Literal, get_args

import flax.linen as nn
import jax
import numpy as np

from fullmatch_jax import files
from fullmatch_jax.data import images, tensorflow
from fullmatch_jax.errors import InputError
from fullmatch_jax.inference.prediction import deployed_model
from fullmatch_jax.training import run_folder, stored

Format = Literal["jax", "savedmodel"]

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_MAKER = "fullmatch-jax"


def export(
    workdir: files.PathLike,
    output: files.PathLike,
    format: Format = "jax",
    model: nn.Module | None = None,
) -> Path:
    """Exports a function from a batch of uint8 images to `predict`'s probabilities.

    Args:
        workdir: The run folder.
        output: A local file for "jax", or a folder for "savedmodel". An earlier
            export there is replaced, and anything else is refused.
        format: "jax" for `jax.export`, or "savedmodel" for TensorFlow.
        model: The run's own backbone, if `train` got one.

    Returns:
        The path of `OUTPUT.json`, which has the class names and the resize recipe.
    """
    if format not in get_args(Format):
        raise InputError(f"format must be jax or savedmodel, not {format!r}.")
    path = files.local_path(output)
    description = path.with_name(f"{path.name}.json")
    _check_replaceable(path, description)

    run = stored.open_run(workdir, model)
    run.warn_if_unfinished()
    function, variables = deployed_model(run)
    save = _save_jax if format == "jax" else _save_tensorflow
    with files.replacing(path) as partial:
        save(function, variables, run.network.image_shape, partial)
        # A file cannot take a folder's place in one step, nor a folder anything's.
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
    run_folder.write_json(files.absolute_path(description), _describe(run, format))
    return description


def _check_replaceable(path: Path, description: Path) -> None:
    try:
        is_ours = json.loads(description.read_bytes())["made_by"] == _MAKER
    except (OSError, ValueError, LookupError, TypeError):
        is_ours = False
    is_empty = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    is_model = path.is_file() or (path / "saved_model.pb").exists()
    if not (is_ours and (is_empty or is_model)) and (
        description.exists() or not is_empty
    ):
        raise InputError(
            f"{path} or its .json exists and is no export. Choose another."
        )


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


def _describe(run: stored.StoredRun, format: str) -> dict[str, Any]:
    side, _, num_channels = run.network.image_shape
    mode, draft = "L" if num_channels == 1 else "RGB", images.DRAFT_FACTOR * side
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
            "steps_in_pillow": [
                f"image.draft(None, ({draft}, {draft})), for large JPEGs",
                "ImageOps.exif_transpose(image)",
                "Keep the top 8 of 16 bits, and lay transparent images on white",
                f'image.convert("RGB").resize(({side}, {side}), Image.BILINEAR)',
                f'image.convert("{mode}"); the model normalizes the pixels itself',
            ],
        },
    }
