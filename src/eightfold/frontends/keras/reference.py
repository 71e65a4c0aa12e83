"""Runs the user's own model in Keras, in full precision, and leaves it as it was."""

import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.calls import walk
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.failures import first_line
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.precision import exact_products, uncompiled
from eightfold.frontends.keras.signature import Signature
from eightfold.frontends.keras.tensor import as_array

Feeds = Mapping[str, Array]


@dataclass(frozen=True)
class Reference:
    """Runs a Keras model on arrays. `setup` changes each layer for that one run only."""

    model: Any
    signature: Signature
    setup: Callable[[Any], None] | None = None

    def __call__(self, feeds: Feeds) -> list[Array]:
        with untouched(self.model), exact_products(), uncompiled():
            if self.setup is not None:
                for _, layer in walk(self.model):
                    self.setup(layer)
            return _outputs(self.model, self.signature, feeds)


def built(model: Any, signature: Signature) -> Any:
    """The model, or a built copy of it if its first call has yet to create some weights."""
    if sources.is_twin(model) or (model.built and internals.graph_of(model) is not None):
        return model
    has_weights = model.built and bool(model.weights)
    if has_weights and all(layer.built for layer in internals.layers_in(model)):
        return model
    clone = copy_model(model)
    try:
        _outputs(clone, signature, signature.random_feeds(next(signature.sample_sizes())[0]))
    except ModelError:
        if not has_weights:
            raise
    # A layer that `call` never uses stays unbuilt in any case.
    return model if model.built and len(clone.weights) == len(model.weights) else clone


def _outputs(model: Any, signature: Signature, feeds: Feeds) -> list[Array]:
    try:
        outputs, states = signature.call(model, feeds)
    except Exception as cause:  # The user's code may raise anything.
        shapes = {name: array.shape for name, array in feeds.items()}
        raise ModelError(
            f"The model {model.name!r} fails on inputs of shape {shapes}: {first_line(cause)}."
        ) from cause
    leaves = (*keras.tree.flatten(outputs), *states.values())
    return [as_array(output) for output in leaves if output is not None]


@contextmanager
def untouched(model: Any) -> Iterator[None]:
    """A scope that undoes any change to the model's variables and its layers' attributes.

    A call may count itself, keep its last input, add a loss or advance a seed.
    """
    saved = [(x, _contents(x)) for x in _mutable_containers_in(model)]
    try:
        with internals.stateless_scope():
            yield
    finally:
        for container, contents in saved:
            now = _contents(container)
            if len(now) != len(contents) or any(map(operator.is_not, now, contents)):
                _restore_container(container, contents)


def _mutable_containers_in(model: Any) -> Iterator[Any]:
    """Each layer's attributes, and the lists, dicts, sets and plain objects among them."""
    seen, waiting = {}, [layer for _, layer in walk(model)]
    waiting += [sources.source_of(model)]
    while waiting:
        if id(item := internals.unwrapped(waiting.pop())) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, list | dict | set | deque):
            yield item
            waiting += [x for x in _contents(item) if not isinstance(x, str | int | float | None)]
        elif isinstance(item, tuple):
            waiting += item
        elif internals.may_change_in_a_call(item):
            waiting.append(vars(item))


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore_container(container: Any, contents: list[Any]) -> None:
    """Restore a container by its built-in methods, since Keras's would track the items again."""
    if isinstance(container, dict):
        middle = len(contents) // 2
        kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        kind.clear(container)
        for key, value in zip(contents[:middle], contents[middle:], strict=True):
            kind.__setitem__(container, key, value)
    else:
        kind = next(base for base in (list, set, deque) if isinstance(container, base))
        kind.clear(container)
        (set.update if kind is set else kind.extend)(container, contents)
