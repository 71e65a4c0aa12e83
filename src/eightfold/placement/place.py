"""Turns the integer regions into sites."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from eightfold.arithmetic import Format
from eightfold.config.resolution import Resolver
from eightfold.errors import ConfigError, ModelError
from eightfold.graph.editing import (
    Use,
    clamp_bounds,
    is_float,
    name_of,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights
from eightfold.placement.completion import complete
from eightfold.placement.operators import Role, activations, operator_for
from eightfold.placement.regions import Reach, Regions
from eightfold.placement.targets import Target
from eightfold.plan import Plan, Site
from eightfold.quanters import AUTO, Auto, Dynamic, FixedRange, QuanterFactory

EVERYWHERE = Reach()


def place(graph: FloatGraph, resolver: Resolver, target: Target, reach: Reach = EVERYWHERE) -> Plan:
    """The plan for a folded graph, without scales."""
    config = resolver.config
    resolver.check_all_rules_match(scope for chain in graph.layers for scope in chain)
    if config.float16 and not target.takes_float16:
        raise ConfigError(f"The target {target.name!r} has no float16 option; 'tensorrt' does.")
    regions = Regions(graph.graph, resolver, target, reach)
    sites = _Placer(regions).sites()
    if not sites:
        if any(map(Weights.of, graph.graph)):
            raise ConfigError(
                "Nothing is left to quantize: every layer stays float "
                f"({next(iter(regions.reasons.values()), 'no rule quantizes it')})."
            )
        raise ModelError(
            "The model has nothing to quantize: outside control flow, it has no Conv, Gemm, MatMul "
            "or embedding with constant float weights."
        )
    return complete(graph, sites, target, regions.reasons, regions.pinned)


class _Wish(NamedTuple):
    """A quanter, and the layer and rule that ask for it."""

    quanter: QuanterFactory
    layer: str
    rule: str


class _Placer:
    def __init__(self, regions: Regions) -> None:
        self.regions, self.target, self.reach = regions, regions.target, regions.reach
        self.config = regions.resolver.config
        self.wishes = self._wishes()
        self.outputs: dict[ir.Value, Site] = {}
        self.inputs: dict[tuple[ir.Value, QuanterFactory], Site] = {}
        # The quanter whose codes each tensor arrives in, for all of its readers.
        self.arrives_as: dict[ir.Value, QuanterFactory] = {}

    def sites(self) -> list[Site]:
        graph = self.regions.graph
        if self.config.integer_io:
            for value in filter(is_float, graph.inputs):
                self._own(value, name_of(value))
        for node in graph:
            for index in activations(node):
                self._place_input(node, index)
            if node in self.regions.integer and self.target.owns_outputs:
                self._place_output(node)
        if self.config.integer_io:
            for value in filter(is_float, graph.outputs):
                if value not in self.outputs:
                    self._own(value, name_of(value.producer() or value))
        weights = [self._weight_site(weights) for weights in self.regions.weighted.values()]
        return [*self._grouped([*self.outputs.values(), *self.inputs.values()]), *weights]

    def _wishes(self) -> dict[Use, _Wish]:
        """What each edge wants. An operator that only moves data wants what its readers want."""
        self.wishes = {}
        for node in reversed(self.regions.graph):
            rule, is_integer = self.regions.rules[node], node in self.regions.integer
            for index in activations(node):
                quanter = rule.activation(index)
                if quanter is None or not (is_integer or index in rule.forced):
                    continue
                wish = _Wish(quanter, name_of(node), rule.rule)
                if operator_for(node).role is Role.PASSES and index not in rule.forced:
                    wish = self._finest_wish(node.outputs[0]) or wish
                if not isinstance(quanter, Dynamic) or node in self.regions.weighted:
                    self.wishes[(node, index)] = wish
        return self.wishes

    def _finest_wish(self, value: ir.Value) -> _Wish | None:
        wishes = [self.wishes[use] for use in value.uses() if use in self.wishes]
        static = [wish for wish in wishes if not isinstance(wish.quanter, Dynamic)]
        return max(static, key=lambda w: (w.quanter.bits, w.rule != "global"), default=None)

    def _place_input(self, node: ir.Node, index: int) -> None:
        value, wish = operand(node, index), self.wishes.get((node, index))
        if wish is None or self.arrives_as.get(value) == wish.quanter:
            return
        if self._joins_its_convolution(node, index):
            return
        if not self.reach.edge(node, index):
            self.regions.reasons[name_of(node)] = "training cannot reach its input"
            return
        site = self.inputs.get((value, wish.quanter)) or self._site("input", value, wish)
        self.inputs[value, wish.quanter] = replace(
            site, edges=(*site.edges, (name_of(node), index))
        )

    def _joins_its_convolution(self, node: ir.Node, index: int) -> bool:
        """A fusing target runs a residual Add inside the convolution of one of its branches."""
        if self.target.owns_outputs or node.op_type != "Add" or self.regions.rules[node].forced:
            return False
        fusable = (i for i, value in activations(node).items() if self._ends_convolution(value))
        return index == next(fusable, None)

    def _ends_convolution(self, value: ir.Value) -> bool:
        while sole_consumer(value) and (node := value.producer()):
            if node in self.regions.weighted or not self.regions.is_fused(node):
                return node in self.regions.weighted
            value = next(iter(activations(node).values()), operand(node))
        return False

    def _place_output(self, node: ir.Node) -> None:
        if self.regions.is_dynamic(node):
            return
        if operator_for(node).role is Role.PASSES:
            if wish := self.wishes.get((node, 0)):
                self.arrives_as |= dict.fromkeys(node.outputs, wish.quanter)
            return
        result = self.regions.result_of(node)
        if node.op_type in self.target.float_outputs:
            # A site here would cost every reader precision, so each of them must want it.
            are_all_integer = all(use in self.wishes for use in result.uses())
            is_wanted = self._finest_wish(result) and are_all_integer
            is_region_entry = any(
                u.node not in self.regions.weighted for u in result.uses() if u in self.wishes
            )
            if result.is_graph_output() or not (is_wanted or is_region_entry):
                return
        if self.reach.output(result):
            self._own(result, name_of(node), operator_for(node).output_range)
        elif node.op_type not in self.target.float_outputs:
            self.regions.reasons[name_of(node)] = "training cannot reach its output"

    def _own(self, value: ir.Value, layer: str, known: tuple[float, float] | None = None) -> None:
        """Put an output site on `value`, in the format that its readers want."""
        default = self.config.activation
        if default is None or isinstance(default, Dynamic):
            default = AUTO
        wish = self._finest_wish(value) or _Wish(default, layer, "global")
        self.arrives_as[value] = wish.quanter
        if wish.rule == "global":
            wish = wish._replace(layer=layer)
        if known and isinstance(auto := wish.quanter, Auto):
            wish = wish._replace(
                quanter=FixedRange(*known, bits=auto.bits, symmetric=auto.symmetric)
            )
        self.outputs[value] = self._site("output", value, wish)

    def _site(self, kind: str, value: ir.Value, wish: _Wish) -> Site:
        format = self.target.activation_format(wish.quanter, wish.rule)
        return Site(kind, name_of(value), format, wish.layer, rule=wish.rule, quanter=wish.quanter)  # type: ignore[arg-type]

    def _weight_site(self, weights: Weights) -> Site:
        node, rule = weights.node, self.regions.rules[weights.node]
        quanter = rule.setting.weight
        assert quanter is not None
        format = self.target.weight_format(quanter, rule.rule)
        if format.block_size and node in self.regions.integer:
            raise ConfigError(
                f"Layer {node.name!r} has blockwise weights (rule: {rule.rule}), which no integer "
                "kernel reads. Set activation=None for it."
            )
        if node not in self.regions.integer or not _multiplies_in_pairs(weights):
            format = replace(format, pair_safe=False)
        edges = ((name_of(node), weights.index),)
        name = name_of(weights.value)
        return Site("weight", name, format, name_of(node), edges, rule=rule.rule, quanter=quanter)

    def _grouped(self, sites: list[Site]) -> list[Site]:
        """Share one scale across each Concat, and each pooling that a fusing target moves Q over."""
        by_tensor: dict[tuple[str, Format], list[Site]] = {}
        for site in sites:
            by_tensor.setdefault((site.tensor, site.format), []).append(site)
        groups = _UnionFind()
        for node in self.regions.graph:
            role = operator_for(node).role
            is_shared = role is Role.JOINS or (role is Role.PASSES and not self.target.owns_outputs)
            wish = self._finest_wish(self.regions.result_of(node)) if is_shared else None
            if wish is None or node not in self.regions.integer or self.regions.rules[node].forced:
                continue
            format = self.target.activation_format(wish.quanter, wish.rule)
            inputs = list(activations(node).values())
            private = inputs if role is Role.PASSES else _free_to_share(inputs)
            members = [
                site.name
                for value in (node.outputs[0], *private)
                for site in by_tensor.get((name_of(value), format), ())
            ]
            if (name_of(node.outputs[0]), format) in by_tensor:
                groups.join(members)
        return [replace(site, group=groups.find(site.name)) for site in sites]


def _free_to_share(joined: list[ir.Value]) -> list[ir.Value]:
    """The inputs that only the join reads, unless a wider range would cost them an absorbed ReLU."""
    bounds = [clamp_bounds(value.producer()) for value in joined]
    are_alike = len(set(bounds)) == 1
    return [
        v
        for v, own in zip(joined, bounds, strict=True)
        if sole_consumer(v) and (are_alike or not own)
    ]


def _multiplies_in_pairs(weights: Weights) -> bool:
    """Depthwise kernels widen each product by itself, so they cannot saturate."""
    is_depthwise = (
        operator_of(weights.node) == "Conv"
        and weights.input_channels == 1
        and weights.shape[0] == weights.groups
    )
    return not is_depthwise and weights.array.size > weights.shape[weights.axis]


class _UnionFind:
    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def find(self, name: str) -> str | None:
        """The group's name, or `None` for a site that was never joined."""
        if name not in self._parents:
            return None
        while self._parents[name] != name:
            self._parents[name] = name = self._parents[self._parents[name]]
        return name

    def join(self, names: list[str]) -> None:
        roots = [self.find(name) or name for name in names]
        if len(roots) > 1:
            self._parents |= dict.fromkeys(roots, roots[0])
