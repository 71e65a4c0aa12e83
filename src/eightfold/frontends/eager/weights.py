"""Rounds one layer's weights as the file will hold them, folded and with the start's gains."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.frontends.eager.quantizers import WeightQuantizer
from eightfold.frontends.eager.taps import Normalization, Taps
from eightfold.training.ranges import WeightRange
from eightfold.training.start import SMALLEST_GAIN


class WeightRounding:
    """Weights come in the framework's own layout. `xp` is NumPy or the framework's namespace.

    Args:
        constant: Turns an array into what `xp` computes with.
        stored: Gives the model's tensor at a path, as float32 and without its gradient.
    """

    def __init__(
        self,
        quantizer: WeightQuantizer,
        taps: Taps,
        xp: Any,
        constant: Callable[[Array], Any],
        stored: Callable[[str], Any],
    ) -> None:
        self.quantizer, self.axis = quantizer, taps.weights[quantizer.node].axis
        self._range = WeightRange(quantizer.format, quantizer.is_fixed, quantizer.input_channels)
        self._parts: Mapping[str, Any] = {k: constant(x) for k, x in quantizer.parts.items()}
        self._xp, self._stored = xp, stored
        self._norm: Normalization | None = taps.normalizations.get(quantizer.normalization or "")

    @property
    def shift(self) -> Any:
        return self._parts.get("bias_shift")

    def columns(self, weights: Any) -> Any:
        """A column for each channel, in the order that integer kernels read."""
        order = (*range(2, weights.ndim), 1 - self.axis, self.axis)
        return self._xp.reshape(self._xp.transpose(weights, order), (-1, weights.shape[self.axis]))

    def from_columns(self, columns: Array, weights: Array) -> Array:
        order = (*range(2, weights.ndim), 1 - self.axis, self.axis)
        return columns.reshape([weights.shape[axis] for axis in order]).transpose(np.argsort(order))

    def folded(self, weights: Any, bias: Any) -> tuple[Any, Any]:
        """What the file multiplies each channel by, and the bias that it then has."""
        xp = self._xp
        along = tuple(slice(None) if axis == self.axis else 0 for axis in range(weights.ndim))
        zeros = xp.zeros_like(weights[along])
        gain, bias = zeros + 1, zeros if bias is None else bias
        bias = bias if self.shift is None else bias + self.shift
        if self._norm is not None:
            found: list[Any] = [x and self._stored(x) for x in self._norm.paths]
            mean, variance, gamma, beta = found
            gain = (1 if gamma is None else gamma) / xp.sqrt(variance + self._norm.epsilon)
            bias = (bias - mean) * gain + (0 if beta is None else beta)
            # A channel with no gain ships as zeros, but must still train.
            is_dead = xp.abs(gain) < SMALLEST_GAIN
            gain, bias = xp.where(is_dead, zeros + 1, gain), xp.where(is_dead, zeros, bias)
        outputs = self._parts.get("output_gain")
        return (gain, bias) if outputs is None else (gain * outputs, bias * outputs)

    def qparams(self, weights: Any, bias: Any, input_scale: Any, steps: Any) -> tuple[Any, ...]:
        """The scale and zero point of each channel once folded, and then as `folded` gives."""
        xp, quantizer = self._xp, self.quantizer
        (gain, bias), adjustment = self.folded(weights, bias), self._parts.get("adjustment")
        if quantizer.steps is not None:
            adjustment = steps[quantizer.steps[0] : quantizer.steps[1]]
        floor = None if input_scale is None else arithmetic.bias_safe_scale(bias, input_scale, xp)
        if (inputs := self.input_gain(weights)) is not None:
            weights = weights / inputs
        columns, widening = self.columns(weights), self._parts.get("widening")
        return *self._range.qparams(columns, gain, adjustment, floor, xp, widening), gain, bias

    def first_adjustment(self, weights: Array, bias: Any, quanter: Any) -> Array:
        return self._range.first_adjustment(
            self.columns(weights), self.folded(weights, bias)[0], quanter
        )

    def step_of(self, weights: Any, scale: Any, gain: Any, rows: Any = None) -> Any:
        """The size of a code in the weights' own units, shaped to divide them, or those `rows`."""
        shape = [-1 if axis == self.axis else 1 for axis in range(weights.ndim)]
        step, inputs = self._xp.reshape(scale / gain, shape), self.input_gain(weights)
        if rows is not None:
            step, inputs = step[rows], None if inputs is None else inputs[0]
        return step if inputs is None else step * inputs

    def input_gain(self, weights: Any) -> Any:
        """The gain of the input channel that each weight reads, shaped to multiply the weights."""
        if (gain := self._parts.get("input_gain")) is None:
            return None
        xp, inputs, taps = self._xp, self.quantizer.input_channels, [1] * (weights.ndim - 2)
        if (groups := gain.shape[0] // inputs) == 1:
            return xp.reshape(gain, [-1, 1, *taps] if self.axis else [1, -1, *taps])
        each = [xp.reshape(gain, (groups, 1, inputs))] * (weights.shape[0] // groups)
        return xp.reshape(xp.concatenate(each, 1), [-1, inputs, *taps])
