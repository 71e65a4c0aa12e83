"""Divides a quantized file into layers, and assigns each quantizer to a layer."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from eightfold.backends.base import Artifact
from eightfold.errors import ModelError
from eightfold.evaluate.ends import Ends
from eightfold.evaluate.pairing import PairedConstant, Pairing, replayed, scaled_like
from eightfold.graph.editing import (
    Names,
    clamp_bounds,
    name_of,
    operand,
    sole_consumer,
    subgraphs_of,
    values_by_name,
)
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.qdq.canonical import canonical
from eightfold.graph.qdq.pairs import QdqPair, StoredConstant, looked_up, pairs_of
from eightfold.graph.randomness import repeatable
from eightfold.graph.weights import PRODUCTS, WEIGHT_INPUTS, WITHOUT_KERNEL
from eightfold.migrations.layer_names import as_named_in
from eightfold.placement.operators import Role, operator_for
from eightfold.plan import Origin, Site

_CHANNEL_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": -1, "MatMul": -1}


@dataclass(eq=False)
class QuantizedLayer:
    """A node that reads or writes codes, with the bias and the activation that follow it.

    Attributes:
        name: The float model's name for it.
        result: What the last of `nodes` gives, before any quantizer.
        output: The Q/DQ pair on `result`, unless that stays float.
        constants: Its quantized weights, and its quantized or corrected bias.
        pairs: The Q/DQ pairs assigned to it: those that its rule chose, or else its output's.
    """

    name: str
    nodes: list[ir.Node]
    result: ir.Value
    output: QdqPair | None = None
    constants: list[PairedConstant] = field(default_factory=list)
    pairs: list[QdqPair] = field(default_factory=list)

    @property
    def op_type(self) -> str:
        return self.nodes[0].op_type

    @property
    def weights(self) -> PairedConstant | None:
        rounded = (c for c in self.constants if c.node is self.nodes[0] and c.index < 2)
        return next(rounded, None) if self.op_type in (*WEIGHT_INPUTS, *WITHOUT_KERNEL) else None


class LayerMap:
    """The layers of `artifact`, paired with `source`, the float graph that it was made from.

    Attributes:
        model: The file in canonical form and with fixed draws. All nodes and values here are its.
            Its inputs have the float model's names, and its outputs that model's order.
        ends: Which inputs and outputs of the artifact itself stand for the float model's.
        clamps: The limits of each Relu or Clip that a quantizer has absorbed, by its source.
        sites: The plan's site for each pair, if Eightfold wrote the file.
    """

    def __init__(self, source: FloatGraph, artifact: Artifact) -> None:
        self.artifact, quantized = artifact, artifact.as_qdq()
        source = as_named_in(artifact.plan, source)
        self.plan, self.float_graph = artifact.plan, replayed(source, quantized)
        self.model = repeatable(canonical(quantized, self.float_graph.graph))
        graph, self.ends = self.model.graph, Ends.of(source.model, quantized)
        graph.outputs[:] = [graph.outputs[index] for index in self.ends.outputs]
        _rename_values(graph, {theirs: ours for ours, theirs in self.ends.inputs.items()})
        self._rewritten = {n.name for n in self.float_graph.graph} - {n.name for n in source.graph}
        self.pairs = list(pairs_of(graph, {node.name for node in self.float_graph.graph}))
        self.pair_of = {value: pair for pair in self.pairs for value in pair.results}
        self._pairs_from: dict[ir.Value, list[QdqPair]] = {}
        for pair in self.pairs:
            self._pairs_from.setdefault(pair.source, []).append(pair)
        self._pairing = Pairing(self.float_graph, self.pairs, trust_names=self.plan is not None)
        self.sites = {pair: site for pair in self.pairs if (site := self._site_of(pair))}
        self.clamps = {
            value: bounds
            for value in self._pairs_from
            if (node := value.producer()) and (bounds := self._pairing.absorbed_clamp(node))
        }
        self.layer_of: dict[ir.Node | None, QuantizedLayer] = {}
        self.layers = list(self._find_layers())
        if not self.layers:
            raise ModelError("The quantized model has no Q/DQ layer outside control flow to debug.")
        self._by_name = {layer.name: layer for layer in self.layers}
        for pair in self.pairs:
            if not self.repeats(pair) and (owner := self._layer_owning_qdq_pair(pair)):
                owner.pairs.append(pair)

    @property
    def unpaired(self) -> list[str]:
        """The layers whose float weights were not found, so that their error is unknown."""
        return [x.name for x in self.layers if x.weights and x.weights.exact is None]

    def forget_weights(self) -> None:
        """Treat the file's constants as exact, for when the float model has different weights."""
        for layer in self.layers:
            layer.constants = [replace(constant, exact=None) for constant in layer.constants]

    def assume_equalized(self) -> None:
        """Scale the channels of the float weights as the file has them, and trust its biases.

        A file without our record of rewrites shows its smoothing scales only in its weights.
        """
        for layer in self.layers:
            layer.constants = [
                replace(x, exact=scaled_like(x) if x is layer.weights else None)
                for x in layer.constants
            ]

    def float_name(self, node: ir.Node) -> str:
        return name_of(self._pairing.original(node) or node)

    def tensor_name(self, layer: QuantizedLayer) -> str:
        """The float model's name for a layer's result."""
        node = self._pairing.original(layer.nodes[-1]) or layer.nodes[-1]
        clamp = sole_consumer(node.outputs[0]) if layer.result in self.clamps else None
        return name_of((clamp or node).outputs[0])

    def repeats(self, pair: QdqPair) -> bool:
        """Whether a Q/DQ pair only repeats the qparams of values that were moved or clamped."""
        node = pair.source.producer()
        if node is None or operator_for(node).role not in (Role.PASSES, Role.CLAMPS):
            return False
        before = self.pair_of.get(operand(node))
        return before is not None and before.qparams == pair.qparams

    def rule_of(self, pair: QdqPair) -> str | None:
        """The user's rule that chose a range, unless that was the global setting or training."""
        site = self.sites.get(pair)
        return site.rule if site and site.origin is Origin.RULE else None

    def pairs_after(self, value: ir.Value) -> list[QdqPair]:
        return self._pairs_from.get(value, [])

    def activation_axis(self, value: ir.Value) -> int:
        """The axis of a tensor's channels: 1 around convolutions, and the last elsewhere."""
        readers = [node for pair in self.pairs_after(value) for node in pair.readers]
        node = value.producer()
        if not (node and node.op_type in _CHANNEL_AXES):
            node = next((reader for reader in readers if reader.op_type in _CHANNEL_AXES), node)
        while node and node.op_type not in _CHANNEL_AXES:
            inputs = (each for each in node.inputs if each and not StoredConstant.of(each))
            node = next((each.producer() for each in inputs), None)
        return _CHANNEL_AXES[node.op_type] if node else -1

    def _find_layers(self) -> Iterator[QuantizedLayer]:
        qdq_nodes = {
            value.producer() for pair in self.pairs for value in (pair.codes, *pair.results)
        }
        taken: set[str] = set()
        for node in self.model.graph:
            is_qdq = node in qdq_nodes or node.op_type.endswith("uantizeLinear")
            if is_qdq or node in self.layer_of or not self._is_quantized_layer_head(node):
                continue
            name = self.float_name(node)
            layer = self._build_layer_from_head(node, name_of(node) if name in taken else name)
            taken.add(layer.name)
            self.layer_of |= dict.fromkeys(layer.nodes, layer)
            yield layer

    def _is_quantized_layer_head(self, node: ir.Node) -> bool:
        constants = map(StoredConstant.of, node.inputs)
        if looked_up(node) or any(x and x.scale is not None for x in constants):
            return True
        inputs = [self.pair_of[value] for value in node.inputs if value in self.pair_of]
        is_from_source = self.plan is None or self._pairing.original(node) is not None
        if not inputs or not is_from_source or any(subgraphs_of(node)) or node.op_type == "Shape":
            return False
        if node.op_type == "Transpose" and self._pairing.original(node) is None:
            return False  # It only changes the layout, as for a .tflite file's NHWC input.
        is_mover = operator_for(node).role is Role.PASSES or node.op_type == "Pad"
        if node.name in self._rewritten and is_mover:
            return False  # No rule can name an inserted data mover, so the next layer owns it.
        is_rounded_for_it = any(not self._producer_layer(pair) for pair in inputs)
        return is_rounded_for_it or self._build_layer_from_head(node, "").output is not None

    def _build_layer_from_head(self, head: ir.Node, name: str) -> QuantizedLayer:
        table = looked_up(head)
        layer = QuantizedLayer(name, [head], table[1] if table else head.outputs[0])
        layer.constants += self._pairing.constants(head)
        while follower := self._next_fused_node(layer):
            layer.nodes.append(follower)
            layer.result = follower.outputs[0]
            layer.constants += self._pairing.constants(follower, head)
        # A reader's input quantizer is fused into the layer too, if it is the only consumer.
        is_alone = sole_consumer(layer.result) is not None
        pairs = self.pairs_after(layer.result)
        outputs = [pair for pair in pairs if pair.qparams and (is_alone or not self.is_input(pair))]
        layer.output = outputs[0] if outputs else None
        return layer

    def _next_fused_node(self, layer: QuantizedLayer) -> ir.Node | None:
        """The bias, normalization or clamp that the runtime would fuse into the layer."""
        value = layer.result
        if clamp_bounds(layer.nodes[-1]) or value in self.clamps:
            return None
        if pairs := self.pairs_after(value):
            # A quantizer that cannot absorb a Relu is written both before and after the Relu.
            readers = [reader for pair in pairs for reader in pair.readers]
            is_split = len(readers) == 1 and clamp_bounds(readers[0])
            return readers[0] if is_split and self.pairs_after(readers[0].outputs[0]) else None
        node = sole_consumer(value)
        if node is None or (self.plan and clamp_bounds(node) and not self._pairing.original(node)):
            return None
        is_affine = node.op_type in ("Add", "BatchNormalization") and all(
            other is value or StoredConstant.of(other) for other in node.inputs
        )
        # A per-token layer's bias comes after the Mul that gives each token its own scale back.
        is_affine = is_affine or node.name == f"{layer.nodes[0].name}/rescaled"
        return node if clamp_bounds(node) or (is_affine and layer.op_type in PRODUCTS) else None

    def _site_of(self, pair: QdqPair) -> Site | None:
        if self.plan is None:
            return None
        uses = [(name_of(node), i) for value in pair.results for node, i in value.uses()]
        on_edge = next(filter(None, (self.plan.site_for(use, None) for use in uses)), None)
        if on_edge or pair.source in self.pair_of:
            return on_edge
        clamped = [node.outputs[0] for node in pair.readers if clamp_bounds(node)]
        tensors = (pair.source, *pair.results, *clamped)
        return next(filter(None, (self.plan.output_site(value.name) for value in tensors)), None)

    def is_input(self, pair: QdqPair) -> bool:
        return pair in self.sites and self.sites[pair].kind == "input"

    def _producer_layer(self, pair: QdqPair) -> QuantizedLayer | None:
        """The layer whose result a Q/DQ pair quantizes, among the layers found so far."""
        return None if self.is_input(pair) else self.layer_of.get(pair.source.producer())

    def _layer_owning_qdq_pair(self, pair: QdqPair) -> QuantizedLayer | None:
        ruled = self._by_name.get(self.sites[pair].layer) if self.rule_of(pair) else None
        return ruled or self._producer_layer(pair) or self._first_consumer_layer(pair)

    def _first_consumer_layer(self, pair: QdqPair) -> QuantizedLayer | None:
        """The first layer after a pair that computes, rather than only moves data."""
        waiting, nearest = pair.readers, None
        for node in waiting:
            layer = self.layer_of.get(node)
            if layer and (layer.weights or operator_for(node).role is not Role.PASSES):
                return layer
            nearest = nearest or layer
            waiting += [after for after in node.successors() if after not in waiting]
        return nearest or self.layer_of.get(pair.source.producer())


def _rename_values(graph: ir.Graph, wanted: dict[str, str]) -> None:
    """Rename values as `wanted`. Any other value that has one of the new names gives it up."""
    values, taken = values_by_name(graph), set(wanted.values())
    names = Names([*values, *taken])
    for name in sorted((taken & values.keys()) - wanted.keys()):
        values[name].name = names.fresh(name)
    for name, new in wanted.items():
        values[name].name = new
