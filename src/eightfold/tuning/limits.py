"""Bounds a search by time and by the number of evaluations."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field

from eightfold.errors import ConfigError


class LimitReached(Exception):
    """Ends the search. Its text names the limit."""


@dataclass
class Limits:
    """They apply from the second model on, so that there is always one to return."""

    max_seconds: float | None
    max_evaluations: int
    evaluations: int = 0
    _start: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.max_seconds is not None and not self.max_seconds >= 0:
            raise ConfigError(f"max_seconds must be 0 or more, not {self.max_seconds!r}.")
        if not self.max_evaluations >= 1:
            raise ConfigError(f"max_evaluations must be 1 or more, not {self.max_evaluations!r}.")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def seconds_left(self) -> float:
        return math.inf if self.max_seconds is None else self.max_seconds - self.elapsed

    def check(self) -> None:
        if self.evaluations >= self.max_evaluations:
            raise LimitReached("max_evaluations")
        if self.evaluations and self.seconds_left <= 0:
            raise LimitReached("max_seconds")
