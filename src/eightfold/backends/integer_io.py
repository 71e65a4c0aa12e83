"""Converts between floats and the codes of a model whose inputs or outputs are integers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.data import InputSpec
from eightfold.graph.editing import input_of, name_of, operand, operator_of
from eightfold.graph.qdq.reader import stored_array

Grid = tuple[Array, Array]


class IntegerIO:
    """Finds the scales at a model's ends. Where the ends are floats, it changes nothing."""

    def __init__(self, model: ir.Model) -> None:
        self.inputs = {name_of(v): grid for v in model.graph.inputs if (grid := _input_grid(v))}
        self.outputs = [_output_grid(value) for value in model.graph.outputs]

    def as_floats(self, inputs: Sequence[InputSpec]) -> list[InputSpec]:
        return [replace(s, dtype=np.dtype("f")) if s.name in self.inputs else s for s in inputs]

    def encode(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Quantize the float feeds of integer inputs, clipping what is out of range."""
        encoded = dict(feeds)
        for name, (scale, zero_point) in self.inputs.items():
            if feeds[name].dtype.kind == "f":
                format = arithmetic.Format(8 * zero_point.itemsize, zero_point.dtype.kind == "i")
                codes = arithmetic.quantize(feeds[name], scale, zero_point, format)
                encoded[name] = codes.astype(zero_point.dtype)
        return encoded

    def decode(self, outputs: Sequence[Array]) -> list[Array]:
        return [
            (output.astype(np.float32) - grid[1]) * grid[0] if grid else output
            for output, grid in zip(outputs, self.outputs, strict=True)
        ]


def _input_grid(value: ir.Value) -> Grid | None:
    for reader in value.consumers():
        if operator_of(reader) == "Clip":
            return _input_grid(reader.outputs[0])
        if operator_of(reader) == "DequantizeLinear":
            return _grid(reader)
    return None


def _output_grid(value: ir.Value) -> Grid | None:
    node = value.producer()
    if node and operator_of(node) == "Clip":
        return _output_grid(operand(node))
    return _grid(node) if node and operator_of(node) == "QuantizeLinear" else None


def _grid(node: ir.Node) -> Grid | None:
    scale, zero_point = stored_array(node.inputs[1]), stored_array(input_of(node, 2))
    if scale is None:
        return None
    return scale.astype(np.float32), np.zeros((), np.uint8) if zero_point is None else zero_point
