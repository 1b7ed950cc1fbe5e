"""A config's network: the whole of it, the part that trains, and the frozen part."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh

from fullmatch_jax import files, methods, models
from fullmatch_jax.config import CUSTOM, PRETRAINED, PROPAGATION, Config, Precision
from fullmatch_jax.data.dataset import Reading
from fullmatch_jax.data.images import Shape
from fullmatch_jax.errors import InputError
from fullmatch_jax.features.encoder import Encoder
from fullmatch_jax.models import pretrained
from fullmatch_jax.runs import backbones, layout, records
from fullmatch_jax.runtime import batches, devices, hosts
from fullmatch_jax.runtime.gpu import runtime as gpu


@dataclasses.dataclass(frozen=True)
class Network:
    """All that is needed to build a run's model.

    Attributes:
        config: Names the backbone.
        num_classes: The number of logits.
        num_channels: Of the images.
        own_backbone: A user's Flax module, in place of the config's.
        source: The weights of a pretrained backbone.
        method: May bring a head, a projector and a way to predict.
        precision: The backbone's, outside the training step.
    """

    config: Config
    num_classes: int
    num_channels: int
    own_backbone: nn.Module | None = None
    source: pretrained.Pretrained | None = None
    method: methods.Method | None = None
    precision: Precision = "float32"

    @classmethod
    def from_record(
        cls,
        record: records.Record,
        own_backbone: nn.Module | None,
        source: pretrained.Pretrained | None,
        method: methods.Method | None,
    ) -> Self:
        """Returns a run's network, given the parts that a record cannot hold."""
        sizes = len(record.class_names), record.num_channels
        return cls(
            record.config, *sizes, own_backbone, source, method, record.precision
        )

    @property
    def image_shape(self) -> Shape:
        """The shape of the whole model's input."""
        return (self.config.image_size, self.config.image_size, self.num_channels)

    @property
    def input_shape(self) -> Shape:
        """The shape of the trained part's input."""
        if not self._frozen:
            return self.image_shape
        kind = self._frozen.architecture
        return (kind.rich_width if self.config.rich_features else kind.width,)

    @property
    def layer_order(self) -> Sequence[str] | None:
        """The backbone's blocks from input to output, unless a user's does not say."""
        if self.own_backbone:
            return getattr(self.own_backbone, "layer_order", None)
        return self._architecture.layer_order

    def whole(
        self, mesh: Mesh | None = None, training: bool = False
    ) -> models.Classifier:
        """Builds the model from pixels to logits.

        With no `mesh`, it is for any device, and so in float32.
        """
        config, source, method = self.config, self.source, self.method
        backbone = self.own_backbone or self._architecture.build(
            self._layers(mesh, training), config.stochastic_depth
        )
        if config.rich_features:
            backbone = backbone.clone(is_rich=True)
        # A random head would send noise into pretrained weights.
        linear = models.linear_head(self.num_classes, zeros=source is not None)
        return models.Classifier(
            backbone,
            head=(method and method.head) or linear,
            mean=source.architecture.mean if source else config.mean,
            std=source.architecture.std if source else config.std,
            fixed_length=config.freeze_backbone or config.rich_features,
            projector=method.projector if method else None,
            predict=method.predict if method else None,
        )

    def trained_part(self, mesh: Mesh, training: bool = False) -> models.Classifier:
        """Builds the model that checkpoints hold."""
        whole = self.whole(mesh, training)
        return whole.clone(backbone=None) if self._frozen else whole

    def encoder(self, mesh: Mesh) -> Encoder | None:
        """Returns the stage that makes the trained part's input, if there is one."""
        if not self._frozen:
            return None
        model, config = self.whole(mesh).clone(fixed_length=False), self.config
        return Encoder(
            model,
            self._frozen,
            self.image_shape,
            self.input_shape[0],
            config.augmentation,
            config.flip,
            mesh,
            self.precision,
        )

    def pretrained_variables(self, *, frozen: bool) -> dict[str, Any]:
        """Returns the source's variables that are frozen, or those that train."""
        if self.source is None or frozen != bool(self._frozen):
            return {}
        return self.source.load_variables(self.config.image_size)

    def batch_size(self, mesh: Mesh) -> int:
        """Returns a good number of images to predict at once."""
        pixels = None
        if self.source:
            pixels = self.source.architecture.cpu_batch_pixels.get(self.precision)
        return batches.batch_size(mesh, self.config.image_size, pixels)

    @property
    def _frozen(self) -> pretrained.Pretrained | None:
        return self.source if self.config.freeze_backbone else None

    @property
    def _architecture(self) -> models.Architecture | models.PretrainedArchitecture:
        if self.config.model == CUSTOM:
            raise InputError(
                "The run has a Flax model of its own. Pass it from Python."
            )
        if self.source:
            return self.source.architecture
        return models.find_architecture(self.config.model)

    def _layers(self, mesh: Mesh | None, training: bool) -> models.Layers:
        if mesh is None:
            return models.Layers()
        precision = self.config.precision if training else self.precision
        if precision == "auto":
            precision = "bfloat16" if devices.has_bfloat16(mesh) else "float32"
        if devices.platform(mesh) == "cpu":
            return models.Layers(
                rematerialize=self.config.rematerialize,
                cpu_mesh=mesh,
                round_factors=precision == "bfloat16",
            )
        return models.Layers(
            jnp.dtype(precision),
            self.config.rematerialize,
            fuse=training
            and gpu.is_on(self.config.fuse_layers, mesh)
            and gpu.is_hopper(mesh),
        )


def choose_precision(config: Config) -> Precision:
    """Returns that in which a new run computes features, scores and predictions."""
    # A network from scratch is small, and so gains little.
    if not config.model.startswith(PRETRAINED):
        return "float32"
    if config.precision != "auto":
        return config.precision
    mesh = devices.create_mesh()
    is_faster = devices.platform(mesh) == "cpu" and devices.has_bfloat16(mesh)
    return "bfloat16" if all(hosts.gather(is_faster)) else "float32"


def find_source(
    config: Config, folder: epath.Path, reading: Reading, *, prefer_copy: bool
) -> pretrained.Pretrained | None:
    """Finds the config's pretrained backbone, in the run `folder` if it has a copy.

    Without `prefer_copy`, a local original comes first, so that a change to it shows.
    """
    name = config.model.removeprefix(PRETRAINED)
    if name == config.model:
        return None
    if backbones.has_copy(folder) and (
        prefer_copy or not files.absolute_path(name).is_dir()
    ):
        name = str(folder / layout.BACKBONE)
    return pretrained.find(name, reading.always_normalize)


def create_method(
    config: Config,
    class_names: Sequence[str],
    labels: np.ndarray,
    num_images: int,
    own_method: methods.OwnMethod | None = None,
) -> methods.Method:
    """Builds the config's method or the user's, given the labeled images' classes."""
    if config.method == PROPAGATION:
        raise InputError(f"Only fit has the method {PROPAGATION}, and only for a head.")
    task = methods.Task(
        num_classes=len(class_names),
        num_images=num_images,
        labels=labels,
        num_steps=config.num_steps,
        batch_size=config.batch_size,
        num_unlabeled=config.batch_size * config.unlabeled_ratio,
        class_names=tuple(class_names),
    )
    return methods.create_method(own_method or config.method, task, config)
