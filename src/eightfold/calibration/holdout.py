"""Keeps a subset of the calibration samples, split into folds that share no near-duplicate."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import Array
from eightfold.calibration.similarity import MOSTLY_DISTINCT, Grouping, Signature, group
from eightfold.data import Batch
from eightfold.data.batch import regrouped
from eightfold.data.dataset import GOLDEN_RATIO
from eightfold.data.shelf import Shelf

_MOST_ROWS = 2048
_MOST_BYTES = 256 << 20
# Rows that are run again come in batches like the data's, or of this many bytes of activations.
_BATCH_BYTES = 128 << 10
_FOLDS = 8
# With fewer distinct samples than this, min-max ranges themselves clip much of what comes next.
_ENOUGH_DISTINCT = 6
# Fewer samples can cluster by length alone, so they get no warning about near-duplicates.
_SAMPLES_TO_WARN = 12

_DROPPED = -1
# Per kept row: its number, its batch, its bytes, and the shelf offsets of its signature and data.
_KEPT = np.dtype([(name, np.int64) for name in ("number", "batch", "bytes", "signature", "row")])


def is_held_out(number: int) -> bool:
    """Whether a batch or fold number is in the held-out quarter. Number 1 always is."""
    return 0.5 <= number * GOLDEN_RATIO % 1 < 0.75


@dataclass(frozen=True)
class Rows:
    """Samples stored in a temporary file. A model call that cannot be split is one row.

    Attributes:
        batch_size: How many rows are known to fit in memory at once.
    """

    shelf: Shelf
    places: Array
    batch_size: int

    def __len__(self) -> int:
        return len(self.places)

    def batches(self) -> Iterator[Batch]:
        return regrouped(map(self.shelf.get, self.places), self.batch_size)

    def calls(self, together: int = 1) -> Iterator[Batch]:
        """The smallest batches that the model takes, ordered so any prefix spans the data.

        Each run of `together` rows keeps its order.
        """
        order = np.argsort(np.arange(len(self)) // together * GOLDEN_RATIO % 1, kind="stable")
        return regrouped(map(self.shelf.get, self.places[order]), 1)


@dataclass(frozen=True)
class Split:
    """The kept calibration samples in folds, of which `is_held_out` picks the held-out ones.

    Attributes:
        distinct: How many independent samples all the data is worth.
        is_dependent: Whether many samples are near copies, or like their neighbours in time.
        is_mostly_copies: Whether that holds of most groups, so that a channel's runner-up is
            likely a copy of its most extreme sample. One recurring prompt does not make it so.
        by_batch: Whether the two folds are the batches that `is_held_out` picks, and the others.
        warning: What to tell the user if the samples vary too little.
    """

    folds: Sequence[Rows]
    distinct: int
    is_dependent: bool = False
    is_mostly_copies: bool = False
    by_batch: bool = False
    warning: str | None = None

    @property
    def fitted(self) -> Rows:
        return self._rows(held_out=False)

    @property
    def held_out(self) -> Rows:
        return self._rows(held_out=True)

    def _rows(self, held_out: bool) -> Rows:
        first = self.folds[0]
        places = [x.places for at, x in enumerate(self.folds) if is_held_out(at) == held_out]
        return Rows(first.shelf, np.concatenate([first.places[:0], *places]), first.batch_size)


class RowSample:
    """Every n-th row of a pass over the data, where n doubles whenever too many have been kept.

    Large rows are thinned further than their signatures, so that neighbours can still be compared.
    """

    def __init__(self) -> None:
        self._shelf, self._kept = Shelf(), np.empty(0, _KEPT)
        self._stride = self._row_stride = self._batch_size = 1
        self._rows = self._batches = self._samples = 0

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> "RowSample":
        sample = cls()
        for batch in batches:
            sample.add(batch)
        return sample

    def add(
        self,
        batch: Batch,
        sign: Callable[[], Sequence[Signature]] | None = None,
        activation_bytes: int = _BATCH_BYTES,
    ) -> None:
        """Add a batch. `sign` gives its rows' signatures; `activation_bytes` is its footprint."""
        count = batch.size if batch.axes.is_divisible else 1
        wanted = range(-self._rows % self._stride, count, self._stride)
        signatures = sign() if sign and wanted else None
        added = []
        for at in wanted:
            number, row = self._rows + at, batch.rows(at, at + 1)
            size = sum(array.nbytes for array in row.feeds.values())
            signature = self._shelf.put(signatures[at]) if signatures else _DROPPED
            place = _DROPPED if number % self._row_stride else self._shelf.put(row)
            added.append((number, self._batches, size, signature, place))
        self._kept = np.append(self._kept, np.array(added, _KEPT))
        self._rows, self._batches = self._rows + count, self._batches + 1
        self._samples += batch.size
        fitting = count * _BATCH_BYTES // (activation_bytes or _BATCH_BYTES)
        self._batch_size = max(self._batch_size, count, fitting)
        self._subsample_to_limits()

    def rows(self, which: Array | bool = True) -> Rows:
        places = self._kept["row"]
        return Rows(self._shelf, places[which & (places != _DROPPED)], self._batch_size)

    def split(self) -> Split:
        """Split the kept rows into folds. The rows must have been added with signatures."""
        grouping, count = self._group_near_duplicates(), len(self._kept)
        sizes = np.bincount(grouping.groups)
        is_dependent = grouping.follows_time or grouping.distinct < MOSTLY_DISTINCT * count
        if not is_dependent and len(sizes) == count:
            is_held = np.array([is_held_out(number) for number in self._kept["batch"]])
            fitted, held_out = self.rows(~is_held), self.rows(is_held)
            if 0 < len(held_out) <= len(fitted):
                return Split([fitted, held_out], self._samples, by_batch=True)
        is_mostly_copies = grouping.follows_time or bool(np.median(sizes) > 1)
        # Groups are numbered in the data's order, so each fold is a stretch of time.
        # Group sizes are capped, so that one large group, such as silence, fills one fold only.
        sizes = np.minimum(sizes, -(-count // _FOLDS))
        stretches = ((sizes.cumsum() - sizes) * _FOLDS // sizes.sum())[grouping.groups]
        folds = [rows for fold in range(_FOLDS) if (rows := self.rows(stretches == fold))]
        if not is_dependent:
            return Split(folds, self._samples)
        warning = _low_diversity_warning(grouping, self._samples)
        return Split(folds, grouping.distinct, is_dependent, is_mostly_copies, warning=warning)

    def _group_near_duplicates(self) -> Grouping:
        arrays = self._shelf.get(self._kept["row"][0]).feeds.values()
        # An integer is a token or a category, which stands for a whole vector.
        are_tokens = max(arrays, key=np.size).dtype.kind != "f"
        values = math.inf if are_tokens else sum(x.size for x in arrays)
        signatures = map(self._shelf.get, self._kept["signature"])
        return group(signatures, len(self._kept), max(values, 1))

    def _subsample_to_limits(self) -> None:
        while len(self._kept) > _MOST_ROWS:
            self._stride *= 2
            self._row_stride = max(self._row_stride, self._stride)
            self._kept = self._kept[self._kept["number"] % self._stride == 0]
        while True:
            sizes = self._kept["bytes"][self._kept["row"] != _DROPPED]
            if sizes.sum() <= _MOST_BYTES or len(sizes) <= 2:
                return
            self._row_stride *= 2
            self._kept["row"][self._kept["number"] % self._row_stride != 0] = _DROPPED


def _low_diversity_warning(grouping: Grouping, samples: int) -> str | None:
    if grouping.distinct >= _ENOUGH_DISTINCT or samples < _SAMPLES_TO_WARN:
        return None
    if grouping.drifts:
        cause = "an input rises or falls from its first sample to its last, and may go further"
    elif grouping.distinct == 1:
        cause = f"its {samples} samples are all much alike, as the frames of one scene are"
    else:
        cause = f"its {samples} samples are near copies of about {grouping.distinct}"
    return (
        f"The calibration data varies too little to judge the file by: {cause}. The accuracy "
        "passes were held back, but other inputs may still be clipped, which the check cannot see. "
        "Calibrate on samples drawn at random from all that the model will meet."
    )
