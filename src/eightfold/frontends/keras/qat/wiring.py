"""Which quantizer sits on which tap of a QAT model, and how its `.keras` file stores that."""

from __future__ import annotations

import inspect
import json
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras

from eightfold.backends import backend_named
from eightfold.config import toml
from eightfold.config.settings import Settings
from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.calls import (
    Address,
    Interceptor,
    Tap,
    opened,
    own_call,
    tapped,
    walk,
)
from eightfold.frontends.keras.copying import CopiedWithModel
from eightfold.frontends.keras.qat.quantizers.activations import ActivationQuantizer, Group
from eightfold.frontends.keras.qat.quantizers.base import current_target
from eightfold.frontends.keras.qat.quantizers.weights import Surroundings, WeightQuantizer

_inside_replacement = threading.local()


@dataclass
class Replacement(CopiedWithModel):
    """A user's layer from `add_qat_layer_mapping`, and the settings that it was built from."""

    layer: Any
    setting: Any


@dataclass(eq=False)
class Wiring(Interceptor):
    """`taps` holds, for each operation and each of its calls, the quantizers by point."""

    taps: dict[Any, list[dict[str, Any]]] = field(default_factory=dict)
    replacements: dict[Any, Replacement] = field(default_factory=dict)
    enabled: bool = True
    statistics_frozen: bool = False

    def connect(self, operation: Any, number: int, point: str, quantizer: Any) -> None:
        self.reserve(operation, number)
        self.taps[operation][number][point] = quantizer

    def reserve(self, operation: Any, number: int) -> None:
        """Note that the operation has a call with this number, with or without quantizers."""
        calls = self.taps.setdefault(operation, [])
        calls += [{} for _ in range(number + 1 - len(calls))]

    def connections(self) -> Iterator[tuple[Any, int, str, Any]]:
        for operation, calls in self.taps.items():
            for number, points in enumerate(calls):
                yield from ((operation, number, *entry) for entry in points.items())

    def run(self, operation: Any, number: int, training: bool, args: Any, kwargs: Any) -> Any:
        if self.statistics_frozen and isinstance(operation, keras.layers.BatchNormalization):
            kwargs = {**kwargs, "training": False}
        has_quantizers = self.enabled and self._points(operation, number)
        is_touched = has_quantizers or operation in self.replacements
        if not is_touched:
            return own_call(operation)(*args, **kwargs)
        tap = self.tap(operation, number, training)
        forward = self.forward(operation, number, tap, own_call(operation), training)
        return tapped(forward, tap, operation, args, kwargs)

    def tap(self, operation: Any, number: int, training: bool) -> Tap:
        points = self._points(operation, number)
        trainable = getattr(operation, "trainable", True)

        def quantize(point: str, tensor: Any) -> Any:
            quantizer = points.get(point)
            if isinstance(quantizer, ActivationQuantizer):
                return quantizer.apply(tensor, training, trainable and quantizer.trainable)
            return tensor if quantizer is None else quantizer.apply(tensor, trainable)

        return quantize

    def forward(
        self, operation: Any, number: int, tap: Tap, default: Any, training: bool = True
    ) -> Any:
        points = self._points(operation, number)
        weights = {
            p.partition(":")[2]: q for p, q in points.items() if isinstance(q, WeightQuantizer)
        }
        if operation in self.replacements and operation not in vars(_inside_replacement):
            rounded = {
                id(v): tap(f"weight:{n}", v) for n, v in vars(operation).items() if n in weights
            }
            return partial(_replaced, operation, self.replacements[operation].layer, rounded)
        if all(point.startswith(("input:", "output:")) for point in points):
            return default
        extra = {}
        for name, quantizer in weights.items():
            # Half a step of an int32 bias is nothing to training, but it tips later codes.
            if quantizer.surroundings.layer is not None and quantizer.enabled and not training:
                extra = {"bias": quantizer.rounded_bias(vars(operation)[name]), "use_bias": True}
        return opened(operation, tap, weights, **extra)

    def _points(self, operation: Any, number: int) -> dict[str, Any]:
        """A call that only training makes borrows the quantizers of the last known one."""
        calls = self.taps.get(operation, [{}])
        return calls[min(number, len(calls) - 1)]


def _replaced(
    operation: Any, replacement: Any, rounded: dict[int, Any], *args: Any, **kwargs: Any
) -> Any:
    """Run the replacement, with `rounded` tensors in place of the variables of those ids.

    If it calls the original layer, that is not replaced again.
    """
    given = inspect.signature(own_call(operation)).bind(*args, **kwargs).arguments
    accepted = inspect.signature(own_call(replacement)).parameters
    first, *rest = given
    holders = vars(operation), vars(replacement)
    swapped = [(held, name, v) for held in holders for name, v in held.items() if id(v) in rounded]
    vars(_inside_replacement)[operation] = True
    for held, name, variable in swapped:
        held[name] = rounded[id(variable)]
    try:
        return replacement(given[first], **{name: given[name] for name in rest if name in accepted})
    finally:
        del vars(_inside_replacement)[operation]
        for held, name, variable in swapped:
            held[name] = variable


def make_replacement(target: type, layer: Any, setting: Any, config: Settings) -> Replacement:
    token = current_target.set(backend_named(config.target).target)
    try:
        return Replacement(target(layer, setting), setting)
    finally:
        current_target.reset(token)


def describe_wiring(model: Any, wiring: Wiring) -> dict[str, Any]:
    """The wiring as plain data, in which layers go by position."""
    operations = list(walk(model))
    places = {id(operation): index for index, (_, operation) in enumerate(operations)}
    quantizers = [quantizer for *_, quantizer in wiring.connections()]
    numbers = {id(quantizer): index for index, quantizer in enumerate(quantizers)}
    return {
        "operations": [
            [list(address), type(op).__name__, op.name, len(wiring.taps.get(op, ()))]
            for address, op in operations
        ],
        "quantizers": [
            {"at": [places[id(operation)], number, point]} | _describe(quantizer, places, numbers)
            for operation, number, point, quantizer in wiring.connections()
        ],
        "replacements": [
            _describe_replacement(places[id(operation)], replacement)
            for operation, replacement in wiring.replacements.items()
        ],
    }


def rebuild_wiring(model: Any, config: Mapping[str, Any], settings: Settings) -> Wiring:
    wiring = Wiring()
    operations = [_find(model, wiring, *entry) for entry in config["operations"]]
    quantizers = [keras.saving.deserialize_keras_object(q["layer"]) for q in config["quantizers"]]
    for quantizer, entry in zip(quantizers, config["quantizers"], strict=True):
        _relink(quantizer, entry, operations, quantizers)
        place, number, point = entry["at"]
        wiring.connect(operations[place], number, point, quantizer)
    for entry in config["replacements"]:
        operation = operations[entry["at"]]
        wiring.replacements[operation] = _rebuild_replacement(entry, operation, settings)
    return wiring


def _find(model: Any, wiring: Wiring, address: Address, kind: str, name: str, calls: int) -> Any:
    operation = model
    for index in address:
        children = internals.children_of(operation)
        operation = children[index] if index < len(children) else None
    if address and type(operation).__name__ != kind:
        raise ModelError(
            f"The QAT model had the {kind} {name!r} where the code now has something else. Load it "
            "with the layer classes as they were when it was saved."
        )
    operation.name = name  # Automatic names differ each time that a constructor runs.
    if calls:
        wiring.reserve(operation, calls - 1)
    return operation


def _describe(quantizer: Any, places: dict[int, int], numbers: dict[int, int]) -> dict[str, Any]:
    entry = {"layer": keras.saving.serialize_keras_object(quantizer)}
    if isinstance(quantizer, ActivationQuantizer):
        return entry | {
            "group": [numbers[id(member)] for member in quantizer.group.members],
            "served": [places[id(layer)] for layer in quantizer.served.members],
        }
    around = quantizer.surroundings
    links = (
        places.get(id(around.layer)),
        numbers.get(id(around.source)),
        places.get(id(around.normalization)),
    )
    return entry | {"surroundings": list(links)}


def _relink(quantizer: Any, entry: Any, operations: list[Any], quantizers: list[Any]) -> None:
    if isinstance(quantizer, ActivationQuantizer):
        quantizer.group = Group([quantizers[number] for number in entry["group"]])
        quantizer.served = Group([operations[place] for place in entry["served"]])
    else:
        links = zip(entry["surroundings"], (operations, quantizers, operations), strict=True)
        quantizer.surroundings = Surroundings(
            *(None if i is None else pool[i] for i, pool in links)
        )


def _describe_replacement(place: int, replacement: Replacement) -> dict[str, Any]:
    setting = Settings(replacement.setting.activation, replacement.setting.weight)
    build = json.loads(json.dumps(replacement.layer.get_build_config()))
    name = keras.saving.get_registered_name(type(replacement.layer))
    return {"at": place, "class": name, "setting": toml.dumps(setting), "build": build}


def _rebuild_replacement(entry: Any, operation: Any, config: Settings) -> Replacement:
    target = keras.saving.get_registered_object(entry["class"])
    if target is None:
        raise ModelError(
            f"The QAT model uses your layer class {entry['class']!r}. Register it with "
            "keras.saving.register_keras_serializable, or pass it in `custom_objects`."
        )
    setting = toml.loads(entry["setting"], Settings).global_config
    replacement = make_replacement(target, operation, setting, config)
    if entry["build"]:
        replacement.layer.build_from_config(entry["build"])
    return replacement
