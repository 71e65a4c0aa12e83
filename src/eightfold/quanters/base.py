"""The base class of every quanter, and the registry of quanters by name."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar, Literal

import numpy as np

from eightfold.arithmetic import Array, Format
from eightfold.errors import ConfigError
from eightfold.statistics import Observation

Range = tuple[float, float]
Tracking = Literal["envelope", "average", "paddle", "maximum", "learned", "fixed"]

_REGISTRY: dict[str, type[QuanterFactory]] = {}


@dataclass(frozen=True, kw_only=True, repr=False)
class QuanterFactory:
    """The base of every quanter. A setting left at `None` is the target's choice.

    Attributes:
        bits: 2 to 8, or 16 for activations.
        symmetric: Whether the range mirrors around zero.
        per_channel: Whether each output channel of a weight has its own scale.
        block_size: For 4-bit MatMul weights, how many inputs share a scale.
        moving_rate: How much of a range is left after 250 training samples that stay inside it;
            or, for a moving average, after one batch.
    """

    bits: int = 8
    symmetric: bool | None = None
    per_channel: bool | None = None
    block_size: int | None = None
    moving_rate: float = 0.99

    needs_histogram: ClassVar[bool] = True
    tracking: ClassVar[Tracking] = "envelope"
    """How training moves an activation's range from its calibrated start."""

    def __init_subclass__(cls) -> None:
        _REGISTRY[registered_name(cls)] = cls

    def __post_init__(self) -> None:
        whole = isinstance(self.bits, int)
        self._require(whole and (2 <= self.bits <= 8 or self.bits == 16), "2 to 8 bits, or 16")
        self._require(
            is_number(self.moving_rate) and 0 <= self.moving_rate < 1,
            "a moving_rate of at least 0 and below 1",
        )
        self._require(
            self.block_size in (None, 16, 32, 64, 128, 256),
            "a block_size of 16 to 256, a power of two",
        )
        for flag in (self.symmetric, self.per_channel):
            self._require(
                isinstance(flag, bool | None), "true or false for symmetric and per_channel"
            )

    def choose_range(self, seen: Observation, format: Format) -> Range:
        """The lowest and highest values that the codes should cover."""
        return seen.low, seen.high

    def choose_weight_ranges(self, rows: Array, format: Format) -> tuple[Array, Array]:
        """The range of each row of weights, a row being all the weights that share a scale."""
        if type(self).choose_range is QuanterFactory.choose_range:
            return rows.min(axis=1), rows.max(axis=1)
        ranges = np.array([self.choose_range(Observation.of(row), format) for row in rows], "f")
        return ranges[:, 0], ranges[:, 1]

    def _instance(self, layer: Any) -> Any:
        """Return an identity, for Paddle layers that call this. The next op is quantized anyway."""
        return lambda x: x

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments that differ from its defaults."""
        known = {f.name: f for f in fields(self)}
        return {
            name: value
            for name, value in vars(self).items()
            if name not in known or (known[name].init and value != known[name].default)
        }

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({arguments})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuanterFactory) or type(other) is not type(self):
            return False
        ours, theirs = self.settings(), other.settings()
        return ours.keys() == theirs.keys() and all(
            value is theirs[name] or np.array_equal(value, theirs[name])
            for name, value in ours.items()
        )

    def __hash__(self) -> int:
        return hash((type(self), self.bits))

    def _require(self, holds: bool, what: str) -> None:
        if not holds:
            raise ConfigError(f"{self!r} is not valid: it needs {what}.")


def is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def registered() -> dict[str, type[QuanterFactory]]:
    """Every quanter class defined so far, the user's included, by name."""
    return dict(_REGISTRY)


def registered_name(cls: type) -> str:
    """A quanter's name in TOML, prefixed by its module if it clashes with a built-in name."""
    package = f"{__package__}."
    ours = [name for name, known in _REGISTRY.items() if known.__module__.startswith(package)]
    is_taken = bare_name(cls.__name__) in map(bare_name, [*ours, "float", "none"])
    is_users = not cls.__module__.startswith(package)
    return f"{cls.__module__}:{cls.__name__}" if is_taken and is_users else cls.__name__


def bare_name(word: str) -> str:
    return "".join(filter(str.isalnum, word.lower()))
