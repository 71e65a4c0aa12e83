"""Small shapes in a graph that placement looks for. None of them is tied to an architecture."""

from __future__ import annotations

from collections.abc import Container

import onnx_ir as ir

from eightfold.graph.editing import constant_of, operand, operator_of, sole_consumer
from eightfold.graph.folding import SMALLEST_SENTINEL
from eightfold.graph.weights import Weights
from eightfold.placement.operators import Role, activations, data_inputs, operator_for

NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")

_ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_CURVES = ("HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid")


def has_plain_operands(node: ir.Node) -> bool:
    """Whether every operand is an activation, or a scalar that codes can hold exactly."""
    operator, operands = operator_for(node), data_inputs(node)
    constants = [c for c in map(constant_of, operands.values()) if c is not None]
    if operator.role is Role.WEIGHTED:
        return node.op_type == "MatMul" and len(operands) == 2 and not constants
    if operator.role is Role.FLOAT or len(operands) < len(node.inputs[: operator.data]):
        return False
    are_scalars = all(c.size == 1 and abs(c.item()) < SMALLEST_SENTINEL for c in constants)
    return not constants if operator.role is Role.JOINS else are_scalars


def is_transformer(graph: ir.Graph) -> bool:
    """Folding has left MatMul only for products over sequences."""
    return any(
        operator_of(node) in NORMALIZATIONS or (operator_of(node) == "MatMul" and Weights.of(node))
        for node in graph
    )


def is_residual(node: ir.Node) -> bool:
    """An Add of two branches, one straight from a convolution."""
    producers = [operator_of(value.producer()) for value in activations(node).values()]
    return node.op_type == "Add" and len(producers) == 2 and "Conv" in producers


def normalizes_joined_branches(node: ir.Node) -> bool:
    """In integers the branches would share a scale, and this would magnify the smallest of them."""
    if node.op_type != "BatchNormalization":
        return False
    before = operand(node).producer()
    while before and not Weights.of(before) and len(inputs := activations(before)) == 1:
        before = next(iter(inputs.values())).producer()
    return operator_of(before) == "Concat"


def is_pointwise(node: ir.Node) -> bool:
    """Whether each result depends on one value of one tensor, as in ReLU, `x / 6` and SiLU."""
    if _is_unary(node):
        return True
    sources = {_before_unary_steps(value) for value in activations(node).values()}
    return operator_of(node) in _ARITHMETIC and len(sources) == 1


def is_light(node: ir.Node) -> bool:
    """Whether it is pointwise or only moves data, so that a compiler merges it into a layer."""
    is_seen_through = operator_of(node) in ("Identity", "Pad", "Resize")
    return is_seen_through or operator_for(node).role is Role.PASSES or is_pointwise(node)


def steps_after_layer(value: ir.Value, integer: Container[ir.Node]) -> int | None:
    """How many pointwise steps lead from an integer layer to `value`, with no other reader."""
    steps = 0
    while sole_consumer(value) and (node := value.producer()):
        if node in integer:
            return steps if Weights.of(node) else None
        if not _is_unary(node):
            break
        value, steps = next(iter(activations(node).values())), steps + 1
    return None


def _is_unary(node: ir.Node) -> bool:
    is_function = operator_for(node).role in (Role.CLAMPS, Role.POINTWISE)
    is_listed = operator_of(node) in _ARITHMETIC + _CURVES
    return (is_function or is_listed) and len(activations(node)) == 1


def _before_unary_steps(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and _is_unary(node):
        value = next(iter(activations(node).values()))
    return value
