"""Finds GELU where it is spelled with Erf, which LiteRT lacks."""

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import Editor, constant_of, operand, operator_of, recast, sole_consumer


def join_gelus(graph: ir.Graph) -> None:
    """x * (1 + erf(x / sqrt(2))) * k, in any order, where smoothing may have changed k from 1/2."""
    editor = Editor(graph)
    for erf in [node for node in graph if operator_of(node) == "Erf"]:
        (x, slope), add = _scaled(operand(erf)), sole_consumer(erf.outputs[0])
        terms = add.inputs if add and operator_of(add) == "Add" else ()
        if not (add and any(_is(constant_of(v), 1) for v in terms) and _is(slope, 0.5**0.5)):
            continue
        last, gain, has_x = add, np.array(2, np.float32), False
        while (step := sole_consumer(last.outputs[0])) and operator_of(step) == "Mul":
            other = operand(step, int(step.inputs[0] is last.outputs[0]))
            source, factor = (x, np.float32(1)) if other is x else _scaled(other)
            if (constant := constant_of(other)) is None and (has_x or source is not x):
                break
            last, has_x = step, has_x or constant is None
            gain = gain * (factor if constant is None else constant)
        if has_x and _is(gain, 1):
            recast(last, "Gelu", [x])
        elif has_x:
            gelu = editor.add("Gelu", [x], f"{last.name}/gelu")
            recast(last, "Mul", [gelu, editor.constant(f"{last.name}/gain", gain)])
    editor.finish()


def _scaled(value: ir.Value) -> tuple[ir.Value, Array]:
    """A tensor and the constant that it is multiplied by."""
    node = value.producer()
    for index in {"Mul": (1, 0), "Div": (1,)}.get(operator_of(node), ()):
        if node and (constant := constant_of(node.inputs[index])) is not None:
            return operand(node, 1 - index), 1 / constant if node.op_type == "Div" else constant
    return value, np.ones((), np.float32)


def _is(constant: Array | np.floating | None, number: float) -> bool:
    return constant is not None and constant.size == 1 and abs(constant.item() - number) < 1e-5
