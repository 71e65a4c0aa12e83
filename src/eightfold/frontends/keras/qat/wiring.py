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
    IN_ATTENTION,
    Address,
    Interceptor,
    Tap,
    is_time_distributed,
    opened,
    own_call,
    tapped,
    walk,
)
from eightfold.frontends.keras.copying import CopiedWithModel
from eightfold.frontends.keras.qat.kernels import variable_at
from eightfold.frontends.keras.qat.quantizers.activations import (
    ActivationQuantizer,
    Group,
    LogitQuantizer,
)
from eightfold.frontends.keras.qat.quantizers.attention import AttentionQuantizer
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
    """Applies quantizers to layer calls. `taps[operation][call number][point]` is a quantizer."""

    taps: dict[Any, list[dict[str, Any]]] = field(default_factory=dict)
    replacements: dict[Any, Replacement] = field(default_factory=dict)
    enabled: bool = True
    statistics_frozen: bool = False

    def connect(self, operation: Any, number: int, point: str, quantizer: Any) -> None:
        self.reserve(operation, number)
        self.taps[operation][number][point] = quantizer

    def reserve(self, operation: Any, number: int) -> None:
        """Record that the operation has a call with this number, even without quantizers."""
        calls = self.taps.setdefault(operation, [])
        calls += [{} for _ in range(number + 1 - len(calls))]

    def put_in_order(self, model: Any) -> None:
        """Sort `taps` in the model's layer order, since Keras saves weights by position."""
        self.taps = {op: self.taps[op] for _, op in walk(model) if op in self.taps}

    def connections(self) -> Iterator[tuple[Any, int, str, Any]]:
        for operation, calls in self.taps.items():
            for number, points in enumerate(calls):
                yield from ((operation, number, *entry) for entry in points.items())

    def run(self, operation: Any, number: int, training: bool, args: Any, kwargs: Any) -> Any:
        if self.statistics_frozen and isinstance(operation, keras.layers.BatchNormalization):
            kwargs = {**kwargs, "training": False}
        has_quantizers = self.enabled and bool(self.points(operation, number))
        if self.enabled and is_time_distributed(operation):
            # Keras calls the wrapped layer once per time step; the exported graph calls it once.
            has_quantizers = any(inner in self.taps for _, inner in walk(operation))
        own = own_call(operation)
        if training and (shift := self._deferred_bias_shift(operation)) is not None:
            own = partial(_run_shifted_batch_norm, operation, shift)
        if not (has_quantizers or operation in self.replacements):
            return own(*args, **kwargs)
        tap = self.tap(operation, number, training)
        forward = self.forward(operation, number, tap, own, training)
        return tapped(forward, tap, operation, args, kwargs)

    def run_twin(self, twin: Any, own: Any, through_twin: Any, args: Any, kwargs: Any) -> Any:
        """Leave a layer to Keras 2's own code, unless this wiring changes what it computes."""
        has_quantizers = any(any(self.taps.get(layer, ())) for _, layer in walk(twin))
        is_frozen = self.statistics_frozen and isinstance(twin, keras.layers.BatchNormalization)
        is_shifted = self._deferred_bias_shift(twin) is not None
        changes = (self.enabled and has_quantizers) or is_frozen or is_shifted
        return (through_twin if changes else own)(*args, **kwargs)

    def tap(self, operation: Any, number: int, training: bool) -> Tap:
        points = self.points(operation, number)
        trainable = getattr(operation, "trainable", True)

        def quantize(point: str, tensor: Any) -> Any:
            if point.startswith(IN_ATTENTION):
                for each in (x for x in points.values() if isinstance(x, AttentionQuantizer)):
                    tensor = each.apply(point.removeprefix(IN_ATTENTION), tensor)
                return tensor
            quantizer = points.get(point)
            if isinstance(quantizer, ActivationQuantizer):
                return quantizer.apply(tensor, training, trainable and quantizer.trainable)
            return tensor if quantizer is None else quantizer.apply(tensor, trainable)

        return quantize

    def forward(
        self, operation: Any, number: int, tap: Tap, default: Any, training: bool = True
    ) -> Any:
        points = self.points(operation, number)
        weights = {
            p.partition(":")[2]: q for p, q in points.items() if isinstance(q, WeightQuantizer)
        }
        if operation in self.replacements and operation not in vars(_inside_replacement):
            rounded = {x: tap(f"weight:{x}", internals.weight_at(operation, x)) for x in weights}
            return partial(_replaced, operation, self.replacements[operation].layer, rounded)
        taps_only_io = all(point.startswith(("input:", "output:")) for point in points)
        if taps_only_io and not (self.enabled and is_time_distributed(operation)):
            return default
        extra: dict[str, Any] = {}
        for path, quantizer in weights.items():
            norm = quantizer.surroundings.normalization
            norm_adds_bias = training and self._deferred_bias_shift(norm) is not None
            if quantizer.enabled and not quantizer.tracing and not norm_adds_bias:
                bias = quantizer.bias(operation, internals.weight_at(operation, path), training)
                extra |= {} if bias is None else {"bias": bias, "use_bias": True}
        return opened(operation, tap, weights, **extra)

    def _deferred_bias_shift(self, operation: Any) -> Any:
        """The preceding layer's bias correction, if this BatchNormalization applies it instead.

        Adding it to a convolution that had no bias would cost a quarter of a training step on JAX.
        """
        if not (self.enabled and isinstance(operation, keras.layers.BatchNormalization)):
            return None
        feeding = [
            quantizer
            for *_, quantizer in self.connections()
            if isinstance(quantizer, WeightQuantizer)
            and quantizer.surroundings.normalization is operation
        ]
        is_plain = internals.has_built_in_call(operation) and operation not in self.replacements
        is_alone = len(feeding) == 1 and len(self.taps.get(operation, [{}])) == 1
        return feeding[0].part("bias_shift", keras.ops) if is_plain and is_alone else None

    def points(self, operation: Any, number: int) -> dict[str, Any]:
        """A call's quantizers by point. Calls beyond those traced reuse the last call's."""
        calls = self.taps.get(operation, [{}])
        return calls[min(number, len(calls) - 1)]


def _run_shifted_batch_norm(
    norm: Any, shift: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Batch-normalize `inputs + shift`. In training the shift affects only the moving mean."""
    if not (training and norm.trainable):
        norm = internals.stand_in_for(norm, {"moving_mean": norm.moving_mean - shift})
        return own_call(norm)(inputs, training=False, mask=mask)
    outputs = own_call(norm)(inputs, training=True, mask=mask)
    norm.moving_mean.assign(norm.moving_mean + (1 - norm.momentum) * shift)
    return outputs


def _replaced(
    operation: Any, replacement: Any, rounded: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Run the replacement, with `rounded` tensors in place of the weights at those paths.

    It runs on shallow clones, since other threads may be running the same layers. If it calls the
    original layer, that is not replaced again.
    """
    given = inspect.signature(own_call(operation)).bind(*args, **kwargs).arguments
    accepted = inspect.signature(own_call(replacement)).parameters
    first, *rest = given
    if rounded:
        swapped = {id(variable_at(operation, path)): tensor for path, tensor in rounded.items()}
        attributes = internals.with_weights(operation, rounded)
        swapped[id(operation)] = internals.stand_in_for(operation, attributes)
        own = internals.attributes_of(replacement).items()
        held = {name: swapped[id(x)] for name, x in own if id(x) in swapped}
        replacement = internals.stand_in_for(replacement, held)
    vars(_inside_replacement)[operation] = True
    try:
        return replacement(given[first], **{name: given[name] for name in rest if name in accepted})
    finally:
        del vars(_inside_replacement)[operation]


def make_replacement(target: type, layer: Any, setting: Any, config: Settings) -> Replacement:
    token = current_target.set(backend_named(config.target).target)
    try:
        return Replacement(target(layer, setting), setting)
    finally:
        current_target.reset(token)


def describe_wiring(model: Any, wiring: Wiring) -> dict[str, Any]:
    """Serialize the wiring to plain data, in which layers are identified by position."""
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
            _serialize_replacement(places[id(operation)], replacement)
            for operation, replacement in wiring.replacements.items()
        ],
    }


def rebuild_wiring(
    model: Any,
    config: Mapping[str, Any],
    settings: Settings,
    kept: dict[Any, Replacement] | None = None,
) -> Wiring:
    """Deserialize the wiring. With `kept` replacements the model is live, and is not renamed."""
    wiring = Wiring(replacements=kept or {})
    operations = [_find(model, wiring, *entry) for entry in config["operations"]]
    if kept is None:  # Automatic layer names differ each time that a constructor runs.
        for operation, (*_, name, _) in zip(operations, config["operations"], strict=True):
            operation.name = name
    quantizers = [keras.saving.deserialize_keras_object(q["layer"]) for q in config["quantizers"]]
    for quantizer, entry in zip(quantizers, config["quantizers"], strict=True):
        _relink(quantizer, entry, operations, quantizers)
        place, number, point = entry["at"]
        wiring.connect(operations[place], number, point, quantizer)
    if kept is None:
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
    if isinstance(quantizer, LogitQuantizer):
        return entry | {"source": numbers[id(quantizer.source.members[0])]}
    if isinstance(quantizer, AttentionQuantizer):
        return entry
    around = quantizer.surroundings
    links = (
        places.get(id(around.layer)),
        numbers.get(id(around.source)),
        places.get(id(around.normalization)),
        numbers.get(id(around.head)),
    )
    return entry | {"surroundings": list(links)}


def _relink(quantizer: Any, entry: Any, operations: list[Any], quantizers: list[Any]) -> None:
    if isinstance(quantizer, ActivationQuantizer):
        quantizer.group = Group([quantizers[number] for number in entry["group"]])
        quantizer.served = Group([operations[place] for place in entry["served"]])
    elif isinstance(quantizer, LogitQuantizer):
        quantizer.source = Group([quantizers[entry["source"]]])
    elif isinstance(quantizer, WeightQuantizer):
        # Version 1 files have one link fewer: they lack the tied head.
        links = zip(entry["surroundings"], (operations, quantizers) * 2, strict=False)
        quantizer.surroundings = Surroundings(
            *(None if i is None else pool[i] for i, pool in links)
        )


def _serialize_replacement(place: int, replacement: Replacement) -> dict[str, Any]:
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
