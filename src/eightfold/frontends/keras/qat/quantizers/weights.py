"""The quantizer of weights, which simulates folding and the int32 bias too."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from eightfold import arithmetic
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
from eightfold.training.ranges import WeightRange
from eightfold.training.readback import TrainedWeights
from eightfold.training.start import SMALLEST_GAIN, WeightStart

_SAME_SCALE = 1e-5


@dataclass
class Surroundings(CopiedWithModel):
    """What the exported kernel of a weighted layer takes in, besides the weights.

    Attributes:
        layer: The layer, if its bias is rounded to int32.
        source: The quantizer of its input, whose scale is a factor of the bias's.
        normalization: The BatchNormalization that is folded into it.
        head: For a table, the quantizer of the head that it is tied to.
    """

    layer: Any = None
    source: ActivationQuantizer | None = None
    normalization: Any = None
    head: WeightQuantizer | None = None

    def folded(self, channels: int, shift: Any, xp: Any) -> tuple[Any, Any]:
        """The gain that folding gives each channel, and the folded bias."""
        own = getattr(self.layer, "bias", None)
        bias = xp.zeros(channels, "float32") if own is None else read(own, xp)
        bias = bias if shift is None else bias + shift
        if (norm := self.normalization) is None:
            return xp.ones(channels, "float32"), bias
        gain = 1 / xp.sqrt(read(norm.moving_variance, xp) + norm.epsilon)
        gain = gain * read(norm.gamma, xp) if norm.scale else gain
        bias = (bias - read(norm.moving_mean, xp)) * gain
        bias = bias + read(norm.beta, xp) if norm.center else bias
        # A channel with no gain ships as zeros, but must still train.
        is_dead = xp.abs(gain) < SMALLEST_GAIN
        return xp.where(is_dead, 1.0, gain), xp.where(is_dead, 0.0, bias)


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
        self._range = WeightRange(format, self.tracking == "fixed", input_channels or 1)
        shape = (2,) if self.tracking == "fixed" else (scales,)
        is_learned = self.tracking == "learned"
        self.adjustment = self._state("adjustment", shape, 0, is_learned) if scales else None
        self._sizes = tuple((start or {}).items())
        if start:
            self._add_start(start)

    def calibrate(self, weights: Array, quanter: QuanterFactory) -> None:
        """Make the range that `quanter` chooses for these weights the starting one."""
        assert self.adjustment is not None
        columns, (gain, _) = self._columns(weights, np), self._folded(weights, np)
        self.adjustment.assign(self._range.first_adjustment(columns, gain, quanter))

    def take_over(self, start: WeightStart, weights: Array, variable: Any) -> None:
        """Take over a post-training result. GPTQ's codes go into `variable`, if there is one."""
        shift = start.bias_shift if dict(self._sizes)["bias_shift"] else None
        if start.rows is not None and variable is not None:
            moved = self._from_columns(start.rows.T, weights, np)
            moved = np.where(np.isnan(moved), weights, moved)
            variable.assign(as_array(variable) + (moved - weights))
            weights = moved
        elif start.rows is not None:
            shift = None  # It made up for GPTQ's codes.
        self.set_start(input_gain=start.input_gain, output_gain=start.output_gain, bias_shift=shift)
        self.set_start(is_tied=start.is_tied and self.surroundings.head is not None)
        if self.tracking != "fixed":
            scale, _, gain = self.qparams(weights, np)
            ratio = np.nan_to_num(start.scale * np.abs(gain) / scale, nan=1)
            if (np.abs(ratio - 1) > _SAME_SCALE).any():
                self.set_start(widening=ratio if self.format.per_channel else np.median(ratio))

    def qparams(self, weights: Any, xp: Any) -> tuple[Any, Any, Any]:
        """The scale and zero point of each channel once folded, and the gain of that folding."""
        (gain, bias), adjustment, floor = self._folded(weights, xp), None, None
        if self.adjustment is not None:
            adjustment = read(self.adjustment, xp, self.trainable and not self.frozen)
        if (source := self.surroundings.source) is not None:
            floor = arithmetic.bias_safe_scale(bias, _constant(source.qparams(xp)[0], xp), xp)
            floor = xp.where(read(source.state, xp)[2] > 0, floor, 0.0)
        if (inputs := self._input_gain(weights, xp)) is not None:
            weights = weights * (1 / inputs)
        if (widening := self.part("widening", xp)) is not None and not self.format.per_channel:
            widening = widening[:1]
        columns = self._columns(weights, xp)
        return *self._range.qparams(columns, gain, adjustment, floor, xp, widening), gain

    def trained(self, weights: Array) -> TrainedWeights:
        """All that the file needs to hold these weights as training has them."""
        if (head := self._head()) is not None:
            return replace(head.trained(weights), output_gain=None, bias_shift=None)
        parts = (self.part(name, np) for name in ("input_gain", "output_gain", "bias_shift"))
        scale, zero_point, gain = self.qparams(weights, np)
        return TrainedWeights(self.format, scale, zero_point, gain, *parts)

    def rounded(self, weights: Any) -> Any:
        if (head := self._head()) is not None:
            return head.rounded(weights)
        scale, zero_point, gain = self.qparams(ops.stop_gradient(weights), ops)
        scale = ops.reshape(scale / gain, self._shape_along(self._axes(weights), weights))
        if (inputs := self._input_gain(weights, ops)) is not None:
            scale = scale * inputs
        fake_quant = (
            fake_quant_learned_step if self.tracking == "learned" else fake_quant_straight_through
        )
        zero = 0.0 if self.format.symmetric and self.format.signed else zero_point[0]
        return fake_quant(weights, scale, zero, self.format)

    def bias(self, layer: Any, weights: Any, training: bool) -> Any:
        """The layer's bias with its correction, or `None` if that is the bias as it is.

        Outside training it is also, once folded, a whole number of the kernel's int32 steps. Half
        such a step is nothing to training, but it tips later codes.
        """
        change, source = self.part("bias_shift", ops), self.surroundings.source
        if source is not None and not training:
            values = read(weights, ops)
            scale, _, gain = self.qparams(values, ops)
            step, (_, bias) = scale * source.qparams()[0], self._folded(values, ops)
            error = ops.where(source.state[2] > 0, ops.round(bias / step) * step - bias, 0.0) / gain
            change = ops.stop_gradient(error if change is None else error + change)
        if change is not None and layer.bias is not None:
            change = ops.cast(layer.bias, "float32") + ops.reshape(change, layer.bias.shape)
        return None if change is None else ops.cast(change, layer.compute_dtype)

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
        rounded = self.rounded(read(weights, ops, differentiable=True))
        return ops.cast(rounded if trainable else ops.stop_gradient(rounded), dtype)

    def _axes(self, weights: Any) -> list[int]:
        return [axis % len(weights.shape) for axis in self.channel_axes]

    def _head(self) -> WeightQuantizer | None:
        return None if self.part("is_tied", ops) is None else self.surroundings.head

    def _order(self, weights: Any) -> list[int]:
        axes = self._axes(weights)
        return [*(axis for axis in range(len(weights.shape)) if axis not in axes), *axes]

    def _channels(self, weights: Any) -> int:
        return math.prod(weights.shape[axis] for axis in self._axes(weights))

    def _columns(self, weights: Any, xp: Any) -> Any:
        """A column for each channel, which is how Keras lays out most kernels already."""
        moved = xp.transpose(weights, self._order(weights))
        return xp.reshape(moved, (-1, self._channels(weights)))

    def _from_columns(self, columns: Any, weights: Any, xp: Any) -> Any:
        order = self._order(weights)
        moved = xp.reshape(columns, [weights.shape[axis] for axis in order])
        return xp.transpose(moved, np.argsort(order).tolist())

    @staticmethod
    def _shape_along(axes: Sequence[int], weights: Any) -> list[int]:
        return [size if axis in axes else 1 for axis, size in enumerate(weights.shape)]

    def _input_gain(self, weights: Any, xp: Any) -> Any:
        """The gain of the input channel that each weight reads, shaped to multiply the weights."""
        if (gain := self.part("input_gain", xp)) is None:
            return None
        channels, inputs = self._channels(weights), self.input_channels or 1
        groups, taps = gain.shape[0] // inputs, math.prod(weights.shape) // (channels * inputs)
        by_group = xp.expand_dims(xp.transpose(xp.reshape(gain, (groups, inputs))), -1)
        columns = xp.broadcast_to(by_group, (taps, inputs, groups, channels // groups))
        return self._from_columns(columns, weights, xp)

    def _folded(self, weights: Any, xp: Any) -> tuple[Any, Any]:
        shift, outputs = self.part("bias_shift", xp), self.part("output_gain", xp)
        gain, bias = self.surroundings.folded(self._channels(weights), shift, xp)
        return (gain, bias) if outputs is None else (gain * outputs, bias * outputs)

    def get_config(self) -> dict[str, Any]:
        own = ("channel_axes", "input_channels", "scales")
        config = super().get_config() | {name: getattr(self, name) for name in own}
        return config | {"start": dict(self._sizes)}


def default_layer_mapping() -> dict[type, type]:
    names = ["Dense", "EinsumDense", "Embedding"]
    names += [f"{kind}Conv{rank}D" for kind in ("Depthwise", "Separable") for rank in (1, 2)]
    names += [f"Conv{rank}D{suffix}" for rank in (1, 2, 3) for suffix in ("", "Transpose")]
    return dict.fromkeys((getattr(layers, name) for name in names), WeightQuantizer)


def _constant(tensor: Any, xp: Any) -> Any:
    return tensor if xp is np else ops.stop_gradient(tensor)
