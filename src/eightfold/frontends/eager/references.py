"""Finds all that a module refers to, also through closures, globals and its class's `forward`."""

from __future__ import annotations

import dis
import sys
import sysconfig
import weakref
from collections import ChainMap, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from eightfold.frontends.eager.framework import Framework

_LEAF_TYPES = (str, bytes, int, float, type(None), type, ModuleType)
_CONTAINER_MODULES = ("argparse", "collections", "functools", "types")
"""Standard modules whose objects can hold model state, unlike loggers or queues."""
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class References:
    """The objects that can be reached from a model.

    Attributes:
        objects: By id.
        holders: For each id, the ids of the objects that refer to it.
    """

    def __init__(self, framework: Framework, model: Any, through_code: bool = True) -> None:
        self.objects: dict[int, Any] = {id(model): model}
        self.holders: dict[int, list[int]] = {id(model): []}
        waiting = [model]
        while waiting:
            item = waiting.pop()
            if framework.is_tensor(item):
                continue
            for part in (*_data_refs(item), *(_code_refs(item) if through_code else ())):
                if issubclass(type(part), _LEAF_TYPES):
                    continue
                if id(part) not in self.objects:
                    self.objects[id(part)] = part
                    waiting.append(part)
                self.holders.setdefault(id(part), []).append(id(item))

    def leading_to(self, ids: set[int]) -> set[int]:
        """`ids`, plus the ids of all objects that refer to them, directly or indirectly."""
        found, waiting = set(ids), list(ids)
        while waiting:
            holders = set(self.holders[waiting.pop()]) - found
            found |= holders
            waiting += holders
        return found


def _data_refs(item: Any) -> Iterator[Any]:
    """The objects that `item` refers to and that `copy.deepcopy` would copy."""
    kind = type(item)  # Use `type`, since proxy objects fool `isinstance`.
    if issubclass(kind, dict):
        yield from (*dict.keys(item), *dict.values(item))
    elif issubclass(kind, list | tuple | set | frozenset | deque):
        yield from item
    elif kind is MethodType:
        yield item.__self__
    elif issubclass(kind, partial):
        yield from (item.func, item.args, item.keywords)
    if is_open(kind):
        yield vars(item)


def _code_refs(item: Any) -> Iterator[Any]:
    """The objects that `item` reaches through code or weak references, which deepcopy skips."""
    kind = type(item)
    if kind is FunctionType:
        yield from (*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__)
        yield from map(item.__globals__.get, global_names(item))
    elif kind is CellType:
        with suppress(ValueError):  # An empty cell raises ValueError.
            yield item.cell_contents
    elif kind is MethodType:
        yield item.__func__
    elif kind is BuiltinMethodType:
        yield item.__self__
    elif kind is weakref.ref:
        yield item()
    elif is_open(kind):
        yield from class_members(kind).values()


def is_open(kind: type) -> bool:
    """Whether instances of this class have attributes that count as part of the model."""
    package = str(kind.__module__).partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package == "eightfold"
    return bool(kind.__dictoffset__) and (package in _CONTAINER_MODULES or not is_foreign)


def class_members(kind: type) -> dict[str, Any]:
    """The `forward` and `__call__` of a user's class, and the members that those name in turn."""
    members = ChainMap[str, Any](*map(vars, kind.__mro__))  # type: ignore[arg-type]
    found: dict[str, Any] = {}
    waiting = ["forward", "__call__"]
    while waiting:
        if (name := waiting.pop()) in members and name not in found:
            member = members[name]
            if type(member) is FunctionType and _is_user_code(member):
                found[name] = member
                waiting += _names_in(member.__code__)
            elif isinstance(member, dict | list | set):
                found[name] = member
    return found


def global_names(function: FunctionType) -> frozenset[str]:
    """The global names that a user's function may use. Empty for a library's function."""
    return _names_in(function.__code__, "GLOBAL") if _is_user_code(function) else frozenset()


def _is_user_code(function: FunctionType) -> bool:
    is_ours = str(function.__globals__.get("__name__")).startswith("eightfold.")
    return not (is_ours or function.__code__.co_filename.startswith(_LIBRARIES))


@cache
def _names_in(code: CodeType, kind: str = "") -> frozenset[str]:
    """The names used by bytecode instructions whose opname contains `kind`, nested code too."""
    steps = (x for x in dis.get_instructions(code) if x.opcode in dis.hasname and kind in x.opname)
    inner = (_names_in(each, kind) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(step.argval for step in steps).union(*inner)
