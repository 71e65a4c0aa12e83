"""Finds a model's layers by path, and their neighbours, in Keras 3 and in Keras 2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras

from eightfold.frontends.keras import internals
from eightfold.frontends.keras.keras2 import sources as keras2

source_of, users_name = keras2.source_of, keras2.users_name


@dataclass(eq=False, repr=False)
class LayerUse:
    """One call of an operation in a model, with its producers (in input order) and consumers."""

    operation: Any
    sources: list[LayerUse]
    readers: list[LayerUse]


def class_of(operation: Any) -> str:
    return type(operation).__name__


def is_layer(item: Any) -> bool:
    return isinstance(item, keras.Layer) or keras2.is_keras2(item)


def is_model(item: Any) -> bool:
    return is_layer(item) and hasattr(item, "train_step")


def is_block(layer: Any) -> bool:
    """Whether `layer` is a nested model, or a custom layer that has sublayers."""
    is_users = not internals.is_built_in(type(layer))
    return is_model(layer) or (is_users and bool(internals.children_of(layer)))


def layers_by_path(model: Any, prefix: str = "") -> dict[str, Any]:
    """Map paths to layers, including those inside nested models and custom blocks."""
    found = {}
    for layer in internals.children_of(model):
        if is_layer(layer):
            path = prefix + users_name(layer)
            found[path] = layer
            if is_block(layer):
                found |= layers_by_path(layer, f"{path}/")
    return found


def calls_by_path(model: Any, layer_class: str) -> Iterator[tuple[str, LayerUse]]:
    """The calls of the layers of one class, in this model and in the models inside it."""
    nested = {f"{path}/": layer for path, layer in layers_by_path(model).items()}
    for prefix, block in {"": model, **nested}.items():
        for call in calls_in(block):
            if is_layer(call.operation) and class_of(call.operation) == layer_class:
                yield prefix + users_name(call.operation), call


def calls_in(model: Any) -> list[LayerUse]:
    """A Functional or Sequential model's calls in execution order; none for other models."""
    graph = internals.graph_of(model)
    if graph is None:
        return []
    calls: list[LayerUse] = []
    producers: dict[int, LayerUse] = {}
    for operation, inputs, outputs in internals.calls_of(graph):
        sources = [producers[id(tensor)] for tensor in inputs if id(tensor) in producers]
        calls.append(LayerUse(operation, sources, []))
        producers |= {id(tensor): calls[-1] for tensor in outputs}
        for source in sources:
            source.readers.append(calls[-1])
    return calls
