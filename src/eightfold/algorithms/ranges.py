"""Passes that choose the ranges of `Auto` sites: trimmed, MSE, searched, or held at min-max."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from eightfold import arithmetic
from eightfold.algorithms.caution import Caution
from eightfold.algorithms.qparams import storable
from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.graph.curves import floor_of
from eightfold.graph.editing import name_of, values_by_name
from eightfold.graph.float_graph import SHARED_LAYERS
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Choices, Draft, Pass
from eightfold.plan import Site
from eightfold.quanters import MSE, Auto, MinMax
from eightfold.rewrites.constants import SetRange


def _shared_weight_sites(draft: Draft) -> list[str]:
    """The sites of weights that signatures share, whose codes must not depend on the data."""
    shared = draft.source.model.meta.get(SHARED_LAYERS, ())
    return [x.name for x in draft.plan.sites if x.kind == "weight" and x.layer in shared]


@dataclass(frozen=True)
class KeepMinMax(Pass):
    """Gives some sites `MinMax` in place of `Auto`, so that no later pass rescales them."""

    site_names: Callable[[Draft], Collection[str]] = _shared_weight_sites

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        names = set(self.site_names(draft))
        for site in draft.plan.sites:
            if site.name in names and isinstance(site.quanter, Auto):
                yield replace(site, quanter=MinMax(**site.quanter.settings()))


@dataclass(frozen=True)
class TrimRanges(Pass):
    """Trims from a range the values that the next activation flattens, as hard-swish below -3."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        values = values_by_name(draft.graph.graph)
        for site in draft.plan.sites:
            if site.kind == "output" and not site.group and isinstance(site.quanter, Auto):
                seen, floor = draft.statistics[site.tensor], floor_of(values[site.tensor])
                if seen.low < floor:
                    yield SetRange(site.tensor, floor, max(seen.high, floor))


@dataclass(frozen=True)
class MSERanges(Pass):
    """Switches the sites that benefit from clipping to the ranges with the least squared error.

    Attributes:
        widest_weights: Weights with more bits than this lose more by clipping than they gain.
    """

    widest_weights: int = 6

    def needs(self, draft: Draft) -> Watchlist:
        return Watchlist(histograms=Watchlist.for_plan(draft.plan).tensors)

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        unclipped, clips = _unclippable_tensors(draft), Caution.of(draft.statistics).clips
        known = draft.statistics.histograms
        for site in draft.plan.sites:
            if site.kind == "weight":
                # With data, GPTQ chooses the ranges of blocks, by the inputs that matter most.
                is_left = site.format.block_size and calibration.dataset is not None
                gains = site.format.bits <= self.widest_weights and not is_left
            else:
                is_safe = clips and site.tensor not in unclipped
                gains = (is_safe or site.format.bits < 8) and site.tensor in known
            if gains and isinstance(site.quanter, Auto):
                yield replace(site, quanter=MSE(**site.quanter.settings()))


def _unclippable_tensors(draft: Draft) -> set[str]:
    """The tensors that reach an output or a matrix product with no convolution on the way.

    The largest scores, pooled features and a transformer's outliers matter more than their squared
    error shows, so they are not clipped.
    """
    whole = {name_of(value) for value in draft.graph.graph.outputs}
    for node in reversed(draft.graph.graph):
        is_on_the_way = not Weights.of(node) and any(v.name in whole for v in node.outputs)
        if node.op_type in ("Gemm", "MatMul") or is_on_the_way:
            whole.update(name_of(value) for value in node.inputs if value)
    return whole


@dataclass(frozen=True)
class SearchWeightScales(Pass):
    """Searches the scales of depthwise kernels and stems, whose few weights can round badly.

    It minimises sum(e²) + `coherence` * sum(e)² over each channel's rounding errors e. Scales only
    widen, so every limit that they were chosen for still holds.

    Attributes:
        most_channels: Layers with more input channels average their errors out.
        widest: Enough to move the largest weights by two codes, and too little to cost resolution.
        coherence: Neighbouring pixels are alike, so errors of one sign add up.
    """

    most_channels: int = 4
    widest: float = 1.015
    candidates: int = 32
    coherence: float = 2

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        for weights, site, _ in weighted_layers(draft.graph, draft.plan):
            is_narrow = (
                weights.node.op_type == "Conv" and weights.input_channels <= self.most_channels
            )
            if is_narrow and isinstance(site.quanter, Auto) and site.format.per_channel:
                yield self._search_weight_scales(weights, site, draft.config.float16)

    def _search_weight_scales(self, weights: Weights, site: Site, half: bool) -> Site:
        rows, (scale, zero_point) = weights.rows(), site.qparams
        widenings = np.linspace(1, self.widest, self.candidates, dtype=np.float32)
        candidates, costs = storable(widenings[:, None] * scale, half), []
        for candidate in candidates:
            error = arithmetic.fake_quantize(rows, candidate[:, None], 0, site.format) - rows
            costs.append(
                np.square(error).sum(axis=1) + self.coherence * np.square(error.sum(axis=1))
            )
        best = candidates[np.argmin(costs, axis=0), np.arange(len(scale))]
        return site.with_qparams(best, zero_point)
