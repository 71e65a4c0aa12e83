"""Runs or traces the user's own module, and then restores all of its state."""

from __future__ import annotations

import operator
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy as np

from eightfold.frontends.eager.framework import Framework
from eightfold.frontends.eager.references import References, global_names

_ABSENT = object()
_lock = threading.RLock()  # Without the lock, two threads would undo each other's changes.
_LARGEST_ARRAY = 1 << 20  # In bytes. Larger NumPy arrays count as data and are not restored.


class Loan:
    """Temporary access to the user's module, whose state is restored after each use."""

    def __init__(self, framework: Framework, model: Any) -> None:
        self._framework, self._model = framework, model
        self._objects = list(References(framework, model).objects.values())

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo any change that the block makes to the module."""
        framework = self._framework
        tensors = [x for x in self._objects if framework.is_tensor(x)]
        with _lock:
            restorers = list(filter(None, map(_make_restore_callback, self._objects)))
            try:
                with framework.keeping_random_state(), framework.keeping(tensors):
                    yield
            finally:
                for restore in restorers:
                    restore()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the module in eval mode and full float32 for the block, then restore it."""
        with self.unchanged(), self._framework.evaluating(self._model):
            yield


def _make_restore_callback(item: Any) -> Callable[[], None] | None:
    """A function that restores the object's current contents in place, if it is mutable."""
    kind = type(item)
    if issubclass(kind, dict):
        # Use the base class's methods: subclasses such as Hugging Face's outputs restrict writes.
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        return partial(_restore_dict, base, item, [*base.keys(item)], [*base.values(item)])
    if issubclass(kind, list | set | deque):
        return partial(_restore_collection, item, list(item))
    if kind is CellType:
        return partial(_restore_closure_cell, item, _read_closure_cell(item))
    if kind is FunctionType:
        known = {name: item.__globals__.get(name, _ABSENT) for name in global_names(item)}
        return partial(_restore_globals, item.__globals__, known)
    if kind is np.ndarray and item.flags.writeable and item.nbytes <= _LARGEST_ARRAY:
        return partial(np.copyto, item, item.copy())
    return None


def _has_identical_items(now: Any, before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _restore_dict(base: Any, table: Any, keys: list[Any], values: list[Any]) -> None:
    if not _has_identical_items(base.keys(table), keys):
        base.clear(table)
    elif _has_identical_items(base.values(table), values):
        return
    for key, value in zip(keys, values, strict=True):
        base.__setitem__(table, key, value)


def _restore_collection(items: Any, before: list[Any]) -> None:
    if not _has_identical_items(items, before):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(before)


def _read_closure_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _restore_closure_cell(cell: CellType, before: Any) -> None:
    if before is _ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = before


def _restore_globals(namespace: dict[str, Any], before: dict[str, Any]) -> None:
    for name, value in before.items():
        if value is _ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = value
