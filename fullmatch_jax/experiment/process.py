"""The process-wide settings that the commands choose. Importing changes none."""

import os

import jax

from fullmatch_jax import files
from fullmatch_jax.config import ConfigLike, as_config
from fullmatch_jax.runtime import devices
from fullmatch_jax.runtime.cpu import runtime

_CACHE_BYTES = 2**30


def tune_process(config: ConfigLike | None = None) -> None:
    """Gives JAX the `fullmatch` command's settings. Call it before JAX runs.

    It keeps compiled programs in the user's cache folder. On a machine with no
    accelerator, it also makes each core a device.
    What JAX's own settings already say is left alone.

    Args:
        config: The run's settings, whose batch must shard evenly over the devices.
            None is for `predict`, and for `fit` with a frozen backbone.
    """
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
    if devices.expects_accelerator():
        return
    if config is None or (config := as_config(config)).freeze_backbone:
        runtime.split_into_devices()
    else:
        views = 0 if config.method == "supervised" else 2 * config.unlabeled_ratio
        pixels = config.batch_size * (1 + views) * config.image_size**2
        runtime.split_into_devices(config.batch_size, pixels)
