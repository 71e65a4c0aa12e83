"""Fuses a GELU that is written with Erf, which LiteRT lacks, into one Gelu node."""

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import Editor, constant_of, operand, operator_of, recast, sole_consumer


def join_gelus(graph: ir.Graph) -> None:
    """Fuse x * (1 + erf(x / sqrt(2))) * k, in any order. Smoothing may have changed k from 1/2."""
    editor = Editor(graph)
    for erf in [node for node in graph if operator_of(node) == "Erf"]:
        (x, slope), add = _split_constant_factor(operand(erf)), sole_consumer(erf.outputs[0])
        terms = add.inputs if add and operator_of(add) == "Add" else ()
        adds_one = any(_is_scalar_close_to(constant_of(term), 1) for term in terms)
        if not (add and adds_one and _is_scalar_close_to(slope, 0.5**0.5)):
            continue
        last, multiplier, has_x = add, np.array(2, np.float32), False
        while (step := sole_consumer(last.outputs[0])) and operator_of(step) == "Mul":
            other = operand(step, int(step.inputs[0] is last.outputs[0]))
            source, factor = (x, np.float32(1)) if other is x else _split_constant_factor(other)
            if (constant := constant_of(other)) is None and (has_x or source is not x):
                break
            last, has_x = step, has_x or constant is None
            multiplier = multiplier * (factor if constant is None else constant)
        if has_x and _is_scalar_close_to(multiplier, 1):
            recast(last, "Gelu", [x])
        elif has_x:
            gelu = editor.add("Gelu", [x], f"{last.name}/gelu")
            recast(last, "Mul", [gelu, editor.constant(f"{last.name}/gain", multiplier)])
    editor.finish()


def _split_constant_factor(value: ir.Value) -> tuple[ir.Value, Array]:
    """Split `value` into a tensor and the constant factor that multiplies it, by default 1."""
    node = value.producer()
    for index in {"Mul": (1, 0), "Div": (1,)}.get(operator_of(node), ()):
        if node and (constant := constant_of(node.inputs[index])) is not None:
            return operand(node, 1 - index), 1 / constant if node.op_type == "Div" else constant
    return value, np.ones((), np.float32)


def _is_scalar_close_to(constant: Array | np.floating | None, number: float) -> bool:
    return constant is not None and constant.size == 1 and abs(constant.item() - number) < 1e-5
