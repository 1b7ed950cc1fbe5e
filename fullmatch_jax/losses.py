"""FullMatch's losses, as pure functions of logits.

Chen et al., "Boosting Semi-Supervised Learning by Exploiting All Unlabeled Data",
CVPR 2023 (https://arxiv.org/abs/2303.11066). Where the paper and the authors' code
differ, these follow the code, which produced the paper's tables.

Throughout, `weak_logits` and `strong_logits` are a model's outputs for two views of
the same unlabeled images. No gradient reaches the weak logits or a mask. Results are
float32 whatever comes in, and ties between classes go to the lower index.
"""

import math
from collections.abc import Hashable
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

AnlImages = Literal["all", "accepted", "rejected"]
EmlClasses = Literal["top_k", "all"]
EmlForm = Literal["bce", "ce"]

# Differences of logits this large, summed over a batch, still fit in float32.
_LARGEST_LOGIT = 1e30


class FullMatchLoss(NamedTuple):
    """Scalars for one batch. Only `total` includes the two loss weights."""

    total: Array
    consistency: Array
    anl: Array
    eml: Array
    k: Array


def confidence_mask(weak_logits: ArrayLike, threshold: ArrayLike = 0.95) -> Array:
    """Says which images are confident enough to get a pseudo-label.

    Args:
        weak_logits: `[batch, classes]`.
        threshold: The least probability to accept; a scalar or `[batch]`.

    Returns:
        `[batch]` booleans.
    """
    return jax.nn.softmax(_as_logits(weak_logits)).max(axis=-1) >= threshold


def class_rank(logits: ArrayLike, labels: ArrayLike) -> Array:
    """Finds each label's place among the classes, where 1 is the most probable.

    Args:
        logits: `[batch, classes]`.
        labels: `[batch]` integers.

    Returns:
        `[batch]` integers from 1 to `classes`.
    """
    logits = _as_logits(logits)
    labels = jnp.asarray(labels)[..., None]
    own = jnp.take_along_axis(logits, labels, axis=-1)
    earlier = jnp.arange(logits.shape[-1]) < labels
    return 1 + jnp.sum((logits > own) | ((logits == own) & earlier), axis=-1)


def consistency_loss(
    weak_logits: ArrayLike,
    strong_logits: ArrayLike,
    threshold: ArrayLike = 0.95,
    *,
    mask: ArrayLike | None = None,
) -> Array:
    """FixMatch's loss: the strong view's cross-entropy against the pseudo-label.

    Args:
        weak_logits: `[batch, classes]`.
        strong_logits: `[batch, classes]`.
        threshold: The confidence that a pseudo-label needs.
        mask: `[batch]` booleans or weights, to use in place of the threshold.

    Returns:
        `[batch]` losses, zero for rejected images. Take the mean over all of them.
    """
    weak, strong = _as_pair(weak_logits, strong_logits)
    pseudo_labels = weak.argmax(axis=-1, keepdims=True)
    log_p = jnp.take_along_axis(jax.nn.log_softmax(strong), pseudo_labels, axis=-1)
    return _image_weights(weak, threshold, mask) * -log_p[..., 0]


def adaptive_k(
    weak_logits: ArrayLike,
    strong_logits: ArrayLike,
    *,
    coverage: float = 1.0,
    axis_name: Hashable | None = None,
) -> Array:
    """Finds the least k at which every strong top k holds the weak view's best class.

    Args:
        weak_logits: `[batch, classes]`.
        strong_logits: `[batch, classes]`.
        coverage: The fraction of the images for which that must hold. The paper's is
            1, with which a single image can raise k to `classes`.
        axis_name: The mapped axis over which the batch is split, if any.

    Returns:
        An integer scalar from 2 to `classes`.
    """
    weak, strong = _as_pair(weak_logits, strong_logits)
    ranks = class_rank(strong, weak.argmax(axis=-1))
    if coverage < 1:
        ranks = ranks if axis_name is None else lax.all_gather(ranks, axis_name)
        ranks = jnp.sort(ranks, axis=None)[: math.ceil(round(coverage * ranks.size, 6))]
    k = ranks.max(initial=2)
    return k if axis_name is None else lax.pmax(k, axis_name)


def negative_labels(weak_logits: ArrayLike, k: ArrayLike) -> Array:
    """Marks the classes that the weak view ranks below its top k.

    Args:
        weak_logits: `[batch, classes]`.
        k: An integer scalar from 1 to `classes`. It may be traced.

    Returns:
        `[batch, classes]` booleans, with exactly `classes - k` true in each row.
    """
    weak = lax.stop_gradient(_as_logits(weak_logits))
    # Unlike `lax.top_k`, a sort needs no static k and stays on its device. It is
    # several times faster on integers alone than on floats with their indices.
    keys = lax.sort(_flip_negatives(weak.view(jnp.int32)), is_stable=False)
    kth_key = lax.dynamic_index_in_dim(keys, weak.shape[-1] - jnp.asarray(k), axis=-1)
    kth = _flip_negatives(kth_key).view(jnp.float32)
    places_left = k - jnp.sum(weak > kth, axis=-1, keepdims=True)
    tied = weak == kth
    return (weak < kth) | (tied & (tied.cumsum(axis=-1) > places_left))


def anl_loss(
    weak_logits: ArrayLike,
    strong_logits: ArrayLike,
    k: ArrayLike,
    threshold: ArrayLike = 0.95,
) -> Array:
    """Adaptive Negative Learning: `-sum(log(1 - p))` over the negative labels.

    Args:
        weak_logits: `[batch, classes]`.
        strong_logits: `[batch, classes]`, whose softmax is `p`.
        k: An integer scalar, as from `adaptive_k`.
        threshold: A class with `p > threshold ** 2` is left out.

    Returns:
        `[batch]` losses.
    """
    weak, strong = _as_pair(weak_logits, strong_logits)
    p, _, log_not_p = _probabilities(strong)
    active = negative_labels(weak, k) & (p <= jnp.square(threshold))
    return jnp.sum(-log_not_p, axis=-1, where=active)


def eml_loss(
    weak_logits: ArrayLike,
    strong_logits: ArrayLike,
    k: ArrayLike | None = None,
    threshold: ArrayLike = 0.95,
    *,
    mask: ArrayLike | None = None,
    form: EmlForm = "bce",
    axis_name: Hashable | None = None,
) -> Array:
    """Entropy Meaning Loss: evens out the probabilities of a pseudo-label's rivals.

    The rivals are the classes that the weak view ranks 2 to k. With `d` the mean of
    their `p`, each costs `-d * log(p) - (1 - d) * log(1 - p)`. The gradient passes
    through `d` too.

    Args:
        weak_logits: `[batch, classes]`.
        strong_logits: `[batch, classes]`, whose softmax is `p`.
        k: An integer scalar, as from `adaptive_k`. None makes all other classes rivals.
        threshold: The confidence that a pseudo-label needs. Also, with or without
            `mask`, a rival with `p > threshold ** 2` is left out.
        mask: `[batch]` booleans or weights, to choose images in place of the threshold.
        form: "bce", or "ce" for the `-d * log(p)` half alone.
        axis_name: The mapped axis over which the batch is split, if any.

    Returns:
        A scalar: the mean over all counted rivals in the batch, or 0 if there is none.
    """
    _check_choice("form", form, EmlForm)
    weak, strong = _as_pair(weak_logits, strong_logits)
    p, log_p, log_not_p = _probabilities(strong)
    rivals = ~_is_best(weak)
    if k is not None:
        rivals &= ~negative_labels(weak, k)
    num_rivals = jnp.maximum(rivals.sum(axis=-1, keepdims=True), 1)
    target = jnp.sum(p, axis=-1, where=rivals, keepdims=True) / num_rivals
    costs = -target * log_p
    if form == "bce":
        costs -= (1 - target) * log_not_p

    active = rivals & (p <= jnp.square(threshold))
    weights = _image_weights(weak, threshold, mask)[..., None] * active
    total, count = jnp.sum(weights * costs), jnp.sum(weights)
    if axis_name is not None:
        total, count = lax.psum((total, count), axis_name)
    return total / jnp.maximum(count, 1e-10)


def fullmatch_loss(
    weak_logits: ArrayLike,
    strong_logits: ArrayLike,
    threshold: ArrayLike = 0.95,
    *,
    mask: ArrayLike | None = None,
    anl_weight: ArrayLike = 1.0,
    eml_weight: ArrayLike = 1.0,
    anl_images: AnlImages = "all",
    anl_coverage: float = 1.0,
    eml_classes: EmlClasses = "top_k",
    eml_form: EmlForm = "bce",
    axis_name: Hashable | None = None,
) -> FullMatchLoss:
    """FullMatch's whole unlabeled loss: consistency, ANL and EML.

    Add `total` to the cross-entropy of your labeled images.

    Args:
        weak_logits: `[batch, classes]`.
        strong_logits: `[batch, classes]`.
        threshold: The confidence that a pseudo-label needs. Also, with or without
            `mask`, ANL and EML leave out strong probabilities above its square.
        mask: `[batch]` booleans or weights in [0, 1] from another confidence rule.
            FlexMatch's mask makes this FullFlex.
        anl_weight: The paper's alpha.
        eml_weight: The paper's beta.
        anl_images: ANL on "all" images, or only on those with a pseudo-label
            ("accepted") or without one ("rejected"). The divisor stays `batch`.
        anl_coverage: The fraction of the images that decides k; see `adaptive_k`.
        eml_classes: The rivals are the rest of the "top_k", or "all" other classes,
            as in the paper's runs of EML without ANL.
        eml_form: "bce" or "ce"; see `eml_loss`.
        axis_name: The axis of `pmap` or `shard_map` over which the batch is split.
            Every result is then that of the whole batch, on each device.

    Returns:
        The scalars `total`, `consistency`, `anl`, `eml` and `k`.

    Example:
        >>> weak = jnp.array([[6.0, 1.0, 0.0, -1.0], [0.0, 1.0, 2.0, -1.0]])
        >>> strong = jnp.array([[2.0, 1.0, 0.0, 0.0], [1.5, 2.0, 1.0, 0.0]])
        >>> out = fullmatch_loss(weak, strong)
        >>> print(f"{out.total:.3f} with k = {out.k}")
        0.773 with k = 3
    """
    _check_choice("anl_images", anl_images, AnlImages)
    _check_choice("eml_classes", eml_classes, EmlClasses)
    weak, strong = _as_pair(weak_logits, strong_logits)
    weights = _image_weights(weak, threshold, mask)
    k = adaptive_k(weak, strong, coverage=anl_coverage, axis_name=axis_name)

    consistency = consistency_loss(weak, strong, mask=weights).mean()
    anl = anl_loss(weak, strong, k, threshold)
    if anl_images != "all":
        anl *= weights if anl_images == "accepted" else 1 - weights
    anl = anl.mean()
    if axis_name is not None:
        consistency, anl = lax.pmean((consistency, anl), axis_name)
    eml = eml_loss(
        weak,
        strong,
        k if eml_classes == "top_k" else None,
        threshold,
        mask=weights,
        form=eml_form,
        axis_name=axis_name,
    )
    total = consistency + anl_weight * anl + eml_weight * eml
    return FullMatchLoss(total, consistency, anl, eml, k)


def _as_logits(logits: ArrayLike) -> Array:
    logits = jnp.asarray(logits, jnp.float32)
    if logits.ndim < 1 or logits.shape[-1] < 2:
        raise ValueError(
            f"Logits need at least two classes on the last axis, got {logits.shape}."
        )
    # Not `clip`: it halves the gradient at the limit each time that it is applied.
    too_large = jnp.abs(logits) > _LARGEST_LOGIT
    return jnp.where(too_large, jnp.sign(logits) * _LARGEST_LOGIT, logits)


def _as_pair(weak_logits: ArrayLike, strong_logits: ArrayLike) -> tuple[Array, Array]:
    weak, strong = _as_logits(weak_logits), _as_logits(strong_logits)
    if weak.shape != strong.shape:
        raise ValueError(
            f"Weak and strong logits differ in shape: {weak.shape} and {strong.shape}."
        )
    return lax.stop_gradient(weak), strong


def _image_weights(weak: Array, threshold: ArrayLike, mask: ArrayLike | None) -> Array:
    if mask is None:
        mask = confidence_mask(weak, threshold)
    weights = jnp.asarray(mask, jnp.float32)
    if weights.shape != weak.shape[:-1]:
        raise ValueError(
            f"The mask must have shape {weak.shape[:-1]}, got {weights.shape}."
        )
    return lax.stop_gradient(weights)


def _flip_negatives(bits: Array) -> Array:
    """Maps a float's bits to an integer that sorts as the float does, and back."""
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _is_best(logits: Array) -> Array:
    return jnp.arange(logits.shape[-1]) == logits.argmax(axis=-1, keepdims=True)


def _probabilities(logits: Array) -> tuple[Array, Array, Array]:
    """Returns `p`, `log(p)` and `log(1 - p)`, finite even where `p` rounds to 1."""
    log_p = jax.nn.log_softmax(logits)
    p = jnp.exp(log_p)
    # Only the best class can pass one half. Its complement is the sum of the others.
    best = _is_best(logits)
    log_others = jax.nn.logsumexp(
        jnp.where(best, -jnp.inf, log_p), axis=-1, keepdims=True
    )
    return p, log_p, jnp.where(best, log_others, jnp.log1p(-jnp.where(best, 0, p)))


def _check_choice(name: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, got {value!r}.")
