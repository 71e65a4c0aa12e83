"""Gives the sites that the user left to us the ranges with the least squared error."""

from __future__ import annotations

from dataclasses import replace

from eightfold.graph.editing import name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights
from eightfold.plan import Plan, Site
from eightfold.quanters import MSE, Auto
from eightfold.statistics import Statistics


def with_least_error_ranges(graph: FloatGraph, plan: Plan, statistics: Statistics) -> Plan:
    # The largest scores, and the outliers in a transformer, matter more than their error shows.
    inner: set[str] = set()
    for node in reversed(graph.graph):
        if Weights.of(node) or any(value.name in inner for value in node.outputs):
            inner.update(name_of(value) for value in node.inputs if value)
    inner -= {name_of(value) for value in graph.graph.outputs}
    inner -= {name_of(operand(node)) for node in graph.graph if node.op_type == "MatMul"}

    def gains_by_clipping(site: Site) -> bool:
        if site.kind == "weight":
            return site.format.bits < 7
        may_clip = site.tensor in inner or site.format.bits < 8
        return may_clip and site.tensor in statistics.histograms

    return plan.updated(
        replace(site, quanter=MSE(**site.quanter.settings()))
        for site in plan.sites
        if isinstance(site.quanter, Auto) and gains_by_clipping(site)
    )
