"""Where integers meet floats: before the layers that stay float, and at the model's two ends."""

from __future__ import annotations

import onnx_ir as ir

from eightfold.graph.editing import input_of, operand, operator_of, sole_consumer
from eightfold.graph.qdq.writer import Writer

_FUSED_AT_LOAD = ("AveragePool", "Conv", "ConvTranspose", "Gemm", "MatMul")
# ONNX Runtime looks through these when it searches a float layer's input for a DQ.
_SEEN_THROUGH = {
    *("Clip", "Flatten", "Identity", "MaxPool", "Mul", "Pad", "Relu", "Reshape", "Slice"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}


def guard_float_layers(writer: Writer) -> None:
    """Hide each DQ from the float layer after it, which the runtime would otherwise quantize."""
    for name, node in writer.nodes.items():
        if writer.status(node) not in ("float", "partial"):
            continue
        is_at_risk = writer.layers[name].pinned or node.op_type in _FUSED_AT_LOAD
        if is_at_risk and _reads_codes(input_of(node, 0)):
            node.replace_input_with(0, writer.add("Sum", node.inputs[:1], f"{name}/float"))


def expose_codes(writer: Writer) -> None:
    """Drop the Q after each input and the DQ before each output."""
    for value in writer.graph.inputs:
        if (node := sole_consumer(value)) and node.op_type == "Clip":
            node = sole_consumer(node.outputs[0])
        if node and node.op_type == "QuantizeLinear":
            node.outputs[0].replace_all_uses_with(value)
            value.type = operand(node, 2).type
    for value in list(writer.graph.outputs):
        if (node := value.producer()) and node.op_type == "DequantizeLinear":
            codes = operand(node)
            codes.type = operand(node, 2).type
            writer.reroute(value, codes, ())


def _reads_codes(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    while node and operator_of(node) in _SEEN_THROUGH:
        node = operand(node).producer()
    return operator_of(node) == "DequantizeLinear"
