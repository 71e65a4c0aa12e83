"""Scale search: tries ranges other than min-max, where the user left the choice to us."""

from dataclasses import replace

import numpy as np

from eightfold import arithmetic
from eightfold.algorithms.caution import Caution
from eightfold.algorithms.qparams import storable
from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import name_of
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Draft
from eightfold.plan import Site
from eightfold.quanters import MSE, Auto

_MOST_CHANNELS = 4
# Enough to move the largest weights by two codes, and too little to cost resolution.
_WIDENINGS = np.linspace(1, 1.015, 32, dtype=np.float32)


def choose_mse_ranges(draft: Draft, calibration: Calibration) -> Draft:
    """Give the sites that gain by clipping the ranges with the least squared error."""
    graph, plan, statistics = draft.graph, draft.plan, draft.statistics
    # The largest scores, pooled features and a transformer's outliers matter more than their error
    # shows, so nothing is clipped that reaches an output or a matrix product without a convolution.
    whole = {name_of(value) for value in graph.graph.outputs}
    for node in reversed(graph.graph):
        is_product = node.op_type in ("Gemm", "MatMul")
        is_on_the_way = not Weights.of(node) and any(v.name in whole for v in node.outputs)
        if is_product or is_on_the_way:
            whole.update(name_of(value) for value in node.inputs if value)

    def gains_by_clipping(site: Site) -> bool:
        if site.kind == "weight":
            return site.format.bits < 7
        is_safe = site.tensor not in whole and Caution.of(statistics).clips
        may_clip = is_safe or site.format.bits < 8
        return may_clip and site.tensor in statistics.histograms

    changed = (
        replace(site, quanter=MSE(**site.quanter.settings()))
        for site in plan.sites
        if isinstance(site.quanter, Auto) and gains_by_clipping(site)
    )
    return replace(draft, plan=plan.updated(changed))


def search_weight_scales(draft: Draft, calibration: Calibration) -> Draft:
    """Search the scales of depthwise kernels and stems, whose few weights can round badly.

    Scales only widen, so every limit that they were chosen for still holds.
    """
    fitted = (
        _fitted(weights, site, draft.config.float16)
        for weights, site, _ in weighted_layers(draft.graph, draft.plan)
        if weights.node.op_type == "Conv"
        and weights.input_channels <= _MOST_CHANNELS
        and isinstance(site.quanter, Auto)
        and site.format.per_channel
    )
    return replace(draft, plan=draft.plan.updated(fitted))


def _fitted(weights: Weights, site: Site, half: bool) -> Site:
    rows, (scale, zero_point) = weights.rows(), site.qparams
    candidates = storable(_WIDENINGS[:, None] * scale, half)
    costs = []
    for candidate in candidates:
        error = arithmetic.fake_quantize(rows, candidate[:, None], 0, site.format) - rows
        # Neighbouring pixels are alike, so errors of one sign add up.
        costs.append(np.square(error).sum(axis=1) + 2 * np.square(error.sum(axis=1)))
    best = candidates[np.argmin(costs, axis=0), np.arange(len(scale))]
    return site.with_qparams(best, zero_point)
