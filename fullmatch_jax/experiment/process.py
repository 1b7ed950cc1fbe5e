"""The process's settings and a run's devices. Importing changes no setting."""

import os

import jax
from jax.sharding import Mesh

from fullmatch_jax import files
from fullmatch_jax.config import Config, ConfigLike
from fullmatch_jax.runtime import devices

_CACHE_BYTES = 2**30


def tune_process(config: ConfigLike | None = None) -> None:
    """Gives JAX the `fullmatch` command's settings. Call it before JAX runs.

    It keeps compiled programs in the user's cache folder. On a machine with no
    accelerator, it also makes each core a device, which `train`, `fit` and `predict`
    can do only if they are the first to use JAX. What JAX's own settings already say
    is left alone. They suit every `config`, so none need be given.
    """
    devices.use_every_core()
    # Hosts that compile together can hang if only some of them find the result cached.
    if jax.distributed.is_initialized():
        return
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = files.cache_folder() / "compiled"
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if os.access(nearest, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def mesh_for(config: Config) -> Mesh:
    """Returns the devices that run the config's backbone."""
    mesh = devices.create_mesh()
    if config.freeze_backbone:
        return mesh
    views = 0 if config.method == "supervised" else 2 * config.unlabeled_ratio
    pixels = config.batch_size * (1 + views) * config.image_size**2
    return devices.for_step(mesh, config.batch_size, pixels)
