"""Diagnoses why a range or a layer's weights lose precision, and which change would fix that."""

from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import Format
from eightfold.evaluate.accumulators import ActivationStatistics, WeightStatistics
from eightfold.evaluate.layer_map import QuantizedLayer
from eightfold.evaluate.layer_statistics import LayerStatistics
from eightfold.evaluate.remedies import (
    AUTO_RANGE,
    AUTO_WEIGHTS,
    CHANNEL_SCALES,
    FLOAT,
    FULL_RANGE,
    MSE_RANGE,
    Remedy,
)
from eightfold.graph.editing import name_of
from eightfold.graph.qdq.pairs import QdqPair
from eightfold.quanters import MSE
from eightfold.statistics import Extremes, Observation

_FEWEST_WEIGHT_BITS = 7
_WORST_PLAIN_ROUNDING = 1.5  # As rmse/scale: above plain rounding's 0.29, for GPTQ and MSE.
_MOST_CLIPPED = 0.005
_LEAST_FILLED = 0.2
_MOST_OVERSHOOT = 2.0
_FEWEST_STEPS = 5
_FEWEST_SAMPLES = 4
# An outlier channel is 12 times the median; an unlike Concat input is 8 times the smallest.
_OUTLIER, _UNLIKE = 12.0, 8.0


@dataclass(frozen=True)
class Cause:
    """Why a layer loses precision.

    Attributes:
        kind: A short, stable label.
        remedy: What to do, in words. `fix` is the same as an entry of the table of remedies.
        is_abnormal: Whether it is something that no layer of a healthy model shows.
    """

    kind: str
    diagnosis: str
    remedy: str
    fix: Remedy = FLOAT
    is_abnormal: bool = False


def cause_in_weights(seen: WeightStatistics | None) -> Cause:
    if seen is None or seen.sqnr is None:
        return Cause("rounding", "Its constants are rounded.", "Keep it in float.")
    figure = f"{seen.sqnr:.1f} dB"
    if seen.rmse_over_scale > _WORST_PLAIN_ROUNDING and seen.sqnr < 25:
        return Cause(
            "clipped weights",
            f"Its weights are clipped or altered: they are {seen.rmse_over_scale:.1f} steps from "
            f"the float model's, where rounding leaves 0.3, and keep {figure}.",
            "Take the weights' range from the weights themselves.",
            AUTO_WEIGHTS,
            is_abnormal=True,
        )
    if not seen.per_channel and seen.spread > _UNLIKE / 2:
        return Cause(
            "per-tensor weights",
            f"Its weights share one scale, though an outlier channel is {seen.spread:.0f} times "
            f"the median one. They keep {figure}.",
            "Give each channel its own scale.",
            CHANNEL_SCALES,
            is_abnormal=True,
        )
    if seen.bits < _FEWEST_WEIGHT_BITS:
        return Cause(
            "coarse weights",
            f"Its weights are too coarse: they use only {seen.bits} bits, and keep {figure}.",
            "Give the weights 8 bits.",
            AUTO_WEIGHTS,
            is_abnormal=True,
        )
    return Cause(
        "rounding",
        f"Ordinary rounding of its weights, which keep {figure}.",
        'Try effort "high", or keep the layer in float.',
    )


def cause_in_range(statistics: LayerStatistics, layer: QuantizedLayer, pair: QdqPair) -> Cause:
    is_output = statistics.layer_map.layer_of.get(pair.source.producer()) is layer
    side, rule = "output" if is_output else "input", statistics.layer_map.rule_of(pair)
    if pair.qparams is None:
        return Cause("rounding", f"Ordinary rounding of its {side}.", "Keep the layer in float.")
    seen, origin = statistics.pairs[pair], f" The rule for {rule} chose it." if rule else ""
    narrow = _diagnose_narrow_range(seen, side, origin)
    causes = (
        _diagnose_low_bit_width(seen, side, origin),
        narrow if narrow and narrow.is_abnormal else None,
        _diagnose_concat_ranges(statistics, pair),
        # A few samples need not fill a range that was calibrated on many.
        _wide(seen, side, origin) if origin or statistics.samples >= _FEWEST_SAMPLES else None,
        _diagnose_outlier_channel(seen, side),
        narrow,
    )
    return next(filter(None, causes), None) or Cause(
        "rounding",
        f"Ordinary rounding of its {side}, which keeps {seen.error.sqnr:.1f} dB.",
        'Try effort "high", or keep this tensor in float.',
    )


def _diagnose_low_bit_width(seen: ActivationStatistics, side: str, origin: str) -> Cause | None:
    if seen.qparams.bits >= 8:
        return None
    return Cause(
        "coarse activations",
        f"Its {side} is too coarse: it has only {seen.qparams.bits} bits, and keeps "
        f"{seen.error.sqnr:.1f} dB.{origin}",
        "Give the activations 8 bits.",
        AUTO_RANGE,
        is_abnormal=True,
    )


def _diagnose_narrow_range(seen: ActivationStatistics, side: str, origin: str) -> Cause | None:
    if seen.clipping_part <= 0.5:
        return None
    qparams = seen.qparams
    overshoot = (seen.high - seen.low) / (qparams.high - qparams.low)
    return Cause(
        "narrow range",
        f"The range of its {side} is too narrow: {100 * seen.clipped_share:.2g}% of the data lies "
        f"outside the calibrated range, {_span(qparams.low, qparams.high)}, and is clipped. The "
        f"data spans {_span(seen.low, seen.high)}.{origin}",
        "Calibrate on data like this, with a range that covers all of it.",
        FULL_RANGE,
        is_abnormal=seen.clipped_share > _MOST_CLIPPED or overshoot > _MOST_OVERSHOOT,
    )


def _wide(seen: ActivationStatistics, side: str, origin: str) -> Cause | None:
    if seen.filled >= _LEAST_FILLED:
        return None
    return Cause(
        "wide range",
        f"The range of its {side} is far too wide: it covers "
        f"{_span(seen.qparams.low, seen.qparams.high)}, but the data spans "
        f"{_span(seen.low, seen.high)} and uses {seen.codes_used:.1%} of the codes.{origin}",
        "Calibrate it again, on real data without stray samples.",
        AUTO_RANGE if origin else MSE_RANGE,
        is_abnormal=True,
    )


def _diagnose_outlier_channel(seen: ActivationStatistics, side: str) -> Cause | None:
    channel, peak, median = seen.outlier_channel() or (0, 0, 0)
    if peak <= _OUTLIER * median:
        return None
    steps = median / seen.qparams.scale
    return Cause(
        "outlier channel",
        f"Its {side} has an outlier channel: channel {channel} reaches {peak:.3g}, which is "
        f"{peak / median:.0f} times as far as the median channel. That stretches the range, and "
        f"leaves the median channel {steps:.2g} of its {seen.qparams.levels} steps.",
        "Give the layers that read it the quanter Equalized(), or keep this tensor in float.",
        is_abnormal=steps < _FEWEST_STEPS,
    )


def _diagnose_concat_ranges(statistics: LayerStatistics, pair: QdqPair) -> Cause | None:
    layer_map = statistics.layer_map
    for join in (pair.source.producer(), *pair.readers):
        if join is None or join.op_type != "Concat":
            continue
        members = [layer_map.pair_of.get(value) for value in join.inputs if value]
        accumulated = sorted((statistics.pairs[x] for x in members if x and x.qparams), key=_absmax)
        is_shared = any(x.qparams == pair.qparams for x in layer_map.pairs_after(join.outputs[0]))
        if (
            accumulated
            and is_shared
            and _absmax(accumulated[-1]) > _UNLIKE * _absmax(accumulated[0]) > 0
        ):
            small, large = (_span(t.low, t.high) for t in (accumulated[0], accumulated[-1]))
            return Cause(
                "unlike ranges",
                f"The Concat {name_of(join)!r} joins unlike ranges, {small} and {large}, under one "
                "scale, which leaves the smaller few codes or none.",
                "Keep the Concat, and the layers that read it, in float.",
                is_abnormal=_absmax(accumulated[0]) < _FEWEST_STEPS * accumulated[0].qparams.scale,
            )
    return None


def _absmax(seen: ActivationStatistics) -> float:
    return max(-seen.low, seen.high)


def _span(low: float, high: float) -> str:
    return f"{low + 0.0:.3g} to {high:.3g}"


def narrowing_by_mse(seen: ActivationStatistics) -> float:
    """How many times finer an MSE range would make the scale."""
    if (histogram := seen.histogram()) is None:
        return 1
    observed = Observation(Extremes.of(np.array([seen.low, seen.high])), histogram)
    low, high = MSE().choose_range(observed, Format(seen.qparams.bits))
    return (seen.qparams.high - seen.qparams.low) / (max(high, 0) - min(low, 0) or np.inf)


def narrowing_by_smoothing(seen: ActivationStatistics) -> float:
    """How many times finer per-channel smoothing would make the median channel's scale."""
    _, peak, median = seen.outlier_channel() or (0, 1, 1)
    return peak / median
