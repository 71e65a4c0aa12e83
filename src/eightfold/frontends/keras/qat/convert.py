"""`convert`: reads the plan back from the quantizers of a trained model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.algorithms.qparams import storable, widen_for_biases
from eightfold.config import QuantConfig
from eightfold.data import Source
from eightfold.errors import ModelError, listing
from eightfold.frontends.keras.export import check_against_keras, has_own_code, lower, refuse_opaque
from eightfold.frontends.keras.qat.markers import Found, Marker, trace_quantized
from eightfold.frontends.keras.qat.model import QatModel, preparation_of, without_quantizers
from eightfold.frontends.keras.signature import Signature
from eightfold.graph.editing import Editor, name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.folding import fold
from eightfold.graph.weights import Weights
from eightfold.placement.completion import complete
from eightfold.placement.targets import target_named
from eightfold.plan import Edge, Plan, Site


def float_graph(model: Any, source: Source | None) -> FloatGraph:
    """Any Keras model as a float graph. A QAT model gives its trained weights, unrounded."""
    if not isinstance(model, QatModel):
        return lower(model, Signature.of(model, source)).graph
    clone, signature = without_quantizers(model), preparation_of(model).signature
    return lower(clone, signature, lambda traced: preparation_of(traced).wiring).graph


def read_back(model: Any) -> tuple[FloatGraph, FloatGraph, Plan, QuantConfig]:
    """The float graph of the trained weights; the graph to emit; its plan; and the config."""
    preparation = preparation_of(model)
    config, target = preparation.config, target_named(preparation.config.target)
    if not preparation.wiring.enabled:
        raise ModelError(
            "The quantizers are switched off, so the model is not being trained for its INT8 file. "
            "Call eightfold.qat.set_enabled(model, True), or use `export_float`."
        )
    found = trace_quantized(model, preparation.signature)
    refuse_opaque(found.lowered)
    if unset := [m.layer for m in found.activations if not m.quantizer.is_calibrated]:
        raise ModelError(
            f"The activation ranges of {listing(dict.fromkeys(unset), 3)} have never been set. "
            "Train the model with `fit` first, or pass `data` to `prepare_qat`."
        )
    source = found.lowered.graph
    if has_own_code(found.lowered) or preparation.signature.has_lengths:
        # Otherwise the graph holds only tested lowerings, and the check takes most of the time.
        check_against_keras(found.lowered, source.model)

    graph = source.copy()
    _round_weights(graph, found)
    _fold_between_sites(graph, found, preparation.pinned)
    sites = _activation_sites(graph, found.activations, config.float16)
    sites += _weight_sites(graph, found, config.float16)
    if not sites:
        raise ModelError(
            "The model's forward pass meets no quantizer, so there is nothing to convert."
        )
    plan = complete(graph, sites, target, preparation.reasons, preparation.pinned)
    if target.encoding.integer_bias:
        # Training has seen to this, except for dead channels and in the user's own layers.
        plan = widen_for_biases(graph, plan)
    return source, graph, plan, config


def _round_weights(graph: FloatGraph, found: Found) -> None:
    """Round before folding, so that the codes are exactly those that training used."""
    editor = Editor(graph.graph)
    for node in graph.graph:
        if node.name in found.weights and (weights := Weights.of(node)):
            quantizer, kernel = found.weights[name_of(node)]
            if not np.isfinite(kernel).all():
                raise ModelError(f"The weights of layer {node.name!r} hold NaN or infinity.")
            scale, zero_point, gain = quantizer.qparams(kernel, np)
            step = weights.per_channel(scale / gain)
            rounded = arithmetic.fake_quantize(weights.array, step, zero_point[0], quantizer.format)
            editor.set_constant(node, weights.index, rounded.astype(np.float32), "weight")


def _fold_between_sites(graph: FloatGraph, found: Found, pinned: list[str]) -> None:
    tensors = {marker.tensor for marker in found.activations if not marker.edges}
    readers = {name for marker in found.activations for name, _ in marker.edges}

    def may_merge(host: ir.Node, guest: ir.Node) -> bool:
        between = guest.outputs[0] if guest.op_type == "Pad" else host.outputs[0]
        return between.name not in tensors and guest.name not in {*readers, *pinned}

    fold(graph, may_merge)


def _activation_sites(graph: FloatGraph, markers: list[Marker], half: bool) -> list[Site]:
    """Quantizers that round one tensor alike become one site."""
    nodes = {node.name: node for node in graph.graph}
    sites: dict[tuple[Any, ...], Site] = {}
    for marker in markers:
        quantizer = marker.quantizer
        scale, zero_point = quantizer.qparams(np)
        members = quantizer.group.members
        group = members[0].name if len(members) > 1 else None
        each: list[tuple[Edge, ...]] = [(edge,) for edge in marker.edges]
        for edges in each or [()]:
            tensor = name_of(operand(nodes[edges[0][0]], edges[0][1])) if edges else marker.tensor
            kind: Literal["input", "output"] = "input" if edges else "output"
            key = (tensor, kind, quantizer.format, float(scale), float(zero_point))
            site = sites.get(key) or Site(
                kind, tensor, quantizer.format, marker.layer, (), group, "trained"
            )
            site = replace(site, edges=site.edges + edges)
            sites[key] = site.with_qparams(storable(scale, half), zero_point)
    # An input site adds nothing where its tensor already arrives in the same codes.
    return [
        s
        for (t, kind, *qparams), s in sites.items()
        if kind == "output" or (t, "output", *qparams) not in sites
    ]


def _weight_sites(graph: FloatGraph, found: Found, half: bool) -> list[Site]:
    gains: dict[str, Any] = {}
    for folded in graph.folds.values():
        if folded.gain is not None:
            gains[folded.host] = gains.get(folded.host, 1) * folded.gain
    sites = []
    for node in graph.graph:
        if node.name not in found.weights or not (weights := Weights.of(node)):
            continue
        name = name_of(node)
        quantizer, kernel = found.weights[name]
        scale, zero_point, simulated = quantizer.qparams(kernel, np)
        scale = np.maximum(
            scale * np.abs(gains.get(name, 1) / simulated), arithmetic.SMALLEST_SCALE
        )
        live = scale[scale > arithmetic.SMALLEST_SCALE]
        format = quantizer.format
        if format.per_channel or not np.allclose(live, scale.max(), rtol=1e-4, atol=0):
            format = replace(format, per_channel=True)  # A fold that training did not know of.
        else:
            scale = scale.max()
        site = Site(
            "weight", name_of(weights.value), format, name, ((name, weights.index),), rule="trained"
        )
        sites.append(site.with_qparams(storable(scale, half), zero_point[0]))
    return sites
