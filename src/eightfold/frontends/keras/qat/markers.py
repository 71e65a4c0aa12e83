"""Takes the quantizers that a trace has met out of the graph, as sites."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.export import trace
from eightfold.frontends.keras.qat.model import quantizers_in
from eightfold.frontends.keras.qat.quantizers import (
    MARKER,
    ActivationQuantizer,
    TracedWeights,
    WeightQuantizer,
)
from eightfold.frontends.keras.qat.reach import origin_of
from eightfold.frontends.keras.qat.wiring import Wiring
from eightfold.frontends.keras.signature import Signature
from eightfold.graph.editing import Editor, clamp_bounds, name_of, operand, sole_consumer
from eightfold.plan import Edge

_IS_READ = "read by a site"


@dataclass(frozen=True)
class Marker:
    """An activation quantizer on `edges`; or, if there are none, on all the readers of `tensor`."""

    quantizer: ActivationQuantizer
    layer: str
    tensor: str
    edges: tuple[Edge, ...] = ()


@dataclass(frozen=True)
class Found:
    """A trace with no quantizer nodes left, and where they were. `weights` is by node name."""

    lowered: Lowered
    activations: list[Marker]
    weights: dict[str, tuple[WeightQuantizer, Array]]


def trace_quantized(model: Any, signature: Signature) -> Found:
    """Trace a QAT model. Afterwards the traced clone runs as the float model."""
    lowered = trace(model, signature, _prepared_for_tracing)
    for quantizer in _quantizers_of(lowered.tracer.model):
        vars(quantizer).update(tracing=False, enabled=False)
    graph = lowered.graph.graph
    markers = [_take_out(node, lowered) for node in list(graph) if node.op_type == MARKER]
    Editor(graph).finish()
    weights = {
        name_of(node): (kernel.quantizer, np.asarray(kernel))
        for node, (kernel, _) in lowered.tracer.builder.kernels.items()
        if isinstance(kernel, TracedWeights) and node.graph is not None
    }
    named = [
        Marker(quantizer, layer, name_of(value), tuple((name_of(n), i) for n, i in edges))
        for quantizer, layer, value, edges in markers
    ]
    return Found(lowered, named, weights)


def _prepared_for_tracing(clone: Any) -> Wiring:
    for quantizer in _quantizers_of(clone):
        vars(quantizer)["tracing"] = True
    wiring: Wiring = clone._preparation.wiring
    return wiring


def _quantizers_of(clone: Any) -> list[Any]:
    replacements = clone._preparation.wiring.replacements.values()
    return [q for root in (clone, *(r.layer for r in replacements)) for q in quantizers_in(root)]


def _take_out(node: ir.Node, lowered: Lowered) -> tuple[Any, ...]:
    """Remove a quantizer's node. Return the quantizer, its layer, its tensor and its edges."""
    quantizer, before, after = node.meta[MARKER], operand(node), node.outputs[0]
    layer = lowered.owners[node].path
    readers = [use for use in before.uses() if use.node.op_type != "Shape"]
    serves_all = len(readers) == 1 and not before.is_graph_output()
    is_output = after.is_graph_output() or (serves_all and quantizer.serves_output)
    edges = [] if is_output else list(lowered.edges_from(after))
    for reader, _ in edges:
        reader.meta[_IS_READ] = True
    clamp = sole_consumer(after) if quantizer.clamp else None
    if node.meta.get(_IS_READ) or (
        after.is_graph_output() and not (serves_all and before.producer())
    ):
        node.op_type = "Identity"  # Two roundings in a row need a tensor between them.
        return quantizer, layer, after, edges
    after.replace_all_uses_with(before, replace_graph_outputs=True)
    lowered.graph.graph.remove(node, safe=True)
    if before.is_graph_output() and serves_all:
        before.name, before.shape = after.name, after.shape
    if clamp and clamp_bounds(clamp):
        return quantizer, layer, clamp.outputs[0], []
    return quantizer, layer, origin_of(before, lowered) if is_output else before, edges
