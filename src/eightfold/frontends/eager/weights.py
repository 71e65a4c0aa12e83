"""One layer's weights in the layout of PyTorch or Paddle, for the shared arithmetic of training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.frontends.eager.taps import Taps
from eightfold.training.arithmetic import BatchNorm, Folded, Tensor
from eightfold.training.quantizers import WeightQuantizer


def _channel_last_axis_order(rank: int, axis: int) -> tuple[int, ...]:
    """The order of axes that gives a column for each channel, as integer kernels read it."""
    return (*range(2, rank), 1 - axis, axis)


def from_rows(rows: Array, like: Array, axis: int) -> Array:
    order = _channel_last_axis_order(like.ndim, axis)
    return rows.T.reshape([like.shape[each] for each in order]).transpose(np.argsort(order))


class LayerWeights:
    """Computes one layer's weight qparams in the framework's own layout and namespace `xp`.

    Args:
        constant: Turns an array into a tensor.
        stored: Gives the model's tensor at a path, as float32 and without its gradient; or `None`.
    """

    def __init__(
        self,
        quantizer: WeightQuantizer,
        taps: Taps,
        xp: Any,
        constant: Callable[[Array], Tensor],
        stored: Callable[[str], Tensor],
    ) -> None:
        self.quantizer, self._axis = quantizer, taps.weights[quantizer.node].axis
        self._parts = {name: constant(x) for name, x in quantizer.parts.items()}
        self.rounding, self.shift = (
            quantizer.rounding(self._part, xp),
            self._parts.get("bias_shift"),
        )
        self.input_gain, self._xp, self._stored = self._parts.get("input_gain"), xp, stored
        self._norm = taps.normalizations.get(quantizer.normalization or "")

    def _part(self, name: str) -> Tensor:
        return self._parts.get(name)  # PyTorch 2.11 cannot compile a stored `dict.get`.

    def qparams(
        self, weights: Tensor, bias: Tensor, input_scale: Tensor, steps: Tensor
    ) -> tuple[Tensor, Tensor, Folded]:
        """Each channel's scale and zero point after folding, and the fold factor and bias."""
        xp, axis, learned, norm = self._xp, self._axis, self.quantizer.steps, None
        if bias is None:
            along = tuple(slice(None) if each == axis else 0 for each in range(weights.ndim))
            bias = xp.zeros_like(weights[along])
        if self._norm is not None:
            mean, variance, gamma, beta = (x and self._stored(x) for x in self._norm.paths)
            # A tool that fuses the normalization into the weights, as for validation, removes it.
            if mean is not None:
                norm = BatchNorm(mean, variance, gamma, beta, self._norm.epsilon)
        folded, inputs = self.rounding.folded(bias, norm), self._input_smoothing_scales(weights)
        smoothed = weights if inputs is None else weights / inputs
        ordered = xp.transpose(smoothed, _channel_last_axis_order(weights.ndim, axis))
        columns = xp.reshape(ordered, (-1, weights.shape[axis]))
        adjustment = steps[learned[0] : learned[1]] if learned else self._parts.get("adjustment")
        return *self.rounding.qparams(columns, folded, adjustment, input_scale), folded

    def step_of(self, weights: Tensor, scale: Tensor, rows: Tensor = None) -> Tensor:
        """Each weight's quantization step, from per-channel `scale`; or only a table's `rows`."""
        shape = [-1 if axis == self._axis else 1 for axis in range(weights.ndim)]
        step, inputs = self._xp.reshape(scale, shape), self._input_smoothing_scales(weights)
        if rows is not None:
            step, inputs = step[rows], None if inputs is None else inputs[0]
        return step if inputs is None else step * inputs

    def _input_smoothing_scales(self, weights: Tensor) -> Tensor:
        """The smoothing scale of the channel that each weight reads, shaped to multiply them."""
        if (scales := self.input_gain) is None:
            return None
        xp, inputs, taps = self._xp, self.quantizer.input_channels, [1] * (weights.ndim - 2)
        if (groups := scales.shape[0] // inputs) == 1:
            return xp.reshape(scales, [-1, 1, *taps] if self._axis else [1, -1, *taps])
        each = [xp.reshape(scales, (groups, 1, inputs))] * (weights.shape[0] // groups)
        return xp.reshape(xp.concatenate(each, 1), [-1, inputs, *taps])
