"""RegMixMatch (Han et al., 2025): FreeMatch, and a second pass on mixed images."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fullmatch_jax.methods import freematch, objectives
from fullmatch_jax.methods.interface import (
    Batch,
    Definition,
    Forward,
    Method,
    Options,
    Outcome,
    Task,
)
from fullmatch_jax.methods.rules import mean_where
from fullmatch_jax.settings import setting

# From this many labels per class, the labeled images are mixed like sure ones.
_MANY_LABELS = 100


class RegMixMatchOptions(Options):
    regmixmatch_threshold: float = setting(
        0.999, "The confidence from which RegMixMatch takes an image as sure.", high=1
    )
    regmixmatch_unsure_weight: float = setting(
        1.0, "Multiplies RegMixMatch's loss on the other images."
    )


class Box(NamedTuple):
    """Where a donor is pasted, as fractions of the image's side."""

    side: Array
    center: Array  # [2]


class Draws(NamedTuple):
    """One step's random choices. The last two are uniform, with one for each image."""

    sure_box: Box
    unsure_box: Box
    by_class: Array  # Whether an unsure image's donor has its predicted class.
    order: Array  # Shuffles the sure images.
    picks: Array  # Chooses each unsure image's donor.


def draw(key: Array, count: int) -> Draws:
    """Draws a step's choices, for the whole batch."""
    keys = iter(jax.random.split(key, 6))

    def box(concentration: float) -> Box:
        area = jax.random.beta(next(keys), concentration, concentration)
        return Box(0.1 + 0.7 * jnp.sqrt(area), jax.random.uniform(next(keys), (2,)))

    order, picks = jax.random.uniform(next(keys), (2, count))
    return Draws(box(1), box(16), jax.random.bernoulli(next(keys)), order, picks)


def resize_mix(images: Array, donors: Array, box: Box) -> tuple[Array, Array]:
    """Shrinks each donor's middle into a box. Returns the images and the box's area."""
    inside = []
    for axis, center in zip((1, 2), box.center, strict=True):
        size = images.shape[axis]
        middle, half = (center * size).astype(int), (box.side * size).astype(int) // 2
        start, stop = jnp.maximum(middle - half, 0), jnp.minimum(middle + half, size)
        places, crop = jnp.arange(size), int(0.9 * size)
        nearest = (places - start) * crop // jnp.maximum(stop - start, 1)
        donors = donors.take((size - crop) // 2 + nearest, axis, mode="clip")
        inside.append((start <= places) & (places < stop))
    rows, columns = inside
    mask = rows[:, None] & columns
    return jnp.where(mask[..., None], donors, images), mask.mean()


def _shuffle_among(chosen: Array, order: Array) -> Array:
    """Returns a partner for each `chosen` row, such that they form a permutation."""
    members = jnp.argsort(~chosen, stable=True)
    shuffled = jnp.argsort(jnp.where(jnp.arange(len(order)) < chosen.sum(), order, 2))
    return members[shuffled[chosen.cumsum() - 1]]


def _pick(allowed: Array, picks: Array) -> Array:
    """Returns for each row one of its `allowed` columns, or itself if it has none."""
    counts = allowed.sum(axis=-1)
    passed = allowed.cumsum(axis=-1) > (picks * counts).astype(int)[:, None]
    return jnp.where(counts > 0, passed.argmax(axis=-1), jnp.arange(len(allowed)))


def _mix(
    images: Array, targets: Array, partners: Array, box: Box
) -> tuple[Array, Array]:
    mixed, area = resize_mix(images, images[partners], box)
    return mixed, (1 - area) * targets + area * targets[partners]


def _create(task: Task, options: RegMixMatchOptions) -> Method:
    rule, terms = objectives.apply_switches(
        freematch.create_rule(task, 10 * options.penalty_weight),
        task,
        options,
        threshold=objectives.DEFAULT_THRESHOLD,
    )
    has_many_labels = len(task.labels) >= _MANY_LABELS * task.num_classes

    def loss(
        forward: Forward, state: Any, batch: Batch, step: Array, key: Array
    ) -> Outcome:
        verdict, (total, state, metrics) = objectives.teach(
            rule, terms, task, forward, state, batch, step, key
        )
        # From here on, the labeled rows come first and count as sure.
        count, images = (
            len(batch.labels),
            jnp.concatenate([batch.labeled, batch.views["strong"]]),
        )
        guesses = jnp.concatenate(
            [
                jax.nn.one_hot(batch.labels, task.num_classes),
                jax.nn.softmax(verdict.logits),
            ]
        )
        classes, confidence = guesses.argmax(axis=-1), guesses.max(axis=-1)
        is_sure = confidence >= options.regmixmatch_threshold
        targets = jnp.where(
            is_sure[:, None], jax.nn.one_hot(classes, task.num_classes), guesses
        )
        is_taught = is_sure.at[:count].set(has_many_labels)

        draws = draw(key, len(images))
        partners = _shuffle_among(is_taught, draws.order)
        allowed = is_sure & (~draws.by_class | (classes[:, None] == classes))
        sure = _mix(images, targets, partners, draws.sure_box)
        unsure = _mix(images, targets, _pick(allowed, draws.picks), draws.unsure_box)
        # An unsure image with no donor stays as it is.
        choose = jax.vmap(jnp.where)
        unsure_images = choose(allowed.any(axis=-1), unsure[0], images)
        mixed = choose(is_sure, sure[0], unsure_images)

        # The labeled and the unlabeled rows are each sharded, so they go in apart.
        first = 0 if has_many_labels else count
        outputs = forward([x for x in (mixed[first:count], mixed[count:]) if len(x)])
        logits = jnp.concatenate([output.logits for output in outputs])
        costs = optax.softmax_cross_entropy(logits, sure[1][first:])
        errors = optax.squared_error(jax.nn.softmax(logits), unsure[1][first:])
        sure_mix = costs.sum(where=is_taught[first:]) / task.num_unlabeled
        unsure_mix = mean_where(errors.mean(axis=-1), ~is_sure[first:])
        unsure_mix *= mean_where(confidence**3, ~is_sure)

        metrics |= {"sure_mix": sure_mix, "unsure_mix": unsure_mix}
        mix_loss = sure_mix + options.regmixmatch_unsure_weight * unsure_mix
        return total + options.unlabeled_weight * mix_loss, state, metrics

    return Method(("weak", "strong"), rule.init, loss)


REGMIXMATCH = Definition(_create, RegMixMatchOptions, needs_pixels=True)
