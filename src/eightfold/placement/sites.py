"""Turns the integer regions into sites, and groups those that must share one scale."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import onnx_ir as ir

from eightfold.errors import ConfigError
from eightfold.graph.curves import largest_logit
from eightfold.graph.editing import (
    Use,
    clamp_bounds,
    is_constant,
    is_float,
    name_of,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights
from eightfold.placement.operators import Role, activations, distance_to_layer, operator_for
from eightfold.placement.probabilities import uncapped
from eightfold.placement.regions import Regions
from eightfold.placement.target import Target
from eightfold.plan import Origin, Site
from eightfold.quanters import AUTO, Auto, Dynamic, FixedRange, QuanterFactory
from eightfold.quanters.base import Range


def sites_for(regions: Regions) -> list[Site]:
    """The activation sites, grouped where they share a scale, followed by the weight sites."""
    return _Placer(regions).sites()


def known_range(
    maker: ir.Node, result: ir.Value, graph: FloatGraph, target: Target, bits: int
) -> Range | None:
    """The range of an integer node's result, if that follows from the function alone."""
    if graph.role_of(last := result.producer()) == "part":
        if operator_of(last) == "Clip":
            return clamp_bounds(last)
        if {reader.op_type for reader in result.consumers()} == {"Sigmoid"}:
            return -largest_logit(bits), largest_logit(bits)
    return target.kernels[maker.op_type].fixed_range(bits)


class _Annotation(NamedTuple):
    """A quanter, and the layer and rule that ask for it."""

    quanter: QuanterFactory
    layer: str
    rule: str = "global"
    origin: Origin = Origin.GLOBAL


def _bits(annotation: _Annotation) -> int:
    return annotation.quanter.bits


class _Placer:
    def __init__(self, regions: Regions) -> None:
        self.regions, self.target, self.reach = regions, regions.target, regions.reach
        self.config = regions.resolver.config
        self.annotations: dict[Use, _Annotation] = {}
        self.outputs: dict[ir.Value, Site] = {}
        self.inputs: dict[tuple[ir.Value, QuanterFactory], Site] = {}
        # For each tensor that is quantized for all of its readers, the quanter that does so.
        self.arrives_as: dict[ir.Value, QuanterFactory] = {}

    def sites(self) -> list[Site]:
        graph = self.regions.graph
        for node in reversed(graph):
            self._annotate_input_quanters(node)
        has_integer_io = self.config.integer_io or self.target.integer_ends
        if has_integer_io:
            for value in _io_to_quantize(graph.inputs):
                self._add_output_site(value, name_of(value))
        for node in graph:
            for index in activations(node):
                self._place_input_quantizer(node, index)
            if node in self.regions.integer and self.target.writes_codes(node):
                self._place_output_quantizer(node)
        if has_integer_io:
            for value in _io_to_quantize(graph.outputs):
                if value not in self.outputs:
                    self._add_output_site(value, name_of(value.producer() or value))
        weights = [self._weight_site(x) for each in self.regions.weighted.values() for x in each]
        sites = grouped([*self.outputs.values(), *self.inputs.values()], self.regions)
        return [*uncapped(sites, graph, self.target, has_integer_io), *weights]

    def _annotate_input_quanters(self, node: ir.Node) -> None:
        """Record each input's quanter. An operator that only moves data takes its readers'."""
        rule, is_integer = self.regions.rules[node], node in self.regions.integer
        for index in activations(node):
            quanter = rule.activation(index)
            if quanter is None or not (is_integer or index in rule.forced):
                continue
            annotation = _Annotation(quanter, name_of(node), rule.rule, rule.origin)
            if operator_for(node).role is Role.PASSES and index not in rule.forced:
                annotation = self._highest_bits_annotation(node.outputs[0]) or annotation
            if not isinstance(quanter, Dynamic) or node in self.regions.weighted:
                self.annotations[node, index] = annotation

    def _highest_bits_annotation(self, value: ir.Value) -> _Annotation | None:
        annotations = [self.annotations[use] for use in value.uses() if use in self.annotations]
        static = [
            annotation for annotation in annotations if not isinstance(annotation.quanter, Dynamic)
        ]
        return max(static, key=lambda w: (w.quanter.bits, w.origin is Origin.RULE), default=None)

    def _place_input_quantizer(self, node: ir.Node, index: int) -> None:
        value, annotation = operand(node, index), self.annotations.get((node, index))
        if annotation is None or self.arrives_as.get(value) == annotation.quanter:
            return
        if index == self._fused_residual_input(node):
            return
        if not self.reach.edge(node, index):
            self.regions.reasons[name_of(node)] = "training cannot reach its input"
            return
        site = self.inputs.get((value, annotation.quanter)) or self._site(
            "input", value, annotation
        )
        self.inputs[value, annotation.quanter] = replace(
            site, edges=(*site.edges, (name_of(node), index))
        )

    def _fused_residual_input(self, node: ir.Node) -> int | None:
        """The input of a residual Add that stays unquantized, as the target fuses its layer."""
        if not self.target.fuses_branch(node) or self.regions.rules[node].forced:
            return None
        integer, edits = self.regions.integer, self.regions.source.edits
        distances = {i: distance_to_layer(v, integer, edits) for i, v in activations(node).items()}
        fusable = {index: count for index, count in distances.items() if count is not None}
        return min(fusable, key=fusable.__getitem__, default=None)

    def _place_output_quantizer(self, node: ir.Node) -> None:
        if self.regions.is_dynamic(node):
            return
        if self.target.keeps_scale(node):
            if annotation := self.annotations.get((node, 0)):
                self.arrives_as |= dict.fromkeys(node.outputs, annotation.quanter)
            return
        result = self.regions.result_of(node)
        is_needed = self.target.needs_output_site(node)
        if not is_needed:
            # An output site costs every reader precision, so each reader must want integers.
            are_all_integer = all(use in self.annotations for use in result.uses())
            is_wanted = self._highest_bits_annotation(result) and are_all_integer
            is_region_entry = any(
                u.node not in self.regions.weighted for u in result.uses() if u in self.annotations
            )
            if result.is_graph_output() or not (is_wanted or is_region_entry):
                return
        if self.reach.output(result):
            self._add_output_site(result, name_of(node), node)
        elif is_needed:
            self.regions.reasons[name_of(node)] = "training cannot reach its output"

    def _add_output_site(self, value: ir.Value, layer: str, maker: ir.Node | None = None) -> None:
        """Put an output site on `value`, in the format that its readers want."""
        default = self.config.activation
        if default is None or isinstance(default, Dynamic):
            default = AUTO
        annotation = self._highest_bits_annotation(value) or _Annotation(default, layer)
        # An input has no maker, and may have only readers that pass its codes on unannotated.
        around = [maker or value.producer()] if value.producer() else value.consumers()
        own = max(filter(None, map(self._own_annotation, around)), key=_bits, default=annotation)
        if (_bits(own) > 8) != (_bits(annotation) > 8):
            annotation = own  # Readers of another width requantize it.
        self.arrives_as[value] = annotation.quanter
        if annotation.origin is Origin.GLOBAL:
            annotation = annotation._replace(layer=layer)
        auto = annotation.quanter
        known = maker and known_range(maker, value, self.regions.source, self.target, auto.bits)
        if known and isinstance(auto, Auto):
            fixed = FixedRange(*known, bits=auto.bits, symmetric=auto.symmetric)
            annotation = annotation._replace(quanter=fixed)
        self.outputs[value] = self._site("output", value, annotation)

    def _own_annotation(self, node: ir.Node | None) -> _Annotation | None:
        """What a node's rule asks for, if its kernel writes codes as wide as those it reads."""
        rule = self.regions.rules[node] if node and self.target.takes_16_bits else None
        if node is None or rule is None or rule.setting.activation is None:
            return None
        read = (self.annotations.get((node, index)) for index in activations(node))
        bits = max((x.quanter.bits for x in read if x), default=rule.setting.activation.bits)
        return _Annotation(Auto(bits=bits), name_of(node), rule.rule, rule.origin)

    def _site(self, kind: Literal["input", "output"], value: ir.Value, asked: _Annotation) -> Site:
        quanter, layer, rule, origin = asked
        format = self.target.activation_format(quanter, rule)
        return Site(kind, name_of(value), format, layer, (), None, rule, origin, quanter)

    def _weight_site(self, weights: Weights) -> Site:
        node, rule = weights.node, self.regions.rules[weights.node]
        quanter = rule.setting.weight
        assert quanter is not None
        if size := quanter.block_size:
            # A table gets blocks only from a rule that names it, or from its head. Never in QAT.
            is_unasked = node.op_type == "Gather" and (self.reach.trains or not rule.singled_out)
            if is_unasked or not self.target.takes_blocks(weights, size):
                quanter = AUTO
        format = self.target.weight_format(quanter, rule.rule)
        if format.block_size and node in self.regions.integer:
            raise ConfigError(
                f"Layer {node.name!r} has blockwise weights (rule: {rule.rule}), which no integer "
                "kernel reads. Set activation=None for it."
            )
        # The kernel for blocks of activations splits each pair of weights, so it cannot saturate.
        by_block = (activation := rule.activation(0)) and activation.block_size
        if node not in self.regions.integer or by_block or not _can_saturate_int16_pairs(weights):
            format = replace(format, pair_safe=False)
        edges = ((name_of(node), weights.index),)
        site = Site("weight", name_of(weights.value), format, name_of(node), edges)
        return replace(site, rule=rule.rule, origin=rule.origin, quanter=quanter)


def _io_to_quantize(values: Iterable[ir.Value]) -> Iterator[ir.Value]:
    for value in values:
        if value.dtype and value.dtype.is_floating_point() and value.dtype != ir.DataType.FLOAT:
            raise ConfigError(
                f"integer_io needs float32 at the model's ends, but {value.name!r} is "
                f"{value.dtype.name.lower()}. Export the model in float32, or leave integer_io off."
            )
        if is_float(value) and not is_constant(value):
            yield value


def _can_saturate_int16_pairs(weights: Weights) -> bool:
    """Whether the kernel adds products in 16-bit pairs, which can saturate. Depthwise does not."""
    is_depthwise = (
        operator_of(weights.node) == "Conv"
        and weights.input_channels == 1
        and weights.shape[0] == weights.groups
    )
    return not is_depthwise and math.prod(weights.shape) > weights.shape[weights.axis]


def grouped(sites: list[Site], regions: Regions) -> list[Site]:
    """Group the sites that share a scale: across a Concat, or a pooling that Q is moved over."""
    by_tensor: dict[str, list[Site]] = {}
    for site in sites:
        by_tensor.setdefault(site.tensor, []).append(site)

    def sites_on(values: list[ir.Value]) -> list[Site]:
        return [site for value in values for site in by_tensor.get(name_of(value), ())]

    groups = _UnionFind()
    for node in regions.graph:
        inputs = _inputs_sharing_scale(node, regions)
        if results := inputs and sites_on(list(_reshaped_tensors(node.outputs[0], regions))):
            finest = max(results, key=lambda site: site.format.bits).format
            groups.join([s.name for s in results + sites_on(inputs) if s.format == finest])
    # An app feeds a state's codes straight back, so both ends need one scale.
    if regions.resolver.config.integer_io or regions.target.integer_ends:
        for name, at in regions.source.states.items():
            ends = [*by_tensor.get(name, ()), *sites_on([regions.graph.outputs[at]])]
            ends = [x for x in ends if x.kind == "output"]
            groups.join([x.name for x in ends if x.format == ends[0].format])
    return [replace(site, group=groups.find(site.name)) for site in sites]


def _inputs_sharing_scale(node: ir.Node, regions: Regions) -> list[ir.Value]:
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


def _reshaped_tensors(value: ir.Value, regions: Regions) -> Iterator[ir.Value]:
    """Yield `value` and its reshaped forms, which a fusing target moves a Q node across."""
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
