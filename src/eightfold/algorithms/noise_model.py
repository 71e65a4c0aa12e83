"""Searches for the channel gains that give a layer the least rounding noise.

The noise has a closed form. Rounding to a step adds step²/12 to each value. That of an activation
reaches the output through the weights that read it, and that of a weight through its input's
variance. A gain on a channel trades one against the other.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from eightfold.algorithms.caution import Caution, water_filled
from eightfold.arithmetic import Array, Format
from eightfold.graph.weights import Weights
from eightfold.passes import recordable
from eightfold.statistics import Moments

FEWEST_VALUES = 8
"""Fewer say nothing of a channel's range."""

_STRENGTHS = (0.5, 0.65, 0.8, 0.9, 1.0)
_SHRUNK_SHARES = np.array([0.002, 0.01, 0.05, 0.2, 0.5, 0.8])
_LARGEST_GAIN = 2.0**12
_SAMPLED_OUTPUTS = 256
_BURST = 1.5  # How many times as far as the runner-up a sample reaches, to count as a burst.
_RESERVES = (0, 0.3, 0.55, 1)  # As shares of the largest burst to be expected.
_NEXT_BURST = 1.3  # The next burst may well be larger than any that calibration saw.


@dataclass(frozen=True)
class Channels:
    """What calibration saw of each channel of a tensor, in `count` values.

    `usual` holds the lows and the highs with each channel's most extreme sample left out.
    """

    low: Array
    high: Array
    mean: Array
    variance: Array
    usual: Array
    count: int

    @classmethod
    def of(cls, moments: Moments) -> Channels:
        mean = np.atleast_2d(moments.total).mean(axis=0) / moments.count
        variance = np.maximum(moments.squares / moments.count - mean**2, 0)
        ends = moments.lows, moments.highs
        usual = np.array([rows[1] if len(rows) > 1 else mean for rows in ends])
        return cls(moments.lows[0], moments.highs[0], mean, variance, usual, moments.count)

    def with_room(self, ceiling: float, reserve: float) -> Channels:
        """One channel's extremes rest on few values, so a gain that trusted them would clip it.

        `reserve` is how far from its mean a burst may drive any channel.
        """
        centre = np.clip(self.mean, self.low, self.high)
        reach = np.array([centre - self.low, self.high - centre])
        # No channel leaps by more than the largest factor that one was seen to, on that side.
        leaps = (reach / floored(np.abs(self.usual - centre))).max(axis=1, keepdims=True)
        reserves = np.minimum(reserve, reach * leaps)
        below, above = np.maximum([self._widened(side) for side in reach], reserves)
        # A bound that most channels meet is the activation function's own.
        floor = self.low.min() if np.median(self.low) <= 0.99 * self.low.min() else -np.inf
        low, high = np.maximum(centre - below, floor), np.minimum(centre + above, ceiling)
        return replace(self, low=low, high=high)

    def water_filled(self, seen: Channels, energy: Array, quantile: float) -> Channels:
        """These ranges, each widened around its mean to the level that `seen` sets for them all."""
        centre = np.clip(seen.mean, seen.low, seen.high)
        reach = np.array([centre - seen.low, seen.high - centre])
        below, above = water_filled(reach, floored(energy), quantile)
        low = np.minimum(self.low, np.maximum(centre - below, self.low.min()))
        high = np.maximum(self.high, np.minimum(centre + above, self.high.max()))
        return replace(self, low=low, high=high)

    def bursts(self) -> Array:
        """How far a single sample drove each channel, where no other one came near; else zero."""
        reach, usual = np.abs([self.low, self.high] - self.mean), np.abs(self.usual - self.mean)
        return np.asarray(np.where(reach > _BURST * usual, reach, 0).max(axis=0))

    def _widened(self, reach: Array) -> Array:
        """The further out in its tail an extreme lies, the less it says of the next one."""
        is_alive = self.variance > 0
        deviations = reach / np.sqrt(np.where(is_alive, self.variance, np.inf))
        own = reach * (1 + np.minimum(0.03 * deviations, 0.4))
        # A channel that seldom fires may yet reach as far as the widest of the ordinary ones.
        alive = reach[is_alive] if is_alive.any() else reach
        ordinary = min(np.quantile(alive, 0.98), 3 * np.median(alive))
        conceivable = np.where(is_alive, reach * (deviations / 2) ** 2, np.inf)
        return np.asarray(np.maximum(own, np.minimum(ordinary, conceivable)))


@dataclass(frozen=True)
class Consumer:
    """A layer's weights, as far as their noise depends on the gains of its input channels.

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
        # Noise counts against its output's own size, or a few huge outputs would decide alone.
        sizes = np.einsum("goi,gi->go", squares, channels.variance.reshape(groups, -1))
        shares = stride / (floored(sizes) + np.median(sizes))
        energy = np.einsum("goi,go->gi", squares, shares).ravel()
        # Bias correction cancels the noise that comes through the mean.
        power = channels.variance + (0 if has_bias else channels.mean**2)
        peaks = np.ascontiguousarray(np.abs(kernels).max(axis=2), np.float32)
        return cls(peaks, shares * kernels.shape[2], energy, power, format)

    def blame(self) -> Array:
        """How much of the squared steps each input channel answers for, near a gain of one."""
        largest = self.peaks.max(axis=2, keepdims=True).astype(float) + 1e-30
        blame = np.square(np.square(self.peaks / largest)) + 1e-30
        steps = self.shares * (largest[..., 0] / self.format.highest) ** 2 / blame.sum(axis=2)
        return np.asarray(np.einsum("go,goi->gi", steps, blame).ravel() / len(self.peaks))

    def noise(self, input_noise: float, gain: Array) -> float:
        groups = len(self.peaks)
        # The search spends most of its time here, so this is a product, and in float32.
        inverse = np.reshape(1 / gain, (groups, 1, -1)).astype(np.float32)
        steps = (self.peaks * inverse).max(axis=2).astype(float) / self.format.highest
        steps = steps if self.format.per_channel else steps.max()
        powers = (self.power * gain**2).reshape(groups, -1).sum(axis=1)
        own = (self.shares * steps**2).sum(axis=1) @ powers
        return float(own + input_noise * self.energy @ gain**-2)


@dataclass(frozen=True)
class Producer:
    """The layer before, if its weights share one scale, so that gains change their noise too.

    `steps` holds the step that each output channel needs, and `power` its inputs' total variance.
    """

    steps: Array
    power: float


@dataclass(frozen=True)
class Choice:
    """A tensor is multiplied by `gain` and rounded over `low..high`.

    `noise` is that of rounding and `risk` that of clipping, both as twelve times their energy.
    """

    gain: Array
    low: float
    high: float
    noise: float
    risk: float = 0


@dataclass(frozen=True)
class Problem:
    """One tensor, rounded to `format`, and the layers on both sides of it.

    `ceiling` is the upper limit of a Clip that the tensor comes through.
    """

    channels: Channels
    format: Format
    consumers: Sequence[Consumer]
    caution: Caution
    producer: Producer | None = None
    ceiling: float = np.inf

    def unchanged(self) -> Choice:
        return self.with_gain(np.ones(len(self.channels.low), np.float32))

    def with_gain(self, gain: Array) -> Choice:
        return self._evaluate(self.channels, gain)

    def best(self) -> Choice:
        """Bursts in the calibration data show how often new data will bring more of them."""
        bursts = _NEXT_BURST * self.channels.bursts()

        def with_risk(reserve: float) -> Choice:
            choice = self._best_with(reserve)
            excess = np.maximum(bursts - reserve, 0)
            clipped = self._energy @ np.square(excess) / self.channels.count
            return replace(choice, risk=12 * float(clipped))

        choices = map(with_risk, np.unique(np.multiply(_RESERVES, bursts.max())))
        return min(choices, key=lambda choice: choice.noise + choice.risk)

    @cached_property
    def _energy(self) -> Array:
        """How much of each channel's noise reaches the outputs of all the readers."""
        return np.asarray(np.sum([consumer.energy for consumer in self.consumers], axis=0))

    @cached_property
    def _peaks(self) -> Array:
        """The largest weight that reads each channel."""
        return floored(
            np.max([r.peaks.max(axis=1).ravel() for r in self.consumers], axis=0).astype(float)
        )

    def _best_with(self, reserve: float) -> Choice:
        roomy = self.channels.with_room(self.ceiling, reserve)
        roomy = roomy.water_filled(self.channels, self._energy, self.caution.smoothing_quantile)
        reach = floored(np.maximum(roomy.high, -roomy.low))
        choices = (self._evaluate(roomy, self._gain(size, reach)) for size in self._sizes(reach))
        return min(choices, key=lambda choice: choice.noise)

    def _sizes(self, reach: Array) -> Iterator[Array]:
        """Candidates for what to divide each channel by, up to a common factor."""
        peaks, energy = self._peaks, floored(self._energy)
        for strength in _STRENGTHS:
            yield reach**strength / peaks ** (1 - strength)
        # These shrink only the widest channels, and give the rest what suits the weights.
        bases = [np.ones_like(reach), (floored(self.channels.variance) / energy) ** 0.25]
        if self.producer:
            bases.append(np.sqrt(floored(self.producer.steps) / peaks))
        for base in bases:
            for limit in np.quantile(reach / base, 1 - _SHRUNK_SHARES):
                yield np.maximum(base, reach / limit)

    def _gain(self, size: Array, reach: Array) -> Array:
        if self.ceiling < np.inf:
            # A channel that meets the Clip must keep a gain of one, and no other may meet it.
            gain = np.maximum(self.ceiling / (reach / size).max() / size, 1)
        else:
            gain = np.median(size) / size
        return recordable(np.clip(gain, 1 / _LARGEST_GAIN, _LARGEST_GAIN))

    def _evaluate(self, channels: Channels, gain: Array) -> Choice:
        low = min(float((channels.low * gain).min()), 0)
        high = min(max(float((channels.high * gain).max()), 0), self.ceiling)
        span = 2 * max(-low, high) if self.format.symmetric else high - low
        noise = (span / (self.format.highest - self.format.lowest)) ** 2
        if self.producer:
            noise += float((self.producer.steps * gain).max()) ** 2 * self.producer.power
        return Choice(
            gain, low, high, sum(consumer.noise(noise, gain) for consumer in self.consumers)
        )


def floored(magnitudes: Array) -> Array:
    """Dead channels would otherwise get boundless gains."""
    return np.maximum(magnitudes, max(float(np.max(magnitudes)) * 1e-8, 1e-20))
