"""Helpers to query and edit an `onnx_ir` graph."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array

Use = tuple[ir.Node, int]
"""A node, and the index of one of its inputs."""

_FLOAT_TENSOR = ir.TensorType(ir.DataType.FLOAT)


def name_of(item: ir.Node | ir.Value) -> str:
    """The name of a node or a value, which loading guarantees to be set."""
    assert item.name is not None
    return item.name


def operator_of(node: ir.Node | None) -> str:
    """The operator's name, with its domain unless it is standard. Empty for no node."""
    if node is None:
        return ""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    """The node's input at `index`, or `None` if that optional input is absent."""
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """The node's required input at `index`."""
    value = node.inputs[index]
    assert value is not None
    return value


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def constant_of(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.type == _FLOAT_TENSOR


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The one node that reads `value`, if nothing else does."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    node = next(iter(uses)).node
    return node if node.graph is value.graph else None


def clamp_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """The limits of a Relu, or of a Clip whose limits are constant."""
    if node is None or operator_of(node) not in ("Relu", "Clip"):
        return None
    bounds = [0.0 if node.op_type == "Relu" else -np.inf, np.inf]
    for side in (0, 1):
        if given := input_of(node, side + 1):
            if (limit := constant_of(given)) is None:
                return None
            bounds[side] = float(limit.item())
    return bounds[0], bounds[1]


def clamped_output(node: ir.Node) -> ir.Value:
    """The output of the Relu or Clip that alone reads the node, or else the node's own."""
    clamp = sole_consumer(node.outputs[0])
    return (clamp if clamp and clamp_bounds(clamp) else node).outputs[0]


def is_padded(node: ir.Node) -> bool:
    """Whether a convolution or a pooling pads its input."""
    is_same = node.attributes.get_string("auto_pad", "NOTSET").startswith("SAME")
    return is_same or any(node.attributes.get_ints("pads", []))


def reduced_axes(node: ir.Node) -> list[int]:
    """A reduction's axes, which an attribute or an input gives. Empty if they are not known."""
    given = constant_of(input_of(node, 1))
    return list(node.attributes.get_ints("axes", ()) if given is None else given.ravel().tolist())


def swap_with_reader(first: ir.Node, second: ir.Node) -> None:
    """Swap `first` with its only consumer, `second`. Each node keeps its own output value."""
    second.outputs[0].replace_all_uses_with(first.outputs[0])
    second.replace_input_with(0, first.inputs[0])
    first.replace_input_with(0, second.outputs[0])
    first.outputs[0].type = second.outputs[0].type = None


def subgraphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def drop_unread_constants(graph: ir.Graph) -> None:
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del graph.initializers[name]


values_by_name = partial(ir.convenience.create_value_mapping, include_subgraphs=False)


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._suffixes = dict.fromkeys(taken, 0)

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._suffixes:
            self._suffixes[wish] += 1
            name = f"{wish}_{self._suffixes[wish]}"
        self._suffixes[name] = 0
        return name


class Editor:
    """Adds nodes and constants under fresh names. Call `finish` to put the graph in order."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        graphs = (graph, *graph.subgraphs())
        self.value_names = Names(name for each in graphs for name in values_by_name(each))
        self.node_names = Names(node.name for node in graph.all_nodes())

    def constant(self, name: str, array: Any) -> ir.Value:
        # Test for NumPy arrays first, since `isinstance` on a protocol is slow.
        is_numpy = isinstance(array, np.ndarray | np.generic)
        is_tensor = not is_numpy and isinstance(array, ir.TensorProtocol)
        tensor = array if is_tensor else ir.tensor(np.asarray(array))
        value = ir.Value(name=self.value_names.fresh(name), const_value=tensor)
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        self.graph.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        count: int = 1,
        **attrs: Any,
    ) -> ir.Node:
        node = ir.node(op_type, inputs, attrs, num_outputs=count, name=self.node_names.fresh(name))
        for output in node.outputs:
            output.name = self.value_names.fresh(name)
        self.graph.append(node)
        return node

    def add(
        self, op_type: str, inputs: Sequence[ir.Value | None], name: str, **attributes: Any
    ) -> ir.Value:
        """Add a node with one output, and return that output."""
        return self.node(op_type, inputs, name, **attributes).outputs[0]

    def set_constant(self, node: ir.Node, index: int, array: Array, role: str) -> None:
        """Give `node` a constant input, leaving other readers of the old one alone."""
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        if old is not None and old.is_initializer() and sole_consumer(old) is node:
            old.const_value, old.shape = ir.tensor(array), ir.Shape(array.shape)
        else:
            node.replace_input_with(index, self.constant(f"{node.name}/{role}", array))

    def absorb(self, host: ir.Node, follower: ir.Node) -> None:
        """Remove `follower`; the host's output takes over its name and its readers."""
        kept, dropped = host.outputs[0], follower.outputs[0]
        dropped.replace_all_uses_with(kept, replace_graph_outputs=True)
        self.graph.remove(follower, safe=True)
        kept.name = dropped.name
        kept.shape = dropped.shape or kept.shape

    def reroute(self, old: ir.Value, new: ir.Value, readers: Iterable[Use]) -> None:
        """Have `readers` read `new`. If `old` is a model output, `new` takes its name and place."""
        for node, index in readers:
            node.replace_input_with(index, new)
        if old.is_graph_output() and not old.is_graph_input():
            new.name, old.name = old.name, self.value_names.fresh(f"{old.name}/float")
            new.type, new.shape = new.type or old.type, old.shape
            for position, output in enumerate(self.graph.outputs):
                if output is old:
                    self.graph.outputs[position] = new

    def finish(self) -> None:
        """Sort the nodes, and drop whatever no output depends on."""
        self.graph.sort()
        for node in reversed(self.graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                self.graph.remove(node, safe=True)
        drop_unread_constants(self.graph)


def recast(node: ir.Node, op_type: str, inputs: Sequence[ir.Value], **attributes: Any) -> None:
    """Change a node's operator, inputs and attributes in place, keeping its name and output."""
    node.op_type = op_type
    node.attributes.clear()
    node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(attributes)})
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
