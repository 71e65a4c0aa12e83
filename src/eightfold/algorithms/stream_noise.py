"""Chooses the gains of a stream: several rounded tensors, and all the layers that read them.

As in `noise_model`, with t for a tensor, c for a channel and e for how much of its noise arrives:

    12 noise(g) = sum_t step_t(g)² sum_c e_tc / g_c²  +  the noise of the readers' weights

That is convex in log g. Descent on a smooth form gives candidates, and the exact form picks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eightfold.algorithms.caution import Caution, water_filled
from eightfold.algorithms.noise_model import Channels, Consumer, floored
from eightfold.arithmetic import Array, Format
from eightfold.passes import recordable

_STRENGTHS = (0.5, 0.75, 1.0)
_LARGEST_GAIN = 2.0**7  # More would leave a channel's weights less than one code.
# The powers that stand in for a maximum, from round to round. Sharper ones take smaller steps.
_SHARPNESS = np.geomspace(4, 48, 40)
# Room is 3 times the leap that 1 channel in 20 made. With no room, unseen photos cost ResNet-18
# 5 dB; with the largest leap for all, the PP-OCRv4 recogniser loses 4. Between them, it is flat.
_LEAPS, _RARE = 3, 0.95
_TINY = 1e-30


@dataclass(frozen=True)
class Rounded:
    """A tensor that is rounded to `format`, and whose readers see nothing below `floor`."""

    channels: Channels
    format: Format
    energy: Array
    floor: float = -np.inf

    def reach(self, caution: Caution) -> Array:
        """How far each channel may go below zero and above it, on samples that are still to come.

        The leaps from the runner-up to the most extreme sample show how far the next will go. A
        quiet channel leaps as far as a usual one, and none gets more than one range gave them all.
        """
        channels = self.channels
        seen, usual = (
            np.maximum([-np.maximum(low, self.floor), high], 0)
            for low, high in ((channels.low, channels.high), channels.usual)
        )
        leaps, far = seen - usual, np.maximum(seen - [-channels.mean, channels.mean], 0)
        shares = leaps / np.maximum(far - leaps, 1e-3 * far + _TINY)
        share = _LEAPS * np.quantile(shares, _RARE, axis=1, keepdims=True)
        room = share * np.maximum(far, np.median(far, axis=1, keepdims=True))
        room = np.minimum(room, leaps.max(axis=1, keepdims=True))
        widest = seen.max(axis=1, keepdims=True)
        # Nothing is known of a channel that never fired, so it keeps the whole tensor's range.
        reach = np.where(channels.variance > 0, np.minimum(seen + room, widest), widest)
        reach = water_filled(reach, floored(self.energy), caution.stream_quantile)
        reach = np.minimum(reach, widest)
        if self.format.symmetric:
            reach = reach.max(axis=0) * np.ones((2, 1))
        return np.asarray(reach)


@dataclass(frozen=True)
class Gains:
    """`ranges` has one for each tensor. `noise` is a share of the signal at the readers."""

    gain: Array
    ranges: list[tuple[float, float]]
    noise: float


class StreamProblem:
    """Its arrays have the axes (tensor, side, channel), or some of those."""

    def __init__(
        self, tensors: Sequence[Rounded], consumers: Sequence[Consumer], caution: Caution
    ) -> None:
        self._consumers = consumers
        self._reach = np.array([tensor.reach(caution) for tensor in tensors])
        steps = np.array([[x.format.highest - x.format.lowest] for x in tensors], float)
        self._energy = np.array([tensor.energy for tensor in tensors]) / steps**2

    def unchanged(self) -> Gains:
        return self._evaluate(np.ones(self._reach.shape[2], np.float32))

    def best(self) -> Gains:
        widest = self._reach.max(axis=2, keepdims=True) + _TINY
        # The share of its range that each channel fills, in the tensor where that is most.
        headroom = 1 / floored((self._reach / widest).max(axis=(0, 1)))
        gains = (
            np.clip((base / np.median(base)) ** strength, 1 / _LARGEST_GAIN, _LARGEST_GAIN)
            for base in (headroom, self._descended(np.sqrt(headroom / np.median(headroom))))
            for strength in _STRENGTHS
        )
        return min(map(self._evaluate, map(recordable, gains)), key=lambda each: each.noise)

    def _descended(self, gain: Array) -> Array:
        """Move each gain towards where raising it would cost as much noise as it saves."""
        # A depthwise layer has a scale for each input channel, so its weights do not mind.
        mixers = [(c.blame(), c.power) for c in self._consumers if c.peaks.shape[2] > 1]
        for sharpness in _SHARPNESS:
            ends = self._reach * gain
            widest = ends.max(axis=2, keepdims=True) + _TINY
            blame = (ends / widest + 1e-3) ** sharpness
            blame = (widest * blame / blame.sum(axis=2, keepdims=True)).sum(axis=1)
            spans, noises = widest.sum(axis=1), self._energy / gain**2
            saved = (spans**2 * noises).sum(axis=0)
            cost = (spans * noises.sum(axis=1, keepdims=True) * blame).sum(axis=0)
            for own, power in mixers:
                steps, powers = own / gain**2, power * gain**2
                saved, cost = saved + steps * powers.sum(), cost + powers * steps.sum()
            ratio = np.clip((saved + _TINY) / (cost + _TINY), 1e-3, 1e3)
            gain = gain * ratio ** (1 / (sharpness + 2))
        return gain

    def _evaluate(self, gain: Array) -> Gains:
        ends = (self._reach * gain).max(axis=2)
        noise = ends.sum(axis=1) ** 2 @ self._energy @ gain**-2
        noise += sum(consumer.noise(0, gain) for consumer in self._consumers)
        return Gains(gain, [(-float(low), float(high)) for low, high in ends], float(noise) / 12)
