"""The quantizer of weights, which simulates folding and the int32 bias too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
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

_SMALLEST_GAIN = 1e-12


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
        bias = xp.zeros(channels, "float32") if own is None else read(own, xp)
        if (norm := self.normalization) is None:
            return xp.ones(channels, "float32"), bias
        gain = 1 / xp.sqrt(read(norm.moving_variance, xp) + norm.epsilon)
        gain = gain * read(norm.gamma, xp) if norm.scale else gain
        bias = (bias - read(norm.moving_mean, xp)) * gain
        bias = bias + read(norm.beta, xp) if norm.center else bias
        # A channel with no gain ships as zeros, but must still train.
        is_dead = xp.abs(gain) < _SMALLEST_GAIN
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

    def calibrate(self, weights: Array, quanter: QuanterFactory) -> None:
        """Make the range that `quanter` chooses for these weights the starting one."""
        assert self.adjustment is not None
        columns, (gain, _) = self._columns(weights, np), self._folded(weights, np)
        self.adjustment.assign(self._range.first_adjustment(columns, gain, quanter))

    def qparams(self, weights: Any, xp: Any) -> tuple[Any, Any, Any]:
        """The scale and zero point of each channel once folded, and the gain of that folding."""
        (gain, bias), adjustment, floor = self._folded(weights, xp), None, None
        if self.adjustment is not None:
            adjustment = read(self.adjustment, xp, self.trainable and not self.frozen)
        if (source := self.surroundings.source) is not None:
            floor = arithmetic.bias_safe_scale(bias, _constant(source.qparams(xp)[0], xp), xp)
            floor = xp.where(read(source.state, xp)[2] > 0, floor, 0.0)
        return *self._range.qparams(self._columns(weights, xp), gain, adjustment, floor, xp), gain

    def rounded(self, weights: Any) -> Any:
        scale, zero_point, gain = self.qparams(ops.stop_gradient(weights), ops)
        axes = self._axes(weights)
        by_channel = [n if axis in axes else 1 for axis, n in enumerate(weights.shape)]
        fake_quant = (
            fake_quant_learned_step if self.tracking == "learned" else fake_quant_straight_through
        )
        zero = 0.0 if self.format.symmetric and self.format.signed else zero_point[0]
        return fake_quant(weights, ops.reshape(scale / gain, by_channel), zero, self.format)

    def rounded_bias(self, weights: Any) -> Any:
        """The bias that, once folded, is a whole number of the exported kernel's int32 steps."""
        layer, source = self.surroundings.layer, self.surroundings.source
        assert source is not None
        values = read(weights, ops)
        scale, _, gain = self.qparams(values, ops)
        step, (_, bias) = scale * source.qparams()[0], self._folded(values, ops)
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
        rounded = self.rounded(read(weights, ops, differentiable=True))
        return ops.cast(rounded if trainable else ops.stop_gradient(rounded), dtype)

    def _axes(self, weights: Any) -> list[int]:
        return [axis % len(weights.shape) for axis in self.channel_axes]

    def _columns(self, weights: Any, xp: Any) -> Any:
        """A column for each channel, which is how Keras lays out most kernels already."""
        axes = self._axes(weights)
        others = [axis for axis in range(len(weights.shape)) if axis not in axes]
        channels = math.prod(weights.shape[axis] for axis in axes)
        return xp.reshape(xp.transpose(weights, [*others, *axes]), (-1, channels))

    def _folded(self, weights: Any, xp: Any) -> tuple[Any, Any]:
        return self.surroundings.folded(
            math.prod(weights.shape[a] for a in self._axes(weights)), xp
        )

    def get_config(self) -> dict[str, Any]:
        own = ("channel_axes", "input_channels", "scales")
        return super().get_config() | {name: getattr(self, name) for name in own}


def default_layer_mapping() -> dict[type, type]:
    names = ["Dense", "EinsumDense", "Embedding"]
    names += [f"{kind}Conv{rank}D" for kind in ("Depthwise", "Separable") for rank in (1, 2)]
    names += [f"Conv{rank}D{suffix}" for rank in (1, 2, 3) for suffix in ("", "Transpose")]
    return dict.fromkeys((getattr(layers, name) for name in names), WeightQuantizer)


def _constant(tensor: Any, xp: Any) -> Any:
    return tensor if xp is np else ops.stop_gradient(tensor)
