"""How each ONNX operator behaves under quantization on any target, alone and in small patterns."""

import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import (
    constant_of,
    is_constant,
    is_float,
    name_of,
    operand,
    operator_of,
    rank_of,
    reduced_axes,
    sole_consumer,
)
from eightfold.graph.folding import SMALLEST_SENTINEL
from eightfold.graph.weights import Weights, geometry

NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")

_NO_INTEGER_KERNEL = "the target has no integer kernel for it"
_ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_CURVES = ("HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid")


class Role(Enum):
    """How an operator behaves under quantization. Each value is its description in the manual."""

    WEIGHTED = "has weights"
    PASSES = "passes its scale through"
    JOINS = "joins scales"
    COMPUTES = "has its own scale"
    CLAMPS = "is absorbed where the range allows"
    POINTWISE = "stays float, unless the target fuses it or has a kernel for it"
    FLOAT = "stays float, unless the target has a kernel for it"


@dataclass(frozen=True)
class Operator:
    """An operator's role, and how many leading inputs carry activations (`None` for all)."""

    role: Role
    data: int | None = 1
    why_float: str = ""


def _each(names: str, operator: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


def _float(names: str, why: str, data: int | None = None) -> dict[str, Operator]:
    return _each(names, Operator(Role.FLOAT, data, why))


OPERATORS: dict[str, Operator] = {
    **_each("Conv ConvTranspose Gemm MatMul", Operator(Role.WEIGHTED, 2)),
    **_each(
        "DepthToSpace Expand Flatten Gather MaxPool Reshape Resize Slice SpaceToDepth Split "
        "Squeeze Tile Transpose Unsqueeze",
        Operator(Role.PASSES),
    ),
    "Concat": Operator(Role.JOINS, None),
    **_each("Add Mul", Operator(Role.COMPUTES, 2)),
    **_each("AveragePool GlobalAveragePool HardSwish LeakyRelu", Operator(Role.COMPUTES)),
    **_each("HardSigmoid Sigmoid", Operator(Role.COMPUTES)),
    **_each("Clip Relu", Operator(Role.CLAMPS)),
    **_each(
        "BatchNormalization Celu Elu Erf Gelu com.microsoft::Gelu Mish PRelu Selu Softplus "
        "Softsign Tanh ThresholdedRelu",
        Operator(Role.POINTWISE, why_float=_NO_INTEGER_KERNEL),
    ),
    **_float("LogSoftmax Softmax", "probabilities and masks need more than 8 bits"),
    **_float(
        "GroupNormalization InstanceNormalization LayerNormalization LpNormalization LRN "
        "RMSNormalization",
        "normalization needs more than 8 bits",
        data=1,
    ),
    **_float(
        "DeformConv GRU LSTM RNN", "no standard integer kernel: its weights are stored as codes"
    ),
    **_float("If Loop Scan", "it only steers the layers inside it"),
    **_float(
        "Abs Cast Cos Div Einsum Exp GlobalMaxPool Identity Log Max Mean Min Neg Pow Reciprocal "
        "Sin Sqrt Sub Sum Where",
        _NO_INTEGER_KERNEL,
    ),
    **_float("Pad ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum", _NO_INTEGER_KERNEL, data=1),
}

_NO_KERNEL = OPERATORS["Where"]
_UNKNOWN = Operator(Role.FLOAT, None, why_float="unknown operator: Eightfold has no rule for it")

# The settings with which an operator does more than move its input's values.
_NOT_ONLY_MOVING: dict[str, Callable[[ir.Node], object]] = {
    "MaxPool": lambda node: len(node.outputs) > 1,
    "Resize": lambda node: node.attributes.get_string("mode", "nearest") != "nearest",
}


def operator_for(node: ir.Node) -> Operator:
    if makes_new_values(node):
        return _NO_KERNEL
    if operator_of(node) == "ReduceMean" and is_pooling(node):
        return OPERATORS["GlobalAveragePool"]
    return OPERATORS.get(operator_of(node), _UNKNOWN)


def makes_new_values(node: ir.Node) -> bool:
    """Whether an operator that usually only moves data does more with this node's settings."""
    return node.op_type in _NOT_ONLY_MOVING and bool(_NOT_ONLY_MOVING[node.op_type](node))


def is_pooling(mean: ir.Node) -> bool:
    """Whether a ReduceMean averages an image over its height and width, in NCHW or NHWC."""
    axes = reduced_axes(mean)
    return rank_of(mean.inputs[0]) == 4 and {axis % 4 for axis in axes} in ({2, 3}, {1, 2})


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The float inputs that carry data rather than settings, constant or not, by index."""
    leading = node.inputs[: operator_for(node).data]
    return {i: value for i, value in enumerate(leading) if value is not None and is_float(value)}


def activations(node: ir.Node) -> dict[int, ir.Value]:
    return {index: value for index, value in data_inputs(node).items() if not is_constant(value)}


def has_plain_operands(node: ir.Node, any_constants: bool) -> bool:
    """Whether every operand is an activation, or a constant that the node's kernel can take."""
    operator, operands = operator_for(node), data_inputs(node)
    constants = [c for c in map(constant_of, operands.values()) if c is not None]
    if operator.role is Role.WEIGHTED:
        return node.op_type == "MatMul" and len(operands) == 2 and (any_constants or not constants)
    if len(operands) < len(node.inputs[: operator.data]) - (node.op_type == "Where"):
        return False
    if operator.role is Role.JOINS and not any_constants:
        return not constants
    # A scalar quantizes exactly, but no range could hold a mask's huge fill beside other values.
    largest = max((np.abs(c).max(initial=0) for c in constants), default=0)
    if any_constants:  # There a mask's fill has been limited to the sentinel itself.
        return bool(largest <= SMALLEST_SENTINEL)
    return bool(largest < SMALLEST_SENTINEL) and all(c.size == 1 for c in constants)


def is_transformer(graph: ir.Graph) -> bool:
    """Whether the folded graph has a LayerNorm, an RMSNorm or a MatMul with weights."""
    return any(
        operator_of(node) in NORMALIZATIONS or (operator_of(node) == "MatMul" and Weights.of(node))
        for node in graph
    )


def generates_tokens(graph: ir.Graph) -> bool:
    """Whether the graph is a language model's decoder: it has a cache, and a table of tokens."""
    names = [name_of(value).lower() for value in (*graph.inputs, *graph.outputs)]
    has_cache = any(re.match(r"(past|present|cache).*(key|value|\d)", name) for name in names)
    layers = [weights for node in graph if (weights := Weights.of(node))]
    tables = {x.shape[0] for x in layers if x.node.op_type == "Gather"}
    heads = {x.shape[x.axis] for x in layers if x.node.op_type in ("Gemm", "MatMul")}
    return has_cache and not tables.isdisjoint(heads)


def is_residual(node: ir.Node) -> bool:
    """Whether the node adds two branches, one of them straight from a convolution."""
    producers = [operator_of(value.producer()) for value in activations(node).values()]
    return node.op_type == "Add" and len(producers) == 2 and "Conv" in producers


def normalizes_joined_branches(node: ir.Node) -> bool:
    """Whether it is a BatchNorm after a Concat, which magnifies the smallest branch's noise."""
    if node.op_type != "BatchNormalization":
        return False
    before = operand(node).producer()
    while before and not Weights.of(before) and len(inputs := activations(before)) == 1:
        before = next(iter(inputs.values())).producer()
    return operator_of(before) == "Concat"


def decodes_bins(node: ir.Node) -> bool:
    """Whether a product takes a Softmax's mean over evenly spaced bins, as for a box's sides.

    That is the decoding of Generalized Focal Loss (Li et al., 2020), as in PP-YOLOE and PicoDet.
    """
    if operator_for(node).role is not Role.WEIGHTED:
        return False
    before = operand(node).producer()
    while before and operator_for(before).role is Role.PASSES:
        before = operand(before).producer()
    bins = constant_of(operand(node, 1)) if operator_of(before) == "Softmax" else None
    if bins is None or bins.squeeze().ndim != 1 or bins.size < 3:
        return False
    steps = np.diff(bins.ravel())
    return bool(steps[0] > 0 and np.allclose(steps, steps[0]))


def is_pointwise(node: ir.Node) -> bool:
    """Whether each result depends on one value of one tensor, as in ReLU, `x / 6` and SiLU."""
    if _is_unary_elementwise(node):
        return True
    sources = {_source_before_unary_ops(value) for value in activations(node).values()}
    return operator_of(node) in _ARITHMETIC and len(sources) == 1


def is_light(node: ir.Node) -> bool:
    """Whether a node is pointwise or only moves data, so that a compiler fuses it into a layer."""
    is_seen_through = operator_of(node) in ("Identity", "Pad", "Resize")
    return is_seen_through or operator_for(node).role is Role.PASSES or is_pointwise(node)


def distance_to_layer(
    value: ir.Value, integer: Container[ir.Node], uncounted: Container[str | None]
) -> int | None:
    """How many pointwise nodes lead from an integer layer to `value`, with no other reader."""
    distance = 0
    while sole_consumer(value) and (node := value.producer()):
        if node in integer:
            return distance if Weights.of(node) else None
        if not _is_unary_elementwise(node):
            break
        value = next(iter(activations(node).values()))
        distance += node.name not in uncounted
    return None


def _is_unary_elementwise(node: ir.Node) -> bool:
    is_function = operator_for(node).role in (Role.CLAMPS, Role.POINTWISE)
    is_listed = operator_of(node) in _ARITHMETIC + _CURVES
    return (is_function or is_listed) and len(activations(node)) == 1


def _source_before_unary_ops(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and _is_unary_elementwise(node):
        value = next(iter(activations(node).values()))
    return value


def has_frames(node: ir.Node) -> bool:
    """Whether the node is a 1-D convolution that can run as a MatMul over its frames."""
    weights = Weights.of(node)
    return bool(weights and node.op_type == "Conv" and _is_plain_convolution(weights, ranks=(1,)))


def has_phases(node: ir.Node) -> bool:
    """Whether a ConvTranspose can run as a MatMul, with no zeros added to its kernel."""
    weights = Weights.of(node)
    if (
        not (weights and _is_plain_convolution(weights, ranks=(1, 2)))
        or "output_shape" in node.attributes
    ):
        return False
    taps = np.array(weights.shape[2:])
    strides, dilations, _, after = geometry(weights, taps.tolist())
    is_inside = (np.array(node.attributes.get_ints("output_padding", [0])) <= after).all()
    # The weights' scales keep pairs of input channels from saturating, so those must stay pairs.
    keeps_pairs = weights.input_channels % 2 == 0 or (taps == strides).all()
    return bool(is_inside and keeps_pairs and (dilations == 1).all() and not (taps % strides).any())


def _is_plain_convolution(weights: Weights, ranks: Sequence[int]) -> bool:
    is_padded_as_stated = not weights.node.attributes.get_string("auto_pad", "").startswith("SAME")
    is_dense = weights.groups == 1 and len(weights.shape) - 2 in ranks
    return is_dense and is_padded_as_stated and weights.takes_bias
