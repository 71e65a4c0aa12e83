"""SmoothQuant (Xiao et al., 2023) and cross-layer equalization (Nagel et al., 2019).

Both even out the channels of a layer's input, so that one scale suits them all, by
x @ W = (x * g) @ (W / g). `noise_model` chooses the gains g, and `equalization` writes them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from eightfold.algorithms.bias_correction import bias_slot
from eightfold.algorithms.caution import Caution
from eightfold.algorithms.equalization import Upstream, by_input, rescale, upstream_of
from eightfold.algorithms.noise_model import (
    FEWEST_VALUES,
    Channels,
    Choice,
    Consumer,
    Problem,
    Producer,
)
from eightfold.arithmetic import peaks
from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Draft, Rewriter
from eightfold.placement.operators import is_transformer
from eightfold.plan import Layer, Plan, Site
from eightfold.quanters import Auto
from eightfold.quanters.observers import Equalized
from eightfold.statistics import Moments, Statistics

# The share of a layer's noise that may remain, for a change that is free or that adds an operator.
_WORTH_FOLDING = 0.8
_WORTH_AN_OPERATOR = 0.6
# Outside transformers. One unusual sample can drive a channel far beyond calibration, which costs
# more than a small gain.
_WORTH_ELSEWHERE = 0.15
_MOST_HARM = 2  # Times its noise, or half a bit, to any one input of a shared weight.
_TINY = 1e-30


def smooth_quant(draft: Draft, calibration: Calibration) -> Draft:
    """Even out the channels of the float tensors that matrix products read."""
    return _smooth(draft, everywhere=False)


def equalize(draft: Draft, calibration: Calibration) -> Draft:
    """SmoothQuant, and the same for the quantized tensors between any two layers."""
    return _smooth(draft, everywhere=True)


def _smooth(draft: Draft, everywhere: bool) -> Draft:
    smoother = _Smoother(draft.graph, draft.plan, draft.statistics)
    for layers in _families(draft.graph, draft.plan):
        smoother.improve(layers, everywhere)
    smoother.rewriter.finish()
    plan = draft.plan.updated(smoother.moved)
    plan = replace(plan, layers=(*plan.layers, *smoother.added))
    return replace(draft, plan=plan, statistics=smoother.statistics)


def layer_for_gain(mul: ir.Node) -> Layer:
    why = "evens out the channels before they are rounded"
    return Layer(name_of(mul), mul.op_type, "float", why)


def _families(graph: FloatGraph, plan: Plan) -> Iterator[list[Weights]]:
    """The layers that must share their gains: those with one input, and those with one weight."""
    layers = [w for w, _, source in weighted_layers(graph, plan) if source]
    families: dict[frozenset[ir.Value], list[Weights]] = {}
    for siblings in by_input(layers).values():
        families.setdefault(frozenset(w.value for w in siblings), []).extend(siblings)
    for values, family in families.items():
        kinds = {(w.node.op_type == "Conv", w.input_channels * w.groups) for w in family}
        layouts = {(w.value, w.axis, w.groups) for w in family}
        is_closed = sum(len(value.uses()) for value in values) == len(family)
        is_plain = not any(w.node.attributes.get_int("transA", 0) for w in family)
        if is_closed and is_plain and len(kinds) == 1 and len(layouts) == len(values):
            yield family


class _Smoother:
    def __init__(self, graph: FloatGraph, plan: Plan, statistics: Statistics) -> None:
        self.rewriter, self.plan = Rewriter(graph), plan
        self.statistics, self._caution = statistics.copy(), Caution.of(statistics)
        self._is_transformer = is_transformer(graph.graph)
        self.moved: list[Site] = []
        self.added: list[Layer] = []
        self._sites: dict[str, list[Site]] = {}
        for site in plan.sites:
            self._sites.setdefault(site.tensor, []).append(site)

    def improve(self, layers: list[Weights], everywhere: bool) -> None:
        seen = [self.statistics.moments.get(name_of(layer.node)) for layer in layers]
        moments = [each for each in seen if each and each.lows.size]
        groups = list(by_input(layers).values())
        is_asked = all(isinstance(self._input_site(x).quanter, Equalized) for x in layers)
        is_product = layers[0].node.op_type != "Conv"
        are_floats = (is_product or is_asked) and all(map(self._is_float_before, groups))
        if len(moments) < len(layers) or not (are_floats or everywhere or is_asked):
            return
        if not (is_asked or self._caution.fits_channels):
            return
        if not all(map(self._has_our_weights, layers)):
            return
        upstreams = [upstream for siblings in groups if (upstream := self._free_upstream(siblings))]
        folds = len(upstreams) == len(groups)
        if not (folds or are_floats):
            return
        channels = Channels.of(reduce(Moments.merge, moments))
        if channels.count < FEWEST_VALUES:
            return
        problem = Problem(
            channels,
            self._input_site(layers[0]).format,
            [self._consumer(layer, channels) for layer in layers],
            self._caution,
            self._producer(upstreams[0]) if folds else None,
            min(upstream.ceiling for upstream in upstreams) if folds else np.inf,
        )
        choice, worth = problem.best(), _WORTH_FOLDING if folds else _WORTH_AN_OPERATOR
        if not (is_asked or (are_floats and self._is_transformer)):
            worth = _WORTH_ELSEWHERE
        is_fair = len(groups) == 1 or not any(self._harms(choice, each) for each in groups)
        if choice.noise < worth * problem.unchanged().noise and is_fair:
            self._apply(layers, choice, upstreams if folds else [])

    def _harms(self, choice: Choice, siblings: list[Weights]) -> bool:
        """Whether gains that suit one reader of a shared weight would cost these others dearly."""
        channels = Channels.of(self.statistics.moments[name_of(siblings[0].node)])
        consumers = [self._consumer(layer, channels) for layer in siblings]
        own = Problem(channels, self._input_site(siblings[0]).format, consumers, self._caution)
        return own.with_gain(choice.gain).noise > _MOST_HARM * own.unchanged().noise

    def _apply(self, layers: list[Weights], choice: Choice, upstreams: list[Upstream]) -> None:
        names = [name_of(layer.node) for layer in layers]
        firsts = [siblings[0] for siblings in by_input(layers).values()]
        sites = list(map(self._input_site, firsts))
        added = rescale(self.rewriter, names, choice.gain, bool(upstreams))
        self.added += map(layer_for_gain, added)
        moments = self.statistics.moments
        moments.update({name: moments[name].mapped(choice.gain) for name in names})
        # Layers that share a weight may read tensors of unlike sizes, so each keeps its own share.
        seen = [moments[name_of(layer.node)] for layer in firsts]
        reaches = np.array([[-x.lows.min(), x.highs.max()] for x in seen]).clip(_TINY)
        for at, (low, high) in enumerate(reaches / reaches.max(axis=0) * (choice.low, choice.high)):
            depths = upstreams[at].tensors if upstreams else {operand(firsts[at].node): 1}
            for value, depth in depths.items():
                self.statistics.set_range(name_of(value), low * (depth or 1), high)
        if not upstreams:
            tensors = (name_of(operand(layer.node)) for layer in firsts)
            self.moved += (replace(site, tensor=x) for site, x in zip(sites, tensors, strict=True))

    def _input_site(self, layer: Weights) -> Site:
        site = self.plan.site_for((name_of(layer.node), 0), operand(layer.node).name)
        assert site is not None
        return site

    def _is_float_before(self, siblings: list[Weights]) -> bool:
        """Whether these layers alone quantize a float tensor, in a way that the user left to us."""
        site = self._input_site(siblings[0])
        is_theirs = set(site.edges) == {(layer.node.name, 0) for layer in siblings}
        is_alone = not site.group and not self.plan.output_site(site.tensor)
        return is_theirs and is_alone and isinstance(site.quanter, Auto)

    def _free_upstream(self, siblings: list[Weights]) -> Upstream | None:
        """The constants that can take the gains, unless that would spoil a range on the way."""
        if (upstream := upstream_of(siblings)) is None:
            return None
        sites = [s for value in upstream.tensors for s in self._sites.get(name_of(value), ())]
        if any(not depth and v.name in self._sites for v, depth in upstream.tensors.items()):
            return None
        if upstream.layer and not self._has_our_weights(upstream.layer):
            return None
        return upstream if all(isinstance(site.quanter, Auto | None) for site in sites) else None

    def _has_our_weights(self, layer: Weights) -> bool:
        site = self.plan.weight_site(name_of(layer.node))
        return site is None or isinstance(site.quanter, Auto)

    def _consumer(self, layer: Weights, channels: Channels) -> Consumer:
        site = self.plan.weight_site(name_of(layer.node))
        assert site is not None
        return Consumer.of(layer, site.format, channels, bias_slot(layer) is not None)

    def _producer(self, upstream: Upstream) -> Producer | None:
        if (layer := upstream.layer) is None:
            return None
        site = self.plan.weight_site(name_of(layer.node))
        moments = self.statistics.moments.get(name_of(layer.node))
        if not site or site.format.per_channel or not moments or not moments.lows.size:
            return None
        rows = layer.rows()
        steps = peaks(rows.T) / site.format.highest
        return Producer(steps, float(Channels.of(moments).variance.mean()) * rows.shape[1])
