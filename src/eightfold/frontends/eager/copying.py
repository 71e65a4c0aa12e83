"""A copy of a module whose hooks, lambdas and other functions work on the copy too."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

from eightfold.errors import ModelError, listing
from eightfold.frontends.eager.borrowing import Loan
from eightfold.frontends.eager.calls import follow
from eightfold.frontends.eager.framework import Framework, Operation
from eightfold.frontends.eager.references import References, class_members, global_names, is_open

REACH_THROUGH_SELF = (
    "Reach layers and features through `self`, or through the module that a hook is given."
)


def copied(framework: Framework, model: Any) -> Any:
    """Deep-copy a module, and rebind its hooks and closures to the copy.

    Objects that only its functions hold stay shared, unless they are layers or lead into the
    model. So a hook still fills a dict of the user's, from which their loss reads features.
    """
    try:
        with framework.copying():
            return _Copier(framework, model).copy(model)
    except Exception as cause:  # The user's attributes may raise anything.
        raise ModelError(
            f"Training needs a copy, but copy.deepcopy fails on the model: {cause}. Keep such "
            "things as locks and open files outside the module."
        ) from cause


class _Globals(dict[str, Any]):
    """Holds the globals that were copied, and reads all others from the user's own namespace."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__({k: x for k, x in namespace.items() if k.startswith("__")})
        self._namespace = namespace

    def __missing__(self, name: str) -> Any:
        return self._namespace[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._namespace

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class _Copier:
    """Deep-copies a model, then rebinds the functions that `copy.deepcopy` leaves shared."""

    def __init__(self, framework: Framework, model: Any) -> None:
        self._framework, every = framework, References(framework, model)
        trained = [x for x in every.objects.values() if self._is_module_or_parameter(x)]
        held = References(framework, trained, through_code=False).objects.keys() - {id(trained)}
        own = {at for at in held if self._has_mutable_state(every.objects[at])}
        self._objects, self._own = every.objects, every.leading_to(own)
        self._memo = {at: every.objects[at] for at in every.objects.keys() - self._own - held}
        for at in self._own:
            if framework.is_tensor(x := every.objects[at]) and not x.is_leaf:
                self._memo[at] = x.detach().clone()  # deepcopy refuses non-leaf tensors.
        self._functions: dict[int, Any] = {}
        self._seen = set(self._memo)

    def _has_mutable_state(self, item: Any) -> bool:
        kind = type(item)
        if issubclass(kind, dict | list | set | deque) or self._framework.is_tensor(item):
            return True
        return is_open(kind) and not issubclass(kind, Enum)

    def _is_module_or_parameter(self, item: Any) -> bool:
        if self._framework.is_tensor(item):
            return item.is_leaf and self._framework.is_trained(item)
        return issubclass(type(item), self._framework.module_type)

    def copy(self, model: Any) -> Any:
        result = self._copy_if_owned(model)
        while new := (self._memo.keys() & self._own) - self._seen:
            self._seen |= new
            for at in new:
                if self._memo[at] is not self._objects[at]:
                    self._rebind_members(self._memo[at])
        return result

    def _copy_if_owned(self, item: Any) -> Any:
        return self._rebound(copy.deepcopy(item, self._memo)) if id(item) in self._own else item

    def _rebind_members(self, item: Any) -> None:
        kind = type(item)
        if issubclass(kind, list):
            item[:] = map(self._rebound, item)
        elif issubclass(kind, dict):
            self._rebind_values(item)
        elif issubclass(kind, partial):
            function, args = self._rebound(item.func), self._rebound(item.args)
            item.__setstate__((function, args, item.keywords, vars(item)))
        if kind.__dictoffset__:
            self._rebind_values(vars(item))
        if issubclass(kind, self._framework.module_type):
            # A class's `forward` may reach a layer through a global, so give the copy its own.
            for name, member in class_members(kind).items():
                if id(member) in self._own and name not in vars(item):
                    own = self._copy_if_owned(member)
                    vars(item)[name] = MethodType(own, item) if callable(own) else own

    def _rebind_values(self, table: dict[Any, Any]) -> None:
        for key, value in list(table.items()):
            if (new := self._rebound(value)) is not value:
                table[key] = new

    def _rebound(self, item: Any) -> Any:
        kind = type(item)
        if kind is tuple:
            parts = tuple(map(self._rebound, item))
            return item if [*map(id, parts)] == [*map(id, item)] else parts
        if kind is MethodType and id(item.__func__) in self._own:
            return MethodType(self._rebound(item.__func__), item.__self__)
        if id(item) not in self._own:
            return item
        if kind is BuiltinMethodType:
            return getattr(self._copy_if_owned(item.__self__), item.__name__)
        if kind is weakref.ref:
            return weakref.ref(self._copy_if_owned(item()))
        return self._clone_function(item) if kind is FunctionType else item

    def _clone_function(self, old: FunctionType) -> Any:
        """Clone a function onto the copied objects. Shared cells and globals stay shared."""
        made = self._functions
        if id(old) in made:
            return made[id(old)]
        cells = old.__closure__ or ()
        empty = [x for x in cells if id(x) in self._own and id(x) not in made]
        made |= {id(cell): CellType() for cell in empty}
        namespace = old.__globals__
        names = [name for name in global_names(old) if id(namespace.get(name)) in self._own]
        if names:
            namespace = made.setdefault(id(namespace), _Globals(namespace))
        closure = tuple(made.get(id(cell), cell) for cell in cells)
        made[id(old)] = new = FunctionType(old.__code__, namespace, old.__name__, None, closure)
        vars(new).update(vars(old))
        new.__defaults__ = self._copy_if_owned(old.__defaults__)
        new.__kwdefaults__ = self._copy_if_owned(old.__kwdefaults__)
        for cell in empty:
            made[id(cell)].cell_contents = self._copy_if_owned(cell.cell_contents)
        for name in names:
            namespace[name] = self._copy_if_owned(old.__globals__[name])
        return new


class _UsageTracker:
    """Records which of the original model's layers and weights a forward pass uses."""

    opens_gates = freezes_statistics = False

    def __init__(self, framework: Framework, original: Any) -> None:
        self.used: dict[str, None] = {}
        self._paths = {id(x): path for path, x in framework.tensors(original).items()}

    def call(self, path: str, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        self.used[path or type(module).__name__] = None
        return forward(*args, **kwargs)

    def step(self, operation: Operation, args: list[Any], function: Any, *_: Any) -> Any:
        owners = (self._paths[id(x)] for x in args if id(x) in self._paths)
        self.used |= dict.fromkeys(path.rpartition(".")[0] or path for path in owners)
        return function(*args)


@contextmanager
def kept_apart(framework: Framework, original: Any) -> Iterator[None]:
    """Raise if a copy that runs in the block uses the original's layers or weights."""
    watch = _UsageTracker(framework, original)
    with Loan(framework, original).unchanged(), framework.intercepting(watch):
        follow(framework, original, watch)
        yield
    if watch.used:
        raise ModelError(
            f"A copy of the model still uses the original's {listing(watch.used, 3)}, through a "
            f"reference that cannot be copied, so it would train your own. {REACH_THROUGH_SELF}"
        )
