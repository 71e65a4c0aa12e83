"""Which quantizer sits on which tap of a QAT model."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras

from eightfold.backends import backend_named
from eightfold.config.settings import Settings
from eightfold.frontends.keras.calls import Interceptor, own_call
from eightfold.frontends.keras.copying import CopiedWithModel
from eightfold.frontends.keras.qat.quantizers.activations import ActivationQuantizer
from eightfold.frontends.keras.qat.quantizers.base import current_target
from eightfold.frontends.keras.qat.quantizers.weights import WeightQuantizer
from eightfold.frontends.keras.taps import Tap, opened, tapped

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
            # Half a step of an int32 bias is nothing to training, but it tips later roundings.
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
