"""The limits that stop a stream of batches that never ends."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from eightfold.errors import DataError
from eightfold.files import PathLike

_log = logging.getLogger(__name__)

MOST_BATCHES = 100_000  # Twice ImageNet's validation set, one photo at a time.
LARGEST_COPY = 8 << 30  # About 14,000 photos of 224 by 224 pixels, as float32.
_WARN_ABOVE_BYTES = 512 << 20
_IF_ENDLESS = (
    "If the data never ends, cut it with itertools.islice(data, 100) or dataset.take(100): about "
    "100 samples are enough."
)
_BEFORE_COUNTING = 1000  # Most streams end within this many batches, so are read only once.


class Stream:
    """An iterable of unknown length, which `restart` yields from the beginning each time.

    A long one is counted to its end once, without the model, so that the error comes quickly.
    """

    def __init__(self, restart: Callable[[], Iterable[Any]]) -> None:
        self._restart = restart
        self._is_counted = False

    def __iter__(self) -> Iterator[Any]:
        return self.resumed(iter(self._restart()))

    def resumed(self, items: Iterator[Any]) -> Iterator[Any]:
        """Iterate over `items`, which the caller has just restarted, with the length check."""
        if not self._is_counted:
            yield from islice(items, _BEFORE_COUNTING)
            rest = sum(1 for _ in at_most(items, _BEFORE_COUNTING))
            self._is_counted = True
            if rest:
                items = islice(self._restart(), _BEFORE_COUNTING, None)
        yield from items


def at_most(items: Iterable[Any], already_read: int = 0) -> Iterator[Any]:
    """Yield the items, and raise a `DataError` after `MOST_BATCHES` of them."""
    for number, item in enumerate(items, already_read):
        if number == MOST_BATCHES:
            raise DataError(
                f"The data gave more than {MOST_BATCHES:,} batches. {_IF_ENDLESS} If it does end, "
                "pass a list, or a loader that has a length."
            )
        yield item


class CopyLimit:
    """Limits the disk space of a stream's copy in `folder`. `remedy` is advice for the error."""

    def __init__(self, folder: PathLike, remedy: str) -> None:
        self._folder, self._remedy = folder, f"{_IF_ENDLESS} If it does end, {remedy}."
        self._limit = min(LARGEST_COPY, shutil.disk_usage(folder).free // 2)
        self._is_announced = False

    def check(self, size: int) -> None:
        taken = f"The copy of the generator's data takes {size >> 20:,} MiB in {self._folder}"
        if size > self._limit:
            raise DataError(
                f"{taken}. The limit is {LARGEST_COPY >> 30} GiB, or half of the free space. "
                f"{self._remedy}"
            )
        if size > _WARN_ABOVE_BYTES and not self._is_announced:
            _log.warning("%s so far. %s", taken, self._remedy)
            self._is_announced = True
