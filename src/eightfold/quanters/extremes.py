"""Quanters that need no more than minima and maxima."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from eightfold.arithmetic import Array, Format
from eightfold.quanters.base import QuanterFactory, Range, is_number
from eightfold.statistics import Observation


class Auto(QuanterFactory):
    """The range that suits the effort: min-max, or MSE at high effort."""

    needs_histogram = False


AUTO = Auto()


class MinMax(QuanterFactory):
    """The smallest and largest values seen."""

    needs_histogram = False


class Dynamic(QuanterFactory):
    """Activation ranges that the runtime finds for each batch, so no data is needed."""

    needs_histogram = False


class AverageMinMax(QuanterFactory):
    """The mean of the samples' minima, and of their maxima."""

    needs_histogram = False

    def choose_range(self, seen: Observation, format: Format) -> Range:
        low, high = seen.extremes.total / seen.extremes.samples
        return low, high


@dataclass(frozen=True, repr=False, eq=False)
class MovingAverage(QuanterFactory):
    """An exponential average of the batches' minima and maxima, corrected for its start."""

    moving_rate: float = 0.9
    needs_histogram = False

    def choose_range(self, seen: Observation, format: Format) -> Range:
        recent = seen.extremes.recent
        low, high = np.average(recent, axis=0, weights=_decay(self.moving_rate, len(recent)))
        return low, high


@dataclass(frozen=True, repr=False, eq=False)
class FixedRange(QuanterFactory):
    """A range that the user knows. Training leaves it alone."""

    low: float
    high: float
    needs_histogram = False
    tracking = "fixed"
    exact = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(
            is_number(self.low) and is_number(self.high) and self.low < self.high,
            "a finite low below a finite high",
        )

    def choose_range(self, seen: Observation, format: Format) -> Range:
        return self.low, self.high


@dataclass(frozen=True, repr=False, eq=False)
class FakeQuanterWithAbsMaxObserver(QuanterFactory):
    """Paddle's quanter: symmetric, per tensor, a moving average of the largest magnitude."""

    moving_rate: float = 0.9
    bit_length: int = 8
    dtype: str = "float32"
    name: str | None = None
    bits: int = field(default=8, init=False)
    symmetric: bool | None = field(default=True, init=False)
    per_channel: bool | None = field(default=False, kw_only=True)
    needs_histogram = False
    tracking = "paddle"
    exact = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", self.bit_length)
        super().__post_init__()

    def choose_range(self, seen: Observation, format: Format) -> Range:
        # Paddle starts as if it had seen one batch whose largest magnitude was 1.
        peaks = np.concatenate([[1], np.abs(seen.extremes.recent).max(axis=1)])
        bound = float(np.average(peaks, weights=_decay(self.moving_rate, len(peaks))))
        return -bound, bound

    def choose_weight_ranges(self, rows: Array, format: Format) -> tuple[Array, Array]:
        return MinMax().choose_weight_ranges(rows, format)


@dataclass(frozen=True, repr=False, eq=False)
class AbsmaxObserver(QuanterFactory):
    """Paddle's observer: symmetric, per tensor, the largest magnitude ever seen."""

    quant_bits: int = 8
    bits: int = field(default=8, init=False)
    symmetric: bool | None = field(default=True, init=False)
    per_channel: bool | None = field(default=False, kw_only=True)
    needs_histogram = False
    tracking = "maximum"
    exact = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", self.quant_bits)
        super().__post_init__()


def _decay(rate: float, count: int) -> Array:
    return rate ** np.arange(count, dtype=float)[::-1]
