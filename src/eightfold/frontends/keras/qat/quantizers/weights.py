"""The weight quantizer layer, which also simulates BatchNorm folding and the int32 bias."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from eightfold.arithmetic import Array, Format
from eightfold.frontends.keras.copying import CopiedWithModel
from eightfold.frontends.keras.qat.quantizers.activations import ActivationQuantizer
from eightfold.frontends.keras.qat.quantizers.base import (
    QuantizerLayer,
    as_format,
    current_target,
    fake_quant_learned_step,
    fake_quant_straight_through,
    read,
)
from eightfold.frontends.keras.tensor import as_array
from eightfold.quanters import AUTO, QuanterFactory
from eightfold.training.arithmetic import BatchNorm, Folded, WeightRounding
from eightfold.training.trained import TrainedWeights


@dataclass
class Surroundings(CopiedWithModel):
    """The layers and quantizers that affect how a layer's weights and bias are quantized.

    Attributes:
        layer: The layer, if its bias is rounded to int32.
        source: The quantizer of the layer's input, whose scale is a factor of the bias scale.
        normalization: The BatchNormalization that is folded into the layer.
        head: For an embedding table, the quantizer of the output head that it is tied to.
    """

    layer: Any = None
    source: ActivationQuantizer | None = None
    normalization: Any = None
    head: WeightQuantizer | None = None

    def batch_norm(self, xp: Any) -> BatchNorm | None:
        if (norm := self.normalization) is None:
            return None
        gamma = read(norm.gamma, xp) if norm.scale else None
        beta = read(norm.beta, xp) if norm.center else None
        mean, variance = read(norm.moving_mean, xp), read(norm.moving_variance, xp)
        return BatchNorm(mean, variance, gamma, beta, norm.epsilon)


class TracedWeights(np.ndarray[Any, Any]):
    """Float weights that carry their quantizer into the trace."""

    quantizer: WeightQuantizer


@keras.saving.register_keras_serializable("eightfold", "WeightQuantizer")
class WeightQuantizer(QuantizerLayer):
    """Fake-quantizes weights as the exported file will store them. Use it in your own layers, too.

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
        start: Mapping[str, int] | None = None,
        **kwargs: Any,
    ) -> None:
        format = as_format(format) or current_target.get().weight_format(
            quanter, "a quantizer layer"
        )
        super().__init__(format, tracking or quanter.tracking, **kwargs)
        self.channel_axes = tuple(np.atleast_1d(channel_axes).tolist())
        self.input_channels, self.scales = input_channels, scales
        self.surroundings = Surroundings()
        shape = (2,) if self.tracking == "fixed" else (scales,)
        is_learned = self.tracking == "learned"
        self.adjustment = self._state("adjustment", shape, 0, is_learned) if scales else None
        self._sizes = tuple((start or {}).items())
        if start:
            self._add_initial_state(start)

    def qparams(self, weights: Any, xp: Any) -> tuple[Any, Any, Folded]:
        """Each channel's scale and zero point after BatchNorm folding, and the fold itself."""
        around, rounding = self.surroundings, self._weight_rounding(xp)
        bias = getattr(around.layer, "bias", None)
        bias = xp.zeros(self._channels(weights), "float32") if bias is None else read(bias, xp)
        folded, adjustment, input_scale = rounding.folded(bias, around.batch_norm(xp)), None, None
        if self.adjustment is not None:
            adjustment = read(self.adjustment, xp, self.trainable and not self.frozen)
        if around.source is not None:
            # An uncalibrated input gets an infinite scale, so that the bias cannot overflow.
            is_set = read(around.source.state, xp)[2] > 0
            input_scale = xp.where(is_set, _stop_gradient(around.source.qparams(xp)[0], xp), np.inf)
        if (inputs := self._input_smoothing_scales(weights, xp)) is not None:
            weights = weights / inputs
        columns = self._to_channel_columns(weights, xp)
        return *rounding.qparams(columns, folded, adjustment, input_scale), folded

    def trained(self, weights: Array) -> TrainedWeights:
        """The trained scales, zero points and corrections that export needs for `weights`."""
        if (head := self._tied_head_quantizer()) is not None:
            return head.trained(weights).for_table()
        parts = (self.part(name, np) for name in ("input_gain", "output_gain", "bias_shift"))
        scale, zero_point, folded = self.qparams(weights, np)
        return TrainedWeights(self.format, scale, zero_point, folded.factor, *parts)

    def rounded(self, weights: Any) -> Any:
        if (head := self._tied_head_quantizer()) is not None:
            return head.rounded(weights)
        scale, zero_point, folded = self.qparams(ops.stop_gradient(weights), ops)
        scale = ops.reshape(scale / folded.factor, self._shape_along(self._axes(weights), weights))
        if (inputs := self._input_smoothing_scales(weights, ops)) is not None:
            scale = scale * inputs
        zero = 0.0 if self.format.symmetric and self.format.signed else zero_point[0]
        if self.tracking != "learned":
            return fake_quant_straight_through(weights, scale, zero, self.format)
        served = math.prod(weights.shape) / (self.scales or 1)
        return fake_quant_learned_step(weights, scale, zero, self.format, served)

    def bias(self, layer: Any, weights: Any, training: bool) -> Any:
        """The layer's bias after bias correction, or `None` if the bias is unchanged.

        Outside training, the folded bias is also rounded to its int32 scale.
        """
        change, source = self.part("bias_shift", ops), self.surroundings.source
        if source is not None and not training:
            scale, _, folded = self.qparams(read(weights, ops), ops)
            error = self._weight_rounding(ops).bias_error(folded, scale, source.qparams()[0])
            error = ops.where(source.state[2] > 0, error, 0.0)
            change = ops.stop_gradient(error if change is None else error + change)
        if change is not None and layer.bias is not None:
            change = ops.cast(layer.bias, "float32") + ops.reshape(change, layer.bias.shape)
        return None if change is None else ops.cast(change, layer.compute_dtype)

    def call(self, weights: Any) -> Any:
        return self.apply(weights, self.trainable)

    def apply(self, weights: Any, trainable: bool) -> Any:
        """Fake-quantize `weights`. `trainable` is the flag of the layer that owns them."""
        if not self.enabled:
            return weights
        if self.tracing:
            traced = as_array(weights).view(TracedWeights)
            traced.quantizer = self
            return traced
        dtype = ops.convert_to_tensor(weights).dtype
        rounded = self.rounded(read(weights, ops, differentiable=True))
        return ops.cast(rounded if trainable else ops.stop_gradient(rounded), dtype)

    def _axes(self, weights: Any) -> list[int]:
        return [axis % len(weights.shape) for axis in self.channel_axes]

    def _tied_head_quantizer(self) -> WeightQuantizer | None:
        return None if self.part("is_tied", ops) is None else self.surroundings.head

    def _channel_last_axis_order(self, weights: Any) -> list[int]:
        axes = self._axes(weights)
        return [*(axis for axis in range(len(weights.shape)) if axis not in axes), *axes]

    def _channels(self, weights: Any) -> int:
        return math.prod(weights.shape[axis] for axis in self._axes(weights))

    def _to_channel_columns(self, weights: Any, xp: Any) -> Any:
        """The weights as a matrix with one column per output channel."""
        moved = xp.transpose(weights, self._channel_last_axis_order(weights))
        return xp.reshape(moved, (-1, self._channels(weights)))

    def from_columns(self, columns: Any, weights: Any, xp: Any) -> Any:
        order = self._channel_last_axis_order(weights)
        moved = xp.reshape(columns, [weights.shape[axis] for axis in order])
        return xp.transpose(moved, np.argsort(order).tolist())

    @staticmethod
    def _shape_along(axes: Sequence[int], weights: Any) -> list[int]:
        return [size if axis in axes else 1 for axis, size in enumerate(weights.shape)]

    def _input_smoothing_scales(self, weights: Any, xp: Any) -> Any:
        """The smoothing scale of the channel that each weight reads, shaped to multiply them."""
        if (smoothing := self.part("input_gain", xp)) is None:
            return None
        channels, inputs = self._channels(weights), self.input_channels or 1
        groups, taps = smoothing.shape[0] // inputs, math.prod(weights.shape) // (channels * inputs)
        by_group = xp.expand_dims(xp.transpose(xp.reshape(smoothing, (groups, inputs))), -1)
        columns = xp.broadcast_to(by_group, (taps, inputs, groups, channels // groups))
        return self.from_columns(columns, weights, xp)

    def _weight_rounding(self, xp: Any) -> WeightRounding:
        is_fixed, part = self.tracking == "fixed", partial(self.part, xp=xp)
        return WeightRounding(self.format, is_fixed, self.input_channels or 1, part, xp)

    def get_config(self) -> dict[str, Any]:
        own = ("channel_axes", "input_channels", "scales")
        config = super().get_config() | {name: getattr(self, name) for name in own}
        return config | {"start": dict(self._sizes)}


def default_layer_mapping() -> dict[type, type]:
    names = ["Dense", "EinsumDense", "Embedding"]
    names += [f"{kind}Conv{rank}D" for kind in ("Depthwise", "Separable") for rank in (1, 2)]
    names += [f"Conv{rank}D{suffix}" for rank in (1, 2, 3) for suffix in ("", "Transpose")]
    return dict.fromkeys((getattr(layers, name) for name in names), WeightQuantizer)


def _stop_gradient(tensor: Any, xp: Any) -> Any:
    return tensor if xp is np else ops.stop_gradient(tensor)
