"""The arithmetic of training, for every framework: moving ranges, learned steps and folded weights.

`xp` is NumPy, or a framework's namespace with NumPy's names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.graph.curves import largest_logit
from eightfold.quanters import QuanterFactory

SMALLEST_FACTOR = 1e-12
"""A channel that folding multiplies by less than this is dead: it ships as zeros."""

Tensor = Any
"""An array of `xp`."""


# The share of an excess that a range takes up in one step. More would follow single batches, whose
# own normalization statistics can widen the activations far beyond those at inference.
_WIDENING = 0.1
_SAMPLES_PER_DECAY = 250  # With the default rate, about one sample in a hundred then exceeds.


def calibrated_state(
    low: float, high: float, tracking: str, moving_rate: float, share: float = 1
) -> Array:
    """The state of a calibrated range: its low, its high, and a third number. Zeros mean unset.

    For an envelope, that number is the `share` of the observed extremes that the range covers. For
    an average it is the weight so far: a calibrated range counts as much as a long run of batches.
    """
    return np.array([low, high, share if tracking == "envelope" else 1 / (1 - moving_rate)], "f")


def tracked(
    state: Tensor,
    seen: Tensor,
    samples: Tensor,
    tracking: str,
    moving_rate: float,
    moves: bool,
    xp: Any,
) -> Tensor:
    """Update a range's state with the extremes of a batch. An unset range is set even if frozen.

    With a second axis, both hold a column for each of many quantizers.
    """
    bounds, weight = state[:2], state[2:]
    if tracking == "paddle":
        # Paddle averages the largest magnitude, from an imaginary first batch in which it is 1.
        peak, one = xp.maximum(-seen[0], seen[1]), xp.zeros_like(seen[0]) + 1
        seen, signs = xp.stack([-peak, peak]), xp.stack([-one, one])
        bounds, weight = xp.where(weight > 0, bounds, signs), xp.maximum(weight, 1)
    if tracking == "envelope":
        share = xp.where(weight > 0, xp.minimum(weight, 1), xp.zeros_like(weight) + 1)
        decay = (1 - moving_rate) * samples / _SAMPLES_PER_DECAY
        moved = _envelope(bounds, seen, share, decay, xp)
        bounds, weight = xp.where(weight > 0, moved, seen), share
    elif tracking == "maximum":
        bounds = xp.stack([xp.minimum(bounds[0], seen[0]), xp.maximum(bounds[1], seen[1])])
        weight = weight * moving_rate + 1
    else:
        weight = weight * moving_rate + 1
        bounds = bounds + (seen - bounds) / weight
    # One overflowing batch, as loss scaling makes on purpose, must not ruin the range.
    accepts = xp.all(xp.isfinite(seen), axis=0)
    if not moves or tracking in ("learned", "fixed"):
        accepts = xp.logical_and(accepts, state[2] == 0)
    return xp.where(accepts, xp.concatenate([bounds, weight]), state)


def _envelope(bounds: Tensor, seen: Tensor, share: Tensor, decay: Tensor, xp: Any) -> Tensor:
    """A peak follower: each end moves out towards a peak beyond it, and otherwise decays slowly.

    A batch's extremes grow with its size, so their average does too. Here both moves go by the
    sample: a rare peak counts once in whichever batch holds it, and so does each sample's decay.
    """
    ends, peaks = xp.stack([-bounds[0], bounds[1]]), xp.stack([-seen[0], seen[1]])
    # An excess counts for at most the range's width, so that one wild sample does little harm.
    width = ends[:1] + ends[1:]
    excess = xp.maximum(peaks * share - ends, 0)
    excess = xp.where(width > 0, xp.minimum(excess, width), excess)
    decayed = xp.maximum(ends - xp.abs(ends) * decay, xp.minimum(peaks, ends))
    ends = decayed + _WIDENING * excess
    return xp.stack([-ends[0], ends[1]])


def round_with_learned_step(
    x: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor, served: Tensor, xp: Any
) -> Tensor:
    """Fake quantization with gradients for `x` and for `scale`, as in LSQ (Esser et al., 2020).

    `lowest` and `highest` are the limits of the codes, less the zero point. The gradient of a scale
    sums over all the values that it has `served`, so LSQ divides it by sqrt(served * largest code).
    We store the scale's logarithm, and divide by the scale too, so that it gets just that gradient.
    """
    largest = (highest - lowest + abs(highest + lowest)) / 2  # The larger of the two magnitudes.
    factor = (largest * served) ** -0.5 / xp.stop_gradient(scale)
    scale = xp.stop_gradient(scale) + (scale - xp.stop_gradient(scale)) * factor
    steps = xp.clip(x / scale, lowest, highest)
    return (steps + xp.stop_gradient(xp.round(steps) - steps)) * scale


def logit_qparams(format: Format) -> tuple[float, float]:
    """The scale and zero point of a sigmoid's input, after the file has undone its smoothing."""
    limit = np.float32(largest_logit(format.bits))
    scale, zero_point = arithmetic.qparams(-limit, limit, format)
    return float(scale), float(zero_point)


class BatchNorm(NamedTuple):
    """The normalization that the file folds into a layer. `gamma` and `beta` may be `None`."""

    mean: Tensor
    variance: Tensor
    gamma: Tensor
    beta: Tensor
    epsilon: float


class Folded(NamedTuple):
    """A layer's per-channel fold factor, and its bias after folding."""

    factor: Tensor
    bias: Tensor


@dataclass(frozen=True)
class WeightRounding:
    """How the file will round one layer's weights and bias, once it has folded and smoothed them.

    Weights come as `columns`: one for each output channel, in the order that integer kernels read,
    and already divided by the smoothing scales of their inputs.

    Attributes:
        part: Gives each of these by name, or `None` where it would change nothing.
            `output_gain`: the smoothing scales of the outputs. `bias_shift`: the bias correction.
            `widening`: the post-training scales, over those that the weights' own ranges give.
    """

    format: Format
    is_fixed: bool
    input_channels: int
    part: Callable[[str], Tensor]
    xp: Any

    def folded(self, bias: Tensor, norm: BatchNorm | None) -> Folded:
        """The fold factor and folded bias. For a layer without a bias, pass zeros as `bias`."""
        xp, zeros = self.xp, self.xp.zeros_like(bias)
        shift, outputs = self.part("bias_shift"), self.part("output_gain")
        factor, bias = zeros + 1, bias if shift is None else bias + shift
        if norm is not None:
            factor = (1 if norm.gamma is None else norm.gamma) / xp.sqrt(
                norm.variance + norm.epsilon
            )
            bias = (bias - norm.mean) * factor + (0 if norm.beta is None else norm.beta)
            # A dead channel ships as zeros, but must still train.
            is_dead = xp.abs(factor) < SMALLEST_FACTOR
            factor, bias = xp.where(is_dead, zeros + 1, factor), xp.where(is_dead, zeros, bias)
        return Folded(factor, bias) if outputs is None else Folded(factor * outputs, bias * outputs)

    def first_adjustment(self, columns: Array, factor: Array, quanter: QuanterFactory) -> Array:
        """The initial log ratio of each clipped scale to its min-max scale, or the fixed range."""
        rows = (columns * factor).T
        rows = rows if self.format.per_channel else rows.reshape(1, -1)
        low, high = quanter.choose_weight_ranges(rows, self.format)
        if self.is_fixed:
            return np.array([low[0], high[0]], np.float32)
        chosen, _ = arithmetic.qparams(low, high, self.format)
        full, _ = arithmetic.qparams(rows.min(axis=1), rows.max(axis=1), self.format)
        return np.asarray(np.log(chosen / full), np.float32)

    def qparams(
        self, columns: Tensor, folded: Folded, adjustment: Tensor, input_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The scale and zero point once folded. With an `input_scale`, the bias must fit int32."""
        format, factor, xp = self.format, folded.factor, self.xp
        if format.symmetric:
            high = arithmetic.peaks(columns, xp) * xp.abs(factor)
            low = -high
        else:
            low, high = xp.min(columns * factor, axis=0), xp.max(columns * factor, axis=0)
        if not format.per_channel:
            low, high = xp.min(low, keepdims=True), xp.max(high, keepdims=True)
        if adjustment is not None and self.is_fixed:
            low, high = adjustment[:1], adjustment[1:]
        elif adjustment is not None:
            low, high = low * xp.exp(adjustment), high * xp.exp(adjustment)
        scale, zero_point = arithmetic.qparams(low, high, format, xp)
        floors = []
        if input_scale is not None:
            floors.append(arithmetic.bias_safe_scale(folded.bias, input_scale, xp))
        if format.pair_safe and columns.shape[0] > 1:
            floors.append(
                arithmetic.pair_safe_scale(columns, self.input_channels, xp) * xp.abs(factor)
            )
        floors = [each if format.per_channel else xp.max(each) for each in floors]
        scale, widening = reduce(xp.maximum, floors, scale), self.part("widening")
        if widening is not None:  # Widening may be below one, but the floors still hold.
            widening = widening if format.per_channel else widening[:1]
            scale = reduce(xp.maximum, floors, scale * widening)
        return scale, zero_point

    def bias_error(self, folded: Folded, scale: Tensor, input_scale: Tensor) -> Tensor:
        """What rounding the folded bias to int32 adds to the layer's own bias.

        Half such a step is nothing to training, but in evaluation it tips later codes.
        """
        unit = scale * input_scale
        return (self.xp.round(folded.bias / unit) * unit - folded.bias) / folded.factor
