"""Accumulators of fixed size: for a layer's error, for a quantizer's input, and for weights."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from eightfold.arithmetic import Array, decibels
from eightfold.data import Batch
from eightfold.evaluate.metrics import SignalNoise
from eightfold.evaluate.pairing import PairedConstant, alias
from eightfold.graph.qdq.reader import QParams
from eightfold.graph.weights import channel_axis
from eightfold.statistics import Histogram

# TFLite's metrics see every value. Our own see this many values per tensor per sample.
_VALUES_A_SAMPLE = 8192
_FEWEST_POSITIONS = 8
_BINNED_A_SAMPLE = 2048
_SAMPLES_A_BINNING = 16
_MOST_KEPT = 32
_MOST_KEPT_BYTES = 64 << 20


def thinned(x: Array, axis: int, turn: int) -> Array:
    """`x` as a (channels, positions) table, with the positions subsampled if there are many."""
    table = _reshape_around_channels(x, axis)
    channels = table.shape[1]
    count, wanted = x.size // channels, max(_FEWEST_POSITIONS, _VALUES_A_SAMPLE // channels)
    if count <= wanted:
        return table.swapaxes(0, 1).reshape(channels, -1)
    outer, inner = np.divmod((_positions(count, wanted) + turn) % count, table.shape[2])
    return np.asarray(table[outer, :, inner].T)


def _reshape_around_channels(x: Array, axis: int) -> Array:
    """A view of `x` with three axes: before the channels, the channels, and after them."""
    if x.ndim < 2:
        return x.reshape(1, 1, -1)
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)


def _channel_extremes(x: Array, axis: int) -> tuple[Array, Array]:
    table = _reshape_around_channels(x, axis)
    return table.min(axis=(0, 2)), table.max(axis=(0, 2))


@lru_cache(256)
def _positions(count: int, wanted: int) -> Array:
    return np.sort(np.random.default_rng(0).choice(count, wanted, replace=False))


@dataclass
class ChannelSignalNoise(SignalNoise):
    """Signal and noise energies, also per channel as long as the channel count is constant."""

    channels: Array | None = None

    def add(self, expected: Array, actual: Array) -> None:
        by_channel = self.add_rows(expected, actual)
        if self.channels is None:
            self.channels = by_channel
        else:
            is_steady = self.channels.shape == by_channel.shape
            self.channels = self.channels + by_channel if is_steady else np.empty((2, 0))

    @property
    def measured(self) -> float | None:
        """The SQNR, or None if no value was seen, as inside a loop or an untaken branch."""
        return None if self.channels is None else self.sqnr

    def worst_channel(self) -> tuple[int, float] | None:
        """The channel with the lowest SQNR, and that SQNR. Dead channels do not count."""
        if self.channels is None or not self.channels[0].any():
            return None
        signal, noise = self.channels
        worst = int(np.divide(noise, signal, np.full_like(noise, -1), where=signal > 0).argmax())
        return worst, decibels(signal[worst], noise[worst])


class Means:
    """The mean of each metric over the samples."""

    def __init__(self, skip_nan: bool) -> None:
        self._skip_nan = skip_nan
        self._totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, name: str, value: float | Array) -> None:
        total, mean = self._totals[name], value if type(value) is float else float(np.mean(value))
        if not (self._skip_nan and math.isnan(mean)):
            total[0] += mean
            total[1] += 1

    def values(self) -> dict[str, float]:
        return {name: total / n if n else math.nan for name, (total, n) in self._totals.items()}


@dataclass
class Errors:
    """The sums behind TFLite's metrics, over one sample, which may arrive in parts."""

    count: int = 0
    total: float = 0
    squares: float = 0
    peak: float = 0

    def add(self, error: Array) -> None:
        flat = error.ravel()
        self.count += flat.size
        # Unlike `dot`, `einsum` starts no threads to compete with the runtime's.
        self.total += float(np.einsum("i->", flat))
        self.squares += float(np.einsum("i,i->", flat, flat))
        self.peak = max(float(flat.max()), -float(flat.min()), self.peak)

    def metrics(self) -> dict[str, float]:
        mean, square = self.total / self.count, self.squares / self.count
        return {
            "num_elements": float(self.count),
            "stddev": math.sqrt(max(square - mean**2, 0)),
            "mean_error": mean,
            "max_abs_error": self.peak,
            "mean_squared_error": square,
        }


@dataclass
class ActivationStatistics:
    """Statistics of an activation quantizer's input: its extremes, clipping and use of codes."""

    qparams: QParams
    error: ChannelSignalNoise = field(default_factory=ChannelSignalNoise)
    low: float = math.inf
    high: float = -math.inf
    count: int = 0
    clipped: int = 0
    clipping_noise: float = 0
    _seen: int = 0
    _peaks: Array | None = None
    _histogram: Histogram | None = None
    _unbinned: list[Array] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._used = np.zeros(self.qparams.levels, bool)

    def add(self, x: Array, axis: int, turn: int) -> None:
        """Add one sample. Extremes and clipping use all of `x`; the rest uses a subsample."""
        lows, highs = _channel_extremes(x, axis)
        if not np.isfinite([lows, highs]).all():
            x = np.nan_to_num(x, posinf=0, neginf=0)
            lows, highs = _channel_extremes(x, axis)
        peaks = np.maximum(-lows, highs)
        if self._peaks is not None:
            peaks = np.maximum(peaks, self._peaks) if len(peaks) == len(self._peaks) else peaks[:0]
        self._peaks = peaks
        qparams, some = self.qparams, thinned(x, axis, turn)
        low, high = float(lows.min()), float(highs.max())
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.count += x.size
        if low < (edge := qparams.low - qparams.scale / 2):
            self._add_clipping_error(x[x < edge] - qparams.low)
        if high > (edge := qparams.high + qparams.scale / 2):
            self._add_clipping_error(x[x > edge] - qparams.high)
        steps = qparams.steps(some)
        self.error.add(some, steps * np.float32(qparams.scale))
        self._seen += some.size
        self._used[steps.astype(np.intp) + (qparams.zero_point - qparams.lowest)] = True
        self._unbinned.append(some.ravel()[:: -(-some.size // _BINNED_A_SAMPLE) | 1].copy())
        if len(self._unbinned) == _SAMPLES_A_BINNING:
            self.histogram()

    def histogram(self) -> Histogram | None:
        """The histogram so far. Merging is slow, so values are binned several samples at a time."""
        if self._unbinned:
            new = Histogram.of(np.concatenate(self._unbinned))
            self._histogram = self._histogram.merge(new) if self._histogram else new
            self._unbinned.clear()
        return self._histogram

    def _add_clipping_error(self, excess: Array) -> None:
        self.clipped += excess.size
        self.clipping_noise += float(np.square(excess, dtype=float).sum())

    @property
    def clipped_share(self) -> float:
        return self.clipped / max(self.count, 1)

    @property
    def codes_used(self) -> float:
        return float(self._used.mean())

    @property
    def clipping_part(self) -> float:
        """The part of the range's error that comes from clipping, rather than from rounding."""
        noise = self.error.noise / max(self._seen, 1) * self.count
        return min(1.0, self.clipping_noise / noise) if noise else 0.0

    @property
    def filled(self) -> float:
        """The fraction of the quantized range that the observed values, and zero, span."""
        qparams = self.qparams
        low, high = np.clip([min(self.low, 0), max(self.high, 0)], qparams.low, qparams.high)
        return float((high - low) / (qparams.high - qparams.low))

    def outlier_channel(self) -> tuple[int, float, float] | None:
        """The channel with the largest magnitude, that magnitude, and the median channel's."""
        if self._peaks is None or np.count_nonzero(self._peaks > 0) < 3:
            return None
        live = self._peaks[self._peaks > 0]
        return int(self._peaks.argmax()), float(live.max()), float(np.median(live))


@dataclass(frozen=True)
class WeightStatistics:
    """How well a layer's weights were quantized.

    Attributes:
        bits: The width that the codes really span.
        rmse_over_scale: 0.29 for plain rounding; far more if they were clipped or altered.
        spread: The largest channel's weights over the median channel's.
    """

    sqnr: float | None
    bits: int
    per_channel: bool
    rmse_over_scale: float = 0
    spread: float = 1

    @staticmethod
    def of(weights: PairedConstant) -> WeightStatistics | None:
        stored, node = weights.stored, weights.node
        if stored.scale is None:
            return None
        steps = stored.steps()
        bits, per_channel = int(np.ptp(steps)).bit_length(), stored.scale.size > 1
        del steps
        if weights.exact is None:
            return WeightStatistics(None, bits, per_channel)
        exact, error = alias(weights.exact).numpy(), stored.values()
        error -= exact
        axes = list(range(exact.ndim))
        signal, noise = (
            np.einsum(x, axes, x, axes, [min(channel_axis(node), exact.ndim - 1)])
            for x in (exact, error)
        )
        return WeightStatistics(
            decibels(signal.sum(dtype=float), noise.sum(dtype=float)),
            bits,
            per_channel,
            math.sqrt(noise.sum() / error.size / np.square(stored.scale, dtype=float).mean()),
            math.sqrt(signal.max() / np.median(signal[signal > 0])) if signal.any() else 1,
        )


@dataclass
class Reservoir:
    """A reservoir sample of the rows seen so far, and the row with the most output noise."""

    _drawn: list[Batch] = field(default_factory=list)
    _worst: tuple[float, Batch] | None = None
    _seen: int = 0
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def add(self, row: Batch, noise: float, output_bytes: int) -> None:
        # A view would keep its whole batch alive.
        row = Batch({name: array.copy() for name, array in row.feeds.items()}, row.size)
        size = output_bytes + sum(array.nbytes for array in row.feeds.values())
        self._seen += 1
        if len(self._drawn) < min(_MOST_KEPT, max(2, _MOST_KEPT_BYTES // size)):
            self._drawn.append(row)
        elif (slot := self._random.integers(self._seen)) < len(self._drawn):
            self._drawn[slot] = row
        if self._worst is None or noise > self._worst[0]:
            self._worst = noise, row

    def rows(self) -> list[Batch]:
        """The kept rows: the noisiest first, then the rest shuffled in case the data is sorted."""
        assert self._worst is not None
        order = np.random.default_rng(0).permutation(len(self._drawn))
        others = [self._drawn[i] for i in order if self._drawn[i] is not self._worst[1]]
        return [self._worst[1], *others]
