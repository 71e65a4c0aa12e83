"""From a trained model's quantizers back to a plan."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.algorithms.canonicalization import InferPartRanges
from eightfold.algorithms.qparams import ActivationScales, WidenForBiases, storable
from eightfold.arithmetic import SMALLEST_SCALE
from eightfold.backends import backend_named
from eightfold.calibration.collect import Calibration
from eightfold.config.settings import Settings
from eightfold.errors import ModelError
from eightfold.graph.editing import Editor, name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.folding import fold
from eightfold.graph.weights import Weights
from eightfold.migrations.rewrites import recovered
from eightfold.passes import Draft, carry_out
from eightfold.placement.place import FixedSites, Placement
from eightfold.placement.target import Target
from eightfold.plan import Origin, Site
from eightfold.quanters import AUTO
from eightfold.rewrites.activations import Canonicalize
from eightfold.rewrites.base import MISFITS, Rewrite, load_rewrites, recordable, replay
from eightfold.rewrites.constants import ShiftBias
from eightfold.rewrites.smoothing import ScaleGroup
from eightfold.training.trained import TrainedActivation, TrainedSmoothing, TrainedWeights


class Decisions(Protocol):
    """What `prepare_qat` decided besides the quantizers, as in `Quantizers`."""

    @property
    def reasons(self) -> Mapping[str, str]: ...
    @property
    def pinned(self) -> Collection[str]: ...
    @property
    def rewrites(self) -> str | None: ...


def read_back(
    source: FloatGraph,
    config: Settings,
    activations: Sequence[TrainedActivation],
    weights: Mapping[str, TrainedWeights],
    decided: Decisions,
) -> Draft:
    """Build the draft whose file computes what the QAT model was trained to compute.

    `source` is the trained model without its quantizers, and not yet folded. `weights` is by node.
    """
    graph, target = source.copy(), backend_named(config.target).target_for(config)
    _fake_quantize_weights(graph, weights)
    _fold_between_sites(graph, [each.site for each in activations], decided.pinned)
    replay(graph, _bias_shifts(graph, weights))
    activations = _merged(graph, activations)
    sites = [*(each.site for each in activations), *_trained_weight_sites(graph, weights, target)]
    if not sites:
        raise ModelError(
            "The model's forward pass meets no quantizer, so there is nothing to convert."
        )
    sites = [_mark_site_trained(site, config) for site in sites]
    placement = Placement(config, target, fixed=FixedSites(sites, decided.reasons, decided.pinned))
    draft = Draft(source, graph, placement, placement(graph))
    rewrites = None
    if decided.rewrites is not None:
        rewrites = [x for x in load_rewrites(decided.rewrites) if _spares_sites(x, graph, sites)]
    draft = _infer_untrained_ranges(
        _rewritten(draft, rewrites, TrainedSmoothing(activations, weights))
    )
    # Training kept biases within int32, except in dead channels and in the user's own layers.
    return carry_out(WidenForBiases().choose(draft, Calibration()), draft)


def _rewritten(draft: Draft, rewrites: list[Rewrite] | None, smoothing: TrainedSmoothing) -> Draft:
    """Replay the rewrites, unless the variables have since been restored from another model."""
    if rewrites is not None:
        with suppress(*MISFITS):
            copy = replace(draft, graph=draft.graph.copy(), statistics=draft.statistics.copy())
            replayed = carry_out(rewrites, copy)
            if not smoothing.missing(replayed.graph):
                return replayed
    return recovered(draft, rewrites, smoothing)


def _spares_sites(rewrite: Rewrite, graph: FloatGraph, sites: Sequence[Site]) -> bool:
    """Whether the rewrite can be replayed: no quantizer of the user's lies inside its nodes."""
    if not isinstance(rewrite, Canonicalize):
        return True
    nodes = [node for node in graph.graph if node.name in rewrite.nodes]
    inner = {node.outputs[0].name for node in nodes if node.name != rewrite.nodes[-1]}
    readers = {name for site in sites for name, _ in site.edges}
    is_cut = any(site.tensor in inner for site in sites) or not readers.isdisjoint(rewrite.nodes)
    return len(nodes) == len(rewrite.nodes) and not is_cut


def _infer_untrained_ranges(draft: Draft) -> Draft:
    """Infer the ranges of sites inside canonical forms, which had no quantizer in training."""
    untrained = {site.name for site in draft.plan.sites if site.scale is None}
    if not untrained:
        return draft
    draft = carry_out(list(_prelu_smoothing_rewrites(draft.graph)), draft)
    for site in draft.plan.sites:
        if site.kind != "weight" and site.name not in untrained:
            scale, zero_point = site.qparams
            low, high = (np.array([site.format.lowest, site.format.highest]) - zero_point) * scale
            draft.statistics.set_range(site.tensor, low, high)
    draft = carry_out(InferPartRanges().choose(draft, Calibration()), draft)
    scaled = ActivationScales().choose(draft, Calibration())
    sites = [x for x in scaled if isinstance(x, Site) and x.name in untrained]
    return carry_out((_mark_site_trained(site, draft.config) for site in sites), draft)


def _prelu_smoothing_rewrites(graph: FloatGraph) -> Iterator[Rewrite]:
    """Give the negative side of a steep PReLU the smoothing scales of the PReLU's input.

    Training knows one range for the smoothed channels, which says little of the unsmoothed ones.
    """
    for node in graph.graph:
        if node.op_type == "Relu" and graph.role_of(node) == "part":
            tensors = [name_of(operand(node)), name_of(node.outputs[0])]
            scales = graph.smoothing.get(("tensor", name_of(operand(node.predecessors()[0]))))
            if scales is not None and ("tensor", tensors[0]) not in graph.smoothing:
                yield ScaleGroup(recordable(scales), tensors, [])


def _mark_site_trained(site: Site, config: Settings) -> Site:
    scale, zero_point = site.qparams
    site = replace(site, rule="trained", origin=Origin.TRAINED, quanter=AUTO)
    return site.with_qparams(storable(scale, config.float16), zero_point)


def _bias_shifts(graph: FloatGraph, trained: Mapping[str, TrainedWeights]) -> Iterator[ShiftBias]:
    factors = graph.fold_factors()
    for name, _, own in _layers_with_trained_state(graph, trained):
        if own.bias_shift is not None:
            yield ShiftBias(name, own.bias_shift * factors.get(name, 1))


def _layers_with_trained_state(
    graph: FloatGraph, trained: Mapping[str, TrainedWeights]
) -> Iterator[tuple[str, Weights, TrainedWeights]]:
    for node in list(graph.graph):
        if (own := trained.get(name := name_of(node))) and (weights := Weights.of(node)):
            yield name, weights, own


def _fake_quantize_weights(graph: FloatGraph, trained: Mapping[str, TrainedWeights]) -> None:
    """Quantize before folding, so that the codes are exactly those that training used."""
    editor = Editor(graph.graph)
    for name, weights, own in _layers_with_trained_state(graph, trained):
        if not np.isfinite(weights.array).all():
            raise ModelError(f"The weights of layer {name!r} hold NaN or infinity.")
        scale = weights.per_channel(own.scale / own.factor)
        if (gain := own.input_gain) is not None:
            scale = scale * (gain if weights.node.op_type == "Gather" else weights.per_input(gain))
        values = arithmetic.fake_quantize(weights.array, scale, own.zero_point[0], own.format)
        editor.set_constant(weights.node, weights.index, values.astype(np.float32), "weight")


def _fold_between_sites(graph: FloatGraph, sites: Sequence[Site], pinned: Collection[str]) -> None:
    tensors = {site.tensor for site in sites if not site.edges}
    kept = {*pinned, *(name for site in sites for name, _ in site.edges)}

    def may_merge(host: ir.Node, guest: ir.Node) -> bool:
        between = guest.outputs[0] if guest.op_type == "Pad" else host.outputs[0]
        return between.name not in tensors and guest.name not in kept

    fold(graph, may_merge)


def _merged(graph: FloatGraph, trained: Sequence[TrainedActivation]) -> list[TrainedActivation]:
    """Merge the quantizers that give one tensor the same codes into one site."""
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


def _trained_weight_sites(
    graph: FloatGraph, trained: Mapping[str, TrainedWeights], target: Target
) -> Iterator[Site]:
    folded = graph.fold_factors()
    for name, weights, own in _layers_with_trained_state(graph, trained):
        factor = folded.get(name, 1) * (1 if own.output_gain is None else own.output_gain)
        scale = np.maximum(own.scale * np.abs(factor / own.factor), SMALLEST_SCALE)
        format, live = target.as_stored(own.format), scale[scale > SMALLEST_SCALE]
        if format.per_channel or not np.allclose(live, scale.max(), rtol=1e-4, atol=0):
            format = replace(format, per_channel=True)  # Training did not simulate this fold.
        else:
            scale = scale.max()
        site = Site("weight", name_of(weights.value), format, name, ((name, weights.index),))
        yield site.with_qparams(scale, own.zero_point[0])
