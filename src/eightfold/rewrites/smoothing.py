"""Multiplies each channel of some tensors by a smoothing scale, which their readers then undo.

x @ W = (x * s) @ (W / s). SmoothQuant and equalization differ only in how they find the tensors.
The record calls the scales `gain`.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.curves import largest_logit, layout_of
from eightfold.graph.editing import Use, constant_of, input_of, name_of, operand, recast
from eightfold.graph.float_graph import Edit
from eightfold.graph.weights import BIAS, Weights
from eightfold.rewrites.affines import add_affine, make_affine
from eightfold.rewrites.base import Rewrite, Rewriter, derive
from eightfold.rewrites.groups import GATES, Group, by_input, group_before

_HELPER = Edit("helper", "evens out the channels before they are rounded")
_GAMMA, _MEAN = 1, 3  # Indices of BatchNormalization's inputs.


@dataclass(frozen=True, eq=False)
class ScaleChannels(Rewrite):
    """Multiplies the channels of each of its `groups` by the smoothing scales in `gain`."""

    gain: Array

    @abstractmethod
    def groups(self, rewriter: Rewriter) -> Iterator[Group]: ...

    @abstractmethod
    def enter(self, rewriter: Rewriter, value: ir.Value, group: Group) -> ir.Value:
        """Add the Mul that applies the smoothing scales to a tensor that enters the group."""

    def apply(self, rewriter: Rewriter) -> None:
        scales, groups = self.gain, list(self.groups(rewriter))
        for group in groups:
            for node in group.makers:
                _scale_output_channels(rewriter, node, scales)
            for node, index in group.vectors:
                _scale_constant_input(rewriter, node, index, scales)
            for node in group.gates:
                _undo_smoothing_in_gate(rewriter, node, scales)
            for value, uses in group.exits.items():
                _insert_per_channel_mul(rewriter, value, uses, 1 / scales, "restored")
            scaled = {x: x for x in group.tensors}
            scaled |= {x: self.enter(rewriter, x, group) for x in group.entries}
            _rescale_statistics(rewriter, group, scaled, scales)
            rewriter.note_smoothing("tensor", scaled.values(), scales)
            rewriter.note_smoothing("input", group.readers, scales)
            rewriter.note_smoothing("output", group.makers, scales)
            if group.ceiling < np.inf:
                ceiling = np.array([group.ceiling], np.float32)
                rewriter.note_smoothing("ceiling", group.tensors, ceiling)
        # Layers that share their weights are in several groups, and must be divided only once.
        readers = [node for group in groups for node in group.readers]
        for weights in filter(None, map(Weights.of, readers)):
            if not set(readers).issuperset(weights.value.consumers()):  # As a tied table does.
                rewriter.set_constant(weights.node, weights.index, weights.array, "weight")
        for node in {operand(x, 1) if Weights.of(x) else x: x for x in readers}.values():
            _scale_input_channels(rewriter, node, 1 / scales)


@dataclass(frozen=True, eq=False)
class ScaleInputs(ScaleChannels):
    """Smooths the inputs of `readers`: `folded` into upstream constants, or else by a new Mul."""

    name = "rescale"
    readers: list[str]
    folded: bool

    @property
    def needs_placement(self) -> bool:
        return not self.folded

    def groups(self, rewriter: Rewriter) -> Iterator[Group]:
        for value, siblings in by_input([*map(rewriter.weights, self.readers)]).items():
            chain = group_before(siblings) if self.folded else None
            yield chain or Group([value], entries=[value], readers=[x.node for x in siblings])

    def enter(self, rewriter: Rewriter, value: ir.Value, group: Group) -> ir.Value:
        first = name_of(group.readers[0])
        by_channel = self.gain.reshape(-1, *[1] * (len(rewriter.weights(first).shape) - 2))
        uses = [(node, 0) for node in group.readers]
        return _multiply(rewriter, value, uses, by_channel, f"{first}/smoothed")


@dataclass(frozen=True, eq=False)
class ScaleGroup(ScaleChannels):
    """Scales the `tensors` of one equalization group, around convolutions."""

    name = "regain"
    tensors: list[str]
    gates: list[str]

    @classmethod
    def of(cls, group: Group, scales: Array) -> "ScaleGroup":
        return cls(scales, [*map(name_of, group.tensors)], [*map(name_of, group.gates)])

    def groups(self, rewriter: Rewriter) -> Iterator[Group]:
        values = {value.name: value for node in rewriter.graph for value in node.outputs}
        values |= {value.name: value for value in rewriter.graph.inputs}
        yield Group.of([values[name] for name in self.tensors], self.gates)

    def enter(self, rewriter: Rewriter, value: ir.Value, group: Group) -> ir.Value:
        return _insert_per_channel_mul(rewriter, value, list(value.uses()), self.gain, "balanced")


@dataclass(frozen=True, eq=False)
class ScaleTable(Rewrite):
    """Divides the columns of the table that `gather` reads by `gain`. A Mul restores its rows."""

    name = "rescale_table"
    gather: str
    gain: Array

    def apply(self, rewriter: Rewriter) -> None:
        table = rewriter.weights(self.gather)
        rewriter.set_constant(table.node, table.index, table.array, "table")
        derive(table.value, partial(np.multiply, 1 / self.gain))
        rewriter.note_smoothing("input", [table.node], self.gain)
        rows, constant = table.node.outputs[0], rewriter.constant(f"{self.gather}/gain", self.gain)
        mul = rewriter.node("Mul", [None, constant], f"{self.gather}/restored")
        rewriter.mark(mul, Edit("helper", f"lets {self.gather} read the codes of its head"))
        restored = mul.outputs[0]
        rows.replace_all_uses_with(restored, replace_graph_outputs=True)
        mul.replace_input_with(0, rows)
        restored.name, rows.name = rows.name, restored.name
        restored.type, restored.shape = rows.type, rows.shape


def _rescale_statistics(
    rewriter: Rewriter, group: Group, scaled: dict[ir.Value, ir.Value], scales: Array
) -> None:
    statistics, readers = rewriter.statistics, [*map(name_of, group.readers)]
    inputs = {operand(node): statistics.moments.get(name_of(node)) for node in group.readers}
    for value, result in scaled.items():
        # A convolution has its channels on axis 1. For a MatMul, use the layer's input moments.
        is_planar = all(node.op_type != "MatMul" for node in group.readers)
        planes = statistics.channels.get(name_of(value)) if is_planar else None
        channels = planes or inputs.get(result)
        known = channels if channels and channels.lows.size else None
        statistics.scale_channels(name_of(value), name_of(result), scales, known)
        if planes:
            statistics.channels[name_of(result)] = planes.mapped(scales)
    for name in statistics.moments.keys() & readers:
        statistics.moments[name] = statistics.moments[name].mapped(scales)


def _scale_weights(weights: Weights, factors: Array) -> None:
    """Multiply weights by `factors`. Matrices are scaled lazily, being too large to keep twice."""
    if weights.node.op_type in ("Gemm", "MatMul"):
        derive(weights.value, partial(np.multiply, factors))
    else:
        weights.value.const_value = ir.tensor(weights.array * factors)


def _scale_constant_input(rewriter: Rewriter, node: ir.Node, index: int, factors: Array) -> None:
    rewriter.set_constant(node, index, factors * constant_of(node.inputs[index]), "scaled")


def _scale_output_channels(rewriter: Rewriter, node: ir.Node, scales: Array) -> None:
    if weights := Weights.of(node):
        _scale_weights(weights, weights.per_channel(scales))
    else:
        _scale_constant_input(rewriter, node, _GAMMA, scales)
    if input_of(node, BIAS):
        _scale_constant_input(rewriter, node, BIAS, scales)


def _scale_input_channels(rewriter: Rewriter, node: ir.Node, factors: Array) -> None:
    if weights := Weights.of(node):
        _scale_weights(weights, weights.per_input(factors))
    else:
        _scale_constant_input(rewriter, node, _GAMMA, factors)
        _scale_constant_input(rewriter, node, _MEAN, 1 / factors)


def _undo_smoothing_in_gate(rewriter: Rewriter, node: ir.Node, scales: Array) -> None:
    """Undo smoothing in a gate: HardSigmoid(x / s) = Clip(x * slope / s + offset, 0, 1)."""
    x, name, moved_edges = operand(node), name_of(node), rewriter.float_graph.moved_edges
    slope, offset = map(node.attributes.get_float, ("alpha", "beta"), GATES[node.op_type])
    if node.op_type == "Sigmoid":
        logits = add_affine(rewriter, node, "gate", x, slope / scales, offset)
        node.replace_input_with(0, logits)
        moved_edges[name, 0] = ((name_of(node.predecessors()[0]), 0),)
        rewriter.statistics.set_range(name_of(logits), -largest_logit(16), largest_logit(16))
        return
    limits = [rewriter.constant(f"{name}/limit", np.float32(end)) for end in (0, 1)]
    if node.op_type == "HardSwish":
        unclipped = add_affine(rewriter, node, "gate", x, slope / scales, offset)
        gate = rewriter.add("Clip", [unclipped, *limits], f"{name}/clip")
        recast(node, "Mul", [x, gate])
        rewriter.mark(node, Edit("recast"))
        (affine,) = node.predecessors()[-1].predecessors()
        moved_edges[name, 0] = (name, 0), (name_of(affine), 0)
    else:
        unclipped, readers = node.outputs[0], list(node.outputs[0].uses())
        make_affine(rewriter, node, x, slope / scales, offset)
        gate = rewriter.add("Clip", [unclipped, *limits], f"{name}/clip")
        rewriter.reroute(unclipped, gate, readers)
        unclipped.name, gate.name = gate.name, unclipped.name
        # A gate that already has the role `part` of another node keeps that role.
        rewriter.float_graph.edits.setdefault(name, Edit("recast"))
    gate.type, gate.shape = unclipped.type, unclipped.shape
    rewriter.mark(gate, Edit("part", host=name))
    rewriter.statistics.set_range(name_of(gate), 0, 1)


def _insert_per_channel_mul(
    rewriter: Rewriter, value: ir.Value, uses: list[Use], scales: Array, role: str
) -> ir.Value:
    layout, name = layout_of(value), f"{(value.producer() or value).name}/{role}"
    assert layout is not None
    return _multiply(rewriter, value, uses, scales.reshape(-1, *[1] * (layout[0] - 2)), name)


def _multiply(
    rewriter: Rewriter, value: ir.Value, uses: list[Use], factors: Array, name: str
) -> ir.Value:
    product = rewriter.add("Mul", [value, rewriter.constant(f"{name}/gain", factors)], name)
    product.type, product.shape = value.type, value.shape
    rewriter.mark(product, _HELPER)
    for node, index in uses:
        node.replace_input_with(index, product)
    return product
