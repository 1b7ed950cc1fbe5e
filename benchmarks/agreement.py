"""Checks the accelerator's results against the CPU's."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh

import fullmatch_jax
from benchmarks import parts
from fullmatch_jax import losses
from fullmatch_jax.config import as_config
from fullmatch_jax.data.resident import resident_batch
from fullmatch_jax.data.sampling import Pool
from fullmatch_jax.experiment import data as experiment
from fullmatch_jax.runtime import devices
from fullmatch_jax.runtime.gpu import runtime as gpu
from fullmatch_jax.training import dispatch


def relative_error(found, expected):
    """Returns the norm of two trees' difference, over the norm of the second."""
    found, expected = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)
        for tree in (found, expected)
    )
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def make_batch(config, mesh):
    """Samples and augments one step's images."""
    dataset, labeled, _ = experiment.load_data(config)
    sampler = parts.create_learner(config, mesh)[1]
    shape, train = experiment.source_shape(config, 3), dataset.train
    pool = Pool(np.int32(0), train.labels, labeled.astype(np.int32))
    make = devices.jit(lambda *x: resident_batch(sampler, shape, mesh, *x), mesh)
    return jax.device_get(make(pool, train.images.reshape(len(train.labels), -1), 0))


def loss_gradient(mesh):
    """FullMatch's, on random logits."""
    weak, noise = np.random.default_rng(0).standard_normal((2, 448, 10), np.float32)
    gradient = jax.grad(lambda *logits: losses.fullmatch_loss(*logits).total, 1)
    return jax.device_get(devices.jit(gradient, mesh)(4 * weak, 4 * weak + noise))


def take_step(config, batch, mesh):
    """Returns the loss, the change of the weights and the batch statistics."""
    learner, _ = parts.create_learner(config, mesh)
    with jax.default_device(jax.devices("cpu")[0]):
        state = jax.device_get(jax.jit(learner.init)(0))
    inputs = devices.replicate((state, batch), mesh)
    if cuda_graph := gpu.is_on(config.cuda_graph, mesh):
        gpu.start_cudnn(mesh.devices[0])
    step = dispatch.compile_step(learner.step, mesh, *inputs, cuda_graph=cuda_graph)
    after, metrics = jax.device_get(step(*inputs))
    update = jax.tree.map(np.subtract, after.params, state.params)
    return {"loss": metrics["loss"], "update": update, "statistics": after.batch_stats}


def agreement(**settings):
    """Returns relative errors, with `failed` if any is more than rounding explains."""
    config = fullmatch_jax.load_config("cifar10", **settings)
    cpu, device = (Mesh(jax.devices(kind)[:1], ("batch",)) for kind in ("cpu", None))
    batch = make_batch(config, cpu)
    # Pseudo-labels would turn rounding into other targets, so this step has none.
    labeled = batch._replace(
        labeled=np.concatenate([batch.labeled, batch.views["strong"]]),
        labels=np.concatenate([batch.labels, batch.hidden_labels]),
    )
    plain = as_config(config, method="supervised", cuda_graph=False, fuse_layers=False)
    tuned = as_config(plain, cuda_graph=True, fuse_layers=True)
    choices = [
        (as_config(plain, precision="float32"), cpu),
        (plain, device),
        (tuned, device),
    ]
    with ThreadPoolExecutor() as pool:  # Most of the time is the compiler's.
        steps = [pool.submit(take_step, x, labeled, mesh) for x, mesh in choices]
        views = make_batch(config, device).views
    exact, default, fused = (step.result() for step in steps)

    differing = [np.mean(views[name] != batch.views[name]) for name in views]
    gradient_error = relative_error(loss_gradient(device), loss_gradient(cpu))
    errors = {"pixels that differ": max(differing), "loss gradient": gradient_error}
    limits = {"pixels that differ": 1e-3, "loss gradient": 1e-5}
    for name in exact:
        other = f"{name}, with cuda_graph and fuse_layers"
        errors[name] = relative_error(default[name], exact[name])
        errors[other] = relative_error(fused[name], exact[name])
        limits[name] = 0.5 if name == "update" else 0.02
        limits[other] = 2 * errors[name] + 1e-3
    if failed := [name for name in limits if not errors[name] <= limits[name]]:
        errors["failed"] = f"too large: {', '.join(failed)}"
    return errors
