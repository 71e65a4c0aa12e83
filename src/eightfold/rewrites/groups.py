"""Equalization groups: the tensors whose channels can only be scaled together.

With a positive scale s for each channel, f(s x) = s f(x) for Relu, pooling and the like,
s x + s y = s (x + y), and (s x) gate = s (x gate). So the scales pass through all of those.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from eightfold.graph.curves import layout_of
from eightfold.graph.editing import (
    Use,
    clamp_bounds,
    constant_of,
    input_of,
    is_constant,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.folding import affine_of
from eightfold.graph.weights import Weights
from eightfold.placement.operators import NORMALIZATIONS

_RESHAPES = ("Flatten", "Reshape", "Squeeze")
_RECTIFIERS = ("LeakyRelu", "MaxPool", "Relu")
_HOMOGENEOUS = (
    *_RECTIFIERS,
    *_RESHAPES,
    "AveragePool",
    "GlobalAveragePool",
    "Identity",
    "PRelu",
    "Resize",
)
GATES = {"HardSigmoid": (0.2, 0.5), "HardSwish": (1 / 6, 0.5), "Sigmoid": (1.0, 0.0)}
"""The gates that can undo smoothing in their own affine, with their default slope and offset."""


@dataclass
class Group:
    """An equalization group: `tensors` that share smoothing scales, and the nodes around them.

    Attributes:
        makers: The layers whose outputs take the scales, in their weights and biases.
        vectors: Other constants that take them, with one value for each channel.
        entries: The tensors that need a Mul to take them.
        readers: The layers whose weights undo them.
        gates: The gates that undo them, by a slope for each channel.
        exits: The readers that need a Mul to undo them, by the tensor that they read.
        ceiling: The upper limit of a Clip on the way, which no scale may push a channel into.
    """

    tensors: list[ir.Value]
    makers: list[ir.Node] = field(default_factory=list)
    vectors: list[Use] = field(default_factory=list)
    entries: list[ir.Value] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)
    gates: list[ir.Node] = field(default_factory=list)
    exits: dict[ir.Value, list[Use]] = field(default_factory=dict)
    ceiling: float = np.inf

    @classmethod
    def of(cls, tensors: Sequence[ir.Value], gates: Collection[str | None]) -> "Group":
        """Build the group of tensors from `groups_of`. Only the named `gates` may be rewritten."""
        group, inside = cls(list(tensors)), set(tensors)

        def is_inside(node: ir.Node) -> bool:
            is_listed = node.op_type != "HardSwish" or node.name in gates
            through = carried(node) if is_listed else []
            return bool(through) and inside.issuperset([*through, node.outputs[0]])

        for value in tensors:
            node = value.producer()
            if node and _can_absorb_scales(node):
                group.makers.append(node)
            elif not (node and is_inside(node)):
                group.entries.append(value)
            for reader, index in value.uses():
                passes_on = is_inside(reader) and value in carried(reader)
                if reader.name in gates:
                    group.gates.append(reader)
                elif index == 0 and _can_absorb_scales(reader):
                    group.readers.append(reader)
                elif operator_of(reader) != "Shape" and not passes_on:
                    group.exits.setdefault(value, []).append((reader, index))
        return group


def groups_of(graph: ir.Graph, may_cross: Callable[[ir.Node], bool]) -> Iterator[list[ir.Value]]:
    """The tensors of each group that a convolution writes or reads, in the graph's order."""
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
    """The inputs whose smoothing scales pass on to the node's result, if they all have the same."""
    operator = operator_of(node)
    inputs = [value for value in node.inputs if value is not None]
    if operator == "Mul":
        inputs = [value for value in inputs if not (is_constant(value) or _is_gate_output(value))]
        inputs = inputs if len(inputs) == 1 else []
    elif operator in _HOMOGENEOUS or operator == "HardSwish" or clamp_bounds(node) == (0, np.inf):
        inputs = inputs[:1]
    elif operator != "Add":
        return []
    if len(node.outputs) != 1 or not inputs or any(map(is_constant, inputs)):
        return []
    result, layouts = layout_of(node.outputs[0]), [layout_of(value) for value in inputs]
    if operator in _RESHAPES:  # A reshape keeps the channels only after global pooling.
        is_pooled = operator_of(inputs[0].producer()) == "GlobalAveragePool"
        fits = is_pooled and result and layouts[0] and result == (2, layouts[0][1])
    else:  # Equal layouts rule out a sum that broadcasts over the channels.
        mode = node.attributes.get_string("coordinate_transformation_mode")
        fits = result and set(layouts) == {result} and mode != "tf_crop_and_resize"
    return inputs if fits else []


def _is_gate_output(value: ir.Value) -> bool:
    node = value.producer()
    return operator_of(node) in ("HardSigmoid", "Sigmoid") or clamp_bounds(node) == (0, 1)


def _can_absorb_scales(node: ir.Node) -> bool:
    """Whether smoothing scales can fold into the node's unshared constants, on either side."""
    if operator_of(node) == "BatchNormalization":
        return len(node.outputs) == 1 and affine_of(node) is not None
    weights = Weights.of(node)
    if weights is None or not weights.takes_bias or node.attributes.get_int("transA"):
        return False
    return sole_consumer(weights.value) is node and not (weights.axis and weights.groups > 1)


def by_input(layers: Sequence[Weights]) -> dict[ir.Value, list[Weights]]:
    siblings: dict[ir.Value, list[Weights]] = {}
    for layer in layers:
        siblings.setdefault(operand(layer.node), []).append(layer)
    return siblings


def group_before(layers: Sequence[Weights]) -> Group | None:
    """The chain from the layers' common input back to constants that smoothing can fold into.

    There is none if any other node reads a tensor on the way.
    """
    first = layers[0]
    is_conv, channels = first.node.op_type == "Conv", first.input_channels * first.groups
    group, value = Group([], readers=[layer.node for layer in layers]), operand(first.node)
    readers = group.readers
    while _is_only_read_by(value, readers) and (node := value.producer()):
        group.tensors.append(value)
        operator, readers = operator_of(node), [node]
        if weights := Weights.of(node):
            group.makers.append(node)
            # An Add on the way may have broadcast one output over all the channels.
            is_as_wide = weights.shape[weights.axis] == channels
            return group if is_as_wide and _can_scale_outputs(weights, is_conv) else None
        vectors = [] if is_conv else _per_channel_constants(node, channels)
        group.vectors += vectors
        if vectors and operator != "Add":
            return group
        bounds = clamp_bounds(node)
        if bounds and bounds[0] == 0:
            group.ceiling = min(group.ceiling, bounds[1])
        elif not (vectors or operator in _RECTIFIERS) or len(node.outputs) > 1:
            return None
        if operator == "MaxPool" and not is_conv:
            return None
        value = operand(node, 1 - vectors[0][1] if vectors else 0)
    return None


def _is_only_read_by(value: ir.Value, readers: Collection[ir.Node]) -> bool:
    others = (node for node, _ in value.uses() if operator_of(node) != "Shape")
    return not value.is_graph_output() and all(node in readers for node in others)


def _per_channel_constants(node: ir.Node, channels: int) -> list[Use]:
    """The per-channel constants of a node that scales or shifts the last axis."""
    operator = operator_of(node)
    if operator in NORMALIZATIONS and node.attributes.get_int("axis", -1) == -1:
        indices = [index for index in (1, 2) if input_of(node, index)]
    elif operator in ("Add", "Mul"):
        indices = [index for index in (0, 1) if is_constant(node.inputs[index])][:1]
    else:
        return []
    constants = (constant_of(node.inputs[index]) for index in indices)
    fit = all(c is not None and c.shape[-1:] == (c.size,) == (channels,) for c in constants)
    return [(node, index) for index in indices] if fit else []


def _can_scale_outputs(weights: Weights, is_conv: bool) -> bool:
    node = weights.node
    is_same_layout = node.op_type in (("Conv",) if is_conv else ("Gemm", "MatMul"))
    has_plain_bias = weights.takes_bias or node.op_type == "MatMul"
    return is_same_layout and has_plain_bias and sole_consumer(weights.value) is node
