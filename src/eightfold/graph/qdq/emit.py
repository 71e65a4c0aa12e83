"""Writes a calibrated plan into a copy of the float graph, as Q/DQ."""

from collections.abc import Collection

import onnx_ir as ir

from eightfold import __version__
from eightfold.config.settings import Settings
from eightfold.graph.control_flow import nested
from eightfold.graph.editing import operand, sole_consumer
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.half_precision import halve
from eightfold.graph.qdq.writer import Encoding, Writer
from eightfold.graph.simplify import require_opset
from eightfold.graph.storage import ORIGIN
from eightfold.plan import METADATA_KEY, Plan

_INT4_OPSET = 21
_FLOAT16_SCALE_OPSET = 19


def emit(
    graph: FloatGraph,
    plan: Plan,
    encoding: Encoding,
    config: Settings,
    too_large: Collection[str] = (),
) -> ir.Model:
    """Write the plan as Q/DQ. `too_large` names tensors that stay float32 in a float16 file."""
    model, half = graph.model.clone(), config.float16
    if any(site.format.is_packed or site.format.bits > 8 for site in plan.sites):
        require_opset(model, _INT4_OPSET)
    if half:
        require_opset(model, _FLOAT16_SCALE_OPSET)
    writer = Writer(model.graph, plan, encoding, config)
    for step in encoding.steps:
        step(writer)
    if config.integer_io:
        expose_codes(writer)
    writer.finish()
    model = nested(model)
    if half:
        halve(model, too_large)
    for node in model.graph.all_nodes():  # Inferred shapes and stack traces only cost bytes.
        node.metadata_props.clear()
        node.doc_string = None
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
    model.graph.meta.pop(ORIGIN, None)  # Errors in this model must not name the source file.
    model.producer_name, model.producer_version = "eightfold", __version__
    model.metadata_props[METADATA_KEY] = plan.to_json(writer.stored_as)
    return model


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
