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
_UNLIKE = 8.0


@dataclass(frozen=True)
class Cause:
    """Attributes:
    kind: A short, stable label.
    quanter: What mends it, for the layer's weights or for the range. `None` means float.
    is_mistake: Whether a setting or the calibration is wrong, rather than the model hard.
    """

    kind: str
    diagnosis: str
    remedy: str
    quanter: QuanterFactory | None = None
    is_mistake: bool = False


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
            is_mistake=True,
        )
    if not tally.per_channel and tally.spread > _UNLIKE / 2:
        return Cause(
            "per-tensor weights",
            f"Its weights share one scale, though an outlier channel is {tally.spread:.0f} times "
            f"the median one. They keep {figure}.",
            "Give each channel its own scale.",
            Auto(per_channel=True),
            is_mistake=True,
        )
    if tally.bits < _FEWEST_WEIGHT_BITS:
        return Cause(
            "coarse weights",
            f"Its weights are too coarse: they use only {tally.bits} bits, and keep {figure}.",
            "Give the weights 8 bits.",
            AUTO,
            is_mistake=True,
        )
    return Cause(
        "rounding",
        f"Ordinary rounding of its weights, which keep {figure}.",
        'Try effort "high", or keep the layer in float.',
    )


def cause_in_range(survey: Survey, layer: Layer, rounding: Range) -> Cause:
    side = "output" if survey.anatomy.layer_of.get(rounding.source.producer()) is layer else "input"
    if rounding.grid is None:
        return Cause("rounding", f"Ordinary rounding of its {side}.", "Keep the layer in float.")
    grid, tally, site = rounding.grid, survey.ranges[rounding], survey.anatomy.sites.get(rounding)
    covers, spans = _span(grid.low, grid.high), _span(tally.low, tally.high)
    is_ruled = site is not None and site.rule not in ("global", "trained")
    origin = f" The rule for {site.rule} chose it." if site and is_ruled else ""
    if tally.clipping_part > 0.5 and grid.bits >= 8:
        return Cause(
            "narrow range",
            f"The range of its {side} is too narrow: {100 * tally.clipped_share:.2g}% of the data "
            f"lies outside the calibrated range, {covers}, and is clipped. It spans {spans}.{origin}",
            "Calibrate on data like this, with a range that covers all of it.",
            MinMax(),
            is_mistake=tally.clipped_share > _MOST_CLIPPED or _overshoot(tally) > 2,
        )
    if grid.bits < 8:
        return Cause(
            "coarse activations",
            f"Its {side} is too coarse: it has only {grid.bits} bits, and keeps "
            f"{tally.rounding.sqnr:.1f} dB.{origin}",
            "Give the activations 8 bits.",
            AUTO,
            is_mistake=True,
        )
    if joined := _unlike_ranges(survey, rounding):
        return joined
    if tally.filled < _LEAST_FILLED:
        return Cause(
            "wide range",
            f"The range of its {side} is far too wide: it covers {covers}, but the data spans "
            f"{spans} and uses {100 * tally.codes_used:.2g}% of the codes.{origin}",
            "Calibrate it again, on real data without stray samples.",
            AUTO if is_ruled else MSE(),
            is_mistake=True,
        )
    if (outlier := tally.outlier_channel()) and outlier[1] > _UNLIKE:
        return Cause(
            "outlier channel",
            f"Its {side} has an outlier channel: channel {outlier[0]} is {outlier[1]:.0f} times the "
            f"median one and stretches the range to {covers}, which leaves the others few codes.",
            'Try effort "high", which evens out channels, or keep this tensor in float.',
        )
    return Cause(
        "rounding",
        f"Ordinary rounding of its {side}, which keeps {tally.rounding.sqnr:.1f} dB.",
        'Try effort "high", or keep this tensor in float.',
    )


def _unlike_ranges(survey: Survey, rounding: Range) -> Cause | None:
    anatomy = survey.anatomy
    for join in (rounding.source.producer(), *rounding.readers):
        if join is None or join.op_type != "Concat":
            continue
        members = [anatomy.range_of.get(value) for value in join.inputs if value]
        tallies = [survey.ranges[member] for member in members if member and member.grid]
        tallies.sort(key=_peak)
        is_shared = rounding not in members or any(
            r.grid == rounding.grid for r in anatomy.ranges_after(join.outputs[0])
        )
        if tallies and is_shared and _peak(tallies[-1]) > _UNLIKE * _peak(tallies[0]) > 0:
            small, large = (_span(t.low, t.high) for t in (tallies[0], tallies[-1]))
            return Cause(
                "unlike ranges",
                f"The Concat {name_of(join)!r} joins unlike ranges, {small} and {large}, under one "
                "scale, which leaves the smaller few codes or none.",
                "Keep the Concat, and the layers that read it, in float.",
            )
    return None


def _peak(tally: RangeTally) -> float:
    return max(-tally.low, tally.high)


def _overshoot(tally: RangeTally) -> float:
    return (tally.high - tally.low) / (tally.grid.high - tally.grid.low)


def _span(low: float, high: float) -> str:
    return f"{low + 0.0:.3g} to {high:.3g}"
