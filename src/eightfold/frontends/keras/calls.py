"""Walks a model's layers, and intercepts their calls."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from eightfold.frontends.keras import internals
from eightfold.frontends.keras.copying import CopiedWithModel

Address = tuple[int, ...]
"""A layer's position at each level of nesting. Names will not do: loading can change them."""


def walk(model: Any) -> Iterator[tuple[Address, Any]]:
    """Every layer and operation once, the model itself first."""
    seen, waiting = set(), [((), model)]
    while waiting:
        address, operation = waiting.pop()
        if id(operation) not in seen:
            seen.add(id(operation))
            yield address, operation
            children = enumerate(internals.children_of(operation))
            waiting += reversed([((*address, index), child) for index, child in children])  # type: ignore[misc]


@dataclass
class ForwardPass:
    """One call from outside. `counts` tells apart the calls of a shared layer."""

    training: bool
    counts: Counter[int] = field(default_factory=Counter)


_passes = threading.local()  # Each replica of a MirroredStrategy runs in a thread of its own.


_in_training_step = ContextVar("in training step", default=False)


@contextmanager
def training_step() -> Iterator[None]:
    """Calls in this block count as training, unless they say that they are not.

    `fit` passes no flag to a model whose `call` has no such argument.
    """
    token = _in_training_step.set(True)
    try:
        yield
    finally:
        _in_training_step.reset(token)


class Interceptor(CopiedWithModel):
    """Stands between each layer's `__call__` and its `call`."""

    def install(self, model: Any) -> None:
        for _, operation in walk(model):
            vars(operation)["call"] = _Hook(self, operation)

    def run(self, operation: Any, number: int, training: bool, args: Any, kwargs: Any) -> Any:
        """Carry out the call with this `number` of `operation`, within a forward pass."""
        raise NotImplementedError


class _Hook(CopiedWithModel):
    def __init__(self, interceptor: Interceptor, operation: Any) -> None:
        self.interceptor, self.operation = interceptor, operation

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(own_call(self.operation))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        active: dict[int, ForwardPass] = vars(_passes)  # type: ignore[assignment]
        key, operation = id(self.interceptor), self.operation
        is_outermost = key not in active
        if is_outermost:
            flags = (kwargs.get("training"), internals.training_flag(), _in_training_step.get())
            active[key] = ForwardPass(bool(next(flag for flag in flags if flag is not None)))
        current = active[key]
        number = current.counts[id(operation)]
        current.counts[id(operation)] += 1
        try:
            return self.interceptor.run(operation, number, current.training, args, kwargs)
        finally:
            if is_outermost:
                del active[key]


def is_intercepted(operation: Any) -> bool:
    return isinstance(vars(operation).get("call"), _Hook)


def own_call(operation: Any) -> Any:
    return type(operation).call.__get__(operation)
