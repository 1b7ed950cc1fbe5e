"""NP-Match (Wang et al., 2022): FlexMatch, with a neural process as its head."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fullmatch_jax.methods import alignment, flexmatch, objectives
from fullmatch_jax.methods.interface import (
    Batch,
    Definition,
    Forward,
    Method,
    Options,
    Outcome,
    Output,
    Task,
)
from fullmatch_jax.methods.rules import Evidence, mean_where
from fullmatch_jax.settings import setting

_NUM_DRAWS, _QUEUE_LENGTH = 10, 2560
_GLOROT = nn.initializers.glorot_normal()


class NpMatchOptions(Options):
    npmatch_width: int = setting(
        32,
        "Of NP-Match's codes. Its paper has a quarter of the backbone's features.",
        low=1,
        high=2**14,
    )
    npmatch_entropy: float = setting(0.4, "The most that NP-Match accepts, in nats.")


class Gaussian(NamedTuple):
    """The distribution of the latent, as two `[width]` arrays."""

    mean: Array
    deviation: Array


class Mlp(nn.Module):
    """Two dense layers, with leaky ReLU between them."""

    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = _activate(nn.Dense(self.width, kernel_init=_GLOROT)(x))
        return nn.Dense(self.width, kernel_init=_GLOROT)(x)


class NeuralProcess(nn.Module):
    """Classifies features, given codes that sum up other images and their labels."""

    num_classes: int
    width: int

    def setup(self) -> None:
        self.context_encoder, self.latent_encoder = Mlp(self.width), Mlp(self.width)
        self.mean, self.deviation = Mlp(self.width), Mlp(self.width)

    def __call__(self, features: Array) -> Array:
        """Creates the layers. Features alone give no logits, so these are zeros."""
        if self.is_initializing():
            contexts, codes = self.encode(features, jnp.zeros(len(features), int))
            self.decode(features, contexts[0], self.latent(codes[0]), codes)
        return jnp.zeros((features.shape[0], self.num_classes))

    def encode(self, features: Array, labels: Array) -> tuple[Array, Array]:
        """Returns each image's `[batch, width]` context code and latent code."""
        pairs = jnp.hstack([features, jax.nn.one_hot(labels, self.num_classes)])
        return _activate(self.context_encoder(pairs)), _activate(
            self.latent_encoder(pairs)
        )

    def latent(self, code: Array) -> Gaussian:
        """Maps a mean latent code to its distribution."""
        return Gaussian(self.mean(code), 0.1 + 0.9 * nn.softplus(self.deviation(code)))

    @nn.compact
    def decode(
        self, features: Array, context: Array, latent: Gaussian, noise: Array
    ) -> Array:
        """Returns `[draws, batch, classes]` logits, for `[draws, width]` noise."""
        latents = latent.mean + latent.deviation * noise
        shape = (len(noise), features.shape[0])
        parts = [
            jnp.broadcast_to(x, (*shape, x.shape[-1]))
            for x in (latents[:, None], features, context)
        ]
        x = Mlp(features.shape[-1], name="decoder")(jnp.concatenate(parts, axis=-1))
        return nn.Dense(self.num_classes, kernel_init=_GLOROT, name="classifier")(
            _activate(x)
        )


class Queue(NamedTuple):
    """The latest codes, in a ring whose unused rows are zero."""

    rows: Array
    end: Array
    size: Array

    @property
    def mean(self) -> Array:
        return self.rows.sum(axis=0) / self.size

    def push(self, codes: Array, mask: Array) -> "Queue":
        """Appends the codes that `mask` chooses."""
        length, places, count = len(self.rows), mask.cumsum() - 1, mask.sum()
        stays = mask & (places >= count - length)
        slots = jnp.where(stays, (self.end + places) % length, length)
        rows = self.rows.at[slots].set(lax.stop_gradient(codes), mode="drop")
        return Queue(
            rows, (self.end + count) % length, jnp.minimum(self.size + count, length)
        )


def draw(key: Array, width: int) -> Array:
    """Draws `[3, draws, width]` noise: for the weak, labeled and strong images."""
    return jax.random.normal(key, (3, _NUM_DRAWS, width))


def skew_divergence(first: Gaussian, second: Gaussian, skew: Array) -> Array:
    """Returns the Jensen-Shannon divergence about a weighted geometric mean."""
    pairs = (1 - skew, first), (skew, second)
    precision = sum(weight / x.deviation**2 for weight, x in pairs)
    mean = sum(weight * x.mean / x.deviation**2 for weight, x in pairs) / precision

    def kl(x: Gaussian) -> Array:
        ratio = x.deviation**2 * precision
        return (
            jnp.sum(ratio - jnp.log(ratio) + (x.mean - mean) ** 2 * precision - 1) / 2
        )

    return (1 - skew) * kl(first) + skew * kl(second)


def _activate(x: Array) -> Array:
    return nn.leaky_relu(x, 0.1)


def _from_queues(head: Any, state: Any, features: Array, noise: Any) -> Array:
    return head.decode(
        features, state["contexts"].mean, head.latent(state["latents"].mean), noise
    )


def _average(logits: Array) -> Array:
    """Returns the log of the draws' mean probabilities."""
    return jax.nn.logsumexp(jax.nn.log_softmax(logits), axis=0) - np.log(len(logits))


def _entropy(log_probabilities: Array) -> Array:
    return -jnp.sum(jnp.exp(log_probabilities) * log_probabilities, axis=-1)


def _cross_entropy(logits: Array, labels: Array) -> Array:
    """Returns each image's, as the mean over the draws."""
    log_probabilities = jax.nn.log_softmax(logits).mean(axis=0)
    return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=-1)[:, 0]


def _create(task: Task, options: NpMatchOptions) -> Method:
    def is_certain(evidence: Evidence) -> Array:
        return _entropy(evidence.weak.logits) <= options.npmatch_entropy

    rule, terms = objectives.apply_switches(
        flexmatch.create_rule(task, options.threshold, is_certain),
        task,
        options,
        aligner=alignment.within_batch,
    )
    # Fixed draws make a prediction repeatable. NumPy never changes this stream.
    width = options.npmatch_width
    fixed = np.random.RandomState(0).randn(_NUM_DRAWS + 2, width).astype(np.float32)

    def init() -> dict[str, Any]:
        empty = Queue(jnp.zeros((_QUEUE_LENGTH, width)), jnp.int32(0), jnp.int32(0))
        contexts, latents = (
            empty.push(jnp.array([x]), jnp.ones(1, bool)) for x in fixed[-2:]
        )
        return {"rule": rule.init(), "contexts": contexts, "latents": latents}

    def predict(state: Any, output: Output, head: nn.Module) -> Array:
        return _from_queues(head, state, output.features, fixed[:-2]).mean(axis=0)

    def loss(
        forward: Forward, state: Any, batch: Batch, step: Array, key: Array
    ) -> Outcome:
        head: Any = forward.head
        labeled, strong, weak = forward(
            [batch.labeled, batch.views["strong"]], [batch.views["weak"]]
        )
        weak_noise, labeled_noise, strong_noise = draw(key, width)
        weak = Output(_average(_from_queues(head, state, weak.features, weak_noise)))
        verdict, rule_state = rule.select(
            state["rule"], objectives.gather_evidence(weak, None, batch, step, key)
        )
        mask, guesses = verdict.weights, verdict.logits.argmax(axis=-1)

        contexts, codes = head.encode(labeled.features, batch.labels)
        _, strong_codes = head.encode(strong.features, guesses)
        context = contexts.mean(axis=0)
        prior, posterior = map(
            head.latent, (codes.mean(axis=0), mean_where(strong_codes, mask))
        )
        logits = head.decode(labeled.features, context, prior, labeled_noise)
        strong_logits = head.decode(strong.features, context, posterior, strong_noise)

        entropy = _entropy(_average(logits)).mean()
        strong_entropy = mean_where(_entropy(_average(strong_logits)), mask)
        skew = lax.stop_gradient(entropy / (entropy + strong_entropy + 1e-30))
        divergence = mask.any() * skew_divergence(prior, posterior, skew)
        consistency = mean_where(_cross_entropy(strong_logits, guesses), mask)
        unlabeled, metrics = terms.loss(
            verdict._replace(consistency=lambda _: consistency), _average(strong_logits)
        )
        unlabeled += 0.01 * options.penalty_weight * divergence
        supervised = _cross_entropy(
            objectives.adjust(logits, task, options), batch.labels
        ).mean()
        metrics |= {"supervised": supervised, "divergence": divergence}
        metrics |= objectives.describe_verdict(
            verdict, metrics["k"], batch.hidden_labels
        )

        # As in the authors' code, the contexts go in again if an image was accepted.
        every = jnp.ones(len(codes), bool)
        state = {
            "rule": rule_state,
            "contexts": state["contexts"]
            .push(contexts, every)
            .push(contexts, every & mask.any()),
            "latents": state["latents"].push(codes, every).push(strong_codes, mask),
        }
        return supervised + options.unlabeled_weight * unlabeled, state, metrics

    head = NeuralProcess(task.num_classes, width)
    return Method(("weak", "strong"), init, loss, None, head, predict, clip_norm=3)


NPMATCH = Definition(_create, NpMatchOptions)
