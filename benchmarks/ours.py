"""Our side of each comparison. Whole steps are timed through the command instead."""

import itertools
from pathlib import Path

import jax
import numpy as np

import fullmatch_jax
from benchmarks import contestant, parts
from fullmatch_jax import augment as augmentation
from fullmatch_jax import losses
from fullmatch_jax.data import streaming
from fullmatch_jax.data.sampling import Pool
from fullmatch_jax.evaluation import scores as evaluation
from fullmatch_jax.experiment import data as experiment
from fullmatch_jax.experiment.network import Network
from fullmatch_jax.runtime import devices, hardware


def augment(data):
    """Makes strong views on the host, by the policy that USB has."""
    images = np.load(data)["train_images"][:64]
    strong = augmentation.Augmenter(augmentation.POLICIES["torchssl"]).strong

    @jax.jit
    def make_views(seed, images):
        keys = jax.random.split(jax.random.key(seed), len(images))
        return augmentation.map_images(strong, keys, images)

    for seed in itertools.count():
        np.asarray(make_views(seed, images))
        yield


def feed(**settings):
    config = fullmatch_jax.load_config("imagenet", **settings)
    dataset, labeled, _ = experiment.load_data(config)
    for _ in streaming.stream(
        dataset.train.images,
        experiment.source_shape(config, 3),
        parts.create_learner(config, devices.create_mesh())[1],
        Pool(np.int32(0), dataset.train.labels, labeled),
        range(config.num_steps),
        augment=True,
        num_threads=hardware.num_cores(),
    ):
        yield


def evaluate(**settings):
    config = fullmatch_jax.load_config("cifar10", **settings)
    fullmatch_jax.tune_process()
    mesh = devices.create_mesh()
    learner, _ = parts.create_learner(config, mesh)
    state = devices.jit(learner.init, mesh)(0)
    score = evaluation.create_evaluator(
        Network(config, 10, 3).whole(mesh),
        experiment.load_data(config).dataset.held_out,
        learner.input_shape,
        mesh,
        config.eval_batch_size,
        keep_decoded=True,
    )
    while True:
        score(state.variables)
        yield


def predict(backbone, side, data, count):
    fullmatch_jax.tune_process()
    paths = sorted(Path(data).glob("*/*"))
    settings = {"image_size": side, "num_steps": 1, "cached_views": 1, "folds": 0}
    run = Path("..", Path(backbone).name)
    if not run.exists():
        labeled = paths[:2], [0, 1]
        fullmatch_jax.fit(labeled, workdir=run, backbone=backbone, **settings)
    predictor = fullmatch_jax.Predictor(run)
    while True:
        predictor(paths[:count])
        yield


def loss(num_classes, batch_size):
    gradient = jax.jit(
        jax.value_and_grad(lambda *logits: losses.fullmatch_loss(*logits).total, 1)
    )
    weak, noise = jax.random.normal(jax.random.key(0), (2, batch_size, num_classes))
    weak, strong = 4 * weak, 4 * weak + noise
    while True:
        jax.block_until_ready(gradient(weak, strong))
        yield


if __name__ == "__main__":
    contestant.main(
        {task.__name__: task for task in (augment, feed, evaluate, predict, loss)}
    )
