"""Compares two models' outputs, a batch at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from eightfold.analysis.class_scores import BLOCK, ClassScores, Share
from eightfold.analysis.output_roles import is_named_as_signal, scored_output, state_outputs
from eightfold.arithmetic import Array, decibels
from eightfold.calibration.masks import Masks, Padding
from eightfold.data import Batch
from eightfold.graph.storage import output_names

MOST_MISMATCHED = 0.5  # Beyond this share of batches, an SQNR describes only the lucky ones.
_SAMPLES_TO_JUDGE_A_SLICE = 16
_MOST_SLICES = 4096  # A longer axis holds time or a vocabulary, not channels of unlike ranges.


def energies(expected: Array, actual: Array) -> Array:
    """The signal's and the noise's energy in each row of two tables, as an array of two rows.

    Where `expected` is not finite, as in a mask, nothing counts. Anywhere else, an `actual` that is
    not finite is as wrong as can be.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        parts = np.asarray(expected, float), np.subtract(actual, expected, dtype=float)
    sums = np.array([np.einsum("ij,ij->i", x, x) for x in parts])
    return sums if np.isfinite(sums).all() else energies(*_finite(expected, actual))


def _finite(expected: Array, actual: Array) -> tuple[Array, Array]:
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
    """Sequences, maps and strings are not compared."""
    return isinstance(output, np.ndarray) and output.dtype.kind in "biuf"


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
            a, b = (a, b.astype(float)) if np.isfinite([a, b]).all() else _finite(a, b)
            sums[:2, rows] += energies(a, b)
            sums[2, rows] += np.einsum("ij,ij->i", b, b)
    return sums


@dataclass
class Distance(SignalNoise):
    """How far one output is from the float model's, over the batches where their shapes agree.

    Attributes:
        mismatches: The share of batches in which the shapes differed.
        values: How many values were compared.
    """

    cosines: float = 0
    rows: int = 0
    other_signal: float = 0
    is_float: bool = False
    is_state: bool = False
    values: int = 0
    mismatches: Share = field(default_factory=Share)
    # By axis and its length: the float and the quantized extremes of each slice, and a count.
    _slices: dict[tuple[int, int], tuple[Array, int]] = field(default_factory=dict)

    def add(self, expected: Array, actual: Array, tokens: Array | None = None) -> None:
        """`tokens` has the shape of the first two axes, and is false at padding."""
        self.is_float = expected.dtype.kind == "f"
        self.mismatches.add(np.array(expected.shape != actual.shape))
        if expected.shape != actual.shape or not expected.size:
            return
        if tokens is None:
            self._add_samples(expected, actual)
            return
        for a, b, real in zip(expected, actual, tokens, strict=True):
            if real.any():
                self._add_samples(a[real][None], b[real][None])

    @property
    def sqnr(self) -> float:
        """NaN if nothing could be compared."""
        return super().sqnr if self.values else math.nan

    @property
    def cosine(self) -> float:
        """The samples' mean. Single numbers have no direction, so they count as one vector."""
        if self.rows:
            return self.cosines / self.rows
        return float(_cosines(np.array([self.signal, self.noise, self.other_signal])))

    def collapsed_slices(self) -> tuple[int, list[int]] | None:
        """An axis, and the positions on it where the float output varies but this one does not."""
        for (axis, _), (peaks, count) in self._slices.items():
            spread = peaks[0] + peaks[1]
            positions = np.flatnonzero((spread[0] > 1e-3) & (spread[1] == 0))
            if len(positions) and count >= _SAMPLES_TO_JUDGE_A_SLICE:
                return axis, positions.tolist()
        return None

    def _add_samples(self, expected: Array, actual: Array) -> None:
        self.values += expected.size
        table = (len(expected) if expected.ndim > 1 else 1, -1)
        tables = expected.reshape(table), actual.reshape(table)
        for top in range(0, table[0], BLOCK):
            self._add_rows(*(x[top : top + BLOCK] for x in tables))
        for axis in {1, expected.ndim - 1} if expected.ndim > 1 and not self.is_state else ():
            if expected.shape[axis] <= _MOST_SLICES:
                self._add_slices(expected, actual, axis)

    def _add_rows(self, expected: Array, actual: Array) -> None:
        sums = row_sums(expected, actual)
        signal, noise, other = sums.sum(axis=1).tolist()
        self.signal, self.noise = self.signal + signal, self.noise + noise
        self.other_signal += other
        if expected.shape[1] > 1:
            self.cosines += float(_cosines(sums).sum())
            self.rows += len(expected)

    def _add_slices(self, expected: Array, actual: Array, axis: int) -> None:
        length, others = expected.shape[axis], tuple({*range(expected.ndim)} - {axis})
        highs, lows = (
            np.array([extreme(x, others) for x in (expected, actual)], "f")
            for extreme in (np.max, np.min)
        )
        peaks = np.stack([highs, -lows])
        old, count = self._slices.get((axis, length), (peaks, 0))
        self._slices[axis, length] = np.maximum(old, peaks), count + expected.size // length


def _cosines(sums: Array) -> Array:
    """From `row_sums`, by the law of cosines: 2ab = a^2 + b^2 - (a - b)^2."""
    signal, noise, other = sums
    lengths = 2 * np.sqrt(signal) * np.sqrt(other)
    cosines = (signal + other - noise) / np.where(lengths > 0, lengths, 1)
    return np.asarray(np.where(lengths > 0, cosines.clip(-1, 1), noise == 0))


class Fidelity:
    """All the measures of one model against another.

    Args:
        states: The outputs that are measured, but set no headline figure. `of` finds them.

    Attributes:
        outputs: Each output's own figures, by name.
    """

    def __init__(self, output_names: Sequence[str], states: Collection[str] = ()) -> None:
        self.outputs = {name: Distance(is_state=name in states) for name in output_names}
        self._scored = scored_output([name for name in output_names if name not in states])
        self._masks: Masks | None = None
        self._scores, self.samples = ClassScores(self._scored), 0

    @classmethod
    def of(cls, float_model: ir.Model, masks: Masks | None = None) -> Fidelity:
        """For a model's outputs, with what their names and declared shapes say of them."""
        names = output_names(float_model)
        fidelity = cls(names, state_outputs(float_model))
        shape = float_model.graph.outputs[names.index(fidelity._scored)].shape or ()
        dynamic = tuple(axis for axis, size in enumerate(shape) if not isinstance(size, int))
        fidelity._scores, fidelity._masks = ClassScores(fidelity._scored, dynamic), masks
        return fidelity

    def add(
        self,
        expected: Sequence[Array],
        actual: Sequence[Array],
        labels: Array | None,
        batch: Batch | None = None,
    ) -> None:
        """Add one batch's outputs. With the `batch`, samples come first and padding is left out."""
        axes = batch.output_axes(expected) if batch else [0] * len(expected)
        padding = Padding(self._masks, batch.real_feeds) if self._masks and batch else None
        outputs = zip(self.outputs.items(), expected, actual, axes, strict=True)
        for (name, distance), a, b, axis in outputs:
            if not (is_numeric(a) and is_numeric(b)):
                continue
            if axis == 1 and b.ndim > 1:
                a, b = a.swapaxes(0, 1), b.swapaxes(0, 1)
            tokens = padding.in_output(a) if padding else None
            distance.add(a, b, tokens)
            if name == self._scored and not is_named_as_signal(name):
                self._scores.add(a, b, labels, tokens)

    @property
    def headline(self) -> dict[str, Distance]:
        """The outputs that judge the model. Integers are no signals: they count only if alone."""
        results = {name: each for name, each in self.outputs.items() if not each.is_state}
        return {name: each for name, each in results.items() if each.is_float} or results

    @property
    def is_comparable(self) -> bool:
        """Whether any of the `headline` outputs ever had the same shape in both models."""
        return bool(self._compared())

    @property
    def is_representative(self) -> bool:
        """Whether `sqnr` covers enough of the data to be held against a threshold."""
        return self.is_comparable and self.length_mismatch <= MOST_MISMATCHED

    @property
    def length_mismatch(self) -> float:
        """The largest share of batches in which a `headline` output's shapes differed."""
        return max(each.mismatches.value or 0.0 for each in self.headline.values())

    @property
    def sqnr(self) -> float:
        """That of the worst `headline` output. NaN unless `is_comparable`."""
        return min((each.sqnr for each in self._compared()), default=math.nan)

    @property
    def cosine(self) -> float:
        return min((each.cosine for each in self._compared()), default=math.nan)

    @property
    def agreement(self) -> Share:
        """Like all the scores, that of one output, which `scored_output` picks."""
        return self._scores.agreement

    @property
    def kl_divergence(self) -> float | None:
        return self._scores.kl_divergence

    @property
    def float_accuracy(self) -> Share:
        return self._scores.accuracies[0]

    @property
    def accuracy(self) -> Share:
        return self._scores.accuracies[1]

    def length_notes(self) -> list[str]:
        """A sentence for each output whose shape differed between the models."""
        return [
            f"The output {name!r} had another length than the float model's in "
            f"{each.mismatches.hits} of {each.mismatches.count} batches, which no SQNR counts. "
            "Judge it by a score of your own, with `evaluate`."
            for name, each in self.outputs.items()
            if each.mismatches.hits and not each.is_state
        ]

    def _compared(self) -> list[Distance]:
        return [each for each in self.headline.values() if each.values]
