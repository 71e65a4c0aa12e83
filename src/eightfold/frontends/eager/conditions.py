"""Conditions on the sizes of a model's inputs, and the nodes that make a file fail outside them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from eightfold.graph.editing import Editor

PURPOSE = "eightfold.purpose"
"""A key of `node.meta`: the name of a node that tests sizes, which a runtime's error shows."""


class Axis(NamedTuple):
    input: str
    number: int


Sizes = Mapping[Axis, int]
Term = Any
"""An expression over sizes: a number, an `Axis`, or a tuple of an operator name and operands."""

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "Mod": operator.mod,
    "Max": max,
    "Min": min,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "And": operator.and_,
    "Or": operator.or_,
    "Quotient": operator.truediv,
    "Pow": operator.pow,
}
"""The binary operators of a `Term`, by ONNX name. More operands are reduced left to right."""
UNARY: dict[str, Callable[[Any], Any]] = {
    "Not": operator.not_,
    "Ceil": math.ceil,
    "Floor": math.floor,
    "Round": round,
    "Identity": lambda x: x,
}


@dataclass(frozen=True)
class Condition:
    """An assumption that the exporter made about the input sizes.

    Attributes:
        place: The user's line that led to it, as `users_line` words that.
        is_branch: Whether the user's own code asked, and not one of the framework's operators.
    """

    term: Term
    text: str
    place: str = ""
    is_branch: bool = False

    def holds(self, sizes: Sizes) -> bool:
        try:
            return bool(_value(self.term, sizes))
        except (ArithmeticError, TypeError):
            return False

    def axes(self) -> list[Axis]:
        return list(dict.fromkeys(_axes(self.term)))


def _value(term: Term, sizes: Sizes) -> Any:
    if isinstance(term, Axis):
        return sizes[term]
    if not isinstance(term, tuple):
        return term
    operands = [_value(each, sizes) for each in term[1:]]
    return UNARY[term[0]](*operands) if term[0] in UNARY else reduce(OPERATORS[term[0]], operands)


def _axes(term: Term) -> Iterator[Axis]:
    if isinstance(term, Axis):
        yield term
    elif isinstance(term, tuple):
        for each in term[1:]:
            yield from _axes(each)


def enforce(model: ir.Model, conditions: Sequence[Condition]) -> None:
    """Add nodes that make the model fail at run time when a size condition does not hold.

    ONNX has no assertion, and some runtimes let an index that is out of range pass. So each output
    is reshaped to its own shape, or if a condition fails, to one that cannot fit.
    """
    if not conditions:
        return
    editor, inputs = Editor(model.graph), {x.name: x for x in model.graph.inputs}

    def add(op_type: str, *operands: ir.Value, purpose: str = "", **attributes: Any) -> ir.Value:
        node = editor.node(op_type, operands, "sizes", **attributes)
        node.meta[PURPOSE] = purpose or f"sizes/{op_type}"
        return node.outputs[0]

    def emit(term: Term) -> ir.Value:
        """Add nodes that compute `term` in float32: portable, and exact up to 16 million."""
        if isinstance(term, Axis):
            size = add("Shape", inputs[term.input], start=term.number, end=term.number + 1)
            return add("Cast", size, to=ir.DataType.FLOAT)
        if not isinstance(term, tuple):
            return editor.constant("sizes", np.array([term], np.float32))
        operands = [emit(each) for each in term[1:]]
        if term[0] in ("Div", "Mod"):
            whole = add("Floor", add("Div", *operands))
            rest = add("Sub", operands[0], add("Mul", whole, operands[1]))
            return whole if term[0] == "Div" else rest
        if term[0] in UNARY:
            return add(term[0], *operands)
        op_type = "Div" if term[0] == "Quotient" else term[0]
        return reduce(lambda first, second: add(op_type, first, second), operands)

    broken = emit(("Not", ("And", *(each.term for each in conditions))))
    excess = add("Cast", broken, to=ir.DataType.INT64)
    one, minus_three = (editor.constant("sizes", [n]) for n in (1, -3))
    one_or_negative = add("Add", one, add("Mul", excess, minus_three))
    needs = "needs " + " and ".join(each.text for each in conditions)
    for output in list(model.graph.outputs):
        is_scalar = output.shape is not None and not output.shape.rank()
        shape = add("Add", one if is_scalar else add("Shape", output), excess)
        checked = add("Reshape", output, shape, purpose=needs)
        # OpenVINO's Reshape fails only on the first of repeated bad calls; its Expand always does.
        checked = add("Expand", checked, one_or_negative, purpose=needs)
        editor.reroute(output, add("Squeeze", checked) if is_scalar else checked, ())
    editor.finish()
    passes.ShapeInferencePass(strict_mode=False)(model)
