"""Lets a one-shot iterator be read several times, by keeping its items in a temporary file."""

import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data.spec import WholeCall, as_text, is_structure, to_numpy
from eightfold.data.streams import CopyLimit
from eightfold.errors import DataError, OutputError

_END = object()
_ARRAY, _WHOLE_CALL = "array", "call"


class Spool:
    """Replays an iterator's items from a temporary file, then continues with the iterator."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._count = 0
        self._is_broken = False
        # Unbuffered, so that a full disk is noticed at the write.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - lives with the spool
        weakref.finalize(self, self._file.close)
        self._limit = CopyLimit(tempfile.gettempdir(), "pass a function that returns the generator")

    def __iter__(self) -> Iterator[Any]:
        number = position = 0
        while number < self._count or self._spool_next_item():
            self._file.seek(position)
            item = self._unflatten_item(json.loads(self._load_next_array().item()))
            number, position = number + 1, self._file.tell()
            yield item

    def _spool_next_item(self) -> bool:
        if self._is_broken:  # A failed generator would otherwise seem to have ended normally.
            raise DataError(f"The generator failed at batch {self._count}. Pass a fresh one.")
        self._is_broken = True
        item = next(self._items, _END)
        if item is not _END:
            self._write_item(item)
        self._is_broken = False
        return item is not _END

    def _write_item(self, item: Any) -> None:
        arrays: list[Array] = []
        outline = np.asarray(json.dumps(_flatten_item(item, arrays)))
        try:
            self._file.seek(0, os.SEEK_END)
            for array in (outline, *arrays):
                np.save(self._file, storable(array), allow_pickle=False)
        except ValueError as cause:
            raise DataError(
                f"Batch {self._count} holds Python objects. Yield arrays of numbers."
            ) from cause
        except OSError as cause:
            raise OutputError(
                f"Cannot keep the generator's batches in {tempfile.gettempdir()}: {cause}. "
                "Pass a function that returns the generator, which needs no copy."
            ) from cause
        try:
            self._limit.check(self._file.tell())
        except DataError:  # Free the disk now: a notebook's traceback keeps this file alive.
            self._file.truncate(0)
            self._count = 0
            raise
        self._count += 1

    def _load_next_array(self) -> Any:
        return np.load(self._file, allow_pickle=False)

    def _unflatten_item(self, outline: Any) -> Any:
        if isinstance(outline, dict):
            return {name: self._unflatten_item(part) for name, part in outline.items()}
        if isinstance(outline, list) and outline[:1] == [_WHOLE_CALL]:
            return WholeCall(self._unflatten_item(outline[1]))
        if isinstance(outline, list):
            return [self._unflatten_item(part) for part in outline]
        return self._load_next_array() if outline == _ARRAY else None


def _flatten_item(item: Any, arrays: list[Array]) -> Any:
    """The structure of `item` as JSON, with its arrays moved in order into `arrays`."""
    if item is None:
        return None
    if isinstance(item, WholeCall):
        return [_WHOLE_CALL, _flatten_item(dict(item), arrays)]
    if isinstance(item, Mapping):
        return {str(name): _flatten_item(part, arrays) for name, part in item.items()}
    if is_structure(item):
        return [_flatten_item(part, arrays) for part in item]
    arrays.append(to_numpy(item))
    return _ARRAY


def storable(array: Array) -> Array:
    """The array in a type that NumPy's format has: not bfloat16, nor text held as objects."""
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    is_text = array.dtype.hasobject and all(isinstance(x, str | bytes) for x in array.flat)
    return as_text(array).astype(str) if is_text else array
