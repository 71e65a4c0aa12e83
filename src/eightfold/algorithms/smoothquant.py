"""SmoothQuant (Xiao et al., 2023), and cross-layer equalization of two layers (Nagel et al., 2019).

Both even out the channels of a layer's input, so that one range suits them all, by
x @ W = (x * s) @ (W / s). The paper takes s = max|W|^(1 - alpha) / max|x|^alpha for one alpha.
Here `noise_model` tries several alphas and other candidates, and takes the least noisy.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import onnx_ir as ir

from eightfold.algorithms.caution import Caution
from eightfold.algorithms.noise_model import (
    FEWEST_VALUES,
    Channels,
    Choice,
    Consumer,
    Problem,
    Producer,
    SmoothingSearch,
)
from eightfold.arithmetic import peaks
from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.graph.editing import name_of, operand, operator_of
from eightfold.graph.weights import Weights, bias_slot, weighted_layers
from eightfold.passes import Choices, Draft, Pass
from eightfold.placement.operators import is_transformer
from eightfold.plan import Site
from eightfold.quanters import Auto
from eightfold.quanters.observers import Equalized
from eightfold.rewrites.constants import SetRange
from eightfold.rewrites.groups import Group, by_input, group_before
from eightfold.rewrites.smoothing import ScaleInputs
from eightfold.statistics import Moments

_TINY = 1e-30


@dataclass(frozen=True)
class SmoothQuant(Pass):
    """Smooths the float tensors that matrix products read.

    The three limits are the share of a layer's noise that may remain, for smoothing to be worth it.
    They were set on the models of `benchmarks/`.

    Attributes:
        between_layers: Whether to smooth the quantized tensors between any two layers as well.
        limit_if_folded: Where constants before the tensor take the scales, at no cost in time.
        limit_with_mul: Where smoothing adds an operator.
        limit_elsewhere: Outside transformers. There one unusual sample can drive a channel far
            beyond calibration, which costs more than a small improvement wins.
        most_harm: How many times its noise any one input of a shared weight may get: half a bit.
    """

    between_layers: bool = False
    limit_if_folded: float = 0.8
    limit_with_mul: float = 0.6
    limit_elsewhere: float = 0.15
    most_harm: float = 2
    search: SmoothingSearch = field(default_factory=SmoothingSearch)

    def needs(self, draft: Draft) -> Watchlist:
        is_asked = any(isinstance(site.quanter, Equalized) for site in draft.plan.sites)
        layers = draft.plan.weighted_layers - draft.plan.per_token_layers
        return Watchlist(layers=layers, channels=self.between_layers or is_asked)

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        smoother = _Smoother(draft, self)
        for layers in list(layers_sharing_scales(draft)):
            yield from smoother.improve(layers)


def layers_sharing_scales(draft: Draft) -> Iterator[list[Weights]]:
    """Group the layers that must share smoothing scales, since they share an input or weights."""
    layers = [w for w, _, source in weighted_layers(draft.graph, draft.plan) if source]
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


def _depths(chain: Group) -> Iterator[tuple[ir.Value, float | None]]:
    """Yield each tensor of a chain, with the ratio of its minimum to the last tensor's minimum.

    That is unknown before a bias, and before a LeakyRelu whose slope is not positive.
    """
    depth: float | None = 1.0
    for value in chain.tensors:
        yield value, depth
        node = value.producer()
        assert node is not None
        slope = node.attributes.get_float("alpha", 0.01) if operator_of(node) == "LeakyRelu" else 1
        depth = depth / slope if depth and slope > 0 and node.op_type != "Add" else None


class _Smoother:
    def __init__(self, draft: Draft, settings: SmoothQuant) -> None:
        self._settings, self._plan, self._moments = settings, draft.plan, draft.statistics.moments
        self._caution = Caution.of(draft.statistics)
        self._is_transformer = is_transformer(draft.graph.graph)
        self._sites: dict[str | None, list[Site]] = {}
        for site in draft.plan.sites:
            self._sites.setdefault(site.tensor, []).append(site)

    def improve(self, layers: list[Weights]) -> Choices:
        seen = [self._moments.get(name_of(layer.node)) for layer in layers]
        moments, settings = [each for each in seen if each and each.lows.size], self._settings
        inputs = list(by_input(layers).values())
        is_asked = all(isinstance(self._input_quantizer_site(x).quanter, Equalized) for x in layers)
        if any(self._input_quantizer_site(x).format.is_per_token for x in layers):
            return  # This noise model is of one range for the whole tensor.
        is_product = layers[0].node.op_type != "Conv"
        are_floats = (is_product or is_asked) and all(map(self._has_private_float_input, inputs))
        is_wanted = is_asked or (
            (are_floats or settings.between_layers) and self._caution.fits_channels
        )
        if len(moments) < len(layers) or not is_wanted:
            return
        if not all(self._has_auto_weight_quanter(layer.node) for layer in layers):
            return
        chains = [chain for siblings in inputs if (chain := self._free_chain(siblings))]
        folds = len(chains) == len(inputs)
        channels = Channels.of(reduce(Moments.merge, moments))
        if not (folds or are_floats) or channels.count < FEWEST_VALUES:
            return
        problem = self._problem(channels, layers, chains if folds else [])
        choice = problem.best()
        limit = settings.limit_if_folded if folds else settings.limit_with_mul
        if not (is_asked or (are_floats and self._is_transformer)):
            limit = settings.limit_elsewhere
        is_fair = len(inputs) == 1 or not any(self._harms(choice, each) for each in inputs)
        if choice.noise < limit * problem.unchanged().noise and is_fair:
            yield ScaleInputs(choice.scales, [name_of(layer.node) for layer in layers], folds)
            yield from self._ranges(choice, [x[0] for x in inputs], chains if folds else [])

    def _problem(self, channels: Channels, layers: list[Weights], chains: list[Group]) -> Problem:
        return Problem(
            channels,
            self._input_quantizer_site(layers[0]).format,
            [self._reader_noise_model(layer, channels) for layer in layers],
            self._caution,
            self._settings.search,
            self._producer_noise_model(chains[0]) if chains else None,
            min((chain.ceiling for chain in chains), default=np.inf),
        )

    def _harms(self, choice: Choice, siblings: list[Weights]) -> bool:
        """Whether the chosen scales add too much noise to these readers of a shared weight."""
        own = self._problem(Channels.of(self._moments[name_of(siblings[0].node)]), siblings, [])
        allowed = self._settings.most_harm * own.unchanged().noise
        return own.with_scales(choice.scales).noise > allowed

    def _ranges(self, choice: Choice, firsts: list[Weights], chains: list[Group]) -> Choices:
        """Yield the smoothed tensors' ranges, including the headroom that the search chose."""
        # Layers that share a weight may read tensors of unlike magnitudes, so scale each range.
        seen = [self._moments[name_of(layer.node)] for layer in firsts]
        extents = np.array([[-x.lows.min(), x.highs.max()] for x in seen]).clip(_TINY)
        for at, (low, high) in enumerate(extents / extents.max(axis=0) * (choice.low, choice.high)):
            for value, depth in _depths(chains[at]) if chains else [(operand(firsts[at].node), 1)]:
                yield SetRange(name_of(value), low * (depth or 1), high)

    def _input_quantizer_site(self, layer: Weights) -> Site:
        site = self._plan.site_for((name_of(layer.node), 0), operand(layer.node).name)
        assert site is not None
        return site

    def _has_private_float_input(self, siblings: list[Weights]) -> bool:
        """Whether only these layers quantize their float input, and with the `Auto` quanter."""
        site = self._input_quantizer_site(siblings[0])
        is_theirs = set(site.edges) == {(layer.node.name, 0) for layer in siblings}
        is_alone = not site.group and not self._plan.output_site(site.tensor)
        return is_theirs and is_alone and isinstance(site.quanter, Auto)

    def _free_chain(self, siblings: list[Weights]) -> Group | None:
        """The upstream chain that the scales can fold into, unless that would spoil a range."""
        chain = group_before(siblings)
        if chain is None or not all(map(self._has_auto_weight_quanter, chain.makers)):
            return None
        for value, depth in _depths(chain):
            for site in self._sites.get(value.name, ()):
                if not (depth and isinstance(site.quanter, Auto | None)):
                    return None
        return chain

    def _has_auto_weight_quanter(self, layer: ir.Node) -> bool:
        site = self._plan.weight_site(name_of(layer))
        return site is None or isinstance(site.quanter, Auto)

    def _reader_noise_model(self, layer: Weights, channels: Channels) -> Consumer:
        site = self._plan.weight_site(name_of(layer.node))
        assert site is not None
        return Consumer.of(layer, site.format, channels, bias_slot(layer) is not None)

    def _producer_noise_model(self, chain: Group) -> Producer | None:
        for layer in filter(None, map(Weights.of, chain.makers)):
            site = self._plan.weight_site(name_of(layer.node))
            moments = self._moments.get(name_of(layer.node))
            if site and not site.format.per_channel and moments and moments.lows.size:
                rows, variance = layer.rows(), float(Channels.of(moments).variance.mean())
                return Producer(peaks(rows.T) / site.format.highest, variance * rows.shape[1])
        return None
