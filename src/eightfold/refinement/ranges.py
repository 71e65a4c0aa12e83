"""Gives the sites that the user left to us the ranges with the least squared error."""

from __future__ import annotations

from dataclasses import replace

from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights
from eightfold.plan import Plan, Site
from eightfold.quanters import MSE, Auto
from eightfold.statistics import Statistics


def with_least_error_ranges(graph: FloatGraph, plan: Plan, statistics: Statistics) -> Plan:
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
        may_clip = site.tensor not in whole or site.format.bits < 8
        return may_clip and site.tensor in statistics.histograms

    return plan.updated(
        replace(site, quanter=MSE(**site.quanter.settings()))
        for site in plan.sites
        if isinstance(site.quanter, Auto) and gains_by_clipping(site)
    )
