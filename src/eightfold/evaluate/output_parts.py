"""Per-channel statistics of an output, to judge parts of unlike range, such as boxes and scores."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import Array
from eightfold.errors import listing
from eightfold.evaluate import verdicts
from eightfold.evaluate.class_scores import BLOCK
from eightfold.evaluate.verdicts import Reading, counted

_UNLIKE = 8  # A part this many times smaller than the next has lost three of its eight bits.
_VALUES_TO_JUDGE = 16
_FEW_CHANNELS = 16  # With at most this many channels, a part's channels need not be adjacent.
_MOST_RUNS = 4
_CONFIDENT_MARGIN = 0.4  # A probability this far from one half is a clear yes or no.
_UNIT_TOLERANCE = 1e-4
_PROBABILITY_STEP = 1 / 256


@dataclass(frozen=True)
class Tally:
    """Sums and extremes with a column for each channel, each of which has seen `count` values.

    Attributes:
        sums: The rows are the signal's and the noise's energy; and, of values read as
            probabilities, float's clear answers, its yeses, the decisions that differ, and the
            distances between the two models' probabilities.
        highs: The rows are the float model's largest values and the quantized one's, as in `lows`.
    """

    sums: Array
    lows: Array
    highs: Array
    count: int

    @classmethod
    def of(cls, expected: Array, actual: Array, axis: int | None) -> Tally:
        """Tally one batch per channel along `axis`, or as one channel if `axis` is `None`."""
        shape = (-1, 1, 1)
        if axis is not None:
            shape = (-1, expected.shape[axis], math.prod(expected.shape[axis + 1 :]))
        a, b = expected.reshape(shape), actual.reshape(shape)
        step = max(BLOCK // a[0].size, 1)
        tally = cls._tally_block(a[:step], b[:step])
        for start in range(step, len(a), step):
            tally = tally.merge(cls._tally_block(a[start : start + step], b[start : start + step]))
        return tally

    @classmethod
    def _tally_block(cls, a: Array, b: Array) -> Tally:
        with np.errstate(invalid="ignore", over="ignore"):
            lows, highs = (
                np.array([end(x, (0, 2)) for x in (a, b)], float) for end in (np.min, np.max)
            )
            sums = np.zeros((6, a.shape[1]))
            for row, x in enumerate((a, np.subtract(b, a, dtype=np.float32))):
                sums[row] = np.einsum("icj,icj->c", x, x, dtype=float)
        if ((lows[0] >= 0) & (highs[0] <= 1 + _UNIT_TOLERANCE)).any():
            is_yes = a > 0.5
            is_clear = (a < 0.5 - _CONFIDENT_MARGIN) | (a > 0.5 + _CONFIDENT_MARGIN)
            counts = is_clear, is_yes, is_yes != (b > 0.5), np.nan_to_num(abs(b - a), nan=1)
            sums[2:] = [x.sum(axis=(0, 2)) for x in counts]
        return cls(sums, lows, highs, a.size // a.shape[1])

    def merge(self, later: Tally) -> Tally:
        ends = np.minimum(self.lows, later.lows), np.maximum(self.highs, later.highs)
        return Tally(self.sums + later.sums, *ends, self.count + later.count)

    def only(self, channels: Array) -> Tally:
        sums, lows, highs = (x[:, channels] for x in (self.sums, self.lows, self.highs))
        return Tally(sums, lows, highs, self.count)

    def pooled(self) -> Tally:
        """The tally with all its channels merged into one."""
        ends = self.lows.min(axis=1, keepdims=True), self.highs.max(axis=1, keepdims=True)
        return Tally(self.sums.sum(axis=1, keepdims=True), *ends, self.values)

    @property
    def values(self) -> int:
        return self.count * len(self.sums[0])

    @property
    def is_in_unit_range(self) -> bool:
        return bool(self.lows[0].min() >= 0 and self.highs[0].max() <= 1 + _UNIT_TOLERANCE)

    @property
    def is_decisive(self) -> bool:
        """Whether the values are probabilities, most of them near 0 or 1."""
        return self.is_in_unit_range and bool(self.sums[2].sum() > self.values / 2)

    @property
    def is_collapsed(self) -> bool:
        """Whether the float model's values vary, and the quantized ones not at all."""
        spreads = (self.highs - self.lows).max(axis=1)
        return bool(spreads[0] > 0 and spreads[1] == 0)

    def decisions(self, output: str, part: str = "") -> Iterator[Reading]:
        signal, noise, _, yeses, flips, _ = self.sums.sum(axis=1).tolist()
        # Probabilities far from one half still count, but not errors within one sigmoid code.
        visible = (
            max(noise - self.values * _PROBABILITY_STEP**2, 0) if math.isfinite(noise) else math.inf
        )
        harm = visible / (signal or _PROBABILITY_STEP**2)
        yield Reading(verdicts.ANY_NOISE, output, harm, harm, harm, part)
        yield counted(verdicts.DECISIONS, output, flips, self.values, part)
        if rarer := min(yeses, self.values - yeses):
            yield counted(verdicts.DETECTIONS, output, min(flips, rarer), rarer, part)

    def decisions_at_any_threshold(self, output: str) -> Reading:
        """The share of decisions that differ, averaged over all thresholds from 0 to 1.

        That is the mean distance of the probabilities. In a stream, flips come in a few long runs,
        so a short one may have none at one half, and this tells better what a long one will have.
        """
        share = float(self.sums[5].sum()) / self.values
        return Reading(verdicts.DECISIONS, output, share, share, share, ", over all thresholds")

    def unlike_parts(self) -> list[Array]:
        """The channels of each small-range part. A few weak channels among many are not a part."""
        peaks = np.maximum(self.highs[0], -self.lows[0])
        if self.count < _VALUES_TO_JUDGE or not np.isfinite(peaks).all():
            return []
        sizes = np.unique(peaks[peaks > 0])
        tops = sizes[:-1][sizes[1:] > _UNLIKE * sizes[:-1]]
        # Probabilities lie on one scale, however small those of a rare class are.
        is_unit = (self.lows[0] >= 0) & (peaks <= 1 + _UNIT_TOLERANCE)
        parts, floor = [], -1.0
        for top in tops:
            is_in = (peaks > floor) & (peaks <= top)
            if is_unit[peaks <= sizes[sizes > top][0]].all():
                continue
            floor = top
            runs = 1 + np.count_nonzero(is_in[1:] != is_in[:-1])
            # Rounding a constant, such as a bias, is no loss of signal.
            varies = (self.highs[0] - self.lows[0])[is_in].max() > max(top / 2, 1e-6 * sizes[-1])
            if varies and (len(peaks) <= _FEW_CHANNELS or runs <= _MOST_RUNS):
                parts.append(np.flatnonzero(is_in))
        return parts


@dataclass(frozen=True)
class Part:
    """Output channels with a far smaller range than the rest, whose noise the total SQNR hides."""

    axis: int
    channels: Array
    tally: Tally

    def readings(self, output: str, may_decide: bool) -> Iterator[Reading]:
        where = f" at {listing(self.channels.tolist())} of axis {self.axis}"
        if self.tally.is_collapsed:
            yield Reading(verdicts.COLLAPSE, output, 1, 1, 1, where)
        if may_decide and self.tally.is_decisive:
            yield from self.tally.decisions(output, where)
        else:
            signal, noise = self.tally.sums[:2].sum(axis=1).tolist()
            harm = noise / signal if math.isfinite(noise) else math.inf
            yield Reading(verdicts.SIGNAL, output, harm, harm, harm, where)
