"""Top-1 agreement, KL divergence and accuracy, for every sample, token or pixel of one output.

What the output and the labels are is decided once for all the data, so batching changes no figure.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import Array
from eightfold.errors import DataError
from eightfold.evaluate import verdicts
from eightfold.evaluate.verdicts import Reading

BLOCK = 1 << 16  # The values to work on at once: in float64 they still fit a core's cache.
_SUM_TOLERANCE = 0.01  # A float16 softmax sums to 1 within this tolerance.
_SMALLEST_PROBABILITY = 1e-6  # A quantized softmax gives exact zeros, whose divergence is infinite.
_FEW_CLASSES = 32  # A longer zero-mean vector is as likely to be an embedding as logits.
_UNLABELLED = (-1, -100)  # The labels by which Keras and PyTorch mark an unlabelled position.
_UNLABELLED_PIXEL = 255  # The label of an unlabelled pixel in Pascal VOC and Cityscapes.


@dataclass
class Share:
    """A running fraction, which is `None` until something is counted."""

    hits: int = 0
    count: int = 0

    def add(self, matches: Array) -> None:
        self.hits += int(matches.sum())
        self.count += matches.size

    @property
    def value(self) -> float | None:
        return self.hits / self.count if self.count else None


@dataclass
class _Confidence:
    """Top-1 agreement, with each flip weighted by the float model's margin for its own class.

    If the float model's probabilities are right, that is the accuracy that the flips lose. It needs
    far fewer samples than plain agreement, which counts every tie that falls the other way.
    """

    held: float = 0
    lost: float = 0
    squares: float = 0
    largest: float = 0

    def add(self, probabilities: Array, picks: Array) -> None:
        best = probabilities.max(axis=-1)
        lost = best - np.take_along_axis(probabilities, picks[:, None], axis=-1)[:, 0]
        self.held, self.lost = self.held + float(best.sum()), self.lost + float(lost.sum())
        self.squares += float(lost @ lost)
        self.largest = max(self.largest, float(lost.max(initial=0)))

    def reading(self, output: str) -> Reading:
        """The confidence lost, without the largest loss so that one sample cannot fail a file."""
        margin, held = 2 * math.sqrt(self.squares), self.held or 1
        ends = max(self.lost - margin, 0) / held, (self.lost + margin) / held
        return Reading(verdicts.AGREEMENT, output, (self.lost - self.largest) / held, *ends)


class ClassScores:
    """One output of the float and the quantized model, read as class scores or as classes.

    Args:
        dynamic_axes: The axes that the model declares to vary, which cannot hold the classes.
    """

    def __init__(self, name: str, dynamic_axes: tuple[int, ...] = ()) -> None:
        self._name, self._dynamic_axes = name, dynamic_axes
        self._axis: int | None = None
        self._classes: int | None = None
        self._rank = 0
        self._is_steady = self._labels_are_classes = True
        self._is_in_unit_range = self._sums_to_one = True
        self._agreement, self._as_logits, self._as_probabilities = Share(), 0.0, 0.0
        self._confidence = {"logits": _Confidence(), "probabilities": _Confidence()}
        # Softmax ignores what all logits share, so these energies are around each row's mean.
        self._centred_signal = self._centred_noise = self._means = 0.0
        # Float and quantized accuracy of a binary score, thresholded as a logit or a probability.
        self._by_threshold = {threshold: (Share(), Share()) for threshold in (0.0, 0.5)}

    @property
    def agreement(self) -> Share:
        return self._agreement if self._is_steady else Share()

    @property
    def classes(self) -> int | None:
        """The output's number of classes, if it has the same class axis in every batch."""
        return self._classes if self._axis is not None and self.agreement.count else None

    @property
    def is_vector(self) -> bool:
        """Whether each sample has one row of scores, and not one for each token or pixel."""
        return bool(self.classes) and self._rank == 2

    @property
    def is_zero_sum(self) -> bool:
        """Whether each row of a few scores sums to about zero, as softmax-trained logits do.

        By chance, a row's mean would have one part in `classes` of its energy.
        """
        classes = self.classes or math.inf
        return classes <= _FEW_CLASSES and self._means * classes < 0.1 * self._centred_signal

    @property
    def is_distribution(self) -> bool:
        return bool(self.classes) and self._is_in_unit_range and self._sums_to_one

    def confidence(self) -> Reading:
        kind = "probabilities" if self.is_distribution else "logits"
        return self._confidence[kind].reading(self._name)

    @property
    def centred_noise(self) -> float:
        """The noise-to-signal power ratio of the scores, after subtracting each row's mean."""
        return self._centred_noise / self._centred_signal if self._centred_signal else 0

    @property
    def accuracies(self) -> tuple[Share, Share]:
        """The accuracy of the float model, and of the quantized model."""
        if not (self._is_steady and self._labels_are_classes):
            return Share(), Share()
        return self._by_threshold[0.5 if self._is_in_unit_range else 0.0]

    @property
    def kl_divergence(self) -> float | None:
        """The mean of sum(p * log(p / q)) in nats, with the float model's distribution as p."""
        if self._axis is None or not (count := self.agreement.count):
            return None
        if not self._is_in_unit_range:
            return self._as_logits / count
        # Scores from 0 to 1 that do not sum to 1, as from a sigmoid, have no KL divergence.
        return self._as_probabilities / count if self._sums_to_one else None

    def add(
        self, expected: Array, actual: Array, labels: Array | None, tokens: Array | None = None
    ) -> None:
        """Add one batch's outputs. `tokens` is a (batch, tokens) mask, false at padding."""
        expected, actual = np.atleast_1d(expected, actual)
        if expected.shape != actual.shape:
            self._is_steady = False
        if not (self._is_steady and expected.size):
            return
        if expected.dtype.kind == "f":
            self._add_float_scores(expected, actual, labels, tokens)
        elif expected.dtype.kind == "b" or expected.itemsize > 2:  # 8 or 16 bits: not classes.
            self._agreement.add((expected == actual)[_unpadded_positions(tokens, expected.shape)])
            self._add_class_accuracy(expected, actual, labels, None)

    def _add_float_scores(
        self, expected: Array, actual: Array, labels: Array | None, tokens: Array | None
    ) -> None:
        self._is_in_unit_range &= bool(expected.min() >= 0 and expected.max() <= 1)
        if self._classes is None:
            self._rank = expected.ndim
            self._axis = _class_axis(expected, labels, self._dynamic_axes)
            self._classes = 1 if self._axis is None else expected.shape[self._axis]
        if (axis := self._axis) is None:
            self._add_binary_accuracy(expected, actual, labels)
            return
        if expected.ndim < 2 or expected.shape[axis] != self._classes:
            self._is_steady = False
            return
        scores = [np.moveaxis(x, axis, -1) for x in (expected, actual)]
        real = _unpadded_positions(tokens, scores[0].shape[:-1])
        picks = np.empty((2, *real.shape), np.int32)
        for block in _blocks(scores[0].shape):
            a, b = (x[block] for x in scores)
            picks[0][block], picks[1][block] = a.argmax(axis=-1), b.argmax(axis=-1)
            self._add_rows(a[real[block]].astype(float), b[real[block]].astype(float))
        self._agreement.add((picks[0] == picks[1])[real])
        if labels is not None and _is_one_hot(labels, axis, expected.ndim):
            labels = labels.argmax(axis=axis)
        self._add_class_accuracy(picks[0], picks[1], labels, self._classes)

    def _add_rows(self, a: Array, b: Array) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            log_p = _log_softmax(a)
            p = np.exp(log_p)
            self._as_logits += _summed_kl_divergence(p, log_p, _log_softmax(b))
            self._confidence["logits"].add(np.nan_to_num(p), b.argmax(axis=-1))
            is_masked = ~np.isfinite(a)
            for_signal, for_noise = (np.where(is_masked, 0, x) for x in (a, b - a))
            self._centred_signal += float(for_signal.var(axis=-1).sum())
            self._means += float(np.square(for_signal.mean(axis=-1)).sum())
            self._centred_noise += float(np.nan_to_num(for_noise.var(axis=-1), nan=np.inf).sum())
        self._sums_to_one &= self._is_in_unit_range and _is_distribution_on_axis(a, -1)
        if self._sums_to_one:
            log_p, log_q = (
                _log_softmax(np.log(np.maximum(x, _SMALLEST_PROBABILITY))) for x in (a, b)
            )
            self._as_probabilities += _summed_kl_divergence(np.exp(log_p), log_p, log_q)
            self._confidence["probabilities"].add(a, b.argmax(axis=-1))

    def _add_binary_accuracy(self, expected: Array, actual: Array, labels: Array | None) -> None:
        if (labels := self._reshaped_labels(labels, expected)) is None:
            return
        known = ~np.isin(labels, _UNLABELLED[1:])
        self._labels_are_classes &= bool(np.isin(labels[known], (0, 1)).all())
        for threshold, shares in self._by_threshold.items():
            for share, scores in zip(shares, (expected, actual), strict=True):
                share.add(((scores > threshold) == labels)[known])

    def _add_class_accuracy(
        self, expected: Array, actual: Array, labels: Array | None, classes: int | None
    ) -> None:
        if (labels := self._reshaped_labels(labels, expected)) is None:
            return
        known = ~np.isin(labels, _UNLABELLED)
        if labels.ndim > 2 and (classes or 0) <= _UNLABELLED_PIXEL:
            known &= labels != _UNLABELLED_PIXEL
        if classes and (stray := labels[known & ((labels < 0) | (labels >= classes))]).size:
            raise DataError(
                f"The data has the label {int(stray[0])}, but the output {self._name!r} scores "
                f"{classes} classes, from 0 to {classes - 1}. Number the labels as the model "
                "numbers its classes, or leave them out."
            )
        for shares in self._by_threshold.values():
            for share, picks in zip(shares, (expected, actual), strict=True):
                share.add((picks == labels)[known])

    def _reshaped_labels(self, labels: Array | None, picks: Array) -> Array | None:
        """The labels reshaped like `picks`, or `None` once any labels were not class indices."""
        if labels is None:
            return None
        self._labels_are_classes &= (
            labels.dtype.kind in "biuf"
            and _squeezed_shape(labels.shape) == _squeezed_shape(picks.shape)
            and not (labels % 1).any()
        )
        return labels.reshape(picks.shape) if self._labels_are_classes else None


def _class_axis(scores: Array, labels: Array | None, dynamic: tuple[int, ...]) -> int | None:
    """The class axis of an output: 1 or -1, or `None` if there is one score per position."""
    shape, last = scores.shape, scores.ndim - 1
    if scores.ndim < 2:
        return None
    axes = [axis for axis in dict.fromkeys((last, 1)) if shape[axis] > 1]
    given = None if labels is None else _squeezed_shape(labels.shape)
    labelled = [axis for axis in axes if given == _squeezed_shape(shape[:axis] + shape[axis + 1 :])]
    normalized = [axis for axis in labelled or axes if _is_distribution_on_axis(scores, axis)]
    # If an exporter left both candidate axes dynamic, that is no evidence for either.
    is_telling = scores.ndim > 2 and not {1, last} <= set(dynamic)
    fixed = [axis for axis in axes if not (is_telling and axis in dynamic)]
    if labelled and not normalized:
        axes = [axis for axis in labelled if axis in fixed] or labelled
    elif not (axes := normalized or fixed):
        return None
    elif not normalized and len(_squeezed_shape(shape[1:])) > 1 and 1 in (shape[1], shape[last]):
        return None  # The output is a feature map with one channel.
    # Tokens come before their classes, and a map has fewer classes than rows or columns.
    axis = axes[0] if scores.ndim < 4 else min(axes, key=lambda axis: shape[axis])
    return -1 if axis == last else axis


def _is_one_hot(labels: Array, axis: int, rank: int) -> bool:
    if labels.ndim != rank or labels.shape[axis] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(((labels.max(axis) == 1) & (np.count_nonzero(labels, axis=axis) == 1)).all())


def _squeezed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _is_distribution_on_axis(scores: Array, axis: int) -> bool:
    is_positive = scores.min(initial=0) >= 0
    return bool(is_positive and (abs(scores.sum(axis, np.float32) - 1) < _SUM_TOLERANCE).all())


def _unpadded_positions(tokens: Array | None, shape: tuple[int, ...]) -> Array:
    """A mask of the positions that are not padding."""
    return tokens if tokens is not None and tokens.shape == shape else np.ones(shape, bool)


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut an array into pieces of about `BLOCK` values, with the last axis whole."""
    inner = math.prod(shape[1:])
    if len(shape) > 2 and inner > BLOCK:
        yield from ((first, *rest) for first in range(shape[0]) for rest in _blocks(shape[1:]))
    else:
        step = max(BLOCK // inner, 1)
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))


def _summed_kl_divergence(p: Array, log_p: Array, log_q: Array) -> float:
    """The KL divergence, summed over rows. A class masked in both models adds nothing."""
    with np.errstate(invalid="ignore", over="ignore"):
        return max(float(np.sum(p * (log_p - log_q), where=p > 0)), 0.0)


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))
