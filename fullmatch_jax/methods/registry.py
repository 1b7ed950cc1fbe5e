"""Every method by name. To add one, write its file and list it here."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fullmatch_jax.errors import InputError
from fullmatch_jax.methods import (
    adamatch,
    alphamatch,
    balanced_classifier,
    comatch,
    cr,
    dash,
    fixmatch,
    flexmatch,
    freematch,
    npmatch,
    objectives,
    regmixmatch,
    remixmatch,
    semco,
    shrinkmatch,
    simmatch,
    simpro,
    softmatch,
    uda,
    ups,
)
from fullmatch_jax.methods.interface import SWITCHES, Method, Options, Task
from fullmatch_jax.methods.rules import Rule

METHODS = {
    "supervised": objectives.SUPERVISED,
    "fixmatch": fixmatch.FIXMATCH,
    "fullmatch": fixmatch.FULLMATCH,
    "flexmatch": flexmatch.FLEXMATCH,
    "fullflex": flexmatch.FULLFLEX,
    "uda": uda.UDA,
    "dash": dash.DASH,
    "remixmatch": remixmatch.REMIXMATCH,
    "comatch": comatch.COMATCH,
    "simmatch": simmatch.SIMMATCH,
    "freematch": freematch.FREEMATCH,
    "softmatch": softmatch.SOFTMATCH,
    "fullsoft": softmatch.FULLSOFT,
    "adamatch": adamatch.ADAMATCH,
    "ups": ups.UPS,
    "npmatch": npmatch.NPMATCH,
    "semco": semco.SEMCO,
    "alphamatch": alphamatch.ALPHAMATCH,
    "cr": cr.CR,
    "shrinkmatch": shrinkmatch.SHRINKMATCH,
    "regmixmatch": regmixmatch.REGMIXMATCH,
    "simpro": simpro.SIMPRO,
}

# A user's own: a rule, which takes the switches, or a whole method.
OwnMethod = Callable[[Task], Rule | Method]

# The config inherits from this, and so has every method's own settings. Only the method
# reads those, through its own class, which mypy checks there.
if TYPE_CHECKING:
    AllOptions = Options
else:
    _CLASSES = dict.fromkeys(definition.options for definition in METHODS.values())
    _SUBCLASSES_FIRST = sorted(_CLASSES, key=lambda x: -len(x.__mro__))
    AllOptions = type("AllOptions", tuple(_SUBCLASSES_FIRST), {})


def create_method(name: str | OwnMethod, task: Task, options: Options) -> Method:
    """Builds a method by name, or from a user's function."""
    method = _create_alone(name, task, options)
    return balanced_classifier.add_to(method, task, options) if options.abc else method


def _create_alone(name: str | OwnMethod, task: Task, options: Options) -> Method:
    if isinstance(name, str):
        if name not in METHODS:
            raise InputError("The run has a method of its own. Pass it from Python.")
        return METHODS[name].create(task, options)
    if isinstance(own := name(task), Rule):
        return objectives.from_rule(own, task, options)
    for switch in (*SWITCHES, "logit_adjustment"):
        if options[switch]:
            raise InputError(
                f"{switch} can be added to a Rule, but not to a whole Method."
            )
    return own
