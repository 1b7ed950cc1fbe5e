"""The trainer's parts, for measurements that go below `train`."""

import numpy as np

from fullmatch_jax.experiment.data import create_augmenter
from fullmatch_jax.experiment.network import Network, create_method
from fullmatch_jax.training import feeds, setup, trainer


def create_learner(config, mesh, num_classes=10, num_images=50_000):
    """Returns a learner and its sampler, with no data."""
    names = list(map(str, range(num_classes)))
    labels = np.arange(config.num_labels) % num_classes
    method = create_method(config, names, labels, num_images)
    network = Network(config, num_classes, 3, method=method)
    sampler = feeds.create_sampler(config, method.views, create_augmenter(config))
    return trainer.create_learner(network, mesh), sampler


def start_run(config):
    """Returns a run's first state, and its feed as a context that yields `advance`."""
    made = trainer.create_trainer(setup.open_experiment(config, "never written"))
    state = made.initialize()
    return state, made.feed(state, made.experiment.data.labeled_indices)
