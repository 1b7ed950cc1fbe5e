"""Each method by name: its rule, and the switches that it has on by default."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fullmatch_jax.errors import InputError
from fullmatch_jax.methods import (
    adaptive,
    alignment,
    objectives,
    remixmatch,
    rules,
    similarity,
)
from fullmatch_jax.methods.interface import Method, Task
from fullmatch_jax.methods.rules import Rule

# A user's own: a rule, which takes the switches, or a whole method.
OwnMethod = Callable[[Task], Rule | Method]


class Options(NamedTuple):
    """A method's settings. A switch that is None is left to the method."""

    threshold: float = 0.95
    uda_threshold: float = 0.8
    unlabeled_weight: float = 1.0
    penalty_weight: float = 1.0
    alignment: bool | None = None
    anl: bool | None = None
    eml: bool | None = None
    anl_weight: float = 1.0
    eml_weight: float = 1.0
    anl_images: Any = "all"
    eml_classes: Any = "top_k"
    eml_form: Any = "bce"


class Recipe(NamedTuple):
    """How a named method is put together."""

    rule: Rule
    guard: float = 0.95  # ANL and EML leave out probabilities above its square.
    aligner: Callable[[Task], alignment.Aligner] | None = (
        None  # If it aligns by default.
    )
    full: bool = False  # Whether ANL and EML are on by default.


def create_method(name: str | OwnMethod, task: Task, options: Options) -> Method:
    """Builds a method by name, or from a user's function."""
    if name == "supervised":
        return objectives.supervised()
    if isinstance(name, str):
        recipe = find_recipe(name, task, options)
    elif isinstance(own := name(task), Rule):
        recipe = Recipe(own, options.threshold)
    elif options.alignment or options.anl or options.eml:
        raise InputError(
            "alignment, anl and eml can be added to a Rule, but not to a whole Method."
        )
    else:
        return own

    rule = recipe.rule
    if _switch(options.alignment, recipe.aligner is not None):
        rule = alignment.in_front_of(rule, (recipe.aligner or alignment.moving)(task))
    terms = objectives.Terms(
        _switch(options.anl, recipe.full),
        _switch(options.eml, recipe.full),
        recipe.guard,
        options.anl_weight,
        options.eml_weight,
        options.anl_images,
        options.eml_classes,
        options.eml_form,
    )
    if name == "remixmatch":
        return remixmatch.remixmatch(
            task, rule, terms, options.unlabeled_weight, options.penalty_weight
        )
    return objectives.pseudo_labeling(rule, terms, options.unlabeled_weight)


def find_recipe(name: str, task: Task, options: Options) -> Recipe:
    """Looks a semi-supervised method up."""
    threshold, weight = options.threshold, options.penalty_weight
    fixed = Recipe(rules.fixmatch(threshold), threshold)
    flexible = Recipe(adaptive.flexmatch(task, threshold), threshold)
    recipes = {
        "fixmatch": fixed,
        "fullmatch": fixed._replace(full=True),
        "flexmatch": flexible,
        "fullflex": flexible._replace(full=True),
        "uda": Recipe(rules.uda(options.uda_threshold), options.uda_threshold),
        "dash": Recipe(adaptive.dash(task)),
        "remixmatch": Recipe(remixmatch.guess(), aligner=alignment.moving),
        "comatch": Recipe(
            similarity.comatch(task, threshold, weight), threshold, alignment.window
        ),
        "simmatch": Recipe(
            similarity.simmatch(task, threshold, weight), threshold, alignment.window
        ),
        "freematch": Recipe(adaptive.freematch(task, weight)),
        "softmatch": Recipe(adaptive.softmatch(task), aligner=alignment.moving),
        "adamatch": Recipe(rules.adamatch(threshold), threshold, alignment.tracking),
    }
    if name not in recipes:
        raise InputError(f"The {name} method must be passed to fullmatch_jax.train.")
    return recipes[name]


def _switch(setting: bool | None, default: bool) -> bool:
    return default if setting is None else setting
