"""Takes the quantizers that a trace meets out of the graph, and makes a plan of them."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.errors import EightfoldWarning, ModelError, listing
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.checking import check_against_keras
from eightfold.frontends.keras.export import refuse_opaque, trace
from eightfold.frontends.keras.guards import guard_sizes
from eightfold.frontends.keras.qat.kernels import origin_of_kernel
from eightfold.frontends.keras.qat.model import preparation_of, quantizers_in, refresh
from eightfold.frontends.keras.qat.quantizers.activations import MARKER, ActivationQuantizer
from eightfold.frontends.keras.qat.quantizers.base import QuantizerLayer
from eightfold.frontends.keras.qat.quantizers.weights import TracedWeights, WeightQuantizer
from eightfold.frontends.keras.qat.taps import origin_of
from eightfold.frontends.keras.qat.wiring import Wiring
from eightfold.frontends.keras.reference import Reference
from eightfold.frontends.keras.signature import Signature
from eightfold.frontends.keras.tensor import as_array
from eightfold.graph.editing import Editor, clamp_bounds, name_of, operand, sole_consumer
from eightfold.passes import Draft
from eightfold.plan import Edge, Site
from eightfold.training.readback import read_back
from eightfold.training.trained import TrainedActivation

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
    """A traced QAT model with its quantizer nodes removed, and the quantizers' positions."""

    lowered: Lowered
    activations: list[Marker]
    weights: dict[str, tuple[WeightQuantizer, Array]]
    reference: Reference


def in_float(model: Any, signature: Signature) -> Reference:
    """The model itself, run in float32 and with its quantizers off."""

    def setup(layer: Any) -> None:
        internals.compute_in_float32(layer)
        if isinstance(layer, QuantizerLayer):
            layer.enabled = False

    return Reference(model, signature, setup)


def trace_quantized(model: Any, signature: Signature, reference: Reference | None = None) -> Found:
    """Trace a QAT model. Without a `reference`, that is the traced clone, which runs in float."""
    lowered = trace(model, signature, _enable_quantizer_tracing)
    for quantizer in _all_quantizers(lowered.tracer.model):
        vars(quantizer).update(tracing=False, enabled=False)
    graph = lowered.graph.graph
    markers = [_take_out(node, lowered) for node in list(graph) if node.op_type == MARKER]
    Editor(graph).finish()
    reference = reference or Reference(lowered.tracer.model, signature)
    guard_sizes(lowered, reference)
    weights = {
        name_of(node): found
        for node, (kernel, axes) in lowered.tracer.builder.kernels.items()
        if node.graph is not None and (found := _kernel_with_quantizer(lowered, node, kernel, axes))
    }
    named = [
        Marker(quantizer, layer, name_of(value), tuple((name_of(n), i) for n, i in edges))
        for quantizer, layer, value, edges in markers
    ]
    return Found(lowered, named, weights, reference)


def _kernel_with_quantizer(
    lowered: Lowered, node: ir.Node, kernel: Any, axes: tuple[int, ...]
) -> tuple[WeightQuantizer, Array] | None:
    if isinstance(kernel, TracedWeights):
        return kernel.quantizer, np.asarray(kernel)
    # A kernel that the layer has transposed or cast no longer carries its quantizer.
    call, wiring = lowered.owners.get(node), lowered.tracer.model._preparation.wiring
    points = wiring.points(call.operation, call.number) if call else {}
    origin = origin_of_kernel(call.operation, kernel, axes) if call and points else None
    if call and origin and (quantizer := points.get(f"weight:{origin.path}")):
        return quantizer, as_array(internals.weight_at(call.operation, origin.path))
    return None


def _enable_quantizer_tracing(clone: Any) -> Wiring:
    for quantizer in _all_quantizers(clone):
        vars(quantizer)["tracing"] = True
    wiring: Wiring = clone._preparation.wiring
    return wiring


def _all_quantizers(clone: Any) -> list[Any]:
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
        node.op_type = "Identity"  # Two quantizers in a row need a tensor between them.
        return quantizer, layer, after, edges
    after.replace_all_uses_with(before, replace_graph_outputs=True)
    lowered.graph.graph.remove(node, safe=True)
    if before.is_graph_output() and serves_all:
        before.name, before.shape = after.name, after.shape
    if clamp and clamp_bounds(clamp):
        return quantizer, layer, clamp.outputs[0], []
    return quantizer, layer, origin_of(before, lowered) if is_output else before, edges


def read_quantizers(model: Any) -> Draft:
    """Trace a QAT model, and make a plan of the quantizers that it meets."""
    preparation = preparation_of(model)
    if not preparation.wiring.enabled:
        raise ModelError(
            "The quantizers are switched off, so the model is not being trained for its INT8 file. "
            "Call eightfold.qat.set_enabled(model, True), or use `export_float`."
        )
    if refresh(model):
        message = (
            "The model's variables were assigned one by one, so it has run without the start that "
            "they hold. Restore a QAT model with its own load_weights or set_weights."
        )
        warnings.warn(message, EightfoldWarning, stacklevel=4)
    found = trace_quantized(model, preparation.signature)
    refuse_opaque(found.lowered)
    if unset := [m.layer for m in found.activations if not m.quantizer.is_calibrated]:
        raise ModelError(
            f"The activation ranges of {listing(dict.fromkeys(unset), 3)} have never been set. "
            "Train the model with `fit` first, or pass `data` to `prepare_qat`."
        )
    check_against_keras(found.lowered, found.reference, preparation.samples)
    activations = [each for marker in found.activations for each in _sites_of(marker)]
    weights = {
        name: quantizer.trained(kernel) for name, (quantizer, kernel) in found.weights.items()
    }
    return read_back(found.lowered.graph, preparation.config, activations, weights, preparation)


def _sites_of(marker: Marker) -> list[TrainedActivation]:
    quantizer, members = marker.quantizer, marker.quantizer.group.members
    group = members[0].name if len(members) > 1 else None
    site = Site("output", marker.tensor, quantizer.format, marker.layer, group=group)
    site = site.with_qparams(*quantizer.qparams(np))
    sites = [replace(site, kind="input", edges=(edge,)) for edge in marker.edges] or [site]
    gain, ceiling = quantizer.part("gain", np), quantizer.part("ceiling", np)
    return [TrainedActivation(each, gain, ceiling) for each in sites]
