"""Groups the sites that must share one scale."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from eightfold.graph.editing import clamp_bounds, name_of, sole_consumer
from eightfold.placement.operators import Role, activations, operator_for
from eightfold.placement.regions import Regions
from eightfold.plan import Site


def grouped(sites: list[Site], regions: Regions) -> list[Site]:
    """Share one scale across each Concat, and each pooling that a fusing target moves Q over."""
    by_tensor: dict[str, list[Site]] = {}
    for site in sites:
        by_tensor.setdefault(site.tensor, []).append(site)

    def sites_on(values: list[ir.Value]) -> list[Site]:
        return [site for value in values for site in by_tensor.get(name_of(value), ())]

    groups = _UnionFind()
    for node in regions.graph:
        inputs = _sharing_inputs(node, regions)
        if results := inputs and sites_on(list(_rearrangements(node.outputs[0], regions))):
            finest = max(results, key=lambda site: site.format.bits).format
            groups.join([s.name for s in results + sites_on(inputs) if s.format == finest])
    return [replace(site, group=groups.find(site.name)) for site in sites]


def _sharing_inputs(node: ir.Node, regions: Regions) -> list[ir.Value]:
    if node not in regions.integer or regions.rules[node].forced:
        return []
    role, inputs = operator_for(node).role, list(activations(node).values())
    if regions.target.keeps_scale(node):
        # A kernel that writes codes gets a copy of its input's site later.
        return [] if regions.target.writes_codes(node) else inputs
    if role is not Role.JOINS:
        return []
    # This kernel rescales as it joins, so sharing must cost no other reader its precision, and
    # no layer its absorbed ReLU.
    bounds = [clamp_bounds(value.producer()) for value in inputs]
    return [
        value
        for value, own in zip(inputs, bounds, strict=True)
        if sole_consumer(value) and (len(set(bounds)) == 1 or not own)
    ]


def _rearrangements(value: ir.Value, regions: Regions) -> Iterator[ir.Value]:
    """`value`, and what it becomes through the reshaping that the target moves Q over."""
    waiting = [value]
    for current in waiting:
        yield current
        for node, index in current.uses():
            if index == 0 and operator_for(node).role is Role.PASSES and regions.is_fused(node):
                waiting += node.outputs


class _UnionFind:
    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def find(self, name: str) -> str | None:
        """The group's name, or `None` for a site that was never joined."""
        if name not in self._parents:
            return None
        while (parent := self._parents[name]) != name:
            self._parents[name], name = self._parents[parent], parent
        return name

    def join(self, names: list[str]) -> None:
        roots = [self.find(name) or name for name in names]
        if len(roots) > 1:
            self._parents |= dict.fromkeys(roots, roots[0])
