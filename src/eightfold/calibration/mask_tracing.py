"""Traces a mask input through the graph, to find which value hides tokens, and of which input."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.attention import HIDING_SCORE
from eightfold.graph.editing import constant_of, is_constant, name_of
from eightfold.graph.input_uses import REARRANGING, SHAPE_READERS, SOFTMAXES, readers_beyond

# Each operator's function, and the values that stand in for operands that do not come from the
# mask, such as scores or a causal mask: values that hide nothing.
_ELEMENTWISE: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "Add": (np.add, (0, 0)),
    "Sub": (np.subtract, (0, 0)),
    "Mul": (np.multiply, (1, 1)),
    "Div": (np.divide, (1, 1)),
    "Min": (np.minimum, (0, 0)),
    "Max": (np.maximum, (-np.inf, -np.inf)),
    "Neg": (np.negative, (0,)),
    "Log": (np.log, (1,)),
    "Not": (np.logical_not, (0,)),
    "And": (np.logical_and, (1, 1)),
    "Or": (np.logical_or, (0, 0)),
    "Equal": (np.equal, (np.nan, np.nan)),
    "Greater": (np.greater, (np.nan, np.nan)),
    "GreaterOrEqual": (np.greater_equal, (np.nan, np.nan)),
    "Less": (np.less, (np.nan, np.nan)),
    "LessOrEqual": (np.less_equal, (np.nan, np.nan)),
    "Where": (np.where, (np.nan, 0, 0)),
}
_AFTER_SOFTMAX = REARRANGING | {"Where", "Mul", "Dropout"}
_PRODUCTS = ("MatMul", "Einsum")


@dataclass
class MaskUse:
    """What the graph does with two values of a mask.

    Attributes:
        hidden: The values that take a token out of a softmax.
        zeroed: The values by which something is multiplied to zero.
        softmaxes: The nodes in which tokens are hidden.
    """

    hidden: set[float] = field(default_factory=set)
    zeroed: set[float] = field(default_factory=set)
    softmaxes: list[ir.Node] = field(default_factory=list)


def trace(graph: ir.Graph, mask: ir.Value, values: tuple[float, float]) -> MaskUse:
    """Evaluate the elementwise operators after `mask`, once for each of its two values."""
    use, pairs = MaskUse(), {mask: np.array(values, float)}
    for node in graph:
        if not any(value in pairs for value in node.inputs):
            continue
        operands = [pairs.get(value) if value else None for value in node.inputs]
        traced = next(pair for pair in operands if pair is not None)
        if node.op_type in SOFTMAXES:
            if traced.min() - traced.max() <= HIDING_SCORE:
                use.hidden.add(values[traced.argmin()])
                use.softmaxes.append(node)
        elif (result := _evaluated(node, operands)) is not None and result[0] != result[1]:
            pairs.update(dict.fromkeys(node.outputs, result))
            is_gate = any(v not in pairs and _number(v) is None for v in node.inputs)
            if node.op_type == "Mul" and is_gate and sorted(traced) == [0, 1]:
                use.zeroed.add(values[traced.argmin()])
    return use


def _evaluated(node: ir.Node, operands: list[Array | None]) -> Array | None:
    if node.op_type in REARRANGING or node.op_type == "Clip":
        pair = (
            next(x for x in operands if x is not None) if node.op_type == "Concat" else operands[0]
        )
        is_bool = node.attributes.get_int("to", 0) == ir.DataType.BOOL
        return (pair != 0) * 1.0 if is_bool and pair is not None else pair
    function, neutral = _ELEMENTWISE.get(node.op_type, (np.add, ()))
    if len(neutral) != len(operands):
        return None
    numbers = [_number(v) if x is None else x for v, x in zip(node.inputs, operands, strict=True)]
    if node.op_type == "Where" and operands[0] is None:
        return operands[1] if operands[1] is not None else operands[2]
    given = [default if x is None else x for x, default in zip(numbers, neutral, strict=True)]
    with np.errstate(all="ignore"):
        result = np.asarray(function(*given), float)
    return None if np.isnan(result).any() else result


def _number(value: ir.Value | None) -> float | None:
    """The single value of a uniform constant, looking through broadcasts and reshapes."""
    while value is not None and not is_constant(value) and (node := value.producer()):
        if node.op_type in ("Constant", "ConstantOfShape"):
            tensor = node.attributes.get_tensor("value")
            return None if tensor is None or tensor.size != 1 else float(tensor.numpy().item())
        if node.op_type not in REARRANGING - {"Concat", "Pad"}:
            return None
        value = node.inputs[0]
    array = constant_of(value)
    if array is None or not array.size or array.dtype.kind not in "biuf":
        return None
    return float(array.flat[0]) if (array == array.flat[0]).all() else None


def token_sources(graph: ir.Graph, masks: Collection[str]) -> dict[str, frozenset[str]]:
    """For each tensor, the model inputs whose tokens its rows correspond to.

    A product of two activations has the rows of the first, so attention has those of its queries.
    """
    sources = {
        name_of(value): frozenset([name_of(value)])
        for value in graph.inputs
        if value.name not in masks or _holds_token_ids(value)
    }
    for node in graph:
        operands = [value for value in node.inputs if value and not is_constant(value)]
        if node.op_type in SHAPE_READERS:
            operands = []
        elif node.op_type == "MatMul":
            operands = operands[:1]
        merged = frozenset[str]().union(*(sources.get(name_of(x), ()) for x in operands))
        sources.update({value.name: merged for value in node.outputs if value.name})
    return sources


def attended(softmax: ir.Node, sources: dict[str, frozenset[str]]) -> frozenset[str]:
    """The model inputs whose tokens a softmax attends to: the sources of the attention values."""
    for node, index in readers_beyond(softmax.outputs[0], _AFTER_SOFTMAX):
        others = (v for at, v in enumerate(node.inputs) if v and at != index)
        found = frozenset[str]().union(*(sources.get(name_of(v), ()) for v in others))
        if node.op_type in _PRODUCTS and found:
            return found
    return sources[name_of(softmax.outputs[0])]


def _holds_token_ids(value: ir.Value) -> bool:
    uses = readers_beyond(value, REARRANGING - {"Gather"})
    return any(node.op_type == "Gather" and index == 1 for node, index in uses)
