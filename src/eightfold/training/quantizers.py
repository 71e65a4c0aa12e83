"""The quantizer layers. They round in float32 with the emitter's own arithmetic."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np
import onnx_ir as ir
from keras import layers, ops

from eightfold import arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.errors import ConfigError
from eightfold.keras_io.copying import CopiedWithModel
from eightfold.keras_io.internals import full_precision
from eightfold.keras_io.tensor import Tensor, as_array
from eightfold.placement.targets import TARGETS, Target
from eightfold.quanters import AUTO, QuanterFactory

MARKER = "Quantizer"
"""The node that a traced activation quantizer leaves, until `convert` turns it into a site."""

current_target: ContextVar[Target] = ContextVar("target", default=TARGETS["onnxruntime"])
"""The target of the model being prepared, for quantizers that a user's own layer makes."""

_SMALLEST_GAIN = 1e-12


def default_layer_mapping() -> dict[type, type]:
    names = ["Dense", "EinsumDense", "Embedding"]
    names += [f"{kind}Conv{rank}D" for kind in ("Depthwise", "Separable") for rank in (1, 2)]
    names += [f"Conv{rank}D{suffix}" for rank in (1, 2, 3) for suffix in ("", "Transpose")]
    return dict.fromkeys((getattr(layers, name) for name in names), WeightQuantizer)


class _Quantizer(keras.Layer):
    def __init__(self, format: Format, tracking: str, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs}, autocast=False)
        if format.dynamic or format.block_size:
            raise ConfigError(f"Training cannot simulate {format}. Use `quantize` for that format.")
        self.format, self.tracking = format, tracking
        self.enabled, self.frozen, self.tracing = True, False, False
        self.supports_masking = self.built = True

    def _state(self, name: str, shape: Sequence[int], value: Any, trainable: bool = False) -> Any:
        """A float32 variable that is the same on every replica."""
        initial = np.broadcast_to(np.float32(value), shape)
        return self.add_weight(
            name=name,
            shape=tuple(shape),
            initializer=lambda *_, **__: initial.copy(),
            dtype="float32",
            trainable=trainable,
            autocast=False,
            aggregation="mean" if trainable else "only_first_replica",
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_output_spec(self, x: Any, *_: Any, **__: Any) -> Any:
        return keras.KerasTensor(x.shape, x.dtype)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "format": asdict(self.format), "tracking": self.tracking}


@keras.saving.register_keras_serializable("eightfold", "ActivationQuantizer")
class ActivationQuantizer(_Quantizer):
    """Rounds a tensor as the exported file will. Use it in your own layers, too.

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
        **kwargs: Any,
    ) -> None:
        format = _format(format) or current_target.get().activation_format(
            quanter, "a quantizer layer"
        )
        super().__init__(format, tracking or quanter.tracking, **kwargs)
        self.quanter = quanter
        self.moving_rate = quanter.moving_rate if moving_rate is None else moving_rate
        self.serves_output = serves_output  # Whether it stands for an output site.
        # The limits of a ReLU that follows, when the tensor after it is out of reach.
        self.clamp = None if clamp is None else tuple(clamp)
        self.group, self.served = Group([self]), Group([])
        # The lowest value, the highest, and the weight of the batches averaged so far.
        self.state = self._state("range", (3,), 0)
        self.log_gain = self._state("log_gain", (), 0, True) if self.tracking == "learned" else None
        if tracking is None and self.tracking == "fixed":
            self.start_at(*quanter.choose_range(None, format))  # type: ignore[arg-type]

    def start_at(self, low: float, high: float) -> None:
        """Set a calibrated range, which counts as much as a long run of batches."""
        self.state.assign(np.array([low, high, 1 / (1 - self.moving_rate)], np.float32))

    @property
    def is_calibrated(self) -> bool:
        return bool(as_array(self.state)[2] > 0)

    def parameters(self, xp: Any = ops, fallback: Any = None) -> tuple[Any, Any]:
        """The scale and zero point of the whole group. `fallback` is the range if none is set."""
        low, high = self._range(xp)
        if fallback is not None:
            is_set = self.state[2] > 0
            low, high = xp.where(is_set, low, fallback[0]), xp.where(is_set, high, fallback[1])
        for other in self.group.members:
            if other is not self:
                bounds = other._range(xp)
                low, high = xp.minimum(low, bounds[0]), xp.maximum(high, bounds[1])
        return arithmetic.parameters(low, high, self.format, xp)

    def call(self, x: Any, training: bool | None = False) -> Any:
        return self.apply(x, bool(training), self.trainable)

    def apply(self, x: Any, training: bool, trainable: bool) -> Any:
        """`call`, told whether the layer that this quantizer serves is trainable."""
        if not self.enabled:
            return x
        if isinstance(x, Tensor):
            return self._marked(x) if self.tracing else x
        values = ops.cast(x, "float32")
        if self.clamp:
            values = ops.clip(
                values, self.clamp[0], np.inf if self.clamp[1] is None else self.clamp[1]
            )
        seen = _extremes(ops.stop_gradient(values), training)
        moves = trainable and not self.frozen and all(x.trainable for x in self.served.members)
        if training:
            self._observe(seen, moves)
        scale, zero_point = self.parameters(fallback=None if training else seen)
        learns = self.log_gain is not None
        if learns and not moves:
            scale = ops.stop_gradient(scale)
        return ops.cast(_rounded(values, scale, zero_point, self.format, learns), x.dtype)

    def _range(self, xp: Any) -> tuple[Any, Any]:
        state = _read(self.state, xp)
        gain = 1 if self.log_gain is None else xp.exp(_read(self.log_gain, xp, differentiable=True))
        return state[0] * gain, state[1] * gain

    def _observe(self, seen: Any, moves: bool) -> None:
        state = ops.convert_to_tensor(self.state)
        bounds, weight = state[:2], state[2:]
        if self.tracking == "paddle":
            # Paddle averages the largest magnitude, from an imaginary first batch in which it is 1.
            signs = np.array([-1, 1], np.float32)
            seen = ops.max(ops.abs(seen)) * signs
            bounds, weight = ops.where(weight > 0, bounds, signs), ops.maximum(weight, 1)
        weight = weight * self.moving_rate + 1
        if self.tracking == "maximum":
            bounds = ops.stack([ops.minimum(bounds[0], seen[0]), ops.maximum(bounds[1], seen[1])])
        else:
            bounds = bounds + (seen - bounds) / weight
        keeps_moving = moves and self.tracking not in ("learned", "fixed")
        # One overflowing batch, as loss scaling makes on purpose, must not ruin the range.
        accepts = ops.all(ops.isfinite(seen))
        accepts = accepts if keeps_moving else ops.logical_and(accepts, state[2] == 0)
        self.state.assign(ops.where(accepts, ops.concatenate([bounds, weight]), state))

    def _marked(self, x: Tensor) -> Tensor:
        node = ir.node(MARKER, [x.value])
        node.meta[MARKER] = self
        node.outputs[0].type, node.outputs[0].shape = x.value.type, x.value.shape
        x.builder.nodes.append(node)
        return Tensor(x.builder, node.outputs[0], x.stored_shapes, x.order)

    def get_config(self) -> dict[str, Any]:
        own = ("moving_rate", "serves_output", "clamp")
        return super().get_config() | {name: getattr(self, name) for name in own}


@dataclass
class Group(CopiedWithModel):
    """Quantizers that share a scale, or the layers that one serves. Keras would track a list."""

    members: list[Any]


@dataclass
class Surroundings(CopiedWithModel):
    """What the exported kernel of a weighted layer takes in, besides the weights.

    Attributes:
        layer: The layer, if its bias is rounded to int32.
        source: The quantizer of its input, whose scale is a factor of the bias's.
        normalization: The BatchNormalization that is folded into it.
    """

    layer: Any = None
    source: ActivationQuantizer | None = None
    normalization: Any = None

    def folded(self, channels: int, xp: Any) -> tuple[Any, Any]:
        """The gain that folding gives each channel, and the folded bias."""
        own = getattr(self.layer, "bias", None)
        bias = xp.zeros(channels, "float32") if own is None else _read(own, xp)
        if (norm := self.normalization) is None:
            return xp.ones(channels, "float32"), bias
        gain = 1 / xp.sqrt(_read(norm.moving_variance, xp) + norm.epsilon)
        gain = gain * _read(norm.gamma, xp) if norm.scale else gain
        bias = (bias - _read(norm.moving_mean, xp)) * gain
        bias = bias + _read(norm.beta, xp) if norm.center else bias
        # A channel with no gain ships as zeros, but must still train.
        is_dead = xp.abs(gain) < _SMALLEST_GAIN
        return xp.where(is_dead, 1.0, gain), xp.where(is_dead, 0.0, bias)


class TracedWeights(np.ndarray[Any, Any]):
    """Float weights that carry their quantizer into the trace."""

    quantizer: WeightQuantizer


@keras.saving.register_keras_serializable("eightfold", "WeightQuantizer")
class WeightQuantizer(_Quantizer):
    """Rounds weights as the exported file will store them. Use it in your own layers, too.

    The range follows the weights. `channel_axes` are the axes of the output channels.
    """

    def __init__(
        self,
        quanter: QuanterFactory = AUTO,
        channel_axes: int | Sequence[int] = -1,
        *,
        format: Format | dict[str, Any] | None = None,
        tracking: str | None = None,
        input_channels: int | None = None,
        scales: int = 0,
        **kwargs: Any,
    ) -> None:
        format = _format(format) or current_target.get().weight_format(quanter, "a quantizer layer")
        super().__init__(format, tracking or quanter.tracking, **kwargs)
        self.channel_axes = tuple(np.atleast_1d(channel_axes).tolist())
        self.input_channels, self.scales = input_channels, scales
        self.surroundings = Surroundings()
        # How far a quanter that clips has narrowed each range; or the range itself, if it is fixed.
        shape = (2,) if self.tracking == "fixed" else (scales,)
        is_learned = self.tracking == "learned"
        self.adjustment = self._state("adjustment", shape, 0, is_learned) if scales else None

    def calibrate(self, weights: Array, quanter: QuanterFactory) -> None:
        """Make the range that `quanter` chooses for these weights the starting one."""
        assert self.adjustment is not None
        rows = self._sharing(self._rows(weights, np) * self._folded(weights, np)[0][:, None], np)
        low, high = quanter.choose_weight_ranges(rows, self.format)
        if self.tracking == "fixed":
            self.adjustment.assign(np.array([low[0], high[0]], np.float32))
            return
        chosen, full = (
            arithmetic.parameters(bounds[0], bounds[1], self.format)[0]
            for bounds in ((low, high), (rows.min(axis=1), rows.max(axis=1)))
        )
        self.adjustment.assign(np.log(chosen / full).astype(np.float32))

    def grid(self, weights: Any, xp: Any) -> tuple[Any, Any, Any]:
        """The scale and zero point of each channel once folded, and the gain of that folding."""
        gain, bias = self._folded(weights, xp)
        rows = self._rows(weights, xp)
        if self.format.symmetric:
            high = xp.max(xp.abs(rows), axis=1) * xp.abs(gain)
            low = -high
        else:
            low, high = xp.min(rows * gain[:, None], axis=1), xp.max(rows * gain[:, None], axis=1)
        if not self.format.per_channel:
            low, high = xp.min(low, keepdims=True), xp.max(high, keepdims=True)
        if self.adjustment is not None:
            adjustment = _read(self.adjustment, xp, self.trainable and not self.frozen)
            is_fixed = self.tracking == "fixed"
            low, high = (
                (adjustment[:1], adjustment[1:])
                if is_fixed
                else (b * xp.exp(adjustment) for b in (low, high))
            )
        scale, zero_point = arithmetic.parameters(low, high, self.format, xp)
        floors = []
        if self.format.pair_safe and rows.shape[1] > 1:
            floors.append(
                arithmetic.pair_safe_scale(rows, self.input_channels or 1, xp) * xp.abs(gain)
            )
        if (source := self.surroundings.source) is not None:
            floor = arithmetic.bias_safe_scale(bias, _constant(source.parameters(xp)[0], xp), xp)
            floors.append(xp.where(_read(source.state, xp)[2] > 0, floor, 0.0))
        for floor in floors:
            scale = xp.maximum(scale, floor if self.format.per_channel else xp.max(floor))
        return scale, zero_point, gain

    def rounded(self, weights: Any, xp: Any = ops) -> Any:
        scale, zero_point, gain = self.grid(_constant(weights, xp), xp)
        step, zero_point = self._spread(scale / gain, weights, xp), zero_point[0]
        if xp is np:
            return arithmetic.fake_quantize(weights, step, zero_point, self.format)
        return _rounded(weights, step, zero_point, self.format, self.tracking == "learned")

    def rounded_bias(self, weights: Any) -> Any:
        """The bias that, once folded, lies on the int32 grid of the exported kernel."""
        layer, source = self.surroundings.layer, self.surroundings.source
        assert source is not None
        values = _read(weights, ops)
        scale, _, gain = self.grid(values, ops)
        step, (_, bias) = scale * source.parameters()[0], self._folded(values, ops)
        error = ops.where(source.state[2] > 0, ops.round(bias / step) * step - bias, 0.0) / gain
        own = 0 if layer.bias is None else ops.cast(layer.bias, "float32")
        return ops.cast(own + ops.stop_gradient(error), layer.compute_dtype)

    def call(self, weights: Any) -> Any:
        return self.apply(weights, self.trainable)

    def apply(self, weights: Any, trainable: bool) -> Any:
        """`call`, told whether the layer that this quantizer serves is trainable."""
        if not self.enabled:
            return weights
        if self.tracing:
            traced = as_array(weights).view(TracedWeights)
            traced.quantizer = self
            return traced
        dtype = ops.convert_to_tensor(weights).dtype
        rounded = self.rounded(_read(weights, ops, differentiable=True))
        return ops.cast(rounded if trainable else ops.stop_gradient(rounded), dtype)

    def _axes(self, weights: Any) -> list[int]:
        return [axis % len(weights.shape) for axis in self.channel_axes]

    def _rows(self, weights: Any, xp: Any) -> Any:
        axes = self._axes(weights)
        others = [axis for axis in range(len(weights.shape)) if axis not in axes]
        channels = math.prod(weights.shape[axis] for axis in axes)
        return xp.reshape(xp.transpose(weights, [*axes, *others]), (channels, -1))

    def _sharing(self, rows: Any, xp: Any) -> Any:
        return rows if self.format.per_channel else xp.reshape(rows, (1, -1))

    def _folded(self, weights: Any, xp: Any) -> tuple[Any, Any]:
        return self.surroundings.folded(
            math.prod(weights.shape[a] for a in self._axes(weights)), xp
        )

    def _spread(self, vector: Any, weights: Any, xp: Any) -> Any:
        axes = self._axes(weights)
        return xp.reshape(
            vector, [n if axis in axes else 1 for axis, n in enumerate(weights.shape)]
        )

    def get_config(self) -> dict[str, Any]:
        own = ("channel_axes", "input_channels", "scales")
        return super().get_config() | {name: getattr(self, name) for name in own}


def _format(given: Format | dict[str, Any] | None) -> Format | None:
    return Format(**given) if isinstance(given, dict) else given


def _read(variable: Any, xp: Any, differentiable: bool = False) -> Any:
    """A variable in float32, even under a mixed policy, which would hand out a rounded copy."""
    if xp is np:
        return as_array(variable)
    with full_precision():
        value = ops.cast(ops.convert_to_tensor(variable), "float32")
    return value if differentiable else ops.stop_gradient(value)


def _constant(tensor: Any, xp: Any) -> Any:
    return tensor if xp is np else ops.stop_gradient(tensor)


def _rounded(x: Any, scale: Any, zero_point: Any, format: Format, learns_scale: bool) -> Any:
    """Fake quantization with a gradient: straight through, or that of learned step sizes."""
    if not learns_scale:
        # The difference is exactly zero, so the result lies exactly on the grid.
        through = x - ops.stop_gradient(x)
        return through + ops.stop_gradient(
            arithmetic.fake_quantize(x, scale, zero_point, format, ops)
        )
    steps = ops.clip(x / scale, format.lowest - zero_point, format.highest - zero_point)
    return (steps + ops.stop_gradient(ops.round(steps) - steps)) * scale


def _extremes(x: Any, across_replicas: bool) -> Any:
    bounds = ops.stack([ops.min(x), ops.max(x)])
    if across_replicas and keras.backend.backend() == "tensorflow":
        # JAX shards one global tensor, but TensorFlow's replicas each see only their own part.
        context = importlib.import_module("tensorflow").distribute.get_replica_context()
        if context is not None and context.num_replicas_in_sync > 1:
            gathered = context.all_gather(bounds[None], axis=0)
            return ops.stack([ops.min(gathered[:, 0]), ops.max(gathered[:, 1])])
    return bounds
