"""Writes a calibrated plan into a copy of the float graph, as Q/DQ."""

from collections.abc import Iterator

import onnx_ir as ir

from eightfold import __version__
from eightfold.graph.editing import input_of, name_of, operand, operator_of, rank_of, sole_consumer
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.precision import retype
from eightfold.graph.qdq.writer import (
    Encoding,
    Writer,
    normalize_by_conv,
    quantize_activations,
    store_weights,
)
from eightfold.graph.simplify import require_opset
from eightfold.plan import METADATA_KEY, Plan

_INT4_OPSET = 21
_FLOAT16_SCALE_OPSET = 19
_FUSED_AT_LOAD = ("AveragePool", "Conv", "ConvTranspose", "Gemm", "MatMul")
# ONNX Runtime looks through these when it searches a float layer's input for a DQ.
_SEEN_THROUGH = {
    *("Clip", "Flatten", "Identity", "MaxPool", "Mul", "Pad", "Relu", "Reshape", "Slice"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}


def emit(
    graph: FloatGraph, plan: Plan, encoding: Encoding, integer_io: bool = False, half: bool = False
) -> ir.Model:
    model = graph.model.clone()
    if any(site.format.is_packed or site.format.bits > 8 for site in plan.sites):
        require_opset(model, _INT4_OPSET)
    if half:
        require_opset(model, _FLOAT16_SCALE_OPSET)
    writer = Writer(model.graph, plan, encoding)
    # Looked up first, since Q/DQ changes what the layers read.
    sources = {
        name_of(node): plan.site_for((name_of(node), 0), operand(node).name)
        for node in model.graph
        if node.inputs and node.inputs[0] is not None
    }
    ranks = {name: rank_of(input_of(node, 0)) or 0 for name, node in writer.nodes.items()}
    at_risk = list(_at_risk_from_layouts(writer)) if encoding.guard_layout else []
    quantize_activations(writer, sources)
    store_weights(writer, sources)
    if encoding.normalize_by_conv:
        normalize_by_conv(writer, sources, ranks)
    if encoding.guard_float:
        guard_float_layers(writer)
    for node in at_risk:
        _guard_layout(writer, node)
    if integer_io:
        expose_codes(writer)
    writer.finish()
    if half:
        retype(model, ir.DataType.FLOAT, ir.DataType.FLOAT16)
    for node in model.graph:  # Inferred shapes and exporters' stack traces only cost bytes.
        node.metadata_props.clear()
        node.doc_string = None
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
    model.producer_name, model.producer_version = "eightfold", __version__
    model.metadata_props[METADATA_KEY] = plan.to_json(writer.stored_as)
    return model


def guard_float_layers(writer: Writer) -> None:
    """Hide each DQ from the float layer after it, which the runtime would otherwise quantize."""
    for name, node in writer.nodes.items():
        if writer.status(node) not in ("float", "partial"):
            continue
        is_at_risk = writer.layers[name].pinned or node.op_type in _FUSED_AT_LOAD
        if is_at_risk and _reads_codes(input_of(node, 0)):
            node.replace_input_with(0, writer.add("Sum", node.inputs[:1], f"{name}/float"))


def _at_risk_from_layouts(writer: Writer) -> Iterator[ir.Node]:
    """The nodes that ONNX Runtime would break, as it pushes Transposes down from integer kernels.

    Its optimizer ignores `axes`, and it has no channels-last kernel for a bicubic downscale.
    """
    downstream: set[ir.Node] = set()
    for node in writer.graph:
        if writer.status(node) == "integer" or not downstream.isdisjoint(node.predecessors()):
            downstream.add(node)
            operator, attributes = operator_of(node), node.attributes
            is_cubic = operator == "Resize" and attributes.get_string("mode") == "cubic"
            has_axes = "axes" in attributes if operator == "Resize" else input_of(node, 3)
            if is_cubic or (operator in ("Pad", "Resize") and has_axes):
                yield node


def _guard_layout(writer: Writer, node: ir.Node) -> None:
    """No Transpose is pushed through a Flatten, and a Reshape undoes that without a copy."""
    shape = writer.add("Shape", node.inputs[:1], f"{node.name}/shape")
    flat = writer.add("Flatten", node.inputs[:1], f"{node.name}/flat")
    node.replace_input_with(0, writer.add("Reshape", [flat, shape], f"{node.name}/whole"))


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
