"""The operator table: how each ONNX operator behaves under quantization, on any target."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import onnx_ir as ir

from eightfold.graph.editing import is_constant, is_float, operator_of, rank_of, reduced_axes


class Role(Enum):
    """Each value is the role's description in the manual."""

    WEIGHTED = "has weights"
    PASSES = "passes its scale through"
    JOINS = "joins scales"
    COMPUTES = "has its own scale"
    CLAMPS = "is absorbed where the range allows"
    POINTWISE = "stays float, unless the target fuses it or has a kernel for it"
    FLOAT = "stays float"


@dataclass(frozen=True)
class Operator:
    """`data` counts the leading inputs that carry activations; `None` means all of them."""

    role: Role
    data: int | None = 1
    why_float: str = ""


def _each(names: str, operator: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


def _float(names: str, why: str) -> dict[str, Operator]:
    return _each(names, Operator(Role.FLOAT, None, why_float=why))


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
        "BatchNormalization Celu Elu Erf Gelu Mish PRelu Selu Softplus Softsign Tanh "
        "ThresholdedRelu",
        Operator(Role.POINTWISE, why_float="the target has no integer kernel for it"),
    ),
    **_float("LogSoftmax Softmax", "probabilities and masks need more than 8 bits"),
    **_float(
        "GroupNormalization InstanceNormalization LayerNormalization LpNormalization LRN "
        "RMSNormalization",
        "normalization needs more than 8 bits",
    ),
    **_float("GRU LSTM RNN", "recurrent layers stay float"),
    **_float("If Loop Scan", "control flow stays float, with all that is inside it"),
    **_float(
        "Abs Cast Cos Div Einsum Exp GlobalMaxPool Identity Log Max Mean Min Neg Pad Pow "
        "Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Sin Sqrt Sub Sum Where",
        "the target has no integer kernel for it",
    ),
}

_NO_KERNEL = OPERATORS["Where"]
_UNKNOWN = Operator(Role.FLOAT, None, why_float="unknown operator: Eightfold has no rule for it")

# The settings with which an operator does more than move its input's values.
_NOT_ONLY_MOVING: dict[str, Callable[[ir.Node], object]] = {
    "MaxPool": lambda node: len(node.outputs) > 1,
    "Resize": lambda node: node.attributes.get_string("mode", "nearest") != "nearest",
}


def operator_for(node: ir.Node) -> Operator:
    if node.op_type in _NOT_ONLY_MOVING and _NOT_ONLY_MOVING[node.op_type](node):
        return _NO_KERNEL
    if operator_of(node) == "ReduceMean" and _is_pooling(node):
        return OPERATORS["GlobalAveragePool"]
    return OPERATORS.get(operator_of(node), _UNKNOWN)


def _is_pooling(mean: ir.Node) -> bool:
    """Whether it averages an image over its height and width, in either layout."""
    axes = reduced_axes(mean)
    return rank_of(mean.inputs[0]) == 4 and {axis % 4 for axis in axes} in ({2, 3}, {1, 2})


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The float inputs that carry data rather than settings, constant or not, by index."""
    leading = node.inputs[: operator_for(node).data]
    return {i: value for i, value in enumerate(leading) if value is not None and is_float(value)}


def activations(node: ir.Node) -> dict[int, ir.Value]:
    return {index: value for index, value in data_inputs(node).items() if not is_constant(value)}
