"""Copies a Keras model object by object.

Keras copies by way of configs, which fails for layers that have none, loses a Lambda's globals, and
turns a subclass of Functional into a plain one.
"""

import copy
import dis
import functools
import types
from collections import deque
from contextlib import suppress
from typing import Any

import keras

from eightfold.frontends.keras import internals
from eightfold.frontends.keras.keras2 import sources

OWN_CALL = "_own_call"
"""The attribute for a copied layer's `call`, if the class's `call` refers to the original."""


class CopiedWithModel:
    """Base class for our objects that refer to a model's layers and are copied with it."""


def copy_model(model: Any, *, share_weights: bool = False) -> Any:
    """An uncompiled clone of `model`: the same classes, names, nesting and sharing."""
    copier = _copier_for(model, share_weights)
    clone = copier.copy(model)
    copier.finish()
    return clone


def reaches(item: Any, model: Any) -> bool:
    """Whether a layer or a variable of `model` can be reached from `item`, such as a function."""
    return _copier_for(model, share_weights=True).reaches_model(item)


def _copier_for(model: Any, share_weights: bool) -> "Copier":
    if not sources.is_twin(model):
        return Copier(model, share_weights)
    from eightfold.frontends.keras.keras2.copying import TwinCopier  # This imports TensorFlow.

    return TwinCopier(model, share_weights)


def _holds_model_parts(item: Any) -> bool:
    """Whether `item` is a non-function object with a layer or variable as an attribute."""
    if isinstance(item, types.ModuleType | types.FunctionType | types.MethodType):
        return False
    held = getattr(item, "__dict__", {}).values()
    return any(isinstance(value, keras.Layer | keras.Variable) for value in held)


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> frozenset[str]:
    names = {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}
    inner = (_global_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(names.union(*inner))


def _globals_read_by(function: Any) -> dict[str, Any]:
    """The global variables that a function reads."""
    found = {}
    for name in _global_names(function.__code__):
        with suppress(KeyError):  # A name that is not global is a builtin.
            found[name] = function.__globals__[name]
    return found


def _referents_of(item: Any) -> list[Any]:
    """The objects that `item` refers to directly, and that the user's code could read."""
    if isinstance(item, list | tuple | set | deque):
        return list(item)
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, types.CellType):
        with suppress(ValueError):  # An empty closure cell raises ValueError.
            return [item.cell_contents]
    if isinstance(item, types.FunctionType) and not internals.is_of_a_library(item):
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, _globals_read_by(item)]
    if isinstance(item, keras.Layer):
        return [*internals.children_of(item), *item.weights]
    return [vars(item)] if internals.is_plain_object(item) else []


class _Globals(dict[str, Any]):
    """A function's globals with some overridden. Other names are looked up in its module."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({name: x for name, x in module.items() if name.startswith("__")})
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


class Copier:
    def __init__(self, model: Any, share_weights: bool) -> None:
        self._share_weights = share_weights
        self._variables = model.variables
        self._parts = {id(x) for x in (*internals.layers_in(model), *self._variables)}
        # Objects that lead to no layer or variable, kept so that their ids are not reused.
        self._unrelated: dict[int, Any] = {}
        # The original is kept beside its copy, so that its id is not reused.
        self._copies: dict[int, tuple[Any, Any]] = {}
        # Objects are filled in from a queue, as recursion would overflow on a deep graph.
        self._unfilled: deque[tuple[Any, Any]] = deque()

    def copy(self, item: Any) -> Any:
        if item is None or isinstance(item, str | int | float | type):
            return item
        if id(item) not in self._copies:
            self._copies[id(item)] = item, self._make_copy(item)
        return self._copies[id(item)][1]

    def finish(self) -> None:
        while self._unfilled:
            self._fill(*self._unfilled.popleft())
        for item, clone in self._copies.values():
            self._link(item, clone)

    def _fill(self, item: Any, clone: Any) -> None:
        if isinstance(clone, types.CellType):
            for contents in _referents_of(item):
                clone.cell_contents = self.copy(contents)
        elif isinstance(clone, _Globals):
            clone.update({name: self.copy(value) for name, value in item.items()})
        elif isinstance(clone, keras.Variable):
            for name in ("regularizer", "constraint"):
                setattr(clone, name, self.copy(getattr(item, name)))
        else:
            vars(clone).update({name: self.copy(x) for name, x in self._state_of(item).items()})

    def _state_of(self, item: Any) -> dict[str, Any]:
        state = internals.state_to_copy(item)
        if isinstance(item, keras.Layer) and self.reaches_model(call := type(item).call):
            return {OWN_CALL: call, "call": types.MethodType(call, item)} | state
        return state

    def _link(self, item: Any, clone: Any) -> None:
        """Finish a copy, now that all the objects that it refers to are filled in."""
        internals.remap_object_ids(clone, self._id_of_copy)
        if isinstance(item, keras.Layer):
            internals.register_with_backend(clone, item)

    def reaches_model(self, item: Any) -> bool:
        seen, waiting = {}, [item]
        while waiting:
            if id(item := internals.unwrapped(waiting.pop())) in self._parts:
                return True
            if id(item) not in seen and id(item) not in self._unrelated:
                seen[id(item)] = item
                waiting += [x for x in _referents_of(item) if not isinstance(x, str | int | float)]
        self._unrelated |= seen
        return False

    def _id_of_copy(self, old: int) -> int:
        return id(self._copies[old][1]) if old in self._copies else old

    def _make_copy(self, item: Any) -> Any:
        if isinstance(item, keras.Variable):
            return item if self._share_weights else self._defer(item, internals.copy_variable(item))
        if isinstance(item, keras.Optimizer):
            return None
        if isinstance(item, (*internals.STATEFUL_PARTS, CopiedWithModel)):
            if isinstance(item, keras.Model):
                self._copies |= {id(p): (p, None) for p in internals.compiled_parts(item)}
            return self._defer(item, object.__new__(type(item)))
        if isinstance(item, list | tuple | dict | set):
            return self._copy_container(item)
        if internals.is_torch_module(item):
            if self._share_weights:
                return item
            return internals.copy_torch_module(item, self._variables, self.copy)
        if _holds_model_parts(item) or (
            internals.is_plain_object(item) and self.reaches_model(item)
        ):
            return self._defer(item, copy.copy(item))
        return self._copy_callable(item)

    def _defer(self, item: Any, clone: Any) -> Any:
        self._unfilled.append((item, clone))
        return clone

    def _copy_container(self, item: Any) -> Any:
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

    def _copy_callable(self, item: Any) -> Any:
        """Copy a function that refers to a layer so that it uses the clone. Share the rest."""
        if isinstance(item, types.MethodType):
            return types.MethodType(self.copy(item.__func__), self.copy(item.__self__))
        if isinstance(item, functools.partial):
            return functools.partial(
                self.copy(item.func), *self.copy(item.args), **self.copy(item.keywords)
            )
        if not isinstance(item, types.FunctionType) or internals.is_exported(item):
            return item
        is_closure = "<" in item.__code__.co_qualname and (item.__closure__ or item.__defaults__)
        if not (is_closure or self.reaches_model(item)):
            return item
        cells = tuple(self._defer(cell, types.CellType()) for cell in item.__closure__ or ())
        parts = {name: x for name, x in _globals_read_by(item).items() if self.reaches_model(x)}
        namespace = self._defer(parts, _Globals(item.__globals__)) if parts else item.__globals__
        clone = types.FunctionType(
            item.__code__, namespace, None, self.copy(item.__defaults__), cells
        )
        clone.__kwdefaults__ = self.copy(item.__kwdefaults__)
        functools.update_wrapper(clone, item, updated=())
        del clone.__wrapped__  # type: ignore[attr-defined]
        vars(clone).update(self.copy(vars(item)))
        return clone
