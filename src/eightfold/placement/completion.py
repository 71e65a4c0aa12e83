"""Completes a plan: adds the sites that the placed ones imply, and each layer's status."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from eightfold import arithmetic
from eightfold.arithmetic import Format
from eightfold.graph.control_flow import is_flattened, is_marker
from eightfold.graph.editing import (
    clamp_bounds,
    clamped_output,
    constant_of,
    name_of,
    operand,
    operator_of,
    sole_consumer,
    subgraphs_of,
)
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import RECURRENT, Weights
from eightfold.placement.operators import Role, activations, data_inputs, operator_for
from eightfold.placement.sites import known_range
from eightfold.placement.target import Target
from eightfold.plan import Edge, Layer, Origin, Plan, Site, Status
from eightfold.quanters import AUTO, FixedRange

# With 7 bits on the signed side, no pair of products can saturate 16 bits, whatever the data.
_SEVEN_BITS = Format(7, signed=True, symmetric=True, narrow=True)
ATTENTION_FORMATS: dict[str | None, tuple[Format, Format]] = {
    "scores": (Format(symmetric=True), _SEVEN_BITS),
    "probabilities": (Format(), _SEVEN_BITS),
}
"""The formats of the two operands of attention's products, by the product's role."""

_RECURRENT_IN_FLOAT = (
    "its weights are stored as integers, but only an LSTM has an integer kernel, with contrib_ops"
)


def complete(
    graph: FloatGraph,
    sites: Sequence[Site],
    target: Target,
    reasons: Mapping[str, str],
    pinned: Collection[str],
) -> Plan:
    """Build the plan from the placed sites. `pinned` names the layers that rules keep float."""
    completion = _Completion(graph, sites, target, reasons, pinned)
    completion.pass_scales_through()
    completion.add_sites_of_parts()
    completion.add_sites_of_attention()
    layers = list(completion.layers())
    for name, fold in graph.folds.items():
        layers.append(Layer(name, fold.op_type, "folded", f"folded into {fold.host}"))
    order = {name_of(node): index for index, node in enumerate(graph.graph)}
    order |= {
        name_of(v): order[name_of(n)] for n in graph.graph for v in n.outputs if v.name not in order
    }
    ordered = sorted(
        completion.sites.values(),
        key=lambda s: order.get(s.edges[0][0] if s.edges else s.tensor, -1),
    )
    return Plan(target.name, tuple(ordered), tuple(layers))


class _Completion:
    def __init__(
        self,
        source: FloatGraph,
        sites: Sequence[Site],
        target: Target,
        reasons: Mapping[str, str],
        pinned: Collection[str],
    ) -> None:
        self.source, self.graph, self.target = source, source.graph, target
        self.reasons, self.pinned = reasons, pinned
        self.sites = {site.name: site for site in sites}
        self.by_edge: dict[Edge, Site] = {edge: site for site in sites for edge in site.edges}
        self.by_output = {site.tensor: site for site in sites if site.kind == "output"}

    def pass_scales_through(self) -> None:
        """Repeat a site's scale after each data-moving operator that an integer node reads."""
        needed = set(self.graph.outputs if self.target.integers_only else ())
        for node in reversed(self.graph):
            if self._is_scale_passthrough(node):
                reads = any(value in needed for value in node.outputs)
            else:
                reads = self._weight_site(node) is not None or self._result_site(node) is not None
            if reads and name_of(node) not in self.pinned:
                edges = activations(node).items()
                needed.update(v for i, v in edges if (node.name, i) not in self.by_edge)
        for node in filter(self._is_scale_passthrough, self.graph):
            source = self._input_site(node, 0)
            if source is None or not any(value in needed for value in node.outputs):
                continue
            group = source.group or source.name
            self.sites[source.name] = replace(source, group=group)
            for tensor in map(name_of, node.outputs):
                if tensor not in self.by_output:
                    copy = replace(source, kind="output", tensor=tensor, edges=(), quanter=None)
                    self.sites[tensor] = self.by_output[tensor] = replace(copy, group=group)

    def add_sites_of_parts(self) -> None:
        """Add sites inside an integer node's canonical form, where training had no quantizer."""
        nodes, edits = {node.name: node for node in self.graph}, self.source.edits
        for node in self.graph:
            if self.source.role_of(node) != "part" or not self.target.writes_codes(node):
                continue
            host = node
            while self.source.role_of(host) == "part":
                host = nodes[edits[name_of(host)].host]
            source = self._input_site(node, 0)
            if source and self._result_site(host) and not self._result_site(node):
                result = clamped_output(node)
                known = known_range(node, result, self.source, self.target, source.format.bits)
                quanter = FixedRange(*known) if known else AUTO
                site = Site(
                    "output", name_of(result), source.format, name_of(node), quanter=quanter
                )
                self.sites[site.name] = self.by_output[site.tensor] = site

    def add_sites_of_attention(self) -> None:
        """Add sites on the operands of each product that a rewrite has brought within ±1."""
        for node in self.graph:
            for index, format in enumerate(ATTENTION_FORMATS.get(self.source.role_of(node), ())):
                edge, tensor = (name_of(node), index), name_of(operand(node, index))
                site = Site("input", tensor, format, name_of(node), (edge,))
                qparams = arithmetic.qparams(-1.0 if format.symmetric else 0.0, 1.0, format)
                self.sites[site.name] = self.by_edge[edge] = site.with_qparams(*qparams)

    def layers(self) -> Iterator[Layer]:
        absorbed: dict[ir.Node | None, str] = {}
        for node in self.graph:
            name = name_of(node)
            if node in absorbed:
                yield Layer(name, node.op_type, "folded", f"absorbed into {absorbed[node]}")
            elif is_marker(node):
                continue
            elif node.op_type != "Shape" and any(map(_may_be_float, (*node.inputs, *node.outputs))):
                status, reason = self._layer_status_and_reason(node)
                yield Layer(name, _exported_op_type(node), status, reason, name in self.pinned)
                if status == "integer":
                    self._add_scalar_sites(node)
                    if self.target.writes_codes(node) and self._site_after_clamp(node):
                        absorbed[sole_consumer(node.outputs[0])] = name
                yield from _float_layers_in_subgraphs(node)

    def _layer_status_and_reason(self, node: ir.Node) -> tuple[Status, str]:
        operator, name, role = operator_for(node), name_of(node), self.source.role_of(node)
        if role in ("helper", "mover"):
            return "float" if role == "helper" else "integer", self.source.edits[name].reason
        inputs = [self._input_site(node, index) for index in activations(node)]
        weight, result = self._weight_site(node), self._result_site(node)
        sites = [site for site in (*inputs, weight, result) if site]
        if weight and node.op_type == "Gather":
            return "integer", ""
        if node.op_type in RECURRENT and (name, 1) in self.by_edge:
            is_integer = any(site.format.dynamic for site in sites)
            return ("integer", "") if is_integer else ("partial", _RECURRENT_IN_FLOAT)
        if node.op_type == "DeformConv" and (name, 1) in self.by_edge:
            return "partial", operator.why_float
        if is_flattened(node):
            return "float", "it only runs the layers inside it"
        is_partial = weight or any((name, index) in self.by_edge for index in activations(node))
        is_product = node.op_type == "MatMul" and len(inputs) == 2
        is_dynamic = any(site.format.dynamic for site in sites)
        kernel, fuses_branch = self.target.kernel(node), self.target.fuses_branch(node)
        needs_result = self.target.needs_output_site(node)
        obstacles = {
            "the target fuses it into the layers around it": self.target.fuses(node)
            and not any(inputs),
            "the target has no integer kernel for it": not kernel,
            "its weights are not one constant matrix or kernel": operator.role is Role.WEIGHTED
            and not (Weights.of(node) or is_product or (kernel and kernel.constants)),
            "its weights are float": Weights.of(node) and not weight,
            "a product of two activations, which has no weights": is_product and not all(inputs),
            "its input is float": not inputs or not (any if fuses_branch else all)(inputs),
            "its output is read as float": needs_result and not result and not is_dynamic,
            "16-bit activations run in float": kernel
            and any(site.format.bits > max(kernel.bits) for site in sites),
        }
        why = next((why for why, applies in obstacles.items() if applies), None)
        if operator.role is Role.FLOAT and not kernel:
            why = operator.why_float
        if name in self.pinned:
            why = "kept in float by a rule"
        if why is None:
            return "integer", self.reasons.get(name, "") if is_dynamic else ""
        return "partial" if is_partial else "float", self.reasons.get(name, why)

    def _add_scalar_sites(self, node: ir.Node) -> None:
        if operator_for(node).role is not Role.COMPUTES or not self.target.writes_codes(node):
            return
        result = self._result_site(node)
        format = result.format if result and result.format.bits == 16 else Format()
        for index, value in data_inputs(node).items():
            if (scalar := constant_of(value)) is not None and scalar.size == 1:
                edges = ((name_of(node), index),)
                site = Site("input", name_of(value), format, name_of(node), edges)
                site = replace(site, rule="constant", origin=Origin.CONSTANT)
                qparams = arithmetic.qparams(scalar.item(), scalar.item(), format)
                self.sites[site.name] = site.with_qparams(*qparams)

    def _is_scale_passthrough(self, node: ir.Node) -> bool:
        copies_codes = self.target.keeps_scale(node) and self.target.writes_codes(node)
        is_float = node.name in self.pinned or self.source.role_of(node) == "helper"
        copies_codes |= self.source.role_of(node) == "mover"
        return copies_codes and not is_float and bool(activations(node))

    def _input_site(self, node: ir.Node, index: int) -> Site | None:
        on_edge = self.by_edge.get((name_of(node), index))
        return on_edge or self.by_output.get(name_of(operand(node, index)))

    def _weight_site(self, node: ir.Node) -> Site | None:
        weights = Weights.of(node)
        return self.by_edge.get((name_of(node), weights.index)) if weights else None

    def _site_after_clamp(self, node: ir.Node) -> Site | None:
        clamp = sole_consumer(node.outputs[0])
        if node.outputs[0].name in self.by_output or clamp is None or not clamp_bounds(clamp):
            return None
        return self.by_output.get(name_of(clamp.outputs[0]))

    def _result_site(self, node: ir.Node) -> Site | None:
        return self.by_output.get(node.outputs[0].name or "") or self._site_after_clamp(node)


def _exported_op_type(node: ir.Node) -> str:
    return node.op_type if is_flattened(node) else operator_of(node)


def _may_be_float(value: ir.Value | None) -> bool:
    return value is not None and (value.dtype is None or value.dtype.is_floating_point())


def _float_layers_in_subgraphs(node: ir.Node) -> Iterator[Layer]:
    for subgraph in subgraphs_of(node):
        for inner in subgraph.all_nodes():
            if operator_for(inner).role is Role.WEIGHTED:
                why = f"it is inside {node.op_type} {node.name!r}, which training cannot reach"
                yield Layer(name_of(inner), inner.op_type, "float", why)
