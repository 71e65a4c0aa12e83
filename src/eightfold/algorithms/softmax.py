"""Removes no-op Reshapes around Softmax, which slow short sequences."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import name_of, operand, operator_of, rank_of, sole_consumer
from eightfold.graph.rewriter import Rewriter
from eightfold.passes import Draft
from eightfold.plan import Layer

_BROADCASTING = ("Add", "Div", "MatMul", "Mul", "Sub", "Where")
_LOOK_BACK = 6


def unflatten_softmaxes(draft: Draft, calibration: Calibration) -> Draft:
    """Upgrading an old opset wraps each Softmax of unknown rank in a Flatten and a Reshape."""
    graph, plan, rewriter = draft.graph, draft.plan, Rewriter(draft.graph)
    rounded = {site.tensor for site in plan.sites}
    dropped: set[str] = set()
    for node in list(graph.graph):
        wrapper = _wrapper_of(node)
        if wrapper and rounded.isdisjoint(name_of(operand(each)) for each in (node, *wrapper)):
            unflatten_softmax(rewriter, name_of(node))
            dropped.update(map(name_of, wrapper))
    why = "the Softmax beside it needs no flattening"
    layers = (
        Layer(x.name, x.op_type, "folded", why) if x.name in dropped else x for x in plan.layers
    )
    rewriter.finish()
    return replace(draft, plan=replace(plan, layers=tuple(layers)))


def unflatten_softmax(rewriter: Rewriter, softmax: str) -> None:
    rewriter.note("unflatten_softmax", softmax=softmax)
    wrapper = _wrapper_of(node := rewriter.nodes[softmax])
    assert wrapper is not None
    flatten, reshape = wrapper
    node.replace_input_with(0, flatten.inputs[0])
    node.outputs[0].shape = None
    rewriter.absorb(node, reshape)


def _wrapper_of(node: ir.Node) -> tuple[ir.Node, ir.Node] | None:
    if operator_of(node) != "Softmax" or node.attributes.get_int("axis", -1) != -1:
        return None
    flatten, reshape = operand(node).producer(), sole_consumer(node.outputs[0])
    if not (flatten and reshape) or (flatten.op_type, reshape.op_type) != ("Flatten", "Reshape"):
        return None
    scores, shape = operand(flatten), operand(reshape, 1).producer()
    is_undone = (
        shape and shape.op_type == "Shape" and not shape.attributes and operand(shape) is scores
    )
    is_last_axis = _rank(scores, _LOOK_BACK) == flatten.attributes.get_int("axis", 1) + 1
    return (flatten, reshape) if is_undone and is_last_axis else None


def _rank(value: ir.Value | None, steps: int) -> int | None:
    """Shape inference loses the rank at a computed Reshape, but a later Transpose tells it."""
    node = value.producer() if value else None
    if rank_of(value) is not None or node is None or not steps:
        return rank_of(value)
    if operator_of(node) == "Transpose":
        return len(node.attributes.get_ints("perm", [])) or None
    if operator_of(node) not in _BROADCASTING:
        return None
    ranks = [_rank(each, steps - 1) for each in node.inputs]
    known = [rank for rank in ranks if rank is not None and (rank > 1 or node.op_type != "MatMul")]
    return max(known) if len(known) == len(ranks) else None
