"""Folds the weights that a model computes from constants, as in weight standardization.

General constant folding skips large tensors, and operators with several outputs. A layer can only
be quantized once its weights are one constant, so these are folded whatever computes them.
"""

from collections.abc import Sequence

import onnx_ir as ir

from eightfold.graph.editing import is_float, operator_of, recast, subgraphs_of
from eightfold.graph.session import Session
from eightfold.graph.weights import PRODUCTS, WITHOUT_KERNEL

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")


def fold_computed_weights(model: ir.Model) -> bool:
    """Replace each layer's computed weights and bias by constants. Returns whether any was."""
    computed: dict[ir.Node, None] = {}  # In the graph's order.
    wanted: dict[ir.Value, None] = {}
    for node in model.graph.all_nodes():
        if _is_constant_expression(node, computed):
            computed[node] = None
        else:
            operands = (x for x in _weight_operands(node) if x and x.producer() in computed)
            wanted |= dict.fromkeys(x for x in operands if is_float(x) and x.const_value is None)
    for value in wanted:
        ancestors = _ancestors(value)
        is_table = all(reader.op_type == "Gather" for reader in value.consumers())
        if is_table and any(node.op_type in ("Cos", "Sin") for node in ancestors):
            continue  # A table of positions is smaller, and more precise, as its formula.
        result = evaluated(model, [node for node in computed if node in ancestors], value)
        maker = value.producer()
        assert maker is not None
        if len(maker.outputs) == 1:
            recast(maker, "Constant", [], value=result)
        else:
            maker.append(constant := ir.node("Constant", [], {"value": result}))
            stored = constant.outputs[0]
            stored.type, stored.shape, stored.const_value = value.type, value.shape, result
            for reader, index in list(value.uses()):
                reader.replace_input_with(index, stored)
    return bool(wanted)


def evaluated(model: ir.Model, nodes: Sequence[ir.Node], value: ir.Value) -> ir.TensorProtocol:
    """Compute `value` in ONNX Runtime, from `nodes` that read only constants and each other."""
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports))
    copies: dict[ir.Value | None, ir.Value | None] = {None: None}
    for node in nodes:
        for given in node.inputs:
            if given is not None and given not in copies:
                copies[given] = copy = ir.val(f"given_{len(copies)}", const_value=given.const_value)
                graph.register_initializer(copy)
        inputs, count = [copies[x] for x in node.inputs], len(node.outputs)
        graph.append(twin := ir.node(node.op_type, inputs, node.attributes, num_outputs=count))
        copies.update(zip(node.outputs, twin.outputs, strict=True))
    graph.outputs.extend(filter(None, [copies[value]]))
    (result,) = Session(ir.Model(graph, ir_version=model.ir_version))({})
    return ir.tensor(result)


def _is_constant_expression(node: ir.Node, computed: dict[ir.Node, None]) -> bool:
    if node.domain or node.op_type.startswith(_RANDOM) or any(True for _ in subgraphs_of(node)):
        return False
    return all(
        x.producer() in computed or (x.const_value is not None and not x.is_graph_input())
        for x in node.inputs
        if x is not None
    )


def _weight_operands(node: ir.Node) -> Sequence[ir.Value | None]:
    if operator_of(node) == "Gather":
        return node.inputs[:1]
    return node.inputs[:4] if operator_of(node) in (*PRODUCTS, *WITHOUT_KERNEL) else ()


def _ancestors(value: ir.Value) -> set[ir.Node]:
    """The nodes that compute a value from constants."""
    waiting, nodes = [value], set[ir.Node]()
    for each in waiting:
        if each.const_value is None and (node := each.producer()) and node not in nodes:
            nodes.add(node)
            waiting += filter(None, node.inputs)
    return nodes
