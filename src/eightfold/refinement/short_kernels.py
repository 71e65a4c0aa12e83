"""Picks the scales of depthwise kernels and stems, whose few weights can round luckily or badly."""

from __future__ import annotations

import numpy as np

from eightfold import arithmetic
from eightfold.calibration.scales import storable, weighted_layers
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights
from eightfold.plan import Plan, Site
from eightfold.quanters import Auto

_MOST_CHANNELS = 4
# Enough to move the largest weights by two codes, and too little to cost resolution.
_WIDENINGS = np.linspace(1, 1.015, 32, dtype=np.float32)


def fit_short_kernels(graph: FloatGraph, plan: Plan, half: bool) -> Plan:
    """Scales only widen, so every limit that they were chosen for still holds."""
    return plan.updated(
        _fitted(weights, site, half)
        for weights, site, _ in weighted_layers(graph, plan)
        if weights.node.op_type == "Conv"
        and weights.input_channels <= _MOST_CHANNELS
        and isinstance(site.quanter, Auto)
        and site.format.per_channel
    )


def _fitted(weights: Weights, site: Site, half: bool) -> Site:
    rows, (scale, zero_point) = weights.rows(), site.parameters
    candidates = storable(_WIDENINGS[:, None] * scale, half)
    costs = []
    for candidate in candidates:
        error = arithmetic.fake_quantize(rows, candidate[:, None], 0, site.format) - rows
        # Neighbouring pixels are alike, so errors of one sign add up.
        costs.append(np.square(error).sum(axis=1) + 2 * np.square(error.sum(axis=1)))
    best = candidates[np.argmin(costs, axis=0), np.arange(len(scale))]
    return site.with_parameters(best, zero_point)
