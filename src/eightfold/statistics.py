"""Calibration statistics for each tensor: fixed in size, mergeable, and storable."""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from eightfold.arithmetic import Array
from eightfold.errors import DataError, EightfoldError, check_version
from eightfold.files import PathLike, atomic_write, read_head

FORMAT_VERSION = 4
BINS = 8192
RECENT_BATCHES = 512
LARGEST_FILE = 8 << 30

# Two shards tie in a channel if their maxima differ by this share of the gap to the runner-up.
# Shards of independent samples tie in about a sixth of the channels.
_TIE, _MOST_TIES, _CHANNELS_TO_COMPARE = 0.2, 0.45, 32
_SCALE_GROUPS = 16  # Channels with similar scales are mapped together, to bound the work.
_CHUNK = 1 << 16  # Binning is several times faster when its temporaries stay in the cache.


@dataclass
class Extremes:
    """Minima and maxima, as pairs: overall, summed over samples, and of the latest batches."""

    overall: Array
    total: Array
    samples: int
    recent: Array

    def __post_init__(self) -> None:
        if not (self.overall.shape == self.total.shape == self.recent.shape[1:] == (2,)):
            raise ValueError("extremes come in pairs")

    @classmethod
    def of(cls, values: Array) -> Extremes:
        rows = values.reshape(len(values) if values.ndim > 1 else 1, -1)
        return cls.between(rows.min(axis=1), rows.max(axis=1))

    @classmethod
    def between(cls, lows: Array, highs: Array) -> Extremes:
        """Extremes from each sample's minimum and maximum."""
        if len(lows) == 1:  # Large samples come one to a batch, so skip the reductions.
            overall = np.array([lows[0], highs[0]], np.float32)
            return cls(overall, overall.astype(float), 1, overall[None])
        overall = np.array([lows.min(), highs.max()], np.float32)
        total = np.array([lows.sum(dtype=float), highs.sum(dtype=float)])
        return cls(overall, total, len(lows), overall[None])

    def merge(self, later: Extremes) -> Extremes:
        overall = np.maximum(self.overall, later.overall)
        overall[0] = np.minimum(self.overall[0], later.overall[0])
        return Extremes(
            overall,
            self.total + later.total,
            self.samples + later.samples,
            np.concatenate([self.recent, later.recent])[-RECENT_BATCHES:],
        )


@dataclass
class Histogram:
    """Counts in equal bins over `-2**exponent..2**exponent`; exact zeros are counted apart.

    Widening by a power of two joins whole bins, so the counts do not depend on the data's order.
    """

    counts: Array
    zeros: int
    exponent: int

    def __post_init__(self) -> None:
        if self.counts.shape != (BINS,) or abs(self.exponent) > 128:
            raise ValueError(f"a histogram has {BINS} bins, within the range of float32")

    @classmethod
    def of(cls, values: Array) -> Histogram:
        flat = values.reshape(-1)
        exponent = math.frexp(max(-float(flat.min()), float(flat.max()), 2.0**-100))[1]
        # Scaling by a power of two is exact, so no value is rounded past the last bin.
        bins_per_unit = np.float32(BINS / 2 / 2.0**exponent)
        counts, zeros = np.zeros(BINS, np.int64), 0
        for start in range(0, flat.size, _CHUNK):
            chunk = flat[start : start + _CHUNK]
            positions = np.floor(chunk * bins_per_unit) + np.float32(BINS // 2)
            counts += np.bincount(positions.astype(np.int32), minlength=BINS)
            zeros += int(np.count_nonzero(chunk == 0))
        counts[BINS // 2] -= zeros
        return cls(counts, zeros, exponent)

    @property
    def edges(self) -> Array:
        return np.linspace(-1, 1, BINS + 1) * 2.0**self.exponent

    @property
    def centres(self) -> Array:
        centres: Array = self.edges[:-1] + 2.0**self.exponent / BINS
        return centres

    def merge(self, later: Histogram) -> Histogram:
        exponent = max(self.exponent, later.exponent)
        counts = self._widened(exponent) + later._widened(exponent)
        return Histogram(counts, self.zeros + later.zeros, exponent)

    def clipped(self, low: float, high: float) -> Histogram:
        return self._rebin_counts(np.clip(self.centres, low, high), self.counts)

    def scaled(self, scales: Array, channels: Moments | None) -> Histogram:
        """Estimate the histogram of the tensor after each channel is multiplied by its scale.

        The counts do not tell channels apart, so each bin is shared among the `channels` as if
        each were spread evenly over its range.
        """
        order = np.argsort(scales)
        parts = np.array_split(order, min(len(order), _SCALE_GROUPS))
        covering = np.array([self._density(part, channels) for part in parts]) + 1e-20
        positions = np.outer([scales[part].mean() for part in parts], self.centres)
        return self._rebin_counts(positions, self.counts * covering / covering.sum(axis=0))

    def _density(self, some: Array, channels: Moments | None) -> Array:
        """The sum, in each bin, of the uniform densities of `some` of the channels."""
        if channels is None:
            return np.full(BINS, float(len(some)))
        ends = channels.lows[0, some], channels.highs[0, some]
        first, last = (np.searchsorted(self.edges[1:-1], end, "right") for end in ends)
        heights = 1 / (last - first + 1)
        changes = np.bincount(first, heights, BINS + 1) - np.bincount(last + 1, heights, BINS + 1)
        return np.asarray(np.maximum(changes.cumsum()[:BINS], 0))

    def _rebin_counts(self, positions: Array, counts: Array) -> Histogram:
        """A histogram with the same zeros, and with each of `counts` at its position."""
        is_used = counts > 1e-6
        positions, counts = positions[is_used], counts[is_used]
        exponent = math.frexp(np.abs(positions).max(initial=2.0**-100))[1]
        bins = np.floor(positions * (BINS / 2 / 2.0**exponent)).astype(int) + BINS // 2
        # Rounding the running total keeps the sum, where rounding each bin would lose the tails.
        totals = np.rint(np.bincount(bins, counts, BINS).cumsum()).astype(np.int64)
        return Histogram(np.diff(totals, prepend=0), self.zeros, exponent)

    def _widened(self, exponent: int) -> Array:
        joined = self.counts.reshape(max(BINS >> exponent - self.exponent, 2), -1).sum(axis=1)
        return np.pad(joined, (BINS - len(joined)) // 2)


@dataclass
class Moments:
    """The extremes, sum and sum of squares of each input channel of a layer.

    `lows` and `highs` have a row for the most extreme sample, and one for the runner-up.
    """

    lows: Array
    highs: Array
    total: Array
    squares: Array
    count: int

    @classmethod
    def of(cls, lows: Array, highs: Array, total: Array, squares: Array, count: int) -> Moments:
        """Moments from `lows` and `highs` that have a row for each sample."""
        return cls(_two_lowest(lows), -_two_lowest(-highs), total, squares, count)

    def merge(self, later: Moments) -> Moments:
        return Moments.of(
            np.concatenate([self.lows, later.lows]),
            np.concatenate([self.highs, later.highs]),
            self.total + later.total,
            self.squares + later.squares,
            self.count + later.count,
        )

    def with_gaps_of(self, other: Moments) -> Moments:
        """These moments, with the gap between first and second extremes taken from `other`.

        A near copy of the most extreme sample says nothing of how far the next sample will go.
        """
        if not self.lows.size:
            return self
        lows, highs = other.lows - other.lows[0], other.highs - other.highs[0]
        return replace(self, lows=self.lows[0] + lows, highs=self.highs[0] + highs)

    def mapped(self, scale: Array, shift: Array | float = 0) -> Moments:
        """The moments of `scale * x + shift`, with a scale and a shift for each channel."""
        total = self.total * scale + self.count * shift
        if not self.lows.size:
            return replace(self, total=total)
        ends = self.lows * scale + shift, self.highs * scale + shift
        cross = 2 * scale * np.atleast_2d(self.total).mean(axis=0) + self.count * shift
        squares = self.squares * scale**2 + cross * shift
        lows, highs = np.where(scale < 0, ends[::-1], ends)
        return Moments(lows, highs, total, squares, self.count)


def _two_lowest(rows: Array) -> Array:
    """The two lowest values of each column. For few rows, a loop is much faster than sorting."""
    if len(rows) < 2:
        return rows
    lowest = np.array([np.minimum(rows[0], rows[1]), np.maximum(rows[0], rows[1])])
    for row in rows[2:]:
        np.minimum(lowest[1], np.maximum(lowest[0], row), out=lowest[1])
        np.minimum(lowest[0], row, out=lowest[0])
    return lowest


@dataclass(frozen=True)
class Observation:
    """One tensor's extremes and histogram, from which a quanter chooses its range."""

    extremes: Extremes
    histogram: Histogram | None = None

    @classmethod
    def of(cls, values: Array) -> Observation:
        return cls(Extremes.of(values), Histogram.of(values))

    @property
    def low(self) -> float:
        return float(self.extremes.overall[0])

    @property
    def high(self) -> float:
        return float(self.extremes.overall[1])


State = TypeVar("State", Extremes, Histogram, Moments)
_KINDS: dict[str, Any] = {
    "extremes": Extremes,
    "histograms": Histogram,
    "moments": Moments,
    "channels": Moments,
}


def accumulate(states: dict[str, State], name: str, state: State) -> None:
    states[name] = states[name].merge(state) if name in states else state


@dataclass
class Statistics:
    """A model's calibration statistics: by tensor name, and for `moments` by layer name.

    `channels` describes the second axis of the tensors around convolutions. `distinct` is how many
    independent samples the data was worth: near copies count once.
    """

    fingerprint: str
    samples: int = 0
    extremes: dict[str, Extremes] = field(default_factory=dict, repr=False)
    histograms: dict[str, Histogram] = field(default_factory=dict, repr=False)
    moments: dict[str, Moments] = field(default_factory=dict, repr=False)
    channels: dict[str, Moments] = field(default_factory=dict, repr=False)
    distinct: int = 0

    def copy(self) -> Statistics:
        """A shallow copy: its entries can be replaced, but their arrays are shared."""
        states: dict[str, Any] = {kind: dict(getattr(self, kind)) for kind in _KINDS}
        return replace(self, **states)

    def as_one_sample(self) -> Statistics:
        """A copy without second extremes, so that a merge takes them from the other shards."""
        return self._mapped(lambda _, __, x: replace(x, lows=x.lows[:1], highs=x.highs[:1]))

    def with_gaps_of(self, other: Statistics) -> Statistics:
        """Apply `Moments.with_gaps_of` to every layer and tensor that both statistics hold."""
        return self._mapped(lambda kind, name, x: x.with_gaps_of(getattr(other, kind).get(name, x)))

    def _mapped(self, change: Callable[[str, str, Moments], Moments]) -> Statistics:
        moments, channels = (
            {name: change(kind, name, x) for name, x in getattr(self, kind).items()}
            for kind in ("moments", "channels")
        )
        return replace(self, moments=moments, channels=channels)

    def set_range(self, tensor: str, low: float, high: float) -> None:
        """Replace a tensor's extremes, and clip its histogram to them."""
        self.extremes[tensor] = Extremes.of(np.array([low, high]))
        if tensor in self.histograms:
            self.histograms[tensor] = self.histograms[tensor].clipped(low, high)

    def scale_channels(
        self, tensor: str, result: str, scales: Array, channels: Moments | None
    ) -> None:
        """Derive statistics for `result`, which is `tensor` times a scale for each channel."""
        if tensor not in self.extremes:
            return
        low, high = self.extremes[tensor].overall
        if channels:
            low, high = channels.lows[0], channels.highs[0]
        ends = np.array([np.min(low * scales), np.max(high * scales)])
        self.extremes[result] = Extremes.of(ends)
        if tensor in self.histograms:
            self.histograms[result] = self.histograms[tensor].scaled(scales, channels)

    def alias(self, tensor: str, result: str) -> None:
        """Give `result` the statistics of `tensor`, whose values it holds in another order."""
        if tensor in self.extremes:
            self.extremes[result] = self.extremes[tensor]
        if tensor in self.histograms:
            self.histograms[result] = self.histograms[tensor]

    def __getitem__(self, tensor: str) -> Observation:
        if tensor not in self.extremes:
            raise DataError(
                f"The statistics hold no values of tensor {tensor!r}. Calibrate with samples that "
                "reach it, or keep the layers that read it in float."
            )
        if not np.isfinite(self.extremes[tensor].overall).all():
            raise DataError(
                f"The tensor {tensor!r} was NaN or infinite when the statistics were collected. "
                "Check the samples, or keep the layers that read it in float."
            )
        return Observation(self.extremes[tensor], self.histograms.get(tensor))

    def is_of(self, fingerprint: str) -> bool:
        """Whether fingerprints match, by prefix: up to version 3 they omit branches and loops."""
        return fingerprint.startswith(self.fingerprint) or self.fingerprint.startswith(fingerprint)

    def merge(self, *later: Statistics) -> Statistics:
        """These statistics and those of further shards, as if one run had seen all the data."""
        groups: list[Statistics] = []
        for shard in (self, *later):
            if not isinstance(shard, Statistics):
                raise DataError(f"Cannot merge {shard!r}. Pass each shard's Statistics in turn.")
            if not shard.is_of(self.fingerprint):
                raise DataError("These statistics come from different models, so cannot be merged.")
            twin = next((at for at, group in enumerate(groups) if _are_copies(group, shard)), None)
            if twin is None:
                groups.append(shard)
            else:
                first = groups[twin]
                both = _merge_two_shards(first, shard).with_gaps_of(first)
                groups[twin] = replace(both, distinct=max(first.distinct, shard.distinct))
        return reduce(_merge_two_shards, groups, Statistics(self.fingerprint))

    def save(self, path: PathLike) -> None:
        """Write a NumPy `.npz` archive: a JSON header, and an array for each field of a state."""
        header = {
            "version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "samples": self.samples,
            "distinct": self.distinct,
            **{kind: list(getattr(self, kind)) for kind in _KINDS},
        }
        arrays = {
            f"{kind}.{index}.{part}": value
            for kind in _KINDS
            for index, state in enumerate(getattr(self, kind).values())
            for part, value in vars(state).items()
        }
        with atomic_write(path, ".npz") as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, header=np.bytes_(json.dumps(header)), **arrays)

    @classmethod
    def load(cls, path: PathLike) -> Statistics:
        """Read a file that `save` wrote."""
        read_head(Path(path), DataError)
        try:
            with zipfile.ZipFile(path) as members:
                if sum(member.file_size for member in members.infolist()) > LARGEST_FILE:
                    raise DataError(f"{path} unpacks to more than {LARGEST_FILE >> 30} GiB.")
            with np.load(path, allow_pickle=False) as archive:
                return cls._from_archive(archive, str(path))
        except EightfoldError:
            raise
        except Exception as cause:  # NumPy, zipfile and json share no narrower base.
            raise DataError(
                f"{path} is not a whole Eightfold statistics file ({cause}). Write one with "
                "collect_statistics(model, data).save(path)."
            ) from cause

    @classmethod
    def _from_archive(cls, archive: Any, name: str) -> Statistics:
        header = json.loads(archive["header"].item())
        check_version(header["version"], FORMAT_VERSION, name, DataError)
        if header["version"] == 1:
            archive = _upgrade_v1_archive(archive)
        if header["version"] < 3:
            header["channels"] = []
        if header["version"] < 4:
            header["distinct"] = header["samples"]
        loaded = cls(header["fingerprint"], header["samples"], distinct=header["distinct"])
        for kind, state_class in _KINDS.items():
            for index, key in enumerate(header[kind]):
                parts = (archive[f"{kind}.{index}.{part.name}"] for part in fields(state_class))
                getattr(loaded, kind)[key] = state_class(*map(_unwrap_if_scalar, parts))
        return loaded


def _merge_two_shards(first: Statistics, later: Statistics) -> Statistics:
    joined = first.copy()
    joined.samples += later.samples
    joined.distinct += later.distinct
    for kind in _KINDS:
        for name, state in getattr(later, kind).items():
            accumulate(getattr(joined, kind), name, state)
    return joined


def _are_copies(first: Statistics, later: Statistics) -> bool:
    """Whether two shards saw near copies of the same samples, as two epochs do."""
    ties = channels = 0
    for name in first.moments.keys() & later.moments.keys():
        ours, theirs = first.moments[name].highs, later.moments[name].highs
        if ours.size and theirs.size and len(ours) == 2:
            gaps = ours[0] - ours[1]
            ties += int(np.sum(np.abs(ours[0] - theirs[0]) < _TIE * gaps))
            channels += int(np.sum(gaps > 0))
    return channels >= _CHANNELS_TO_COMPARE and ties > _MOST_TIES * channels


def _upgrade_v1_archive(archive: Any) -> dict[str, Array]:
    """Upgrade a version 1 archive, using each channel's extremes as its second extremes too."""
    arrays = dict(archive)
    ends = [name for name in arrays if name.endswith((".low", ".high"))]
    return arrays | {f"{name}s": np.stack([arrays[name]] * 2) for name in ends}


def _unwrap_if_scalar(stored: Array) -> Any:
    if stored.dtype.kind not in "fi":
        raise ValueError(f"it holds {stored.dtype} values")
    return stored if stored.ndim else stored.item()
