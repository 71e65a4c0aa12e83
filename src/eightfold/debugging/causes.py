"""Says why a range or a layer's weights lose precision, and which change would mend that."""

from __future__ import annotations

from dataclasses import dataclass

from eightfold.debugging.anatomy import Layer
from eightfold.debugging.roundings import Range
from eightfold.debugging.survey import Survey
from eightfold.debugging.tallies import RangeTally, WeightTally
from eightfold.graph.editing import name_of
from eightfold.quanters import AUTO, MSE, Auto, MinMax, QuanterFactory

_FEWEST_WEIGHT_BITS = 7
_WORST_PLAIN_ROUNDING = 1.5  # As rmse/scale. Compensated rounding and MSE ranges exceed 0.29.
_MOST_CLIPPED = 0.005
_LEAST_FILLED = 0.2
_MOST_OVERSHOOT = 2.0
_FEWEST_STEPS = 5
# How many times the median, or the smallest, makes a channel or a branch stand out.
_OUTLIER, _UNLIKE = 12.0, 8.0


@dataclass(frozen=True)
class Cause:
    """Why a layer loses precision.

    Attributes:
        kind: A short, stable label.
        quanter: What mends it, for the layer's weights or for the range. `None` means float.
        is_abnormal: Whether it is something that no layer of a healthy model shows.
    """

    kind: str
    diagnosis: str
    remedy: str
    quanter: QuanterFactory | None = None
    is_abnormal: bool = False


def cause_in_weights(tally: WeightTally | None) -> Cause:
    if tally is None or tally.sqnr is None:
        return Cause("rounding", "Its constants are rounded.", "Keep it in float.")
    figure = f"{tally.sqnr:.1f} dB"
    if tally.rmse_over_scale > _WORST_PLAIN_ROUNDING and tally.sqnr < 25:
        return Cause(
            "clipped weights",
            f"Its weights are clipped or altered: they are {tally.rmse_over_scale:.1f} steps from "
            f"the float model's, where rounding leaves 0.3, and keep {figure}.",
            "Take the weights' range from the weights themselves.",
            AUTO,
            is_abnormal=True,
        )
    if not tally.per_channel and tally.spread > _UNLIKE / 2:
        return Cause(
            "per-tensor weights",
            f"Its weights share one scale, though an outlier channel is {tally.spread:.0f} times "
            f"the median one. They keep {figure}.",
            "Give each channel its own scale.",
            Auto(per_channel=True),
            is_abnormal=True,
        )
    if tally.bits < _FEWEST_WEIGHT_BITS:
        return Cause(
            "coarse weights",
            f"Its weights are too coarse: they use only {tally.bits} bits, and keep {figure}.",
            "Give the weights 8 bits.",
            AUTO,
            is_abnormal=True,
        )
    return Cause(
        "rounding",
        f"Ordinary rounding of its weights, which keep {figure}.",
        'Try effort "high", or keep the layer in float.',
    )


def cause_in_range(survey: Survey, layer: Layer, rounding: Range) -> Cause:
    is_output = survey.anatomy.layer_of.get(rounding.source.producer()) is layer
    side, rule = "output" if is_output else "input", survey.anatomy.rule_of(rounding)
    if rounding.grid is None:
        return Cause("rounding", f"Ordinary rounding of its {side}.", "Keep the layer in float.")
    tally, origin = survey.ranges[rounding], f" The rule for {rule} chose it." if rule else ""
    narrow = _narrow(tally, side, origin)
    causes = (
        _coarse(tally, side, origin),
        narrow if narrow and narrow.is_abnormal else None,
        _unlike_ranges(survey, rounding),
        _wide(tally, side, origin),
        _outlier(tally, side),
        narrow,
    )
    return next(filter(None, causes), None) or Cause(
        "rounding",
        f"Ordinary rounding of its {side}, which keeps {tally.rounding.sqnr:.1f} dB.",
        'Try effort "high", or keep this tensor in float.',
    )


def _coarse(tally: RangeTally, side: str, origin: str) -> Cause | None:
    if tally.grid.bits >= 8:
        return None
    return Cause(
        "coarse activations",
        f"Its {side} is too coarse: it has only {tally.grid.bits} bits, and keeps "
        f"{tally.rounding.sqnr:.1f} dB.{origin}",
        "Give the activations 8 bits.",
        AUTO,
        is_abnormal=True,
    )


def _narrow(tally: RangeTally, side: str, origin: str) -> Cause | None:
    if tally.clipping_part <= 0.5:
        return None
    grid = tally.grid
    overshoot = (tally.high - tally.low) / (grid.high - grid.low)
    return Cause(
        "narrow range",
        f"The range of its {side} is too narrow: {100 * tally.clipped_share:.2g}% of the data lies "
        f"outside the calibrated range, {_span(grid.low, grid.high)}, and is clipped. The data "
        f"spans {_span(tally.low, tally.high)}.{origin}",
        "Calibrate on data like this, with a range that covers all of it.",
        MinMax(),
        is_abnormal=tally.clipped_share > _MOST_CLIPPED or overshoot > _MOST_OVERSHOOT,
    )


def _wide(tally: RangeTally, side: str, origin: str) -> Cause | None:
    if tally.filled >= _LEAST_FILLED:
        return None
    return Cause(
        "wide range",
        f"The range of its {side} is far too wide: it covers "
        f"{_span(tally.grid.low, tally.grid.high)}, but the data spans "
        f"{_span(tally.low, tally.high)} and uses {tally.codes_used:.1%} of the codes.{origin}",
        "Calibrate it again, on real data without stray samples.",
        AUTO if origin else MSE(),
        is_abnormal=True,
    )


def _outlier(tally: RangeTally, side: str) -> Cause | None:
    channel, peak, median = tally.outlier_channel() or (0, 0, 0)
    if peak <= _OUTLIER * median:
        return None
    steps = median / tally.grid.scale
    return Cause(
        "outlier channel",
        f"Its {side} has an outlier channel: channel {channel} reaches {peak:.3g}, which is "
        f"{peak / median:.0f} times as far as the median channel. That stretches the range, and "
        f"leaves the median channel {steps:.2g} of its {tally.grid.levels} steps.",
        'Try effort "high", which evens out the channels, or keep this tensor in float.',
        is_abnormal=steps < _FEWEST_STEPS,
    )


def _unlike_ranges(survey: Survey, rounding: Range) -> Cause | None:
    anatomy = survey.anatomy
    for join in (rounding.source.producer(), *rounding.readers):
        if join is None or join.op_type != "Concat":
            continue
        members = [anatomy.range_of.get(value) for value in join.inputs if value]
        tallies = sorted((survey.ranges[x] for x in members if x and x.grid), key=_peak)
        is_shared = any(x.grid == rounding.grid for x in anatomy.ranges_after(join.outputs[0]))
        if tallies and is_shared and _peak(tallies[-1]) > _UNLIKE * _peak(tallies[0]) > 0:
            small, large = (_span(t.low, t.high) for t in (tallies[0], tallies[-1]))
            return Cause(
                "unlike ranges",
                f"The Concat {name_of(join)!r} joins unlike ranges, {small} and {large}, under one "
                "scale, which leaves the smaller few codes or none.",
                "Keep the Concat, and the layers that read it, in float.",
                is_abnormal=_peak(tallies[0]) < _FEWEST_STEPS * tallies[0].grid.scale,
            )
    return None


def _peak(tally: RangeTally) -> float:
    return max(-tally.low, tally.high)


def _span(low: float, high: float) -> str:
    return f"{low + 0.0:.3g} to {high:.3g}"
