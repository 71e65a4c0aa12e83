"""Exports `torch.cond` as an If.

PyTorch traces the branches with Dynamo, which cannot follow the calls that give nodes their names.
So both branches are traced in line, and then moved into the If that chooses between them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from eightfold.graph.editing import subgraphs_of

_DOMAIN, _CHOICE = "eightfold", "Choice"


def both_branches(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()
) -> Any:
    """Stands in for `torch.cond`. A marker node reads the condition and both branches' results."""
    if isinstance(pred, bool | int | float):
        return (true_fn if pred else false_fn)(*operands)
    first, structure = pytree.tree_flatten(true_fn(*operands))
    second = pytree.tree_leaves(false_fn(*operands))
    if [x.shape for x in first] != [x.shape for x in second]:
        raise ValueError("The branches of torch.cond must give tensors of the same shapes")
    pred = pred if torch.is_tensor(pred) else torch.scalar_tensor(pred, dtype=torch.bool)
    results = torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::{_CHOICE}",
        [pred.to(torch.bool), *first, *second],
        dtypes=[x.dtype for x in first],
        shapes=[x.shape for x in first],
        version=1,
    )
    return pytree.tree_unflatten([x.to(first[0].device) for x in results], structure)


def nest_branches(model: ir.Model) -> None:
    """Turn each marker into an If. An inner one comes first, and then moves with its branch."""
    for node in [x for x in model.graph if (x.domain, x.op_type) == (_DOMAIN, _CHOICE)]:
        count = len(node.outputs)
        sides = {"then_branch": node.inputs[1 : 1 + count], "else_branch": node.inputs[1 + count :]}
        ends = {name: [ir.node("Identity", [x]) for x in side] for name, side in sides.items()}
        node.domain, node.op_type = "", "If"
        node.resize_inputs(1)
        for name, last in ends.items():
            nodes = _only_needed_by(last, model.graph)
            model.graph.remove(nodes)
            outputs = [each.outputs[0] for each in last]
            for at, (output, result) in enumerate(zip(outputs, node.outputs, strict=True)):
                output.name, output.type = f"{result.name}_{name}_{at}", result.type
            body = ir.Graph([], outputs, nodes=[*nodes, *last], name=f"{node.name}_{name}")
            node.attributes[name] = ir.AttrGraph(name, body)
    model.opset_imports.pop(_DOMAIN, None)


def _only_needed_by(ends: Sequence[ir.Node], graph: ir.Graph) -> list[ir.Node]:
    """The graph's nodes, in order, whose results lead to `ends` and nowhere else."""
    inside, found = set(ends), []
    for node in reversed(graph):
        readers = {reader for value in node.outputs for reader in value.consumers()}
        if readers and readers <= inside and not any(x.is_graph_output() for x in node.outputs):
            found.append(node)
            inside.update([node], *(body.all_nodes() for body in subgraphs_of(node)))
    return found[::-1]
