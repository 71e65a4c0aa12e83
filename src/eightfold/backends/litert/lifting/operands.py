"""Helpers that read a LiteRT operator's operands and options, for lifting and shape inference."""

from dataclasses import dataclass

import numpy as np

from eightfold.backends.litert.model import Operator, Tensor

REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    **dict.fromkeys(("REDUCE_ANY", "REDUCE_MAX"), "ReduceMax"),
    **dict.fromkeys(("REDUCE_ALL", "REDUCE_MIN"), "ReduceMin"),
    "REDUCE_PROD": "ReduceProd",
}
UNARY = {
    **{x.upper(): x for x in "Abs Ceil Cos Elu Exp Floor Log Neg Round Sign Sin Sqrt Tanh".split()},
    "HARD_SWISH": "HardSwish",
    "LOGICAL_NOT": "Not",
    "LOGISTIC": "Sigmoid",
}
BINARY = {
    **{x.upper(): x for x in "Add Div Equal Greater Less Mul Pow Sub".split()},
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
}
CLAMPS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}

_CODES = (np.int8, np.uint8, np.int16)


class UnreadError(Exception):
    """A valid operator in an unsupported form. The message continues "The operator ..."."""


def operand(operator: Operator, index: int = 0) -> Tensor:
    """The operator's input at `index`. Raises `ValueError` if it is absent."""
    if (tensor := operator.input(index)) is None:
        raise ValueError(f"it lacks input {index}")
    return tensor


def operands(operator: Operator) -> list[Tensor]:
    return [operand(operator, index) for index in range(len(operator.inputs))]


def activation_of(operator: Operator) -> str:
    return str(operator.options.get("fusedActivationFunction", "NONE"))


def is_coded(tensor: Tensor) -> bool:
    """Whether the tensor is quantized. Converters give some plain integer tensors a zero scale."""
    may_be = tensor.dtype in _CODES or tensor.data is not None
    return bool(may_be and tensor.quantization and tensor.quantization.scale.any())


def are_coded_alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.quantization == b.quantization


def axis_in(axis: int, rank: int) -> int:
    """`axis` as a non-negative index. Raises `ValueError` if it is out of range."""
    if not -rank <= axis < rank:
        raise ValueError(f"it names axis {axis} of {rank}")
    return int(axis) % rank


@dataclass(frozen=True)
class Cut:
    """How a STRIDED_SLICE slices one axis. `entry` indexes its starts, ends and strides."""

    axis: int
    entry: int
    has_start: bool
    has_end: bool
    is_dropped: bool


def cuts_of(operator: Operator, entries: int, rank: int) -> tuple[list[Cut], list[int | None]]:
    """A STRIDED_SLICE's slices, and the input axis of each output axis (`None` if it is new)."""

    def flagged(mask: str, entry: int) -> bool:
        return bool(operator.options.get(f"{mask}Mask", 0) >> entry & 1)

    cuts, axes, axis = [], list[int | None](), 0
    for entry in range(entries):
        if flagged("ellipsis", entry):
            stop = rank - sum(not flagged("newAxis", later) for later in range(entry + 1, entries))
            axes, axis = [*axes, *range(axis, stop)], stop
        elif flagged("newAxis", entry):
            axes.append(None)
        else:
            flags = not flagged("begin", entry), not flagged("end", entry)
            cuts.append(Cut(axis_in(axis, rank), entry, *flags, flagged("shrinkAxis", entry)))
            if not cuts[-1].is_dropped:
                axes.append(axis)
            axis += 1
    return cuts, [*axes, *range(axis, rank)]
