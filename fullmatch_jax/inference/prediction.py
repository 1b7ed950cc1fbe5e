"""Class probabilities for new images, from any run."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from fullmatch_jax import files, terminal
from fullmatch_jax.config import Precision
from fullmatch_jax.data import images, photos
from fullmatch_jax.data.photos.listing import Lister
from fullmatch_jax.errors import InputError, UnreadableImageError
from fullmatch_jax.inference import stored
from fullmatch_jax.methods import OwnMethod
from fullmatch_jax.models import merge_variables
from fullmatch_jax.models.classifier import round_kernels
from fullmatch_jax.models.layers import unit_length
from fullmatch_jax.runtime import batches, devices, hardware


@dataclasses.dataclass(frozen=True)
class Predictions:
    """What a model makes of some images.

    Attributes:
        paths: Each readable image's absolute path, or its place among those given.
        probabilities: `[len(paths), classes]`.
        class_names: In the order of those columns.
        calibrated: Whether the run had held-out labels to scale its confidence by.
        skipped: Why each other image could not be read, by its path.
        unknown: `[len(paths)]`: whether an image is unlike all the training images.
        detects_unknown: Whether the run can tell. If not, no image is `unknown`.
    """

    paths: list[str]
    probabilities: np.ndarray
    class_names: tuple[str, ...]
    calibrated: bool
    skipped: dict[str, str]
    unknown: np.ndarray
    detects_unknown: bool

    @property
    def labels(self) -> list[str]:
        """Each image's most probable class."""
        return [self.class_names[i] for i in self.probabilities.argmax(axis=1)]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of that class."""
        return self.probabilities.max(axis=1)


def deployed_model(
    run: stored.StoredRun, mesh: Mesh | None = None
) -> tuple[Callable[[Any, Array], tuple[Array, Array]], Any]:
    """Returns a function of `(variables, uint8 images)`, and its variables.

    That gives the probabilities, and a score which is above 1 for an unknown image.
    """
    model, frozen = (
        run.network.whole(mesh),
        run.network.pretrained_variables(frozen=True),
    )
    on_cpu = mesh is not None and devices.platform(mesh) == "cpu"

    def classify(variables: Any, pixels: Array) -> tuple[Array, Array]:
        # Accelerators would otherwise round the factors, and disagree with a CPU.
        with jax.default_matmul_precision(None if on_cpu else "highest"):
            outputs: Any = model.apply(variables, pixels, method="classify")
            logits, features = outputs
            novelty = jnp.zeros(logits.shape[:1])
            if run.novelty:
                novelty = run.novelty.score(unit_length(features))
        return jax.nn.softmax(logits / (run.temperature or 1)), novelty

    return classify, merge_variables(run.variables, frozen)


class Predictor:
    """A run's model, loaded once for many calls.

    Pass the `model` that `train` got, and its `method` if that has its own prediction.
    A `precision` of "float32" or "bfloat16" overrides the one that the run recorded.

    Attributes:
        class_names: In the order of the probabilities.
        calibrated: Whether the run had held-out labels to scale its confidence by.
    """

    def __init__(
        self,
        workdir: files.PathLike,
        model: nn.Module | None = None,
        method: OwnMethod | None = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        devices.use_every_core()
        self._mesh, run = devices.create_mesh(), stored.open_run(workdir, model, method)
        run = _with_precision(run, precision) if precision else run
        run.warn_if_unfinished()
        self.class_names = run.record.class_names
        self.calibrated = run.temperature is not None
        self._detects_unknown = run.novelty is not None
        self._recipe = run.record.reading.pixels
        self._network, self._shape = run.network, run.network.image_shape

        @functools.cache
        def prepare(mesh: Mesh) -> Callable[..., np.ndarray]:
            function, variables = deployed_model(run, mesh)
            variables = round_kernels(variables, run.network.precision)
            apply = batches.batched(lambda *x: jnp.column_stack(function(*x)), mesh)
            return functools.partial(apply, devices.replicate(variables, mesh))

        self._prepare = prepare

    def __call__(self, source: photos.Images) -> Predictions:
        """Predicts a file, a folder, or a sequence of paths, arrays or images."""
        parts = list(self.stream(source))
        return dataclasses.replace(
            parts[0],
            paths=[path for x in parts for path in x.paths],
            probabilities=np.concatenate([x.probabilities for x in parts]),
            unknown=np.concatenate([x.unknown for x in parts]),
            skipped={path: why for x in parts for path, why in x.skipped.items()},
        )

    def stream(self, source: photos.Images) -> Iterator[Predictions]:
        """Yields predictions a few batches at a time, in constant memory."""
        mesh, size = self._mesh, self._network.batch_size(self._mesh)
        lister = Lister()
        chunks = itertools.batched(
            photos.list_images(source, "images", lister), 8 * size
        )
        if not (first := next(chunks, None)):
            raise InputError(
                " ".join(["There are no images to predict.", *lister.notes])
            )
        # A few images do not pay for a whole batch, nor for all the devices.
        if len(first) < mesh.size:
            mesh = devices.first_device(mesh)
        per_device = 2 ** math.ceil(math.log2(len(first) / mesh.size))
        apply = functools.partial(
            self._prepare(mesh), size=min(size, per_device * mesh.size)
        )
        with ThreadPoolExecutor(hardware.num_cores()) as pool:
            # Each chunk is decoded while the one before is predicted.
            started = (
                pool.map(self._load, x) for x in itertools.chain([first], chunks)
            )
            for loaded, _ in itertools.pairwise(itertools.chain(started, [iter(())])):
                yield self._predict(list(loaded), apply)
        for note in lister.notes:
            terminal.note(note)

    def _load(self, photo: photos.Photo) -> tuple[str, np.ndarray | str]:
        try:
            image = photo.open(self._shape[0], self._recipe)
            return photo.name, images.to_pixels(image, self._shape)
        except UnreadableImageError as error:
            return photo.name, error.reason

    def _predict(self, loaded: list[tuple[str, Any]], apply: Any) -> Predictions:
        skipped = {name: x for name, x in loaded if isinstance(x, str)}
        read = [(name, x) for name, x in loaded if name not in skipped]
        outputs = np.empty((0, len(self.class_names) + 1), np.float32)
        if read:
            outputs = apply(np.stack([x for _, x in read]))
        return Predictions(
            paths=[name for name, _ in read],
            probabilities=outputs[:, :-1],
            class_names=self.class_names,
            calibrated=self.calibrated,
            skipped=skipped,
            unknown=outputs[:, -1] > 1,
            detects_unknown=self._detects_unknown,
        )


def predict(
    workdir: files.PathLike,
    source: photos.Images,
    model: nn.Module | None = None,
    method: OwnMethod | None = None,
    *,
    precision: Precision | None = None,
) -> Predictions:
    """Predicts a file, a folder, or a sequence of paths, arrays or Pillow images."""
    return Predictor(workdir, model, method, precision=precision)(source)


def _with_precision(run: stored.StoredRun, precision: Precision) -> stored.StoredRun:
    if precision not in get_args(Precision):
        raise InputError(f"precision must be float32 or bfloat16, not {precision!r}.")
    if run.network.own_backbone and precision != "float32":
        raise InputError("A Flax model of your own sets its own precision.")
    network = dataclasses.replace(run.network, precision=precision)
    return dataclasses.replace(run, network=network)
