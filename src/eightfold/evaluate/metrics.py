"""Signal and noise, and `Distance`: how far one output is from the float model's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from eightfold.arithmetic import Array, decibels
from eightfold.evaluate.class_scores import BLOCK, Share
from eightfold.evaluate.output_parts import Part, Tally

_MOST_CHANNELS = 4096  # A longer axis holds time or a vocabulary, not channels of unlike ranges.
_FRAME, _FEWEST_FRAMES, _BANDS = 256, 16, 16


def energies(expected: Array, actual: Array) -> Array:
    """The signal's and the noise's energy in each row of two tables, as an array of two rows.

    Where `expected` is not finite, as in a mask, nothing counts. Anywhere else, an `actual` that is
    not finite is as wrong as can be.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        parts = np.asarray(expected, float), np.subtract(actual, expected, dtype=float)
    sums = np.array([np.einsum("ij,ij->i", x, x) for x in parts])
    return sums if np.isfinite(sums).all() else energies(*_replace_non_finite(expected, actual))


def _replace_non_finite(expected: Array, actual: Array) -> tuple[Array, Array]:
    counts, largest = np.isfinite(expected), float(np.finfo(np.float32).max)
    a, b = (
        np.where(counts, x, 0).astype(float).clip(-largest, largest) for x in (expected, actual)
    )
    return a, np.nan_to_num(b, nan=largest)


@dataclass
class SignalNoise:
    """The energies of a signal and of its error, summed over any number of batches."""

    signal: float = 0
    noise: float = 0

    def add_rows(self, expected: Array, actual: Array) -> Array:
        """Add two tables, and return their `energies`."""
        by_row = energies(expected, actual)
        self.signal += float(by_row[0].sum())
        self.noise += float(by_row[1].sum())
        return by_row

    @property
    def sqnr(self) -> float:
        return decibels(self.signal, self.noise)


def is_numeric(output: object) -> bool:
    """Whether an output is an array of numbers, and not a sequence, a map or strings."""
    return isinstance(output, np.ndarray) and output.dtype.kind in "biuf"


def output_bytes(outputs: Sequence[Array]) -> int:
    return sum(output.nbytes for output in outputs if is_numeric(output))


def row_sums(expected: Array, actual: Array) -> Array:
    """For each row of two tables, the energies of the signal, the noise and `actual`.

    It works a block at a time, so that no copy grows with the tables.
    """
    height, width = expected.shape
    sums, step = np.zeros((3, height)), max(BLOCK // max(width, 1), 1)
    for top in range(0, height, step):
        rows = slice(top, top + step)
        for left in range(0, width, BLOCK):
            a, b = (x[rows, left : left + BLOCK] for x in (expected, actual))
            a, b = (a, b.astype(float)) if np.isfinite([a, b]).all() else _replace_non_finite(a, b)
            sums[:2, rows] += energies(a, b)
            sums[2, rows] += np.einsum("ij,ij->i", b, b)
    return sums


@dataclass
class Spectra:
    """The mean power spectra of two waveforms, comparable even if their lengths differ."""

    powers: Array = field(default_factory=lambda: np.zeros((2, _BANDS)))

    def add(self, expected: Array, actual: Array) -> None:
        is_waveform = expected.ndim and expected.shape[-1] >= _FRAME * _FEWEST_FRAMES
        if expected.shape == actual.shape or not is_waveform:
            return
        for side, sound in enumerate((expected, actual)):
            frames = np.nan_to_num(sound.ravel()[: sound.size // _FRAME * _FRAME].astype(float))
            spectrum = np.fft.rfft(frames.reshape(-1, _FRAME) * np.hanning(_FRAME))[:, 1:]
            self.powers[side] += np.square(np.abs(spectrum)).sum(0).reshape(_BANDS, -1).sum(1)

    @property
    def distance(self) -> float | None:
        """The root mean square difference of the bands, in dB."""
        if not self.powers[0].any():
            return None
        levels = 10 * np.log10(self.powers + 1e-6 * self.powers[0].max())
        return float(np.sqrt(np.mean(np.square(levels[0] - levels[1]))))


@dataclass
class Distance(SignalNoise):
    """How far one output is from the float model's, over the batches where their shapes agree.

    Attributes:
        mismatches: The share of batches in which the shapes differed.
        values: How many values were compared.
        is_ranked: Whether its rows were matched before they came here.
        is_of_one_kind: Whether it is known to hold no unlike parts.
    """

    cosines: float = 0
    rows: int = 0
    other_signal: float = 0
    is_float: bool = False
    is_state: bool = False
    values: int = 0
    mismatches: Share = field(default_factory=Share)
    is_ranked: bool = False
    is_of_one_kind: bool = False
    may_be_probabilities: bool = True
    spectra: Spectra = field(default_factory=Spectra)
    # Tallies by (axis, length). The key `None` has the whole output as one channel.
    _tallies: dict[tuple[int, int] | None, Tally] = field(default_factory=dict)
    # Over the samples: their count, and the sums of signal², signal * noise and noise².
    _samples: int = 0
    _products: Array = field(default_factory=lambda: np.zeros(3))

    def add(self, expected: Array, actual: Array, tokens: Array | None = None) -> None:
        """Add one batch. `tokens` is a mask over the first two axes, false at padding."""
        self.is_float = expected.dtype.kind == "f"
        self.mismatches.add(np.array(expected.shape != actual.shape))
        if self.is_float and not self.is_state:
            self.spectra.add(expected, actual)
        if expected.shape != actual.shape or not expected.size:
            return
        if tokens is None:
            self._add_unpadded_samples(expected, actual)
            return
        for a, b, real in zip(expected, actual, tokens, strict=True):
            if real.any():
                self._add_unpadded_samples(a[real][None], b[real][None])

    @property
    def sqnr(self) -> float:
        """The output's SQNR in dB, or NaN if nothing could be compared."""
        return super().sqnr if self.values else math.nan

    @property
    def cosine(self) -> float:
        """The mean cosine similarity per sample. Scalar outputs count together as one vector."""
        if self.rows:
            return self.cosines / self.rows
        return float(_cosine_similarities(np.array([self.signal, self.noise, self.other_signal])))

    @property
    def uncertainty(self) -> float:
        """The standard error of `sqnr` in dB, from how the samples differ, by the delta method."""
        if not (self.signal and self.noise):
            return 0
        if self._samples < 2:
            return math.inf
        with np.errstate(all="ignore"):
            weights = np.array([self.noise / self.signal, -2, self.signal / self.noise])
            variance = self._products @ weights / (self.signal * self.noise)
        variance *= self._samples / (self._samples - 1)
        return 10 / math.log(10) * math.sqrt(max(np.nan_to_num(variance), 0))

    @property
    def whole(self) -> Tally | None:
        return self._tallies.get(None)

    def parts(self) -> list[Part]:
        """The output's groups of small-range channels, if ranges differ widely along an axis."""
        if self.is_of_one_kind:
            return []
        for key, tally in self._tallies.items():
            if key and (found := tally.unlike_parts()):
                return [Part(key[0], channels, tally.only(channels)) for channels in found]
        return []

    def _add_unpadded_samples(self, expected: Array, actual: Array) -> None:
        self.values += expected.size
        table = (len(expected) if expected.ndim > 1 else 1, -1)
        tables = expected.reshape(table), actual.reshape(table)
        for top in range(0, table[0], BLOCK):
            self._add_energies_and_cosines(*(x[top : top + BLOCK] for x in tables))
        if self.is_float and not self.is_state:
            self._add_channel_tallies(expected, actual)

    def _add_energies_and_cosines(self, expected: Array, actual: Array) -> None:
        sums = row_sums(expected, actual)
        signal, noise, other = sums.sum(axis=1).tolist()
        self.signal, self.noise = self.signal + signal, self.noise + noise
        self.other_signal += other
        self._samples += len(expected)
        with np.errstate(over="ignore"):
            self._products += (sums[0] @ sums[0], sums[0] @ sums[1], sums[1] @ sums[1])
        if expected.shape[1] > 1:
            self.cosines += float(_cosine_similarities(sums).sum())
            self.rows += len(expected)

    def _add_channel_tallies(self, expected: Array, actual: Array) -> None:
        axes = {1, expected.ndim - 1} if expected.ndim > 1 else set()
        keys = [(axis, expected.shape[axis]) for axis in sorted(axes)]
        channels = [key for key in keys if key[1] <= _MOST_CHANNELS]
        tallies: dict[tuple[int, int] | None, Tally] = {
            key: Tally.of(expected, actual, key[0]) for key in channels
        }
        tallies[None] = (
            next(iter(tallies.values())).pooled() if tallies else Tally.of(expected, actual, None)
        )
        for key, tally in tallies.items():
            self._tallies[key] = self._tallies[key].merge(tally) if key in self._tallies else tally


def _cosine_similarities(sums: Array) -> Array:
    """Cosine similarities from `row_sums`, by the law of cosines: 2ab = a^2 + b^2 - (a - b)^2."""
    signal, noise, other = sums
    lengths = 2 * np.sqrt(signal) * np.sqrt(other)
    cosines = (signal + other - noise) / np.where(lengths > 0, lengths, 1)
    return np.asarray(np.where(lengths > 0, cosines.clip(-1, 1), noise == 0))
