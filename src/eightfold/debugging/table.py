"""The layers' statistics as CSV, with TFLite's columns first."""

from __future__ import annotations

import csv
from collections.abc import Mapping
from typing import IO, Any

from eightfold.analysis.layer_map import LayerMap
from eightfold.analysis.layer_statistics import int8_shift
from eightfold.debugging.options import QuantizationDebugOptions
from eightfold.errors import printable

TFLITE_METRICS = ("num_elements", "stddev", "mean_error", "max_abs_error", "mean_squared_error")
OUR_METRICS = (
    *("sqnr", "accumulated_sqnr", "weight_sqnr", "activation_sqnr", "rmse_over_scale"),
    *("clipped_share", "codes_used", "worst_channel", "worst_channel_sqnr"),
)


def write_csv(
    file: IO[str],
    layer_map: LayerMap,
    options: QuantizationDebugOptions,
    statistics: Mapping[str, Mapping[str, float]] | None,
) -> None:
    custom = [*(options.layer_debug_metrics or ()), *(options.layer_direct_compare_metrics or ())]
    theirs = ["op_name", "tensor_idx", *TFLITE_METRICS, *custom, "scale", "zero_point"]
    columns = list(dict.fromkeys([*theirs, "tensor_name", "layer", *OUR_METRICS]))
    writer = csv.writer(file)
    writer.writerow(map(_inert, columns))
    for index, layer in enumerate(layer_map.layers if statistics else ()):
        row: dict[str, Any] = dict((statistics or {})[layer.name])
        row |= {"op_name": layer.op_type, "tensor_idx": index}
        row |= {"tensor_name": layer_map.tensor_name(layer), "layer": layer.name}
        if qparams := layer.output and layer.output.qparams:
            row |= {"scale": qparams.scale, "zero_point": qparams.zero_point - int8_shift(qparams)}
        writer.writerow(_inert(row.get(column, "")) for column in columns)


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
