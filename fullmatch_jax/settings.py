"""How a setting is declared, and how its value is checked."""

import dataclasses
import difflib
import inspect
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from ml_collections import FieldReference

from fullmatch_jax.errors import InputError

if TYPE_CHECKING:
    # The real class has `__getattr__`, with which mypy would accept a mistyped setting.
    class ConfigDict:
        def __init__(self, values: dict[str, Any], **options: bool) -> None: ...
        def __getitem__(self, name: str) -> Any: ...
        def __setitem__(self, name: str, value: Any) -> None: ...
        def get(self, name: str) -> Any: ...
        def keys(self) -> list[str]: ...
        def lock(self) -> Any: ...
else:
    from ml_collections import ConfigDict


@dataclasses.dataclass
class Setting:
    """One field of a `Settings` class. Its annotation there gives its type."""

    default: Any
    help: str
    limits: tuple[float, float]
    choices: Sequence[str]
    may_change: bool

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.type = name, inspect.get_annotations(owner)[name]
        self.is_optional = type(None) in get_args(self.type)
        if self.is_optional:
            self.type = get_args(self.type)[0]
        if get_origin(self.type) is Literal:
            self.type, self.choices = str, get_args(self.type)

    def __get__(self, settings: "Settings | None", owner: type) -> Any:
        return self if settings is None else settings[self.name]

    def check(self, value: Any) -> Any:
        """Returns a value in the setting's type. It may come as text."""
        if self.is_optional and str(value).lower() == "none":
            return None
        try:
            if self.choices and value not in self.choices:
                raise ValueError(f"one of {', '.join(self.choices)}")
            return _convert(value, self.type, *self.limits)
        except ValueError as expected:
            message = f"{self.name} must be {expected}, not {value!r}."
            raise InputError(message) from None


def setting(
    default: Any,
    help: str,
    *,
    low: float = 0,
    high: float = 2**31 - 1,
    choices: Sequence[str] = (),
    may_change: bool = False,
) -> Any:
    """Declares a setting. `may_change` lets a resumed run have another value."""
    return Setting(default, help, (low, high), choices, may_change)


class Settings(ConfigDict):
    """A locked `ConfigDict` of the settings that its class and its bases declare."""

    def __init__(self, **values: Any) -> None:
        self.check_names(values)
        fields = {}
        for name, declared in self.declared().items():
            fields[name] = values.get(name, declared.default)
            # Config flags need a type where the value is None.
            if declared.is_optional:
                fields[name] = _typed_reference(fields[name], declared.type)
        # `Setting.check` is stricter than ConfigDict, and takes 1e3 for a whole number.
        super().__init__(fields, type_safe=False, sort_keys=False)
        self.lock()

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        """Returns each setting by its name."""
        found: dict[str, Setting] = {}
        for owner in cls.__mro__:
            for name, field in vars(owner).items():
                if (
                    isinstance(field, Setting)
                    and found.setdefault(name, field) is not field
                ):
                    raise TypeError(f"The setting {name} is declared twice.")
        return found

    @classmethod
    def check_names(cls, names: Iterable[str]) -> None:
        """Refuses a name that is no setting's, and suggests one that is."""
        known = cls.declared()
        if unknown := [str(name) for name in names if name not in known]:
            similar = difflib.get_close_matches(unknown[0], known, n=1)
            hint = f"Did you mean {similar[0]}?" if similar else "--help lists them."
            raise InputError(f"Unknown setting {unknown[0]!r}. {hint}")


def _typed_reference(value: Any, kind: type) -> FieldReference:
    reference = FieldReference(None, field_type=kind)
    reference.set(value, type_safe=False)
    return reference


def _convert(value: Any, kind: Any, low: float, high: float) -> Any:
    """Converts to `kind`, or raises a ValueError that says what was expected."""
    if get_origin(kind) is tuple:
        parts = str(value).strip("()[], ").replace(",", " ").split()
        parts = list(value) if isinstance(value, tuple | list) else parts
        if len(parts) not in (1, 3):
            raise ValueError("one number or three")
        return tuple(_convert(part, float, low, high) for part in parts)
    if kind is bool:
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise ValueError("true or false")
        return str(value).lower() in ("true", "1")
    if kind is str:
        if not isinstance(value, str | os.PathLike):
            raise ValueError("text")
        return os.fspath(value)
    try:
        number = float(value if isinstance(value, numbers.Real) else str(value))
    except ValueError:
        number = math.nan
    if not low <= number <= high or (kind is int and not number.is_integer()):
        noun = "a whole number" if kind is int else "a number"
        raise ValueError(f"{noun} from {low} to {high}")
    return kind(number)
