"""A QAT model's wiring as plain data, which its `.keras` file stores. Layers go by position."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import keras

from eightfold.config import toml
from eightfold.config.settings import Settings
from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.calls import Address, walk
from eightfold.frontends.keras.qat.quantizers.activations import ActivationQuantizer, Group
from eightfold.frontends.keras.qat.quantizers.weights import Surroundings
from eightfold.frontends.keras.qat.wiring import Replacement, Wiring, make_replacement


def describe_wiring(model: Any, wiring: Wiring) -> dict[str, Any]:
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
