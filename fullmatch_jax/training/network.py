"""A config's network: the whole of it, and the part that trains."""

import dataclasses
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh

from fullmatch_jax import files, models
from fullmatch_jax.config import CUSTOM, PRETRAINED, Config
from fullmatch_jax.data.dataset import Reading
from fullmatch_jax.data.images import Shape
from fullmatch_jax.errors import InputError
from fullmatch_jax.gpu import runtime as gpu
from fullmatch_jax.models import pretrained
from fullmatch_jax.training import devices

# A run folder's copy of its pretrained backbone, with which it needs no hub.
BACKBONE = "backbone"


@dataclasses.dataclass(frozen=True)
class Network:
    """All that is needed to build a run's model."""

    config: Config
    num_classes: int
    num_channels: int
    own_backbone: nn.Module | None = None
    source: pretrained.Pretrained | None = None

    def find_source(
        self, folder: epath.Path, reading: Reading, prefer_copy: bool = True
    ) -> Self:
        """Finds the config's pretrained backbone, in the run `folder` if it is there.

        Without `prefer_copy`, a local original comes first, so that a change shows.
        """
        name = self.config.model.removeprefix(PRETRAINED)
        if name == self.config.model:
            return self
        has_copy = (folder / BACKBONE / pretrained.FILES[-1]).exists()
        if has_copy and (prefer_copy or not files.absolute_path(name).is_dir()):
            name = str(folder / BACKBONE)
        source = pretrained.find(name, always_normalize=reading.before_format_3)
        return dataclasses.replace(self, source=source)

    @property
    def image_shape(self) -> Shape:
        """The shape of the whole model's input."""
        return (self.config.image_size, self.config.image_size, self.num_channels)

    @property
    def input_shape(self) -> Shape:
        """The shape of the trained part's input."""
        if self.source and self.config.freeze_backbone:
            return (self.source.width,)
        return self.image_shape

    def whole(
        self, mesh: Mesh | None = None, precision: str = "float32"
    ) -> models.Classifier:
        """Builds the model from pixels to logits, for any device if `mesh` is None."""
        config, source = self.config, self.source
        on_cpu = mesh is not None and devices.platform(mesh) == "cpu"
        if precision == "auto":
            is_faster = mesh is None or devices.has_bfloat16(mesh)
            precision = "bfloat16" if is_faster else "float32"
        cpu_mesh = mesh if on_cpu and precision == "float32" else None
        fuse = (
            mesh is not None
            and gpu.is_on(config.fuse_layers, mesh)
            and gpu.is_hopper(mesh)
        )
        layers = models.Layers(
            jnp.dtype(precision), config.rematerialize, cpu_mesh, fuse
        )
        if source is None:
            if config.model == CUSTOM and not self.own_backbone:
                raise InputError(
                    "The run has a Flax model of its own. Pass it from Python."
                )
            backbone = self.own_backbone or models.create_backbone(config.model, layers)
            return models.Classifier(
                backbone, self.num_classes, config.mean, config.std
            )
        return models.Classifier(
            source.create_backbone(layers, config.stochastic_depth),
            self.num_classes,
            source.mean,
            source.std,
            # A random head would send noise into the pretrained weights.
            head_init=nn.initializers.zeros,
            fixed_length=config.freeze_backbone,
        )

    def trained_part(self, mesh: Mesh, precision: str = "float32") -> models.Classifier:
        """Builds the model that checkpoints hold."""
        whole = self.whole(mesh, precision)
        return whole.clone(backbone=None) if self.config.freeze_backbone else whole

    def pretrained_variables(self, image_size: int | None = None) -> dict[str, Any]:
        """Returns the whole model's variables that come from the source, if any."""
        if self.source is None:
            return {}
        variables = self.source.load_variables(image_size or self.config.image_size)
        return {kind: {"backbone": tree} for kind, tree in variables.items()}
