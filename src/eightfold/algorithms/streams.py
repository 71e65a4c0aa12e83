"""Streams: the tensors that can only change by one gain a channel together, and that rewrite.

f(g x) = g f(x) for Relu, pooling and the like, g x + g y = g (x + y), and (g x) gate = g (x gate).
The layers that write into a stream are multiplied by g, and those that read it are divided.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from eightfold.algorithms.affines import make_affine, new_affine, per_input, recast
from eightfold.arithmetic import Array
from eightfold.graph.curves import layout_of
from eightfold.graph.editing import (
    Use,
    clamp_bounds,
    constant_of,
    is_constant,
    name_of,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.folding import affine_of
from eightfold.graph.weights import BIAS, Weights
from eightfold.passes import Rewriter

_HOMOGENEOUS = {
    *("AveragePool", "GlobalAveragePool", "Identity", "LeakyRelu", "MaxPool", "Relu", "Resize"),
    *("Flatten", "Reshape", "Squeeze"),
}
_RESHAPES = ("Flatten", "Reshape", "Squeeze")
GATES = {"HardSigmoid": (0.2, 0.5), "HardSwish": (1 / 6, 0.5), "Sigmoid": (1.0, 0.0)}
"""The operators that start with a line, which can undo a gain, and its usual slope and offset."""


@dataclass
class Stream:
    """`tensors` are in the graph's order, and the rest says what happens at their edges.

    Attributes:
        makers: The layers whose weights take the gain.
        readers: The layers whose weights undo it.
        gates: The gates that undo it, by a slope for each channel.
        entries: The tensors that need a Mul to take it.
        exits: The readers that need a Mul to undo it, by the tensor that they read.
    """

    tensors: list[ir.Value]
    makers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)
    gates: list[ir.Node] = field(default_factory=list)
    entries: list[ir.Value] = field(default_factory=list)
    exits: dict[ir.Value, list[Use]] = field(default_factory=dict)

    @classmethod
    def of(cls, tensors: Sequence[ir.Value], gates: Collection[str | None]) -> "Stream":
        stream, inside = cls(list(tensors)), set(tensors)

        def is_inside(node: ir.Node) -> bool:
            is_listed = node.op_type != "HardSwish" or node.name in gates
            through = carried(node) if is_listed else []
            return bool(through) and inside.issuperset([*through, node.outputs[0]])

        for value in tensors:
            node = value.producer()
            if node and _has_own_constants(node):
                stream.makers.append(node)
            elif not (node and is_inside(node)):
                stream.entries.append(value)
            for reader, index in value.uses():
                if reader.name in gates:
                    stream.gates.append(reader)
                elif index == 0 and _has_own_constants(reader):
                    stream.readers.append(reader)
                elif operator_of(reader) != "Shape" and not (
                    is_inside(reader) and value in carried(reader)
                ):
                    stream.exits.setdefault(value, []).append((reader, index))
        return stream


def streams_of(graph: ir.Graph, may_cross: Callable[[ir.Node], bool]) -> Iterator[list[ir.Value]]:
    """The tensors of each stream that a convolution writes or reads, in the graph's order."""
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    order = {value: index for index, value in enumerate(values)}
    links: dict[ir.Value, list[ir.Value]] = {}
    for node in graph:
        for value in carried(node) if may_cross(node) else ():
            links.setdefault(value, []).append(node.outputs[0])
            links.setdefault(node.outputs[0], []).append(value)
    seen: set[ir.Value] = set()
    for conv in (node for node in graph if operator_of(node) == "Conv"):
        for start in (operand(conv), conv.outputs[0]):
            found = [start] if start not in seen and start in order and layout_of(start) else []
            seen.add(start)
            for value in found:
                new = [other for other in dict.fromkeys(links.get(value, ())) if other not in seen]
                seen.update(new)
                found += new
            if found:
                yield sorted(found, key=order.__getitem__)


def carried(node: ir.Node) -> list[ir.Value]:
    """The inputs whose gains come out in the node's result, if they all have the same."""
    operator = operator_of(node)
    inputs = [value for value in node.inputs if value is not None]
    if operator == "Mul":
        inputs = [value for value in inputs if not (is_constant(value) or _is_gate(value))]
        inputs = inputs if len(inputs) == 1 else []
    elif operator in _HOMOGENEOUS or operator == "HardSwish" or clamp_bounds(node) == (0, np.inf):
        inputs = inputs[:1]
    elif operator != "Add":
        return []
    if len(node.outputs) != 1 or not inputs or any(map(is_constant, inputs)):
        return []
    result, layouts = layout_of(node.outputs[0]), [layout_of(value) for value in inputs]
    if operator in _RESHAPES:  # Only a pooled image keeps each channel in its place.
        is_pooled = operator_of(inputs[0].producer()) == "GlobalAveragePool"
        fits = is_pooled and result and layouts[0] and result == (2, layouts[0][1])
    else:  # Equal layouts rule out a sum that broadcasts over the channels.
        mode = node.attributes.get_string("coordinate_transformation_mode")
        fits = result and set(layouts) == {result} and mode != "tf_crop_and_resize"
    return inputs if fits else []


def regain(rewriter: Rewriter, tensors: list[str], gates: list[str], gain: Array) -> list[ir.Node]:
    """Multiply the channels of a stream's `tensors` by `gain`. Returns the nodes that this adds."""
    rewriter.note("regain", tensors=tensors, gates=gates, gain=gain)
    values = {value.name: value for node in rewriter.graph for value in node.outputs}
    values |= {value.name: value for value in rewriter.graph.inputs}
    stream, before = Stream.of([values[name] for name in tensors], gates), len(rewriter.nodes)
    for node in stream.makers:
        _scale_outputs(rewriter, node, gain)
    for node in stream.readers:
        _scale_inputs(rewriter, node, 1 / gain)
    for node in stream.gates:
        _slope_by_channel(rewriter, node, gain)
    for value, uses in stream.exits.items():
        _multiply(rewriter, value, uses, 1 / gain, "restored")
    scaled = [
        _multiply(rewriter, x, list(x.uses()), gain, "balanced") if x in stream.entries else x
        for x in stream.tensors
    ]
    rewriter.note_gain("tensor", scaled, gain)
    rewriter.note_gain("input", stream.readers, gain)
    rewriter.note_gain("output", stream.makers, gain)
    return list(rewriter.nodes.values())[before:]


def _is_gate(value: ir.Value) -> bool:
    node = value.producer()
    return operator_of(node) in ("HardSigmoid", "Sigmoid") or clamp_bounds(node) == (0, 1)


def _has_own_constants(node: ir.Node) -> bool:
    """Whether it has a constant for each channel on both of its sides, which nothing shares."""
    if operator_of(node) == "BatchNormalization":
        return len(node.outputs) == 1 and affine_of(node) is not None
    weights = Weights.of(node)
    if weights is None or not weights.takes_bias or node.attributes.get_int("transA"):
        return False
    return sole_consumer(weights.value) is node and not (weights.axis and weights.groups > 1)


def _scale_outputs(rewriter: Rewriter, node: ir.Node, gain: Array) -> None:
    weights = Weights.of(node)
    factors = {1: weights.per_channel(gain) if weights else gain, BIAS: gain}
    for index, value in list(enumerate(node.inputs))[1 : BIAS + 1]:
        if value is not None:
            rewriter.set_constant(node, index, factors[index] * constant_of(value), "scaled")


def _scale_inputs(rewriter: Rewriter, node: ir.Node, factor: Array) -> None:
    if weights := Weights.of(node):
        rewriter.set_constant(node, 1, weights.array * per_input(weights, factor), "scaled")
        return
    for index, by in {1: factor, 3: 1 / factor}.items():  # The normalization's scale and mean.
        rewriter.set_constant(node, index, by * constant_of(node.inputs[index]), "scaled")


def _slope_by_channel(rewriter: Rewriter, node: ir.Node, gain: Array) -> None:
    """HardSigmoid(x / g) = Clip(x * slope / g + offset, 0, 1). HardSwish is `x` times that."""
    x, name, is_swish = operand(node), name_of(node), node.op_type == "HardSwish"
    slope, offset = map(node.attributes.get_float, ("alpha", "beta"), GATES[node.op_type])
    if node.op_type == "Sigmoid":
        node.replace_input_with(0, new_affine(rewriter, x, f"{name}/gate", slope / gain, offset))
        return
    limits = [rewriter.constant(f"{name}/limit", np.float32(end)) for end in (0, 1)]
    if is_swish:
        line = new_affine(rewriter, x, f"{name}/gate", slope / gain, offset)
        gate = rewriter.add("Clip", [line, *limits], f"{name}/clip")
        recast(node, "Mul", [x, gate])
    else:
        line, readers = node.outputs[0], list(node.outputs[0].uses())
        make_affine(rewriter, node, x, slope / gain, offset)
        gate = rewriter.add("Clip", [line, *limits], f"{name}/clip")
        rewriter.reroute(line, gate, readers)
        line.name, gate.name = gate.name, line.name
    gate.type, gate.shape = line.type, line.shape


def _multiply(
    rewriter: Rewriter, value: ir.Value, uses: list[Use], by: Array, role: str
) -> ir.Value:
    layout, name = layout_of(value), f"{(value.producer() or value).name}/{role}"
    assert layout is not None
    constant = rewriter.constant(f"{name}/gain", by.reshape(-1, *[1] * (layout[0] - 2)))
    product = rewriter.add("Mul", [value, constant], name)
    product.type, product.shape = value.type, value.shape
    for node, index in uses:
        node.replace_input_with(index, product)
    return product
