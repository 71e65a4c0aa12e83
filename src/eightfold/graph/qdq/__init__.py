"""The one emitter: writes a calibrated plan into a copy of the float graph, as Q/DQ."""

from __future__ import annotations

import onnx_ir as ir

from eightfold import __version__
from eightfold.graph.editing import input_of, name_of, operand, rank_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.precision import retype
from eightfold.graph.qdq.activations import quantize_activations
from eightfold.graph.qdq.boundaries import expose_codes, guard_float_layers
from eightfold.graph.qdq.layers import normalize_by_conv, store_weights
from eightfold.graph.qdq.writer import Encoding, Writer
from eightfold.graph.simplify import require_opset
from eightfold.plan import METADATA_KEY, Plan

__all__ = ["Encoding", "emit"]

_INT4_OPSET = 21
_FLOAT16_SCALE_OPSET = 19


def emit(
    graph: FloatGraph, plan: Plan, encoding: Encoding, integer_io: bool = False, half: bool = False
) -> ir.Model:
    model = graph.model.clone()
    if any(encoding.packs(site) or site.format.bits > 8 for site in plan.sites):
        require_opset(model, _INT4_OPSET)
    if half:
        require_opset(model, _FLOAT16_SCALE_OPSET)
    writer = Writer(model.graph, plan, encoding)
    # Looked up first, since rounding changes what the layers read.
    sources = {
        name_of(node): plan.site_for((name_of(node), 0), operand(node).name)
        for node in model.graph
        if node.inputs and node.inputs[0] is not None
    }
    ranks = {name: rank_of(input_of(node, 0)) or 0 for name, node in writer.nodes.items()}
    quantize_activations(writer, sources)
    store_weights(writer, sources)
    if encoding.normalize_by_conv:
        normalize_by_conv(writer, sources, ranks)
    if encoding.guard_float:
        guard_float_layers(writer)
    if integer_io:
        expose_codes(writer)
    writer.finish()
    if half:
        retype(model, ir.DataType.FLOAT, ir.DataType.FLOAT16)
    _drop_annotations(model.graph)
    model.producer_name, model.producer_version = "eightfold", __version__
    model.metadata_props[METADATA_KEY] = plan.to_json(writer.stored_as)
    return model


def _drop_annotations(graph: ir.Graph) -> None:
    """Inferred shapes and exporters' stack traces only cost bytes."""
    for node in graph:
        node.metadata_props.clear()
        node.doc_string = None
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
