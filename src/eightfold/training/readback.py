"""From a trained model's quantizers back to a plan."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.algorithms.affines import per_input
from eightfold.algorithms.bias_correction import shift_bias
from eightfold.algorithms.patch_embedding import cuts_patches, multiply_patches
from eightfold.algorithms.qparams import storable, widen_for_biases
from eightfold.arithmetic import SMALLEST_SCALE, Array, Format
from eightfold.config.settings import Settings
from eightfold.errors import ModelError
from eightfold.graph.editing import Editor, clamp_bounds, name_of, operand
from eightfold.graph.float_graph import FloatGraph, GainKey
from eightfold.graph.folding import fold
from eightfold.graph.weights import Weights
from eightfold.passes import Draft, Rewriter
from eightfold.placement.operators import is_transformer
from eightfold.placement.place import complete
from eightfold.placement.target import Target
from eightfold.plan import Origin, Site
from eightfold.quanters import AUTO, FixedRange
from eightfold.training.gains import write_gains


@dataclass(frozen=True)
class TrainedActivation:
    """A quantizer on a tensor or on one edge. The rest is as in `start.ActivationStart`."""

    site: Site
    gain: Array | None = None
    ceiling: Array | None = None


@dataclass(frozen=True)
class TrainedWeights:
    """A layer's qparams as training left them. The rest is as in `start.WeightStart`.

    `gain` is that of the folding that training simulated, times `output_gain`.
    """

    format: Format
    scale: Array
    zero_point: Array
    gain: Array
    input_gain: Array | None = None
    output_gain: Array | None = None
    bias_shift: Array | None = None


def read_back(
    source: FloatGraph,
    config: Settings,
    target: Target,
    activations: Sequence[TrainedActivation],
    weights: Mapping[str, TrainedWeights],
    reasons: Mapping[str, str],
    pinned: Collection[str],
) -> Draft:
    """The draft that computes what was trained.

    `source` is the trained model without its quantizers, and not yet folded. `weights` is by node
    name. `reasons` and `pinned` are those that placement gave when the model was prepared.
    """
    graph = source.copy()
    _quantize_weights(graph, weights)
    _fold_between_sites(graph, [each.site for each in activations], pinned)
    _shift_biases(graph, weights)
    if config.effort != "fast" and is_transformer(graph.graph):
        _multiply_patches(graph, [each.site for each in activations], weights.keys(), target)
    activations = _merged(graph, activations)
    sites = [*(each.site for each in activations), *_weight_sites(graph, weights, target)]
    if not sites:
        raise ModelError(
            "The model's forward pass meets no quantizer, so there is nothing to convert."
        )
    sites = [_as_trained(replace(site, quanter=AUTO), *site.qparams, config) for site in sites]
    draft = Draft(source, graph, complete(graph, sites, target, reasons, pinned), config, target)
    draft = write_gains(draft, dict(_gains_of(activations, weights)))
    gates = (  # A gate whose input has gains gets a line before it, with a fixed range.
        _as_trained(
            site, *arithmetic.qparams(np.float32(x.low), np.float32(x.high), site.format), config
        )
        for site in draft.plan.sites
        if isinstance(x := site.quanter, FixedRange)
    )
    # Training has seen to the biases, except for dead channels and in the user's own layers.
    return widen_for_biases(replace(draft, plan=draft.plan.updated(gates)))


def _as_trained(site: Site, scale: Any, zero_point: Any, config: Settings) -> Site:
    site = replace(site, rule="trained", origin=Origin.TRAINED)
    return site.with_qparams(storable(scale, config.float16), zero_point)


def _gains_of(
    activations: Sequence[TrainedActivation], weights: Mapping[str, TrainedWeights]
) -> Iterator[tuple[GainKey, Array]]:
    gains: dict[GainKey, Array | None] = {}
    for each in activations:
        gains |= {("tensor", each.site.name): each.gain, ("ceiling", each.site.name): each.ceiling}
    for name, own in weights.items():
        gains |= {("input", name): own.input_gain, ("output", name): own.output_gain}
    return ((key, gain) for key, gain in gains.items() if gain is not None)


def _layers(
    graph: FloatGraph, trained: Mapping[str, TrainedWeights]
) -> Iterator[tuple[str, Weights, TrainedWeights]]:
    for node in list(graph.graph):
        if (own := trained.get(name := name_of(node))) and (weights := Weights.of(node)):
            yield name, weights, own


def _quantize_weights(graph: FloatGraph, trained: Mapping[str, TrainedWeights]) -> None:
    """Quantize before folding, so that the codes are exactly those that training used."""
    editor = Editor(graph.graph)
    for name, weights, own in _layers(graph, trained):
        if not np.isfinite(weights.array).all():
            raise ModelError(f"The weights of layer {name!r} hold NaN or infinity.")
        scale = weights.per_channel(own.scale / own.gain)
        if (gain := own.input_gain) is not None:
            scale = scale * (gain if weights.node.op_type == "Gather" else per_input(weights, gain))
        values = arithmetic.fake_quantize(weights.array, scale, own.zero_point[0], own.format)
        editor.set_constant(weights.node, weights.index, values.astype(np.float32), "weight")


def _shift_biases(graph: FloatGraph, trained: Mapping[str, TrainedWeights]) -> None:
    editor, gains = Editor(graph.graph), graph.folded_gains()
    for name, weights, own in _layers(graph, trained):
        if own.bias_shift is not None:
            shift_bias(weights, own.bias_shift * gains.get(name, 1), editor)


def _multiply_patches(
    graph: FloatGraph, sites: Sequence[Site], layers: Collection[str], target: Target
) -> None:
    """A patch embedding whose result was not rounded in training can only run as a MatMul."""
    rewriter = Rewriter(graph)
    edges = {edge for site in sites for edge in site.edges}
    rounded = {site.tensor for site in sites if not site.edges}
    for node in list(graph.graph):
        weights = Weights.of(node) if node.name in layers and (node.name, 0) in edges else None
        if weights and cuts_patches(weights) and target.needs_output_site(node):
            results = [
                node.outputs[0],
                *(x.outputs[0] for x in node.successors() if clamp_bounds(x)),
            ]
            if rounded.isdisjoint(map(name_of, results)):
                multiply_patches(rewriter, name_of(node))
    rewriter.finish()


def _fold_between_sites(graph: FloatGraph, sites: Sequence[Site], pinned: Collection[str]) -> None:
    tensors = {site.tensor for site in sites if not site.edges}
    kept = {*pinned, *(name for site in sites for name, _ in site.edges)}

    def may_merge(host: ir.Node, guest: ir.Node) -> bool:
        between = guest.outputs[0] if guest.op_type == "Pad" else host.outputs[0]
        return between.name not in tensors and guest.name not in kept

    fold(graph, may_merge)


def _merged(graph: FloatGraph, trained: Sequence[TrainedActivation]) -> list[TrainedActivation]:
    """Quantizers that give one tensor the same codes become one site."""
    nodes = {node.name: node for node in graph.graph}
    merged: dict[tuple[Any, ...], TrainedActivation] = {}
    for each in trained:
        site = each.site
        for name, index in site.edges:
            site = replace(site, tensor=name_of(operand(nodes[name], index)))
        gain = None if each.gain is None else each.gain.tobytes()
        key = (site.tensor, site.kind, site.format, gain, *map(float, site.qparams))
        if first := merged.get(key):
            site = replace(first.site, edges=first.site.edges + site.edges)
        merged[key] = replace(each, site=site)
    # An input site adds nothing where its tensor already arrives in the same codes.
    return [
        each
        for (tensor, kind, *codes), each in merged.items()
        if kind == "output" or (tensor, "output", *codes) not in merged
    ]


def _weight_sites(
    graph: FloatGraph, trained: Mapping[str, TrainedWeights], target: Target
) -> Iterator[Site]:
    folded = graph.folded_gains()
    for name, weights, own in _layers(graph, trained):
        gain = folded.get(name, 1) * (1 if own.output_gain is None else own.output_gain)
        scale = np.maximum(own.scale * np.abs(gain / own.gain), SMALLEST_SCALE)
        format, live = target.as_stored(own.format), scale[scale > SMALLEST_SCALE]
        if format.per_channel or not np.allclose(live, scale.max(), rtol=1e-4, atol=0):
            format = replace(format, per_channel=True)  # A fold that training did not know of.
        else:
            scale = scale.max()
        site = Site("weight", name_of(weights.value), format, name, ((name, weights.index),))
        yield site.with_qparams(scale, own.zero_point[0])
