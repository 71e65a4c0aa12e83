"""Dataclasses that are filled in as protobuf messages are, and that also take plain assignment."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from enum import EnumType
from numbers import Integral, Real
from typing import Any, Generic, Self, TypeVar, get_args, get_origin, get_type_hints

from eightfold.errors import ConfigError, nearest

T = TypeVar("T")

_PLAIN_TYPES: dict[Any, Any] = {bool: Integral, int: Integral, float: Real, str: str | os.PathLike}


class Repeated(list[T], Generic[T]):
    """A repeated field, whose items are converted as they come."""

    def __init__(self, kind: Any = None, items: Iterable[Any] = ()) -> None:
        self._kind = kind
        self.extend(items)

    def append(self, item: Any) -> None:
        super().append(converted(item, self._kind))

    def extend(self, items: Iterable[Any]) -> None:
        super().extend([converted(item, self._kind) for item in items])

    def add(self, **settings: Any) -> T:
        self.append(settings)
        return self[-1]


class Message:
    """The constants of a nested enum are attributes of the message, as they are in protobuf."""

    def __init_subclass__(cls) -> None:
        for enum in [part for part in vars(cls).values() if isinstance(part, EnumType)]:
            for name, constant in enum.__members__.items():  # type: ignore[var-annotated]
                setattr(cls, name, constant)

    def __setattr__(self, name: str, value: Any) -> None:
        kinds = get_type_hints(type(self))
        if name not in kinds:
            raise ConfigError(
                f"{type(self).__name__} has no field {name!r}. {nearest(name, kinds)}"
            )
        if not isinstance(value, _PLAIN_TYPES.get(kinds[name], object)):
            raise ConfigError(f"{name} takes the type {kinds[name].__name__}, not {value!r}.")
        super().__setattr__(name, converted(value, kinds[name]))

    def CopyFrom(self, other: Self) -> None:
        vars(self).update(vars(copy.deepcopy(converted(other, type(self)))))

    def HasField(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(type(self)(), name))


def converted(value: Any, kind: Any) -> Any:
    """`value` as a field of type `kind`: from a dict, a constant's name or a protobuf message."""
    if get_origin(kind) is Repeated:
        return Repeated(get_args(kind)[0], [value] if isinstance(value, str) else value or ())
    if get_origin(kind) is dict:
        return defaultdict(get_args(kind)[1], value or {})
    if isinstance(kind, EnumType):
        return _constant(value, kind)
    if isinstance(kind, type) and is_dataclass(kind) and not isinstance(value, kind):
        return _message(value, kind)
    return value


def _constant(value: Any, enum: Any) -> Any:
    try:
        return enum[value] if isinstance(value, str) else enum(value)
    except (KeyError, ValueError):
        hint = nearest(str(value), enum.__members__)
        raise ConfigError(f"{value!r} is not a {enum.__name__}. {hint}") from None


def _message(value: Any, kind: Any) -> Any:
    if hasattr(value, "ListFields"):
        value = {field.name: setting for field, setting in value.ListFields()}
    if not isinstance(value, Mapping | None):
        raise ConfigError(f"Expected a {kind.__name__}, not {value!r}.")
    message = kind()
    for name, setting in (value or {}).items():
        setattr(message, name, setting)
    return message
