"""Flattens the bodies of If, Loop and Scan into the main graph, and nests them again.

In a flat graph every stage treats inner layers as it treats others, and sees which weights they
share. Markers, as in TensorFlow 1's control flow, say where each node belongs:

    token, *arguments = Begin(outer token)      opens a body
    inner = Enter(outer, token)                 for each tensor that the body reads from outside
    result = Exit(inner, token)                 for each of its outputs
    outputs = If(*inputs, *Begin's outputs, *results)

A node lies in the innermost body that its inputs come from, so new nodes need no marking.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import (
    Editor,
    input_of,
    is_constant,
    name_of,
    operand,
    rank_of,
    subgraphs_of,
)

_DOMAIN = "eightfold"
_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}

Body = tuple[ir.Node, ...]
"""The Begin nodes of the bodies that enclose a node, outermost first. Empty in the main graph."""


def is_marker(node: ir.Node) -> bool:
    """Whether the node is a Begin, Enter or Exit marker of a flattened body."""
    return node.domain == _DOMAIN and node.op_type not in _BODIES


def is_flattened(node: ir.Node) -> bool:
    """Whether the node is an If, a Loop or a Scan whose bodies were moved to the main graph."""
    return node.domain == _DOMAIN and node.op_type in _BODIES


def repeats(body: Body) -> bool:
    """Whether the body is inside a Loop or a Scan."""
    return any(_owning_control_flow_node(begin).op_type != "If" for begin in body)


def owner_name(body: Body) -> str:
    owner = _owning_control_flow_node(body[-1])
    return f"{owner.op_type} {owner.name!r}"


def flatten(model: ir.Model) -> None:
    """Flatten each body that has weights. The model cannot run until it is `nested` again."""
    waiting = [(node, None) for node in model.graph if has_inner_weights(node)]
    if not waiting:
        return
    model.opset_imports[_DOMAIN] = 1
    editor = Editor(model.graph)
    names = set(ir.convenience.create_value_mapping(model.graph, include_subgraphs=False))
    _flatten_bodies(waiting, editor, names)
    model.graph.sort()


def _flatten_bodies(
    nodes: Iterable[tuple[ir.Node, ir.Value | None]], editor: Editor, names: set[str]
) -> None:
    for node, outer in nodes:
        tokens, results = list[ir.Value](), list[ir.Value]()
        node.attributes["own_inputs"] = ir.AttrInt64("own_inputs", len(node.inputs))
        for attribute in _BODIES[node.op_type]:
            body = node.attributes.pop(attribute).as_graph()
            name, count = f"{node.name}/{attribute}", 1 + len(body.inputs)
            begin = editor.node("Begin", [outer] if outer else [], name, count)
            begin.domain, token, inner = _DOMAIN, begin.outputs[0], list(body)
            tokens += begin.outputs
            results += _move_out(body, begin, editor, names)
            _flatten_bodies([(x, token) for x in inner if has_inner_weights(x)], editor, names)
        inputs = [*node.inputs, *tokens, *results]
        node.domain = _DOMAIN
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)


def has_inner_weights(node: ir.Node) -> bool:
    if node.domain or node.op_type not in _BODIES:
        return False
    inner = (x for body in subgraphs_of(node) for x in body.all_nodes())
    return any(is_constant(v) and (rank_of(v) or 0) > 1 for x in inner for v in x.inputs)


def _move_out(body: ir.Graph, begin: ir.Node, editor: Editor, names: set[str]) -> list[ir.Value]:
    """Move a body's nodes and constants to the main graph, and return its Exits."""
    graph, (token, *arguments) = editor.graph, begin.outputs

    def marked(op_type: str, value: ir.Value) -> ir.Value:
        marker = editor.node(op_type, [value, token], f"{begin.name}/{op_type.lower()}")
        marker.domain = _DOMAIN
        return _copy_type_and_shape(marker.outputs[0], value)

    own, entered = {body, *body.subgraphs()}, dict[ir.Value, ir.Value]()

    def inside(value: ir.Value | None) -> ir.Value | None:
        if value is None or value.graph in own or is_constant(value):
            return value
        return entered.get(value) or entered.setdefault(value, marked("Enter", value))

    for node in body.all_nodes():
        for index, value in enumerate(node.inputs):
            node.replace_input_with(index, inside(value))
    results = [marked("Exit", inside(value) or value) for value in body.outputs]
    nodes, constants = list(body), list(body.initializers.values())
    for old, new in zip(body.inputs, arguments, strict=True):
        old.replace_all_uses_with(_copy_type_and_shape(new, old), replace_graph_outputs=True)
    body.outputs.clear()
    body.initializers.clear()
    body.remove(nodes)
    # Rename clashing tensors, since two bodies may use the same name.
    for value in (*constants, *(value for node in nodes for value in node.outputs)):
        if value.name in names:
            value.name = editor.value_names.fresh(name_of(value))
        names.update(filter(None, [value.name]))
    for value in constants:
        graph.register_initializer(value)
    graph.extend(nodes)
    return results


def bodies_of(graph: ir.Graph) -> dict[ir.Node, Body]:
    """Map each node of a flattened, sorted graph to the body that it belongs in."""
    bodies: dict[ir.Node, Body] = {}
    for node in graph:
        producers = (value.producer() for value in _reads(node) if not is_constant(value))
        around = [bodies.get(x) if x else () for x in producers]
        deepest = max((x for x in around if x is not None), key=len, default=None)
        if node.domain == _DOMAIN and node.op_type == "Begin":
            bodies[node] = (*(deepest or ()), node)
        elif is_flattened(node):
            bodies[node] = bodies[_begin_markers(node)[0]][:-1]
        elif deepest is not None:
            bodies[node] = deepest
    for node in reversed(graph):  # A node with only constant inputs goes into its consumers' body.
        if node not in bodies:
            bodies[node] = _body_of_consumers(node.outputs, bodies)
    return bodies


def nested(model: ir.Model) -> ir.Model:
    """A runnable copy with the control-flow bodies nested again; the model itself if not flat.

    An inner tensor may be among the outputs. It is empty if its branch is not taken, or in a loop.
    """
    if _DOMAIN not in model.opset_imports:
        return model
    model = model.clone()
    del model.opset_imports[_DOMAIN]
    graph = model.graph
    editor, bodies = Editor(graph), bodies_of(graph)
    for position, value in enumerate(graph.outputs):
        if (node := value.producer()) and bodies[node]:
            graph.outputs[position] = _expose_in_main_graph(value, bodies[node], editor)
    graph.sort()
    bodies, contents = bodies_of(graph), dict[ir.Node | None, list[ir.Node]]()
    for node in graph:
        contents.setdefault(bodies[node][-1] if bodies[node] else None, []).append(node)
    constants: dict[ir.Node, list[ir.Value]] = {}
    for value in list(graph.initializers.values()):
        if not value.is_graph_input() and (body := _body_of_consumers([value], bodies)):
            constants.setdefault(body[-1], []).append(graph.initializers.pop(name_of(value)))
    for node in list(filter(is_flattened, graph)):
        begins = _begin_markers(node)
        results = [_exit_markers(node, begin) for begin in begins]
        node.domain = ""
        node.resize_inputs(node.attributes.pop("own_inputs").as_int())
        for name, begin, exits in zip(_BODIES[node.op_type], begins, results, strict=True):
            subgraph = _subgraph(graph, contents[begin], exits, constants.get(begin, []))
            node.attributes[name] = ir.AttrGraph(name, subgraph)
    return model


def _subgraph(
    graph: ir.Graph, nodes: list[ir.Node], exits: list[ir.Node], constants: list[ir.Value]
) -> ir.Graph:
    begin, *others = nodes
    graph.remove(nodes)
    inputs = [_copy_type_and_shape(ir.Value(name=value.name), value) for value in begin.outputs[1:]]
    ir.convenience.replace_all_uses_with(begin.outputs[1:], inputs)
    kept = [node for node in others if not is_marker(node)]
    for node in others:
        if node.domain == _DOMAIN and node.op_type == "Enter":
            node.outputs[0].replace_all_uses_with(operand(node))
    own, outputs = {value for node in kept for value in node.outputs}, list[ir.Value]()
    for node in exits:
        if (result := operand(node)) in own and result not in outputs:
            outputs.append(_copy_type_and_shape(result, node.outputs[0]))
        else:
            kept.append(ir.node("Identity", [result], name=node.name))
            outputs.append(_copy_type_and_shape(kept[-1].outputs[0], node.outputs[0]))
            outputs[-1].name = node.outputs[0].name
    for marker in filter(is_marker, nodes):
        marker.resize_inputs(0)
    return ir.Graph(inputs, outputs, nodes=kept, initializers=constants, name=begin.name)


def _expose_in_main_graph(value: ir.Value, body: Body, editor: Editor) -> ir.Value:
    """Expose a tensor from inside a body in the main graph, under the same name."""
    name, producer = name_of(value), value.producer()
    inner = operand(producer) if producer and producer.op_type == "Exit" else value
    if value.dtype is None:  # Both branches of an If must output the same type.
        inner = editor.add("Cast", [inner], f"{name}/cast", to=ir.DataType.FLOAT)
    dtype = value.dtype or ir.DataType.FLOAT
    empty = editor.constant("nothing", np.empty(0, dtype.numpy()))
    if repeats(body):
        inner = editor.add("Identity", [empty], f"{name}/nothing")
    for begin in () if repeats(body) else reversed(body):
        owner = _owning_control_flow_node(begin)
        for each in _begin_markers(owner):
            result = editor.node("Exit", [inner if each is begin else empty, each.outputs[0]], name)
            result.domain, result.outputs[0].dtype = _DOMAIN, dtype
            owner.resize_inputs(len(owner.inputs) + 1)
            owner.replace_input_with(len(owner.inputs) - 1, result.outputs[0])
        owner.resize_outputs(len(owner.outputs) + 1)
        inner = owner.outputs[-1]
        inner.name = editor.value_names.fresh(name)
    value.name, inner.name, inner.dtype = inner.name, name, dtype
    return inner


def _owning_control_flow_node(begin: ir.Node) -> ir.Node:
    return next(node for node in begin.outputs[0].consumers() if node.op_type in _BODIES)


def _markers(owner: ir.Node, op_type: str) -> list[ir.Node]:
    added = owner.inputs[owner.attributes.get_int("own_inputs", 0) :]
    nodes = (value.producer() for value in added if value)
    return list(dict.fromkeys(node for node in nodes if node and node.op_type == op_type))


def _begin_markers(owner: ir.Node) -> list[ir.Node]:
    return _markers(owner, "Begin")


def _exit_markers(owner: ir.Node, begin: ir.Node) -> list[ir.Node]:
    return [node for node in _markers(owner, "Exit") if input_of(node, 1) is begin.outputs[0]]


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """The node's inputs, plus the outer tensors that its subgraphs capture."""
    inner = (x for subgraph in subgraphs_of(node) for x in subgraph.all_nodes())
    return (v for x in (node, *inner) for v in x.inputs if v and v.graph is node.graph)


def _body_of_consumers(values: Iterable[ir.Value], bodies: dict[ir.Node, Body]) -> Body:
    """The innermost body that holds all consumers of `values`; a subgraph counts as outermost."""
    around: list[Body] = []
    for value in values:
        if value.is_graph_output():
            around.append(())
        for node in value.consumers():
            body = bodies.get(node, ())
            around.append(body[:-1] if is_marker(node) and node.op_type == "Enter" else body)
    return tuple(x[0] for x in zip(*around, strict=False) if len(set(x)) == 1)


def _copy_type_and_shape(value: ir.Value, other: ir.Value) -> ir.Value:
    value.type, value.shape = other.type, other.shape
    return value
