"""A source's items as checked batches for one model, and the parts that are held out."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import chain, islice
from typing import Any

import numpy as np

from eightfold.data.batch import Batch, rebatched
from eightfold.data.batch_axes import BatchAxes
from eightfold.data.binding import bind
from eightfold.data.sources import Source
from eightfold.data.spec import InputSpec
from eightfold.errors import DataError
from eightfold.progress import track

_log = logging.getLogger(__name__)

# Multiples of the golden ratio spread evenly modulo 1, so sorted classes are split fairly.
GOLDEN_RATIO = (5**0.5 - 1) / 2
# Unrelated axes seldom have equal lengths in this many items, which are cheap to buffer.
_ITEMS_TO_CHECK = 8


class Dataset:
    """Checked batches for a model with `inputs`. It can be iterated any number of times."""

    def __init__(self, data: Any, inputs: Sequence[InputSpec]) -> None:
        self.source: Source = data.source if isinstance(data, Dataset) else Source.of(data)
        self.inputs = tuple(inputs)
        self.axes = BatchAxes.of(self.inputs)
        self._is_checked = self.axes.is_named or self.axes.fixed_size or len(self.axes.inputs) < 2
        self._is_logged = False
        self._begun: Iterator[Batch] | None = None

    def __iter__(self) -> Iterator[Batch]:
        if self._begun is not None:
            batches, self._begun = self._begun, None
            return batches
        return rebatched(self._read_bound_batches() if self._is_checked else self._checking_axes())

    def peek(self, count: int) -> list[Batch]:
        """The first batches. The next pass goes on from them, so a loader is not started again."""
        batches = iter(self)
        # Copied, since a generator may fill the same arrays again.
        first = [deepcopy(batch) for batch in islice(batches, count)]
        self._begun = chain(first, batches)
        return first

    def tracked(self, description: str) -> Iterator[Batch]:
        """The batches, behind a progress bar. The first pass logs their batch axes."""
        total = None if self.axes.fixed_size else self.source.length
        for batch in track(self, description, total):
            if not self._is_logged:
                _log.info("%s", batch.axes.describe(self.inputs))
                self._is_logged = True
            yield batch

    def rows_of(self, batch: Batch) -> Iterator[Batch]:
        """The batch one sample at a time, or whole if the model or the data does not allow that."""
        if batch.axes.fixed_size or not batch.axes.is_divisible:
            yield batch
        else:
            yield from (batch.rows(row, row + 1) for row in range(batch.size))

    def _checking_axes(self) -> Iterator[Batch]:
        """The batches, after checking on the first few that the guessed batch axes agree."""
        batches = self._read_bound_batches()
        # Copied, since a generator may fill the same arrays again.
        first = [deepcopy(batch) for batch in islice(batches, _ITEMS_TO_CHECK)]
        self._is_checked = True
        if not all(batch.axes.inputs for batch in first):
            self.axes = BatchAxes()
            first = [bind(_as_item(x), self.inputs, self.axes, x.first_sample) for x in first]
        yield from chain(first, batches)

    def _read_bound_batches(self) -> Iterator[Batch]:
        count = 0
        for item, file in self.source.read_with_files(self.inputs):
            try:
                batch = bind(item, self.inputs, self.axes, count)
            except DataError as error:
                if file is None:
                    raise
                raise DataError(f"{file}: {error}") from None
            count += batch.size
            if batch.size:
                yield batch
        if not count:
            raise DataError(
                "The data holds no samples. Pass about 100 real inputs. A generator is used up "
                "by one call, and a function must return a fresh one each time."
            )


def part_of(source: Source, share: float, held_out: bool = False) -> Source:
    """An evenly spread `share` of the samples, or with `held_out`, all the others.

    A call that cannot be divided counts as one sample.
    """

    def read(inputs: Sequence[InputSpec] | None) -> Iterator[Any]:
        if inputs is None:  # Only the shapes are wanted.
            yield from source.read(None)
            return
        count = 0
        for batch in Dataset(source, inputs):
            numbers = count + np.arange(batch.size if batch.axes.is_divisible else 1)
            count += len(numbers)
            rows = np.flatnonzero((numbers * GOLDEN_RATIO % 1 < share) != held_out)
            if len(rows):
                yield _as_item(batch.take(rows, len(rows)) if batch.axes.is_divisible else batch)
        if held_out and count == 1:
            raise DataError(
                "The data is one call that cannot be divided, so nothing can be held out of "
                "calibration. Pass two or more."
            )

    return source if share == 1 and not held_out else Source(read)


def _as_item(batch: Batch) -> Any:
    """The batch as a source item, with pixels as uint8 again so that their warning still fires."""
    feeds = type(batch.feeds)(batch.feeds)
    feeds.update({name: feeds[name].astype(np.uint8) for name in batch.from_uint8})
    return feeds if batch.labels is None else (feeds, batch.labels)
