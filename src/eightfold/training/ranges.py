"""How training chooses and moves ranges. `xp` is NumPy, or a framework's namespace like it."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.quanters import QuanterFactory


def calibrated_state(low: float, high: float, moving_rate: float) -> Array:
    """An activation's state: its low, its high, and the weight of the batches averaged so far.

    A calibrated range counts as much as a long run of batches. A state of zeros is unset.
    """
    return np.array([low, high, 1 / (1 - moving_rate)], np.float32)


def tracked(state: Any, seen: Any, tracking: str, moving_rate: float, moves: bool, xp: Any) -> Any:
    """The state after a batch whose extremes are `seen`. Even if nothing `moves`, it gets set.

    With a second axis, both hold a column for each of many quantizers.
    """
    bounds, weight = state[:2], state[2:]
    if tracking == "paddle":
        # Paddle averages the largest magnitude, from an imaginary first batch in which it is 1.
        peak, one = xp.maximum(-seen[0], seen[1]), xp.zeros_like(seen[0]) + 1
        seen, signs = xp.stack([-peak, peak]), xp.stack([-one, one])
        bounds, weight = xp.where(weight > 0, bounds, signs), xp.maximum(weight, 1)
    weight = weight * moving_rate + 1
    if tracking == "maximum":
        bounds = xp.stack([xp.minimum(bounds[0], seen[0]), xp.maximum(bounds[1], seen[1])])
    else:
        bounds = bounds + (seen - bounds) / weight
    # One overflowing batch, as loss scaling makes on purpose, must not ruin the range.
    accepts = xp.all(xp.isfinite(seen), axis=0)
    if not moves or tracking in ("learned", "fixed"):
        accepts = xp.logical_and(accepts, state[2] == 0)
    return xp.where(accepts, xp.concatenate([bounds, weight]), state)


@dataclass(frozen=True)
class WeightRange:
    """A range that follows the weights, which come as a column for each output channel.

    `gain` is what folding will multiply each channel by. An `adjustment` is the logarithm of how
    far a quanter that clips has narrowed each range; or the range itself, if that `is_fixed`.
    """

    format: Format
    is_fixed: bool
    input_channels: int

    def first_adjustment(self, columns: Array, gain: Array, quanter: QuanterFactory) -> Array:
        rows = (columns * gain).T
        rows = rows if self.format.per_channel else rows.reshape(1, -1)
        low, high = quanter.choose_weight_ranges(rows, self.format)
        if self.is_fixed:
            return np.array([low[0], high[0]], np.float32)
        chosen, _ = arithmetic.qparams(low, high, self.format)
        full, _ = arithmetic.qparams(rows.min(axis=1), rows.max(axis=1), self.format)
        return np.asarray(np.log(chosen / full), np.float32)

    def qparams(
        self, columns: Any, gain: Any, adjustment: Any, floor: Any, xp: Any, widening: Any = None
    ) -> Any:
        """The scale and zero point once folded. `floor`, if any, has each least scale.

        `widening` is how far the post-training passes moved each scale from the weights' own.
        """
        format = self.format
        if format.symmetric:
            high = arithmetic.peaks(columns, xp) * xp.abs(gain)
            low = -high
        else:
            low, high = xp.min(columns * gain, axis=0), xp.max(columns * gain, axis=0)
        if not format.per_channel:
            low, high = xp.min(low, keepdims=True), xp.max(high, keepdims=True)
        if adjustment is not None and self.is_fixed:
            low, high = adjustment[:1], adjustment[1:]
        elif adjustment is not None:
            low, high = low * xp.exp(adjustment), high * xp.exp(adjustment)
        scale, zero_point = arithmetic.qparams(low, high, format, xp)
        floors = [] if floor is None else [floor]
        if format.pair_safe and columns.shape[0] > 1:
            floors.append(
                arithmetic.pair_safe_scale(columns, self.input_channels, xp) * xp.abs(gain)
            )
        floors = [each if format.per_channel else xp.max(each) for each in floors]
        scale = reduce(xp.maximum, floors, scale)
        if widening is not None:  # It may narrow a scale, though never below a floor.
            scale = reduce(xp.maximum, floors, scale * widening)
        return scale, zero_point
