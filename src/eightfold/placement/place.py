"""Placement: from a graph, a config and a target to a plan. Nothing else makes a site.

`regions` chooses the nodes that run in integers, `sites` puts quantizers around them, and
`completion` adds what follows from those. It runs again whenever a rewrite has changed the nodes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from eightfold.config.resolution import Resolver
from eightfold.config.settings import Settings
from eightfold.errors import ConfigError, ModelError, listing
from eightfold.graph.editing import clamp_bounds, name_of, operand, values_by_name
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.folding import fold, rules_allow_merge
from eightfold.graph.states import state_links
from eightfold.graph.weights import Weights
from eightfold.placement.completion import complete
from eightfold.placement.regions import Reach, Regions
from eightfold.placement.sites import sites_for
from eightfold.placement.target import Target
from eightfold.plan import Edge, Plan, Site

EVERYWHERE = Reach()


class NothingToQuantizeError(ConfigError):
    """The config keeps every layer in float."""


@dataclass(frozen=True)
class FixedSites:
    """Sites whose scales are final, so that placement only tracks their tensors through rewrites.

    Attributes:
        reasons: For each layer that was left in float, the reason.
        pinned: The layers that a rule keeps in float.
    """

    sites: Sequence[Site]
    reasons: Mapping[str, str]
    pinned: Collection[str]

    @classmethod
    def of(cls, plan: Plan) -> FixedSites:
        reasons = {layer.name: layer.reason for layer in plan.layers if layer.reason}
        return cls(plan.sites, reasons, [layer.name for layer in plan.layers if layer.pinned])


@dataclass(frozen=True)
class Placement:
    """Gives the plan of any folded graph: by the config's rules, or else from `fixed` sites.

    Attributes:
        chosen: The sites as passes have chosen them, by each of their edges or by their tensor.
        faster_in_float: The layers that the cost model keeps out of integer kernels.
    """

    config: Settings
    target: Target
    reach: Reach = EVERYWHERE
    fixed: FixedSites | None = None
    chosen: Mapping[Edge | str, Site] = field(default_factory=dict)
    faster_in_float: frozenset[str] = frozenset()

    def __call__(self, graph: FloatGraph) -> Plan:
        if self.fixed:
            sites = list(_sites_after_rewrites(self.fixed.sites, graph))
            reasons, pinned = self.fixed.reasons, self.fixed.pinned
        else:
            regions = Regions(graph, self.config, self.target, self.reach, self.faster_in_float)
            sites, reasons, pinned = sites_for(regions), regions.reasons, regions.pinned
            _raise_if_no_sites(sites, graph, reasons)
        plan = complete(graph, [*map(self._as_chosen, sites)], self.target, reasons, pinned)
        return plan.updated(self._as_chosen(x) for x in plan.sites if x.scale is None)

    def folded(self, source: FloatGraph) -> FloatGraph:
        """A copy of the float graph, with every fold that the rules and QAT's taps allow."""
        config, target = self.config, self.target
        # QAT cannot put quantizers inside control flow, so its subgraphs are not flattened.
        graph = source.copy() if self.reach.trains else source.flat()
        graph.states, resolver = state_links(source.model), Resolver(config, graph.scopes)
        resolver.check_all_rules_match(scope for chain in graph.layers for scope in chain)
        if config.float16 and "float16" not in target.float_types:
            raise ConfigError(f"The target {target.name!r} has no float16 option; 'tensorrt' does.")
        if config.channels_last and not target.channels_last:
            raise ConfigError(
                f"The target {target.name!r} has no channels_last option; 'litert' does."
            )
        fold(graph, lambda *x: rules_allow_merge(resolver, *x) and self.reach.allows_fold(*x))
        return graph

    def keeping(self, sites: Iterable[Site]) -> Placement:
        """A copy of this placement that preserves these sites' quanters and qparams."""
        keyed = {key: site for site in sites for key in site.edges or [site.tensor]}
        return replace(self, chosen={**self.chosen, **keyed})

    def _as_chosen(self, site: Site) -> Site:
        chosen = self.chosen.get(site.edges[0] if site.edges else site.tensor)
        if chosen is None:
            return site
        return replace(chosen, tensor=site.tensor, edges=site.edges, group=site.group)


def _sites_after_rewrites(sites: Iterable[Site], graph: FloatGraph) -> Iterator[Site]:
    """Yield each site, moved to the tensors that its edges read after the rewrites."""
    nodes = {name_of(node): node for node in graph.graph}
    values = values_by_name(graph.graph)
    for site in sites:
        if not site.edges:
            yield from _with_copies_before(site, values.get(site.tensor), graph)
        by_value: dict[ir.Value, list[Edge]] = {}
        for edge in site.edges:
            for name, index in graph.moved_edges.get(edge, [edge]):
                by_value.setdefault(operand(nodes[name], index), []).append((name, index))
        for value, edges in by_value.items():
            if moved := _data_movement_outputs(value, graph):
                shared = replace(site, kind="output", edges=(), group=moved[0])
                yield from (replace(shared, tensor=tensor) for tensor in moved)
            else:
                yield replace(site, tensor=name_of(value), edges=tuple(edges))


def _with_copies_before(site: Site, value: ir.Value | None, graph: FloatGraph) -> Iterator[Site]:
    """An output site, and a copy for each tensor that a rewrite only moves on its way there."""
    if value and (clamp := value.producer()) and clamp_bounds(clamp):
        value = operand(clamp)
    moved: list[ir.Value] = []
    while value and (node := value.producer()):
        moved.append(value)
        if graph.role_of(node) != "mover":
            break
        value = operand(node)
    if len(moved) > 1 and graph.role_of(moved[-1].producer()) == "recast":
        site = replace(site, group=site.group or site.name)
        yield from (replace(site, tensor=name_of(x)) for x in moved if x.name != site.tensor)
    yield site


def _data_movement_outputs(value: ir.Value, graph: FloatGraph) -> list[str]:
    """The outputs of the data-moving nodes that a rewrite added before `value`, in order."""
    node = value.producer()
    if node is None or graph.role_of(node) != "mover":
        return []
    return [*_data_movement_outputs(operand(node), graph), name_of(value)]


def _raise_if_no_sites(sites: list[Site], graph: FloatGraph, reasons: Mapping[str, str]) -> None:
    if sites:
        return
    if any(map(Weights.all_of, graph.graph)):
        raise NothingToQuantizeError(
            "Nothing is left to quantize: every layer stays float "
            f"({next(iter(reasons.values()), 'no rule quantizes it')})."
        )
    if inner := [node.name for node in graph.graph.all_nodes() if Weights.of(node)]:
        raise ModelError(
            f"The model has nothing to quantize: its only layers, {listing(inner)}, are inside "
            "a subgraph that training cannot reach. Use `quantize` for this model."
        )
    raise ModelError(
        "The model has nothing to quantize: it has no Conv, Gemm, MatMul, recurrent layer or "
        "embedding with constant float weights."
    )
