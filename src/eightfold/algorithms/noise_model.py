"""Searches for the smoothing scales that give a layer the least rounding noise.

Rounding to a step d adds noise of variance d² / 12 to each value (Bennett, 1948). With a smoothing
scale s_c on each input channel c, the noise at a layer's outputs o is

    12 noise(s) = d_x(s)² sum_c e_c / s_c²  +  sum_o d_o(s)² sum_c p_c s_c²

where d_x is the activation's step and d_o that of output o's weights, e_c is the energy of the
weights that read channel c, and p_c is that channel's power. The scales trade one term against the
other. The constants were set on the models of `benchmarks/`, by their SQNR on unseen data.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from eightfold.algorithms.caution import Caution, water_filled
from eightfold.arithmetic import Array, Format
from eightfold.graph.weights import Weights
from eightfold.rewrites.base import recordable
from eightfold.statistics import Moments

FEWEST_VALUES = 8
"""With fewer values than this, calibration says nothing of a channel's range."""

_SAMPLED_OUTPUTS = 256  # A wide layer's noise is estimated from this many output channels.
_AT_THE_FLOOR = 0.99  # A channel within 1% of the tensor's minimum is at an activation's bound.
# A channel's range grows by 3% for each standard deviation that its extreme lies out, up to 40%.
_MARGIN_PER_DEVIATION, _LARGEST_MARGIN = 0.03, 0.4
# An ordinary channel's extent is within this quantile of all, and within 3 times their median.
_ORDINARY_QUANTILE, _ORDINARY_MEDIANS = 0.98, 3


@dataclass(frozen=True)
class SmoothingSearch:
    """The settings of SmoothQuant's search: candidate scales, and headroom for outliers.

    Attributes:
        alphas: SmoothQuant's migration strengths.
        shrunk_shares: Other candidates shrink only these shares of the channels, the widest ones.
        largest_scale: No channel is multiplied or divided by more.
        outlier_ratio: A sample is an outlier if it reaches this many times as far as the next.
        outlier_growth: The next outlier may be this many times as large as any that was seen.
        headrooms: How much of the largest outlier to be expected every channel has room for.
    """

    alphas: tuple[float, ...] = (0.5, 0.65, 0.8, 0.9, 1.0)
    shrunk_shares: tuple[float, ...] = (0.002, 0.01, 0.05, 0.2, 0.5, 0.8)
    largest_scale: float = 2.0**12
    outlier_ratio: float = 1.5
    outlier_growth: float = 1.3
    headrooms: tuple[float, ...] = (0, 0.3, 0.55, 1)


@dataclass(frozen=True)
class Channels:
    """Per-channel calibration statistics of a tensor, from `count` values in each channel.

    `runner_up` holds the lows and the highs with each channel's most extreme sample left out.
    A channel's extents are the distances from its mean down to its low, and up to its high.
    """

    low: Array
    high: Array
    mean: Array
    variance: Array
    runner_up: Array
    count: int

    @classmethod
    def of(cls, moments: Moments) -> Channels:
        mean = np.atleast_2d(moments.total).mean(axis=0) / moments.count
        variance = np.maximum(moments.squares / moments.count - mean**2, 0)
        ends = moments.lows, moments.highs
        runner_up = np.array([rows[1] if len(rows) > 1 else mean for rows in ends])
        return cls(moments.lows[0], moments.highs[0], mean, variance, runner_up, moments.count)

    def with_headroom(self, ceiling: float, headroom: float) -> Channels:
        """Widen each channel's range, since its extremes rest on few values and would clip.

        `headroom` is how far from its mean an outlier may drive any channel.
        """
        centre, extents = self._extents()
        # Assume no channel exceeds its extreme by more than any extreme exceeded its runner-up.
        factors = (extents / floored(np.abs(self.runner_up - centre))).max(axis=1, keepdims=True)
        for_outliers = np.minimum(headroom, extents * factors)
        below, above = np.maximum([self._widened(side) for side in extents], for_outliers)
        lowest = self.low.min()
        floor = lowest if np.median(self.low) <= _AT_THE_FLOOR * lowest else -np.inf
        low, high = np.maximum(centre - below, floor), np.minimum(centre + above, ceiling)
        return replace(self, low=low, high=high)

    def water_filled(self, seen: Channels, energy: Array, quantile: float) -> Channels:
        """These ranges, widened around their means to the water-filling level of `seen`."""
        centre, extents = seen._extents()
        below, above = water_filled(extents, floored(energy), quantile)
        low = np.minimum(self.low, np.maximum(centre - below, self.low.min()))
        high = np.maximum(self.high, np.minimum(centre + above, self.high.max()))
        return replace(self, low=low, high=high)

    def outliers(self, ratio: float) -> Array:
        """Each channel's outlier: an extent over `ratio` times the second largest, or else zero."""
        extents = np.abs([self.low, self.high] - self.mean)
        is_outlier = extents > ratio * np.abs(self.runner_up - self.mean)
        return np.asarray(np.where(is_outlier, extents, 0).max(axis=0))

    def _extents(self) -> tuple[Array, Array]:
        centre = np.clip(self.mean, self.low, self.high)
        return centre, np.array([centre - self.low, self.high - centre])

    def _widened(self, extent: Array) -> Array:
        """Add a margin to each extent, larger the more standard deviations out its extreme lies."""
        is_alive = self.variance > 0
        deviations = extent / np.sqrt(np.where(is_alive, self.variance, np.inf))
        own = extent * (1 + np.minimum(_MARGIN_PER_DEVIATION * deviations, _LARGEST_MARGIN))
        # A channel that seldom fires may yet reach as far as the widest of the ordinary ones.
        alive = extent[is_alive] if is_alive.any() else extent
        ordinary = min(np.quantile(alive, _ORDINARY_QUANTILE), _ORDINARY_MEDIANS * np.median(alive))
        conceivable = np.where(is_alive, extent * (deviations / 2) ** 2, np.inf)
        return np.asarray(np.maximum(own, np.minimum(ordinary, conceivable)))


@dataclass(frozen=True)
class Consumer:
    """The noise model of a layer that reads a smoothed tensor, as a function of the scales.

    Attributes:
        peaks: The largest magnitudes over the taps, as (groups, sampled outputs, inputs).
        shares: How much the noise of one weight of each of those outputs counts.
        energy: For each input channel, how much of its noise reaches the outputs.
        power: For each input channel, how much of a weight's noise it passes on.
    """

    peaks: Array
    shares: Array
    energy: Array
    power: Array
    format: Format

    @classmethod
    def of(cls, weights: Weights, format: Format, channels: Channels, has_bias: bool) -> Consumer:
        rows, groups = weights.rows(), weights.groups
        kernels = rows.reshape(groups, len(rows) // groups, -1, weights.input_channels)
        stride = -(-kernels.shape[1] // _SAMPLED_OUTPUTS)
        kernels = kernels[:, ::stride].astype(float)
        squares = np.square(kernels).sum(axis=2)
        # Noise is relative to each output's variance, or a few huge outputs would dominate.
        sizes = np.einsum("goi,gi->go", squares, channels.variance.reshape(groups, -1))
        shares = stride / (floored(sizes) + np.median(sizes))
        energy = np.einsum("goi,go->gi", squares, shares).ravel()
        # Bias correction cancels the noise that comes through the mean.
        power = channels.variance + (0 if has_bias else channels.mean**2)
        peaks = np.ascontiguousarray(np.abs(kernels).max(axis=2), np.float32)
        return cls(peaks, shares * kernels.shape[2], energy, power, format)

    def step_shares(self) -> Array:
        """Each input channel's share of the squared weight steps, at smoothing scales near one."""
        largest = self.peaks.max(axis=2, keepdims=True).astype(float) + 1e-30
        shares = np.square(np.square(self.peaks / largest)) + 1e-30
        steps = self.shares * (largest[..., 0] / self.format.highest) ** 2 / shares.sum(axis=2)
        return np.asarray(np.einsum("go,goi->gi", steps, shares).ravel() / len(self.peaks))

    def noise(self, input_noise: float, scales: Array) -> float:
        groups = len(self.peaks)
        # This is the search's hot spot, so it multiplies by reciprocals, in float32.
        inverse = np.reshape(1 / scales, (groups, 1, -1)).astype(np.float32)
        steps = (self.peaks * inverse).max(axis=2).astype(float) / self.format.highest
        steps = steps if self.format.per_channel else steps.max()
        powers = (self.power * scales**2).reshape(groups, -1).sum(axis=1)
        own = (self.shares * steps**2).sum(axis=1) @ powers
        return float(own + input_noise * self.energy @ scales**-2)


@dataclass(frozen=True)
class Producer:
    """The layer before a smoothed tensor, if its weights are per-tensor and so gain noise too.

    `steps` holds the step that each output channel needs, and `power` its inputs' total variance.
    """

    steps: Array
    power: float


@dataclass(frozen=True)
class Choice:
    """A smoothing candidate: the tensor is multiplied by `scales` and quantized over `low..high`.

    `noise` is that of rounding and `risk` that of clipping, both as twelve times their energy.
    """

    scales: Array
    low: float
    high: float
    noise: float
    risk: float = 0


@dataclass(frozen=True)
class Problem:
    """The search for one tensor's smoothing scales, given its `format` and the adjacent layers.

    `ceiling` is the upper limit of a Clip that the tensor comes through.
    """

    channels: Channels
    format: Format
    consumers: Sequence[Consumer]
    caution: Caution
    search: SmoothingSearch
    producer: Producer | None
    ceiling: float

    def unchanged(self) -> Choice:
        return self.with_scales(np.ones(len(self.channels.low), np.float32))

    def with_scales(self, scales: Array) -> Choice:
        return self._evaluate(self.channels, scales)

    def best(self) -> Choice:
        """The scales and headroom with the least rounding noise plus expected outlier clipping."""
        outliers = self.search.outlier_growth * self.channels.outliers(self.search.outlier_ratio)

        def with_risk(headroom: float) -> Choice:
            excess = np.maximum(outliers - headroom, 0)
            clipped = self._energy @ np.square(excess) / self.channels.count
            return replace(self._best_scales_for_headroom(headroom), risk=12 * float(clipped))

        choices = map(with_risk, np.unique(np.multiply(self.search.headrooms, outliers.max())))
        return min(choices, key=lambda choice: choice.noise + choice.risk)

    @cached_property
    def _energy(self) -> Array:
        """How much of each channel's noise reaches the outputs of all the readers."""
        return np.asarray(np.sum([consumer.energy for consumer in self.consumers], axis=0))

    @cached_property
    def _peaks(self) -> Array:
        """The largest weight that reads each channel."""
        peaks = [consumer.peaks.max(axis=1).ravel() for consumer in self.consumers]
        return floored(np.max(peaks, axis=0).astype(float))

    def _best_scales_for_headroom(self, headroom: float) -> Choice:
        wide = self.channels.with_headroom(self.ceiling, headroom)
        wide = wide.water_filled(self.channels, self._energy, self.caution.smoothing_quantile)
        absmax = floored(np.maximum(wide.high, -wide.low))
        choices = (self._evaluate(wide, self._scales(x, absmax)) for x in self._divisors(absmax))
        return min(choices, key=lambda choice: choice.noise)

    def _divisors(self, absmax: Array) -> Iterator[Array]:
        """Candidates for what to divide each channel by, up to a common factor."""
        peaks, energy = self._peaks, floored(self._energy)
        for alpha in self.search.alphas:
            yield absmax**alpha / peaks ** (1 - alpha)
        # More candidates: shrink only the widest channels, and scale the rest to suit the weights.
        bases = [np.ones_like(absmax), (floored(self.channels.variance) / energy) ** 0.25]
        if self.producer:
            bases.append(np.sqrt(floored(self.producer.steps) / peaks))
        for base in bases:
            for limit in np.quantile(absmax / base, 1 - np.array(self.search.shrunk_shares)):
                yield np.maximum(base, absmax / limit)

    def _scales(self, divisors: Array, absmax: Array) -> Array:
        if self.ceiling < np.inf:
            # A channel that the Clip saturates keeps a scale of one, and no other may reach it.
            scales = np.maximum(self.ceiling / (absmax / divisors).max() / divisors, 1)
        else:
            scales = np.median(divisors) / divisors
        return recordable(np.clip(scales, 1 / self.search.largest_scale, self.search.largest_scale))

    def _evaluate(self, channels: Channels, scales: Array) -> Choice:
        low = min(float((channels.low * scales).min()), 0)
        high = min(max(float((channels.high * scales).max()), 0), self.ceiling)
        span = 2 * max(-low, high) if self.format.symmetric else high - low
        noise = (span / (self.format.highest - self.format.lowest)) ** 2
        if self.producer:
            noise += float((self.producer.steps * scales).max()) ** 2 * self.producer.power
        return Choice(scales, low, high, sum(each.noise(noise, scales) for each in self.consumers))


def floored(magnitudes: Array) -> Array:
    """Clamp magnitudes to a small minimum, or dead channels would get unbounded scales."""
    return np.maximum(magnitudes, max(float(np.max(magnitudes)) * 1e-8, 1e-20))
