"""Lets a one-shot iterator be read several times, by keeping its items in a temporary file."""

import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data.spec import to_numpy
from eightfold.errors import DataError, OutputError

_END = object()


class Spool:
    """Replays what has been read so far, then goes on with the iterator."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the spool
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Any]:
        position = 0
        while position < self._file.seek(0, os.SEEK_END) or self._record_next():
            self._file.seek(position)
            item = self._rebuild(json.loads(self._load().item()))
            position = self._file.tell()
            yield item

    def _record_next(self) -> bool:
        item = next(self._items, _END)
        if item is _END:
            return False
        arrays: list[Array] = []
        outline = np.asarray(json.dumps(_outline(item, arrays)))
        try:
            for array in (outline, *arrays):
                np.save(self._file, array, allow_pickle=False)
        except ValueError as cause:
            raise DataError("A batch holds Python objects. Yield arrays of numbers.") from cause
        except OSError as cause:
            raise OutputError(
                f"Cannot keep the generator's batches in {tempfile.gettempdir()}: {cause}. "
                "Pass a function that returns the generator, which needs no copy."
            ) from cause
        return True

    def _load(self) -> Any:
        return np.load(self._file, allow_pickle=False)

    def _rebuild(self, outline: Any) -> Any:
        if isinstance(outline, dict):
            return {name: self._rebuild(part) for name, part in outline.items()}
        return self._load() if outline is None else [self._rebuild(part) for part in outline]


def is_structure(item: Any) -> bool:
    """Whether `item` is a sequence of tensors, rather than one tensor written as a list."""
    return isinstance(item, list | tuple) and not all(isinstance(x, int | float) for x in item)


def _outline(item: Any, arrays: list[Array]) -> Any:
    """The nesting of `item` with `None` for each array, the arrays being appended in order."""
    if isinstance(item, Mapping):
        arrays.extend(map(to_numpy, item.values()))
        return dict.fromkeys(item)
    if is_structure(item):
        return [_outline(part, arrays) for part in item]
    arrays.append(to_numpy(item))
    return None
