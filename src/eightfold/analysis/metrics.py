"""Compares two models' outputs, a batch at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from eightfold.arithmetic import Array, decibels
from eightfold.errors import ModelError

_SAMPLES_TO_JUDGE_A_SLICE = 16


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


@dataclass
class Distance(SignalNoise):
    """How far one output is from the float model's."""

    cosines: float = 0
    rows: int = 0
    other_signal: float = 0
    is_float: bool = False
    # By axis and its length: the float and the quantized extremes of each slice, and a count.
    _slices: dict[tuple[int, int], tuple[Array, int]] = field(default_factory=dict)

    def add(self, expected: Array, actual: Array) -> None:
        if not expected.size:
            return
        self.is_float = expected.dtype.kind == "f"
        shape = (len(expected) if expected.ndim > 1 else 1, -1)
        a, b = _finite(expected.reshape(shape), actual.reshape(shape))
        self.add_rows(a, b)
        if a.shape[1] > 1:
            norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
            cosines = np.where(
                norms > 0, (a * b).sum(axis=1) / np.maximum(norms, 1e-300), (a == b).all(1)
            )
            self.cosines += float(cosines.sum())
            self.rows += len(a)
        else:
            self.other_signal += float(np.square(b).sum())
        for axis in {1, expected.ndim - 1} if expected.ndim > 1 else ():
            self._add_slices(expected, actual, axis)

    @property
    def cosine(self) -> float:
        """The samples' mean. Single numbers have no direction, so they count as one vector."""
        if self.rows:
            return self.cosines / self.rows
        lengths = 2 * (self.signal * self.other_signal) ** 0.5
        products = self.signal + self.other_signal - self.noise
        return min(products / lengths, 1.0) if lengths else float(not self.noise)

    def collapsed_slices(self) -> tuple[int, list[int]] | None:
        """An axis, and the positions on it where the float output varies but this one does not."""
        for (axis, _), (peaks, count) in self._slices.items():
            spread = peaks[0] + peaks[1]
            positions = np.flatnonzero((spread[0] > 1e-3) & (spread[1] == 0))
            if len(positions) and count >= _SAMPLES_TO_JUDGE_A_SLICE:
                return axis, positions.tolist()
        return None

    def _add_slices(self, expected: Array, actual: Array, axis: int) -> None:
        length = expected.shape[axis]
        both = np.moveaxis(np.stack([expected, actual]).astype("f"), axis + 1, 1).reshape(
            2, length, -1
        )
        peaks = np.stack([both.max(axis=2), -both.min(axis=2)])
        old, count = self._slices.get((axis, length), (peaks, 0))
        self._slices[axis, length] = np.maximum(old, peaks), count + both.shape[2]


@dataclass
class Share:
    """A running fraction, which is `None` until something is counted."""

    hits: int = 0
    count: int = 0

    def add(self, matches: Array | None) -> None:
        if matches is not None:
            self.hits += int(matches.sum())
            self.count += matches.size

    @property
    def value(self) -> float | None:
        return self.hits / self.count if self.count else None


class Fidelity:
    """All the measures of one model against another. Scores are those of the first output."""

    def __init__(self, output_names: Sequence[str]) -> None:
        self.outputs = {name: Distance() for name in output_names}
        self.agreement, self.float_accuracy, self.accuracy = Share(), Share(), Share()
        self.samples = 0

    def add(self, expected: Sequence[Array], actual: Sequence[Array], labels: Array | None) -> None:
        for (name, distance), a, b in zip(self.outputs.items(), expected, actual, strict=True):
            if np.shape(a) != np.shape(b):
                raise ModelError(
                    f"The output {name!r} has the shape {np.shape(a)} in the float model and "
                    f"{np.shape(b)} in the quantized one, so they cannot be compared. Cut both "
                    "models before any step that selects a varying number of results."
                )
            if isinstance(a, np.ndarray) and a.dtype.kind in "biuf":
                distance.add(a, b)
        scores = [_without_unit_axes(outputs[0]) for outputs in (expected, actual)]
        if scores[0].ndim == 2 and scores[0].shape[1] > 1 and scores[0].dtype.kind == "f":
            self.agreement.add(scores[0].argmax(axis=1) == scores[1].argmax(axis=1))
        self.float_accuracy.add(correct(expected[0], labels))
        self.accuracy.add(correct(actual[0], labels))

    @property
    def sqnr(self) -> float:
        """That of the worst output."""
        return min(distance.sqnr for distance in self._judged())

    @property
    def cosine(self) -> float:
        return min(distance.cosine for distance in self._judged())

    def _judged(self) -> list[Distance]:
        """Class indices are not signals, so integer outputs count only if there are no others."""
        distances = list(self.outputs.values())
        return [distance for distance in distances if distance.is_float] or distances


def correct(scores: Array, labels: Array | None) -> Array | None:
    """Which predictions match their labels, or `None` if the labels are not classes."""
    if labels is None or labels.dtype.kind not in "biuf" or (labels != np.round(labels)).any():
        return None
    scores, labels = _without_unit_axes(scores), _without_unit_axes(labels)
    if scores.dtype.kind != "f":
        return np.asarray(scores == labels) if scores.shape == labels.shape else None
    if scores.ndim == 1:
        if labels.ndim > 1 or not np.isin(labels, (0, 1)).all():
            return None
        are_probabilities = scores.min() >= 0 and scores.max() <= 1
        return np.asarray((scores > (0.5 if are_probabilities else 0)) == labels)
    if labels.shape == scores.shape and labels.min() >= 0 and (labels.sum(axis=-1) == 1).all():
        labels = labels.argmax(axis=-1)
    for axis in (-1, 1):
        if (predictions := scores.argmax(axis=axis)).shape == labels.shape:
            return np.asarray(predictions == labels)[labels >= 0]
    return None


def _without_unit_axes(array: Array) -> Array:
    array = np.atleast_1d(array)
    return array.reshape(len(array), *(size for size in array.shape[1:] if size != 1))
