"""Transpose hoisting: makes an image channels-first before the arithmetic that normalizes it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import (
    constant_of,
    is_constant,
    name_of,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.rewriter import Rewriter
from eightfold.passes import Draft

_MOST_COLOURS = 4
_CHANNELS_FIRST = [0, 3, 1, 2]


def hoist_transposes(draft: Draft, calibration: Calibration) -> Draft:
    """Arithmetic with a constant for each colour is many times slower where colours come last."""
    graph, plan, rewriter = draft.graph, draft.plan, Rewriter(draft.graph)
    rounded = {site.tensor for site in plan.sites}
    for node in list(graph.graph):
        if operator_of(node) == "Transpose" and (steps := _arithmetic_before(node)):
            constants = [constant_of(step.inputs[1]) for step in steps]
            is_slow = any(c is not None and 1 < c.size <= _MOST_COLOURS for c in constants)
            if is_slow and rounded.isdisjoint(
                value.name for step in steps for value in (operand(step), step.outputs[0])
            ):
                transpose_early(rewriter, name_of(node))
    rewriter.finish()
    return draft


def transpose_early(rewriter: Rewriter, transpose: str) -> None:
    """Move a Transpose to channels-first above the constant arithmetic before it."""
    rewriter.note("transpose_early", transpose=transpose)
    node = rewriter.nodes[transpose]
    steps = _arithmetic_before(node)
    moved, last = node.outputs[0], steps[0].outputs[0]
    moved.replace_all_uses_with(last, replace_graph_outputs=True)
    moved.name, last.name = last.name, moved.name
    node.replace_input_with(0, steps[-1].inputs[0])
    steps[-1].replace_input_with(0, moved)
    for step in steps:
        step.outputs[0].shape = moved.shape
        by_colour = np.asarray(constant_of(step.inputs[1])).reshape(-1, 1, 1)
        rewriter.set_constant(step, 1, by_colour, "by")


def _arithmetic_before(transpose: ir.Node) -> list[ir.Node]:
    """Last first."""
    steps, reader = [], transpose
    if list(transpose.attributes.get_ints("perm", [])) != _CHANNELS_FIRST:
        return []
    while (node := operand(reader).producer()) and sole_consumer(operand(reader)) is reader:
        if operator_of(node) not in ("Add", "Div", "Mul", "Sub") or is_constant(node.inputs[0]):
            break
        constant, shape = constant_of(node.inputs[1]), operand(node).shape
        if constant is None or shape is None or len(shape) != len(_CHANNELS_FIRST):
            break
        if constant.size > 1 and not constant.size == constant.shape[-1] == shape[-1]:
            break
        steps.append(reader := node)
    return steps
