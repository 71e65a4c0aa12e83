"""The geometry of the report's charts, which its template draws as SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eightfold.debugging.tallies import RangeTally

BARS = 96
_HEIGHT = 100
_HIGHEST_DB = 70.0


@dataclass(frozen=True)
class HistogramChart:
    """A histogram `BARS` wide and 100 high. The range lies from `left` to `right`."""

    path: str
    left: float
    right: float
    low: float
    high: float
    tally: RangeTally


def histogram_chart(tally: RangeTally) -> HistogramChart | None:
    grid, histogram = tally.grid, tally.histogram()
    if histogram is None:
        return None
    low, high = min(tally.low, grid.low), max(tally.high, grid.high)
    edges = np.linspace(low, high, BARS + 1)
    below = np.interp(edges, histogram.edges, np.concatenate([[0], histogram.counts.cumsum()]))
    below[[0, -1]] = 0, histogram.counts.sum()
    counts = np.diff(below)
    # The histogram saw only some of the values, but the extremes are exact.
    for value, count in ((0.0, histogram.zeros), (tally.low, 1), (tally.high, 1)):
        counts[min(int((value - low) / (high - low) * BARS), BARS - 1)] += count
    heights = np.rint(np.log1p(counts) / np.log1p(counts.max()) * (_HEIGHT - 4)).astype(int)
    outline = "".join(f"V{_HEIGHT - height}h1" for height in heights)
    left, right = (round((end - low) / (high - low) * BARS, 2) for end in (grid.low, grid.high))
    return HistogramChart(f"M0 {_HEIGHT}{outline}V{_HEIGHT}z", left, right, low, high, tally)


@dataclass(frozen=True)
class DepthChart:
    """SQNR along the network. A layer is one unit wide, and heights run from 0 to 100."""

    own: list[float]
    accumulated: str
    ticks: list[tuple[int, float]]


def depth_chart(own: Sequence[float], accumulated: Sequence[float]) -> DepthChart:
    """A layer that adds no error has no `own` point on the chart: its height is negative."""
    shown = [value for value in (*own, *accumulated) if value <= _HIGHEST_DB] or [_HIGHEST_DB]
    bottom = 10 * math.floor(max(min(shown), -30) / 10)
    top = 10 * math.floor(max(*shown, bottom) / 10) + 10

    def height(value: float) -> float:
        return round((top - max(value, bottom)) / (top - bottom) * _HEIGHT, 1)

    points = (f"{index + 0.5},{max(height(value), 0)}" for index, value in enumerate(accumulated))
    ticks = [(value, height(value)) for value in range(bottom, top + 1, 10)]
    return DepthChart(list(map(height, own)), " ".join(points), ticks)
