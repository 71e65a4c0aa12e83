"""The built-in quanters: those that need only extremes, then those that read a histogram."""

from dataclasses import dataclass, field

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.errors import DataError
from eightfold.quanters.base import QuanterFactory, Range, is_number
from eightfold.statistics import BINS, Histogram, Observation


class Auto(QuanterFactory):
    """The range that suits the effort: min-max, or at high effort MSE where clipping is safe."""

    needs_histogram = False


AUTO = Auto()


class Equalized(Auto):
    """`Auto`, plus per-channel smoothing scales wherever they help, at the default effort too."""


class MinMax(QuanterFactory):
    """The smallest and largest values seen."""

    needs_histogram = False


class Dynamic(QuanterFactory):
    """Activation ranges that the runtime finds for each batch, so no data is needed."""

    needs_histogram = False


class PerToken(Dynamic):
    """A dynamic range for each token of a matrix product. Other layers keep float activations.

    With `block_size=32`, each block of a token's channels has a range, at about twice the time.
    """


class AutoDynamic(Dynamic, Auto):
    """`Auto` on a target that prefers dynamic ranges. The passes may still smooth the tensor."""


class AverageMinMax(QuanterFactory):
    """The mean of the samples' minima, and of their maxima."""

    needs_histogram = False

    def choose_range(self, seen: Observation, format: Format) -> Range:
        low, high = seen.extremes.total / seen.extremes.samples
        return low, high


@dataclass(frozen=True, repr=False, eq=False)
class MovingAverage(QuanterFactory):
    """An exponential moving average of the batches' minima and maxima, with bias correction."""

    moving_rate: float = 0.9
    needs_histogram = False
    tracking = "average"

    def choose_range(self, seen: Observation, format: Format) -> Range:
        recent = seen.extremes.recent
        low, high = np.average(recent, axis=0, weights=_decay(self.moving_rate, len(recent)))
        return low, high


@dataclass(frozen=True, repr=False, eq=False)
class FixedRange(QuanterFactory):
    """A range that the user gives, which training does not change.

    On a target whose products can saturate, weights keep this range in 7 bits.
    """

    low: float
    high: float
    needs_histogram = False
    tracking = "fixed"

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

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", self.quant_bits)
        super().__post_init__()


def _decay(rate: float, count: int) -> Array:
    return rate ** np.arange(count, dtype=float)[::-1]


@dataclass(frozen=True, repr=False, eq=False)
class Percentile(QuanterFactory):
    """Clips values above `percentile` and below `lower`, by default `100 - percentile`."""

    percentile: float = 99.999
    lower: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        are_numbers = is_number(self.percentile) and is_number(self._lower_percentile)
        self._require(
            are_numbers and 0 <= self._lower_percentile < self.percentile <= 100,
            "0 <= lower < percentile <= 100",
        )

    @property
    def _lower_percentile(self) -> float:
        return 100 - self.percentile if self.lower is None else self.lower

    def choose_range(self, seen: Observation, format: Format) -> Range:
        histogram = _require_histogram(seen)
        # The exact zeros become a bin of no width.
        counts = np.insert(histogram.counts, BINS // 2, histogram.zeros)
        edges = np.insert(histogram.edges, BINS // 2, 0)
        below = np.concatenate([[0], np.cumsum(counts)]) / counts.sum()
        bounds = np.interp([self._lower_percentile / 100, self.percentile / 100], below, edges)
        low, high = np.clip(bounds, seen.low, seen.high)
        return low, high


class MSE(QuanterFactory):
    """The range with the least squared error, rounding and clipping together."""

    def choose_range(self, seen: Observation, format: Format) -> Range:
        histogram = _require_histogram(seen)
        filled = histogram.counts > 0
        values, counts = histogram.centres[filled], histogram.counts[filled]
        shares = np.geomspace(1, 0.01, 120)

        def best(lows: Array, highs: Array) -> Range:
            scale, zero_point = arithmetic.qparams(lows[:, None], highs[:, None], format)
            ends = (format.lowest - zero_point) * scale, (format.highest - zero_point) * scale
            # Rounding noise is taken as uniform, so that the bins cannot alias with the codes.
            noise = np.maximum((values - np.clip(values, *ends)) ** 2, scale**2 / 12)
            index = np.argmin(noise @ counts)
            return lows[index], highs[index]

        low, high = best(seen.low * shares, seen.high * shares)
        if not format.symmetric and seen.low < 0 < seen.high:
            low, high = best(seen.low * shares, np.full_like(shares, high))
            low, high = best(np.full_like(shares, low), seen.high * shares)
        return low, high

    def choose_weight_ranges(self, rows: Array, format: Format) -> tuple[Array, Array]:
        low, high = rows.min(axis=1, keepdims=True), rows.max(axis=1, keepdims=True)
        shares = np.linspace(1, min(format.bits / 10, 0.8), 21, dtype=np.float32)
        errors = []
        for share in shares:
            qparams = arithmetic.qparams(low * share, high * share, format)
            errors.append(np.square(arithmetic.fake_quantize(rows, *qparams, format) - rows).sum(1))
        best = shares[np.argmin(errors, axis=0)]
        return low[:, 0] * best, high[:, 0] * best


class Entropy(QuanterFactory):
    """The clipping threshold with the least KL divergence between float and quantized values."""

    def choose_range(self, seen: Observation, format: Format) -> Range:
        negative, positive = np.split(_require_histogram(seen).counts, 2)
        magnitudes = np.trim_zeros(positive + negative[::-1], "b").astype(float)
        both_signs = format.symmetric or seen.low < 0 < seen.high
        levels = 1 << format.bits - both_signs
        if len(magnitudes) <= levels:
            return seen.low, seen.high
        cuts = np.unique(np.linspace(levels, len(magnitudes), 128).astype(int))[::-1]
        cut = min(cuts, key=lambda cut: _kl_divergence(magnitudes, cut, levels))
        bound = _require_histogram(seen).edges[BINS // 2 + cut]
        return max(seen.low, -bound), min(seen.high, bound)


class LearnedStep(QuanterFactory):
    """A range that starts calibrated and is then learned by gradient descent (LSQ)."""

    tracking = "learned"

    def choose_range(self, seen: Observation, format: Format) -> Range:
        return MSE().choose_range(seen, format)

    def choose_weight_ranges(self, rows: Array, format: Format) -> tuple[Array, Array]:
        return MSE().choose_weight_ranges(rows, format)


def _require_histogram(seen: Observation) -> Histogram:
    if seen.histogram is None:
        raise DataError(
            "This quanter needs a histogram: set `needs_histogram = True` on its class."
        )
    return seen.histogram


def _kl_divergence(counts: Array, cut: int, levels: int) -> float:
    """KL divergence from `counts`, clipped at `cut`, to the same bins merged into `levels`."""
    kept = counts[:cut]
    clipped = np.append(kept[:-1], counts[cut - 1 :].sum())
    level = np.arange(cut) * levels // cut
    filled = clipped > 0
    spread = np.bincount(level, kept) / np.maximum(np.bincount(level, filled), 1)
    p, q = clipped[filled], np.maximum(spread[level][filled], 1e-4)
    # p and q share one normalizer, so that clipping most of the values can never look free.
    return float(np.sum(p * np.log(p / q)) / counts.sum())
