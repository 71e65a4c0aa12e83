"""Keeps a spread of the calibration samples, and parts them into folds that share no near copy."""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from eightfold.calibration.similarity import Grouping, Signature, group
from eightfold.data import Batch
from eightfold.data.batch import regrouped
from eightfold.data.dataset import GOLDEN_RATIO

_MOST_ROWS = 2048
_MOST_BYTES = 128 << 20
_FOLDS = 8
# Unrelated samples give a few near copies by chance.
_MOSTLY_DISTINCT = 0.85
# With fewer distinct samples than this, min-max ranges themselves clip much of what comes next.
_ENOUGH_DISTINCT = 6


def is_held_out(number: int) -> bool:
    """Whether a batch or a fold is in the quarter that is held out. The second always is."""
    return 0.5 <= number * GOLDEN_RATIO % 1 < 0.75


@dataclass(frozen=True)
class Split:
    """The samples that were kept, in folds. The ranges of a trial file come from `fitted` alone.

    Attributes:
        folds: The rows of each fold. Those that `is_held_out` picks are `held_out`.
        distinct: How many independent samples all the data is worth.
        is_dependent: Whether many samples are near copies, or like their neighbours in time.
        by_batch: Whether the two folds are the batches that `is_held_out` picks, and the others.
        warning: What to tell the user if the samples vary too little.
    """

    folds: Sequence[Sequence[Batch]]
    distinct: int
    is_dependent: bool = False
    by_batch: bool = False
    warning: str | None = None

    @property
    def fitted(self) -> list[Batch]:
        return self._rows(held_out=False)

    @property
    def held_out(self) -> list[Batch]:
        return self._rows(held_out=True)

    def _rows(self, held_out: bool) -> list[Batch]:
        folds = (fold for at, fold in enumerate(self.folds) if is_held_out(at) == held_out)
        return [row for fold in folds for row in fold]


@dataclass
class _Kept:
    number: int
    batch: int
    signature: Signature | None
    row: Batch | None = None


class RowSample:
    """Every n-th row of a pass over the data, where n doubles whenever too many have been kept.

    A row is a sample, or a call that cannot be divided. Large rows are thinned further than their
    signatures, so that copies are still seen side by side.
    """

    def __init__(self) -> None:
        self._kept: list[_Kept] = []
        self._stride = self._row_stride = 1
        self._rows = self._batches = self._samples = self._bytes = 0
        self._batch_size = 1

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> "RowSample":
        sample = cls()
        for batch in batches:
            sample.add(batch)
        return sample

    def add(self, batch: Batch, sign: Callable[[], Sequence[Signature]] | None = None) -> None:
        """`sign` gives the signatures of the batch's rows."""
        count = batch.size if batch.axes.is_divisible else 1
        wanted = [at for at in range(count) if (self._rows + at) % self._stride == 0]
        signatures = sign() if sign and wanted else [None] * count
        for at in wanted:
            kept = _Kept(self._rows + at, self._batches, signatures[at])
            if kept.number % self._row_stride == 0:
                # A generator may fill the same arrays again, and a view keeps its batch alive.
                kept.row = deepcopy(batch.rows(at, at + 1))
                self._bytes += _bytes_of(kept.row)
            self._kept.append(kept)
        self._rows, self._batches = self._rows + count, self._batches + 1
        self._samples, self._batch_size = self._samples + batch.size, max(self._batch_size, count)
        self._thin()

    @property
    def rows(self) -> list[Batch]:
        return [kept.row for kept in self._kept if kept.row]

    def in_batches(self, rows: Sequence[Batch]) -> Iterable[Batch]:
        """Rows, joined into batches no larger than those that the data came in."""
        return regrouped(rows, self._batch_size)

    def split(self) -> Split:
        grouping = self._grouping()
        count, groups = len(self._kept), int(grouping.groups.max()) + 1
        are_copies = grouping.distinct < _MOSTLY_DISTINCT * count
        is_dependent = are_copies or grouping.follows_time
        # A call that cannot be divided may hold many samples.
        distinct = self._samples
        if is_dependent:
            distinct = grouping.distinct
        warning = _warning(grouping, self._samples) if is_dependent else None
        by_batch = self._folds([int(is_held_out(kept.batch)) for kept in self._kept])
        if groups == count and not is_dependent and 0 < len(by_batch[1]) <= len(by_batch[0]):
            return Split(by_batch[:2], distinct, by_batch=True)
        # Groups are numbered in the data's order, so each fold is a stretch of time.
        sizes = np.bincount(grouping.groups)
        stretches = (sizes.cumsum() - sizes) * _FOLDS // count
        folds = [fold for fold in self._folds(stretches[grouping.groups]) if fold]
        return Split(folds, distinct, is_dependent, warning=warning)

    def _grouping(self) -> Grouping:
        signatures = [kept.signature for kept in self._kept if kept.signature]
        if not signatures:
            return Grouping(np.arange(len(self._kept)), len(self._kept))
        arrays = self.rows[0].feeds.values()
        # An integer is a token or a category, which stands for a whole vector.
        values = sum(x.size if x.dtype.kind == "f" else math.inf for x in arrays)
        return group(signatures, max(values, 1))

    def _folds(self, numbers: Iterable[int]) -> list[list[Batch]]:
        folds: list[list[Batch]] = [[] for _ in range(_FOLDS)]
        for kept, number in zip(self._kept, numbers, strict=True):
            if kept.row:
                folds[number].append(kept.row)
        return folds

    def _thin(self) -> None:
        while len(self._kept) > _MOST_ROWS:
            self._stride *= 2
            self._kept = [kept for kept in self._kept if kept.number % self._stride == 0]
            self._drop_rows(max(self._row_stride, self._stride))
        while self._bytes > _MOST_BYTES and len(self.rows) > 2:
            self._drop_rows(2 * self._row_stride)

    def _drop_rows(self, stride: int) -> None:
        self._row_stride = stride
        for kept in self._kept:
            if kept.number % stride:
                kept.row = None
        self._bytes = sum(map(_bytes_of, self.rows))


def _bytes_of(row: Batch) -> int:
    return sum(array.nbytes for array in row.feeds.values())


def _warning(grouping: Grouping, samples: int) -> str | None:
    if grouping.distinct >= _ENOUGH_DISTINCT or samples < _ENOUGH_DISTINCT:
        return None
    if grouping.distinct == 1:
        cause = f"its {samples} samples are all much alike, as the frames of one scene are"
    elif grouping.drifts:
        cause = "an input rises or falls from its first sample to its last, and may go further"
    else:
        cause = f"its {samples} samples are near copies of about {grouping.distinct}"
    return (
        f"The calibration data varies too little to judge the file by: {cause}. The accuracy "
        "passes were held back, but other inputs may still be clipped, which the check cannot see. "
        "Calibrate on samples drawn at random from all that the model will meet."
    )
