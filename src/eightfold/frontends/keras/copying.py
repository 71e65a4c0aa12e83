"""Copies a Keras model object by object.

Keras copies by way of configs, which fails for layers that have none, loses a Lambda's globals, and
turns a subclass of Functional into a plain one.
"""

import copy
import functools
import types
from collections import deque
from typing import Any

import keras

from eightfold.frontends.keras import internals


class CopiedWithModel:
    """Marks our own objects that hang on a model and point into it."""


def copy_model(model: Any, *, share_weights: bool = False) -> Any:
    """An uncompiled clone of `model`: the same classes, names, nesting and sharing."""
    copier = _Copier(share_weights)
    clone = copier.copy(model)
    copier.finish()
    return clone


def _holds_model_parts(item: Any) -> bool:
    """Whether this is a plain object of the user's, through which `call` may reach a layer."""
    if isinstance(item, types.ModuleType | types.FunctionType | types.MethodType):
        return False
    held = getattr(item, "__dict__", {}).values()
    return any(isinstance(value, keras.Layer | keras.Variable) for value in held)


class _Copier:
    def __init__(self, share_weights: bool) -> None:
        self._share_weights = share_weights
        # The original is kept beside its copy, so that its id is not reused.
        self._copies: dict[int, tuple[Any, Any]] = {}
        # Objects are filled in from a queue, as recursion would overflow on a deep graph.
        self._empty: deque[tuple[Any, Any]] = deque()

    def copy(self, item: Any) -> Any:
        if item is None or isinstance(item, str | int | float | type):
            return item
        if id(item) not in self._copies:
            self._copies[id(item)] = item, self._make(item)
        return self._copies[id(item)][1]

    def finish(self) -> None:
        while self._empty:
            item, clone = self._empty.popleft()
            if isinstance(clone, types.CellType):
                clone.cell_contents = self.copy(item.cell_contents)
            else:
                state = internals.state_to_copy(item)
                vars(clone).update({name: self.copy(value) for name, value in state.items()})
        for item, clone in self._copies.values():
            internals.mend_identities(clone, self._new_id)
            if isinstance(item, keras.Layer):
                internals.register_with_backend(clone, item)

    def _new_id(self, old: int) -> int:
        return id(self._copies[old][1]) if old in self._copies else old

    def _make(self, item: Any) -> Any:
        if isinstance(item, keras.Variable):
            return item if self._share_weights else internals.copy_variable(item)
        if isinstance(item, keras.Optimizer):
            return None
        if isinstance(item, (*internals.STATEFUL_PARTS, CopiedWithModel)):
            if isinstance(item, keras.Model):
                self._copies |= {id(p): (p, None) for p in internals.compiled_parts(item)}
            return self._later(item, object.__new__(type(item)))
        if isinstance(item, list | tuple | dict | set):
            return self._container(item)
        if _holds_model_parts(item):
            return self._later(item, copy.copy(item))
        return self._callable(item)

    def _later(self, item: Any, clone: Any) -> Any:
        self._empty.append((item, clone))
        return clone

    def _container(self, item: Any) -> Any:
        item = internals.unwrapped(item)
        if isinstance(item, tuple):
            parts = [self.copy(part) for part in item]
            if all(new is old for new, old in zip(parts, item, strict=True)):
                return item
            return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
        if isinstance(item, dict):
            contents: Any = {self.copy(key): self.copy(value) for key, value in item.items()}
        else:
            contents = [new for old in item if (new := self.copy(old)) is not None or old is None]
        factory = (item.default_factory,) if hasattr(item, "default_factory") else ()
        clone = type(item)(*factory, contents)
        internals.copy_tracker(item, clone, self.copy)
        return clone

    def _callable(self, item: Any) -> Any:
        """Functions that hold on to a layer must hold on to its copy. Anything else is shared."""
        if isinstance(item, types.MethodType):
            return types.MethodType(item.__func__, self.copy(item.__self__))
        if isinstance(item, functools.partial):
            return functools.partial(
                self.copy(item.func), *self.copy(item.args), **self.copy(item.keywords)
            )
        if not isinstance(item, types.FunctionType) or not (item.__closure__ or item.__defaults__):
            return item
        if "<" not in item.__code__.co_qualname or internals.is_exported(item):
            return item
        cells = tuple(self._later(cell, types.CellType()) for cell in item.__closure__ or ())
        clone = types.FunctionType(
            item.__code__, item.__globals__, None, self.copy(item.__defaults__), cells
        )
        clone.__kwdefaults__ = item.__kwdefaults__
        functools.update_wrapper(clone, item, updated=())
        del clone.__wrapped__  # type: ignore[attr-defined]
        vars(clone).update(self.copy(vars(item)))
        return clone
