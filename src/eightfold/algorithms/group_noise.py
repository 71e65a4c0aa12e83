"""Chooses the smoothing scales of an equalization group: several tensors, and all their readers.

As in `noise_model`, with t for a tensor, c for a channel and e for how much of its noise arrives:

    12 noise(s) = sum_t step_t(s)² sum_c e_tc / s_c²  +  the noise of the readers' weights

That is convex in log s. Descent on a smooth form gives candidates, and the exact form picks one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eightfold.algorithms.caution import Caution, water_filled
from eightfold.algorithms.noise_model import Channels, Consumer, floored
from eightfold.arithmetic import Array, Format
from eightfold.rewrites.base import recordable

# The p of the p-norm that approximates max in each iteration. A larger p takes a smaller step.
_SHARPNESS = np.geomspace(4, 48, 40)
_TINY = 1e-30


@dataclass(frozen=True)
class GroupSearch:
    """The settings of the equalization search: candidate scales, and headroom for unseen samples.

    Headroom is `gaps` times the `gap_quantile`, over channels, of the relative gap between the
    largest and the second-largest sample. With no headroom, unseen photos cost ResNet-18 5 dB. With
    the largest gap for every channel, the PP-OCRv4 recogniser loses 4. Between those, it is flat.

    Attributes:
        strengths: The powers to which each candidate's scales are raised.
        largest_scale: More would leave a channel's weights less than one code.
    """

    strengths: tuple[float, ...] = (0.5, 0.75, 1.0)
    largest_scale: float = 2.0**7
    gaps: float = 3
    gap_quantile: float = 0.95


@dataclass(frozen=True)
class Rounded:
    """A tensor that is quantized to `format`, and whose readers ignore values below `floor`."""

    channels: Channels
    format: Format
    energy: Array
    floor: float = -np.inf

    def limits(self, caution: Caution, search: GroupSearch) -> Array:
        """Each channel's expected magnitude below and above zero, with headroom for unseen data.

        A quiet channel gets a typical one's headroom. None gets more than the whole tensor had.
        """
        channels = self.channels
        seen, runner_up = (
            np.maximum([-np.maximum(low, self.floor), high], 0)
            for low, high in ((channels.low, channels.high), channels.runner_up)
        )
        gaps, extents = seen - runner_up, np.maximum(seen - [-channels.mean, channels.mean], 0)
        relative_gaps = gaps / np.maximum(extents - gaps, 1e-3 * extents + _TINY)
        share = search.gaps * np.quantile(relative_gaps, search.gap_quantile, axis=1, keepdims=True)
        headroom = share * np.maximum(extents, np.median(extents, axis=1, keepdims=True))
        headroom = np.minimum(headroom, gaps.max(axis=1, keepdims=True))
        widest = seen.max(axis=1, keepdims=True)
        # Nothing is known of a channel that never fired, so it keeps the whole tensor's range.
        limits = np.where(channels.variance > 0, np.minimum(seen + headroom, widest), widest)
        limits = water_filled(limits, floored(self.energy), caution.group_quantile)
        limits = np.minimum(limits, widest)
        if self.format.symmetric:
            limits = limits.max(axis=0) * np.ones((2, 1))
        return np.asarray(limits)


@dataclass(frozen=True)
class GroupChoice:
    """Smoothing scales, each tensor's range, and the noise-to-signal ratio at the readers."""

    scales: Array
    ranges: list[tuple[float, float]]
    noise: float


class GroupProblem:
    """The scale search of one equalization group. Arrays have axes of (tensor, side, channel)."""

    def __init__(
        self,
        tensors: Sequence[Rounded],
        consumers: Sequence[Consumer],
        caution: Caution,
        search: GroupSearch,
    ) -> None:
        self._consumers, self._search = consumers, search
        self._limits = np.array([tensor.limits(caution, search) for tensor in tensors])
        steps = np.array([[x.format.highest - x.format.lowest] for x in tensors], float)
        self._energy = np.array([tensor.energy for tensor in tensors]) / steps**2

    def unchanged(self) -> GroupChoice:
        return self._noise_and_ranges_at(np.ones(self._limits.shape[2], np.float32))

    def best(self) -> GroupChoice:
        widest, largest = (
            self._limits.max(axis=2, keepdims=True) + _TINY,
            self._search.largest_scale,
        )
        # With these scales, each channel just fills the range of one of the tensors.
        filling = 1 / floored((self._limits / widest).max(axis=(0, 1)))
        candidates = (
            recordable(np.clip((base / np.median(base)) ** strength, 1 / largest, largest))
            for base in (filling, self._descended(np.sqrt(filling / np.median(filling))))
            for strength in self._search.strengths
        )
        return min(map(self._noise_and_ranges_at, candidates), key=lambda each: each.noise)

    def _descended(self, scales: Array) -> Array:
        """Refine the scales iteratively, towards where each one's marginal noise is zero."""
        # A depthwise layer has a weight scale for each input channel, so smoothing is free there.
        mixers = [(c.step_shares(), c.power) for c in self._consumers if c.peaks.shape[2] > 1]
        for sharpness in _SHARPNESS:
            ends = self._limits * scales
            widest = ends.max(axis=2, keepdims=True) + _TINY
            shares = (ends / widest + 1e-3) ** sharpness
            shares = (widest * shares / shares.sum(axis=2, keepdims=True)).sum(axis=1)
            spans, noises = widest.sum(axis=1), self._energy / scales**2
            saved = (spans**2 * noises).sum(axis=0)
            cost = (spans * noises.sum(axis=1, keepdims=True) * shares).sum(axis=0)
            for own, power in mixers:
                steps, powers = own / scales**2, power * scales**2
                saved, cost = saved + steps * powers.sum(), cost + powers * steps.sum()
            ratio = np.clip((saved + _TINY) / (cost + _TINY), 1e-3, 1e3)
            scales = scales * ratio ** (1 / (sharpness + 2))
        return scales

    def _noise_and_ranges_at(self, scales: Array) -> GroupChoice:
        ends = (self._limits * scales).max(axis=2)
        noise = ends.sum(axis=1) ** 2 @ self._energy @ scales**-2
        noise += sum(consumer.noise(0, scales) for consumer in self._consumers)
        ranges = [(-float(low), float(high)) for low, high in ends]
        return GroupChoice(scales, ranges, float(noise) / 12)
