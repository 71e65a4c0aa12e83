"""The quantizer layers for activations."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import onnx_ir as ir
from keras import ops

from eightfold import arithmetic
from eightfold.arithmetic import Format
from eightfold.frontends.keras.copying import CopiedWithModel
from eightfold.frontends.keras.qat.quantizers.base import (
    QuantizerLayer,
    as_format,
    current_target,
    fake_quant_learned_step,
    fake_quant_straight_through,
    read,
)
from eightfold.frontends.keras.tensor import Tensor, as_array
from eightfold.quanters import AUTO, QuanterFactory
from eightfold.training.arithmetic import calibrated_state, logit_qparams, tracked

MARKER = "Quantizer"
"""The op type that marks an activation quantizer in a trace, until `convert` reads it."""


@keras.saving.register_keras_serializable("eightfold", "ActivationQuantizer")
class ActivationQuantizer(QuantizerLayer):
    """Fake-quantizes a tensor as the exported file will. Use it in your own layers, too.

    Until training has set its range, it uses each batch's own. Outside training the range stays.
    """

    def __init__(
        self,
        quanter: QuanterFactory = AUTO,
        *,
        format: Format | dict[str, Any] | None = None,
        tracking: str | None = None,
        moving_rate: float | None = None,
        serves_output: bool = False,
        clamp: Sequence[float | None] | None = None,
        channels: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        format = as_format(format) or current_target.get().activation_format(
            quanter, "a quantizer layer"
        )
        super().__init__(format, tracking or quanter.tracking, **kwargs)
        self.quanter = quanter
        self.moving_rate = quanter.moving_rate if moving_rate is None else moving_rate
        self.serves_output = serves_output  # Whether it quantizes a node's output.
        # The limits of a following ReLU, when no tap can reach the ReLU's output.
        self.clamp = None if clamp is None else tuple(clamp)
        self.group, self.served = Group([self]), Group([])
        self.state = self._state("range", (3,), 0)
        self.log_gain = self._state("log_gain", (), 0, True) if self.tracking == "learned" else None
        # The shape in which per-channel smoothing scales broadcast over the tensor.
        self.channels = None if channels is None else tuple(channels)
        if self.channels:
            self._add_initial_state({"gain": math.prod(self.channels), "ceiling": 1})
        if tracking is None and self.tracking == "fixed":
            self.start_at(*quanter.choose_range(None, format))  # type: ignore[arg-type]

    def start_at(self, low: float, high: float, share: float = 1) -> None:
        self.state.assign(calibrated_state(low, high, self.tracking, self.moving_rate, share))

    @property
    def is_calibrated(self) -> bool:
        return bool(as_array(self.state)[2] > 0)

    def qparams(self, xp: Any = ops, fallback: Any = None) -> tuple[Any, Any]:
        """The scale and zero point that the group shares. `fallback` replaces an unset range."""
        low, high = self.bounds(xp)
        if fallback is not None:
            is_set = self.state[2] > 0
            low, high = xp.where(is_set, low, fallback[0]), xp.where(is_set, high, fallback[1])
        for other in self.group.members:
            if other is not self:
                bounds = other.bounds(xp)
                low, high = xp.minimum(low, bounds[0]), xp.maximum(high, bounds[1])
        return arithmetic.qparams(low, high, self.format, xp)

    def call(self, x: Any, training: bool | None = False) -> Any:
        return self.apply(x, bool(training), self.trainable)

    def apply(self, x: Any, training: bool, trainable: bool) -> Any:
        """Fake-quantize `x`. `trainable` is the flag of the layer that the quantizer serves."""
        if not self.enabled:
            return x
        if isinstance(x, Tensor):
            return self._emit_marker_node(x) if self.tracing else x
        values = ops.cast(x, "float32")
        if self.clamp:
            values = ops.clip(
                values, self.clamp[0], np.inf if self.clamp[1] is None else self.clamp[1]
            )
        smoothing, ceiling = self.part("gain", ops), self.part("ceiling", ops)
        smoothing = None if smoothing is None else ops.reshape(smoothing, self.channels)
        if ceiling is not None:
            values = ops.minimum(values, ceiling[0] / smoothing)
        seen = _smoothed_min_max(ops.stop_gradient(values), smoothing, training)
        moves = trainable and not self.frozen and all(x.trainable for x in self.served.members)
        if training:
            state = ops.convert_to_tensor(self.state)
            kind = self.tracking, self.moving_rate
            self.state.assign(tracked(state, seen, _samples_in(values), *kind, moves, ops))
        scale, zero_point = self.qparams(fallback=None if training else seen)
        scale = scale if smoothing is None else scale / smoothing
        if self.log_gain is None:
            any_tie = training and smoothing is None
            rounded = fake_quant_straight_through(values, scale, zero_point, self.format, any_tie)
        else:
            scale = scale if moves else ops.stop_gradient(scale)
            features = ops.cast(ops.prod(ops.stack([1, *ops.shape(values)[1:]])), "float32")
            rounded = fake_quant_learned_step(values, scale, zero_point, self.format, features)
        return ops.cast(rounded, x.dtype)

    def bounds(self, xp: Any) -> tuple[Any, Any]:
        state = read(self.state, xp)
        if self.log_gain is None:
            return state[0], state[1]
        factor = xp.exp(read(self.log_gain, xp, differentiable=True))
        return state[0] * factor, state[1] * factor

    def _emit_marker_node(self, x: Tensor) -> Tensor:
        node = ir.node(MARKER, [x.value])
        node.meta[MARKER] = self
        node.outputs[0].type, node.outputs[0].shape = x.value.type, x.value.shape
        x.builder.nodes.append(node)
        return Tensor(x.builder, node.outputs[0], x.stored_shapes, x.order)

    def get_config(self) -> dict[str, Any]:
        own = ("moving_rate", "serves_output", "clamp", "channels")
        return super().get_config() | {name: getattr(self, name) for name in own}


@keras.saving.register_keras_serializable("eightfold", "LogitQuantizer")
class LogitQuantizer(QuantizerLayer):
    """Simulates requantizing a sigmoid's input after its smoothing scales are undone."""

    def __init__(
        self, format: Format | dict[str, Any], tracking: str = "fixed", **kwargs: Any
    ) -> None:
        super().__init__(as_format(format) or Format(), tracking, **kwargs)
        self.source = Group([])

    def apply(self, x: Any, trainable: bool) -> Any:
        is_idle = not self.enabled or isinstance(x, Tensor)
        if is_idle or self.source.members[0].part("gain", ops) is None:
            return x
        qparams = logit_qparams(self.format)
        rounded = fake_quant_straight_through(ops.cast(x, "float32"), *qparams, self.format)
        return ops.cast(rounded, x.dtype)


@dataclass
class Group(CopiedWithModel):
    """A list of quantizers or layers, wrapped so that Keras does not track them as sublayers."""

    members: list[Any]


def _smoothed_min_max(x: Any, smoothing: Any, across_replicas: bool) -> Any:
    """The minimum and maximum of `x * smoothing`, without computing the full product."""
    lows = highs = x
    if smoothing is not None:
        shape = smoothing.shape
        others = [a for a in range(-len(x.shape), 0) if a < -len(shape) or shape[a] == 1]
        lows, highs = (end(x, others, keepdims=True) * smoothing for end in (ops.min, ops.max))
    bounds = ops.stack([ops.min(lows), ops.max(highs)])
    if across_replicas and (context := _replica_context()):
        gathered = context.all_gather(bounds[None], axis=0)
        return ops.stack([ops.min(gathered[:, 0]), ops.max(gathered[:, 1])])
    return bounds


def _samples_in(x: Any) -> Any:
    """The size of the whole batch, of which `x` may be one replica's part."""
    context = _replica_context()
    own = ops.cast(ops.shape(x)[0] if len(x.shape) else 1, "float32")
    return own * context.num_replicas_in_sync if context else own


def _replica_context() -> Any:
    """JAX shards one global tensor, but TensorFlow's replicas each see only their own part."""
    if keras.backend.backend() != "tensorflow":
        return None
    context = importlib.import_module("tensorflow").distribute.get_replica_context()
    return context if context is not None and context.num_replicas_in_sync > 1 else None
