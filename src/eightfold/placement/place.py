"""Placement: from a graph, a config and a target to a plan.

`regions` chooses the nodes that run in integers, `sites` puts quantizers around them, and
`completion` adds what follows from those and judges each layer.
"""

from __future__ import annotations

from eightfold.config.resolution import Resolver
from eightfold.errors import ConfigError, ModelError, listing
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights
from eightfold.placement.completion import complete
from eightfold.placement.regions import Reach, Regions
from eightfold.placement.sites import sites_for
from eightfold.placement.target import Target
from eightfold.plan import Plan

EVERYWHERE = Reach()


class NothingToQuantizeError(ConfigError):
    """The config keeps every layer in float."""


def place(graph: FloatGraph, resolver: Resolver, target: Target, reach: Reach = EVERYWHERE) -> Plan:
    """The plan for a folded graph, without scales."""
    config = resolver.config
    resolver.check_all_rules_match(scope for chain in graph.layers for scope in chain)
    if config.float16 and "float16" not in target.float_types:
        raise ConfigError(f"The target {target.name!r} has no float16 option; 'tensorrt' does.")
    regions = Regions(graph.graph, resolver, target, reach)
    sites = sites_for(regions)
    if not sites:
        if any(map(Weights.of, graph.graph)):
            raise NothingToQuantizeError(
                "Nothing is left to quantize: every layer stays float "
                f"({next(iter(regions.reasons.values()), 'no rule quantizes it')})."
            )
        if inner := [node.name for node in graph.graph.all_nodes() if Weights.of(node)]:
            raise ModelError(
                f"The model has nothing to quantize: its only layers, {listing(inner)}, are inside "
                "If, Loop or Scan, and subgraphs stay float. Export each branch, or the body of "
                "the loop, as a model of its own."
            )
        raise ModelError(
            "The model has nothing to quantize: it has no Conv, Gemm, MatMul or embedding with "
            "constant float weights."
        )
    return complete(graph, sites, target, regions.reasons, regions.pinned)
