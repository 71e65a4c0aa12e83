"""From a trained model's quantizers back to a plan."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.algorithms.qparams import storable, widen_for_biases
from eightfold.arithmetic import SMALLEST_SCALE, Array, Format
from eightfold.config.settings import Settings
from eightfold.errors import ModelError
from eightfold.graph.editing import Editor, name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.folding import fold
from eightfold.graph.weights import Weights
from eightfold.passes import Draft
from eightfold.placement.place import complete
from eightfold.placement.target import Target
from eightfold.plan import Origin, Site


@dataclass(frozen=True)
class TrainedWeights:
    """A layer's qparams as training left them, and the `gain` of the folding that it simulated."""

    format: Format
    scale: Array
    zero_point: Array
    gain: Array


def read_back(
    source: FloatGraph,
    config: Settings,
    target: Target,
    activations: Sequence[Site],
    weights: Mapping[str, TrainedWeights],
    reasons: Mapping[str, str],
    pinned: Collection[str],
) -> Draft:
    """The draft that computes what was trained.

    `source` is the trained model without its quantizers, and not yet folded. `activations` has a
    site for each quantizer on a tensor or on one edge, and `weights` is by node name. `reasons`
    and `pinned` are those that placement gave when the model was prepared.
    """
    graph = source.copy()
    _quantize_weights(graph, weights)
    _fold_between_sites(graph, activations, pinned)
    sites = [*_merged(graph, activations), *_weight_sites(graph, weights, target)]
    if not sites:
        raise ModelError(
            "The model's forward pass meets no quantizer, so there is nothing to convert."
        )
    for index, site in enumerate(sites):
        scale, zero_point = site.qparams
        site = replace(site, rule="trained", origin=Origin.TRAINED)
        sites[index] = site.with_qparams(storable(scale, config.float16), zero_point)
    plan = complete(graph, sites, target, reasons, pinned)
    # Training has seen to the biases, except for dead channels and in the user's own layers.
    return widen_for_biases(Draft(source, graph, plan, config, target))


def _quantize_weights(graph: FloatGraph, trained: Mapping[str, TrainedWeights]) -> None:
    """Quantize before folding, so that the codes are exactly those that training used."""
    editor = Editor(graph.graph)
    for node in graph.graph:
        if (own := trained.get(name_of(node))) and (weights := Weights.of(node)):
            if not np.isfinite(weights.array).all():
                raise ModelError(f"The weights of layer {node.name!r} hold NaN or infinity.")
            scale = weights.per_channel(own.scale / own.gain)
            values = arithmetic.fake_quantize(weights.array, scale, own.zero_point[0], own.format)
            editor.set_constant(node, weights.index, values.astype(np.float32), "weight")


def _fold_between_sites(graph: FloatGraph, sites: Sequence[Site], pinned: Collection[str]) -> None:
    tensors = {site.tensor for site in sites if not site.edges}
    kept = {*pinned, *(name for site in sites for name, _ in site.edges)}

    def may_merge(host: ir.Node, guest: ir.Node) -> bool:
        between = guest.outputs[0] if guest.op_type == "Pad" else host.outputs[0]
        return between.name not in tensors and guest.name not in kept

    fold(graph, may_merge)


def _merged(graph: FloatGraph, sites: Sequence[Site]) -> list[Site]:
    """Quantizers that give one tensor the same codes become one site."""
    nodes = {node.name: node for node in graph.graph}
    merged: dict[tuple[Any, ...], Site] = {}
    for site in sites:
        for name, index in site.edges:
            site = replace(site, tensor=name_of(operand(nodes[name], index)))
        key = (site.tensor, site.kind, site.format, *map(float, site.qparams))
        first = merged.get(key)
        merged[key] = replace(first, edges=first.edges + site.edges) if first else site
    # An input site adds nothing where its tensor already arrives in the same codes.
    return [
        site
        for (tensor, kind, *codes), site in merged.items()
        if kind == "output" or (tensor, "output", *codes) not in merged
    ]


def _weight_sites(
    graph: FloatGraph, trained: Mapping[str, TrainedWeights], target: Target
) -> Iterator[Site]:
    gains: dict[str, Any] = {}
    for folded in graph.folds.values():
        if folded.gain is not None:
            gains[folded.host] = gains.get(folded.host, 1) * folded.gain
    for node in graph.graph:
        name = name_of(node)
        if not ((own := trained.get(name)) and (weights := Weights.of(node))):
            continue
        scale = np.maximum(own.scale * np.abs(gains.get(name, 1) / own.gain), SMALLEST_SCALE)
        format, live = target.as_stored(own.format), scale[scale > SMALLEST_SCALE]
        if format.per_channel or not np.allclose(live, scale.max(), rtol=1e-4, atol=0):
            format = replace(format, per_channel=True)  # A fold that training did not know of.
        else:
            scale = scale.max()
        site = Site("weight", name_of(weights.value), format, name, ((name, weights.index),))
        yield site.with_qparams(scale, own.zero_point[0])
