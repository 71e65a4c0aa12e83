"""Builds a Keras 3 model from the config of a Keras 2 one."""

from __future__ import annotations

import inspect
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.failures import first_line
from eightfold.frontends.keras.keras2.functions import (
    FUNCTIONS,
    ON_SIZES,
    TensorFlowFunction,
    short_name,
)
from eightfold.frontends.keras.keras2.layers import NeedsKeras2, call_arguments, standard_layer
from eightfold.frontends.keras.keras2.sources import SLASH

OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_CONSTANT = "_CONSTANT_VALUE"
Entry = Mapping[str, Any]
"""A layer or a model in a config: its `class_name`, its own `config`, and its `inbound_nodes`."""


class ModelBuilder:
    """Makes the layers of one config.

    Attributes:
        parts: For each model made, the entries of its layers in Keras 2's order, each with its
            layer, or with `None` if it got none.
    """

    def __init__(self) -> None:
        self.parts: dict[Any, list[tuple[Entry, Any]]] = {}
        self._shared: dict[Any, Any] = {}

    def make(self, entry: Entry) -> Any:
        key = entry.get("shared_object_id")
        if key is None or key not in self._shared:
            self._shared[key] = self._new(entry["class_name"], entry["config"], entry)
        return self._shared[key]

    def _new(self, kind: str, config: Any, entry: Entry) -> Any:
        if own := keras.saving.get_registered_object(entry.get("registered_name") or kind):
            return own.from_config({k: v for k, v in config.items() if k != "batch_input_shape"})
        if kind == "Sequential":
            return self._sequential(entry)
        if kind in ("Functional", "Model"):  # A subclass may have a `call` of its own.
            return _Network(self, config).model()
        if kind == "Lambda":
            return _lambda(config, config["name"].replace("/", SLASH))
        return standard_layer(kind, config, self.make)

    def _sequential(self, entry: Entry) -> Any:
        config = entry["config"]
        parts = [
            (x, None if x["class_name"] == "InputLayer" else self.make(x)) for x in config["layers"]
        ]
        layers = [layer for _, layer in parts if layer is not None]
        first = config["layers"][0]["config"]
        built_for = config.get("build_input_shape") or entry.get("build_config", {}).get(
            "input_shape"
        )
        if parts[0][1] is None:
            layers.insert(0, _input(first))
        elif shape := first.get("batch_input_shape") or built_for:
            layers.insert(0, _input({"batch_shape": shape, "name": f"{first['name']}_input"}))
        model = keras.Sequential(layers, name=config["name"].replace("/", SLASH))
        self.parts[model] = parts
        return model


def _input(config: Mapping[str, Any]) -> Any:
    shape = config.get("batch_input_shape") or config["batch_shape"]
    name = config["name"].replace("/", SLASH)
    return keras.Input(batch_shape=tuple(shape), dtype=config.get("dtype"), name=name)


@dataclass(frozen=True)
class _Call:
    """A call of a TensorFlow function that has no layer yet.

    Arithmetic `on_sizes` never gets one. It joins the expression of each call that reads it, since
    the output of a layer is a tensor, and the shapes that follow from that would be unknown.
    """

    function: str
    first: Any
    keywords: Mapping[str, Any]
    on_sizes: bool


class _Network:
    """Calls the layers of a Functional model's config that its outputs depend on."""

    def __init__(self, builder: ModelBuilder, config: Mapping[str, Any]) -> None:
        self._builder, self._config = builder, config
        self._entries = {entry["config"]["name"]: entry for entry in config["layers"]}
        self._layers: dict[str, Any] = {}
        self._outputs: dict[tuple[str, int], Any] = {}
        # A nested model's own inputs may count as its call 0, depending on the version.
        numbers = defaultdict(list)
        nodes = [entry["inbound_nodes"] for entry in config["layers"]]
        for name, number, *_ in self._references([nodes, config["output_layers"]]):
            numbers[name].append(number)
        self._first_number = {
            name: min(*seen, 1) if "layers" in self._entries[name]["config"] else 0
            for name, seen in numbers.items()
        }

    def model(self) -> Any:
        ends = [self._config["input_layers"], self._config["output_layers"]]
        waiting, started = [(name, number) for name, number, *_ in self._references(ends)], set()
        while waiting:  # Recursion would overflow on a deep network.
            name, number = key = waiting[-1]
            nodes = self._entries[name]["inbound_nodes"]
            node = nodes[number - self._first_number.get(name, 0)] if nodes else []
            needed = [(x[0], x[1]) for x in self._references(node)]
            if missing := [x for x in needed if x not in self._outputs]:
                if key in started:
                    raise ModelError(f"its config makes the layer {name!r} its own input")
                started.add(key)
                waiting += missing
            elif waiting.pop() not in self._outputs:
                self._outputs[key] = self._called(self._entries[name], node)
        inputs, outputs = (_unwrapped(self._as_tensors(self._resolved(end))) for end in ends)
        model = keras.Model(inputs, outputs, name=self._config["name"].replace("/", SLASH))
        parts = [(entry, self._layers.get(name)) for name, entry in self._entries.items()]
        self._builder.parts[model] = parts
        return model

    def _called(self, entry: Entry, node: Any) -> Any:
        kind, name = entry["class_name"], entry["config"]["name"]
        if kind == "InputLayer":
            return _input(entry["config"])
        if isinstance(node, Mapping) and "args" in node:  # This is how Keras 3 writes a call.
            first, keywords = self._resolved(node["args"][0]), self._resolved(node["kwargs"])
        else:
            first, keywords = self._resolved(node), self._resolved(_keywords_of(node))
        if kind in OP_LAYERS:
            return self._function_called(entry["config"], first, keywords)
        if name not in self._layers:
            self._layers[name] = self._builder.make(_without_causal(entry))
        if entry["config"].get("causal"):
            keywords["use_causal_mask"] = True
        layer, (first, keywords) = self._layers[name], self._as_tensors([first, keywords])
        if not kind.endswith(("Concatenate", "Add", "Multiply", "Average", "imum")):
            first = _unwrapped(first)
        first, keywords = call_arguments(layer, first, keywords)
        return layer(first, **keywords)

    def _function_called(self, config: Mapping[str, Any], first: Any, keywords: Any) -> Any:
        function, name = short_name(config["function"]), config["name"]
        keywords = {key: x for key, x in keywords.items() if key != "name" and x is not None}
        if function == "getitem":
            keywords.setdefault("slice_spec", None)
        leaves = keras.tree.flatten([first, keywords])
        has_tensors = any(isinstance(leaf, keras.KerasTensor) for leaf in leaves)
        on_sizes = function in ON_SIZES and (function == "shape" or not has_tensors)
        call = _Call(function, first, keywords, on_sizes)
        try:
            lowering = (ON_SIZES if on_sizes else FUNCTIONS)[function]
            inspect.signature(lowering).bind(first, **keywords)
            return call if on_sizes else _as_layer_output(call, name.replace("/", SLASH))
        except (KeyError, TypeError, ValueError) as cause:
            detail = "" if isinstance(cause, KeyError) else f" ({first_line(cause)})"
            raise NeedsKeras2(
                f"its layer {name!r} calls tf.{config['function']}, which Keras 3 lacks{detail}"
            ) from None

    def _as_tensors(self, structure: Any) -> Any:
        return keras.tree.map_structure(
            lambda x: (
                _as_layer_output(_Call("convert_to_tensor", x, {}, False), None)
                if isinstance(x, _Call)
                else x
            ),
            structure,
        )

    def _is_reference(self, part: Any) -> bool:
        """Whether `part` is [layer, call number, output number], perhaps followed by keywords."""
        is_list = isinstance(part, list) and len(part) in (3, 4)
        return is_list and isinstance(part[0], str) and part[0] in self._entries

    def _references(self, part: Any) -> Iterator[list[Any]]:
        if self._is_reference(part):
            yield part
        if isinstance(part, list | Mapping):
            for each in part.values() if isinstance(part, Mapping) else part:
                yield from self._references(each)

    def _resolved(self, part: Any) -> Any:
        """A part of the config, with a tensor for each reference."""
        if self._is_reference(part):
            output = self._outputs[part[0], part[1]]
            if isinstance(output, _Call) and output.function == "unstack":
                return _Call("getitem", output, {"slice_spec": part[2]}, on_sizes=True)
            return keras.tree.flatten(output)[part[2]]
        if isinstance(part, list):
            return part[2] if part[:1] == [_CONSTANT] else [self._resolved(x) for x in part]
        if not isinstance(part, Mapping):
            return part
        if part.get("class_name") == "__keras_tensor__":
            return self._resolved(part["config"]["keras_history"])
        return {key: self._resolved(value) for key, value in part.items()}


def _keywords_of(node: Any) -> Any:
    """A call's keywords, which Keras 2 repeats as the fourth item of each input."""
    while not (isinstance(node, list) and isinstance(node[0], str)):
        node = next(iter(node.values() if isinstance(node, Mapping) else node))
    return node[3] if len(node) > 3 else {}


def _without_causal(entry: Entry) -> Entry:
    """The entry without Attention's old `causal` key, which has become an argument of the call."""
    return {**entry, "config": {k: v for k, v in entry["config"].items() if k != "causal"}}


def _unwrapped(tensors: Any) -> Any:
    return tensors[0] if isinstance(tensors, list) and len(tensors) == 1 else tensors


def _as_layer_output(call: _Call, name: str | None) -> Any:
    tensors: list[Any] = []

    def encoded(part: Any) -> Any:
        if isinstance(part, keras.KerasTensor):
            tensors.append(part)
            return {"input": len(tensors) - 1}
        if isinstance(part, _Call):
            keywords = {key: encoded(value) for key, value in part.keywords.items()}
            return vars(part) | {"first": encoded(part.first), "keywords": keywords}
        if isinstance(part, Mapping):
            return {"slice": [encoded(part[end]) for end in ("start", "stop", "step")]}
        if isinstance(part, list):
            return [encoded(each) for each in part]
        return {"ellipsis": True} if part is ... else part

    return TensorFlowFunction(json.dumps(encoded(call)), name=name)(tensors)


def _lambda(config: Mapping[str, Any], name: str) -> Any:
    """The Lambda layer of a Keras 2 config, whose bytecode this loads."""
    if config["function_type"] != "lambda":
        function = keras.saving.get_registered_object(config["function"])
    else:
        function = internals.function_from_bytecode(config["function"], {"K": keras.ops})
    return keras.layers.Lambda(function, arguments=config.get("arguments"), name=name)
