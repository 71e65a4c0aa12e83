"""What the nodes that read a model's input show about the data that it takes."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from eightfold.data.spec import Dims
from eightfold.graph.editing import Use, constant_of, reduced_axes

REARRANGING = frozenset(
    {
        *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "GatherElements"),
        *("GatherND", "Identity", "Enter", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
        *("Transpose", "Unsqueeze"),
    }
)
"""Operators whose result holds the values of their first input, or for Concat, of all."""

SHAPE_READERS = frozenset({"Shape", "Size"})
SOFTMAXES = frozenset({"Softmax", "LogSoftmax"})

_RECURRENT = ("LSTM", "GRU", "RNN")
# Their inputs X, sequence_lens, initial_h and initial_c, with the default layout.
_RECURRENT_BATCH_AXES = {0: 1, 4: 0, 5: 1, 6: 1}
_KEEPING_INFINITY = REARRANGING | {"Add", "Sum", "Where", "Min", "Max", "Clip", "Mul", "Div"}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf"}
# The input of each fused attention operator that is added to its scores.
_BIAS_INPUTS = {
    ("", "Attention"): 3,
    ("com.microsoft", "Attention"): 5,
    ("com.microsoft", "MultiHeadAttention"): 5,
    ("com.microsoft", "GroupQueryAttention"): 10,
}
_NORMALIZATIONS = ("LayerNormalization", "InstanceNormalization", "LpNormalization")
# Pixels from 0 to 255 have a mean and a deviation above this; pixels from 0 to 1 far below.
_PIXEL_SCALE = 16


def dims_of(value: ir.Value) -> Dims | None:
    if value.shape is None:
        return None
    return tuple((d if d > 0 else None) if isinstance(d, int) else d.value for d in value.shape)


def recurrent_axis(value: ir.Value) -> int | None:
    """The batch axis of the time-major recurrent layer that reads `value`, if one does."""
    for node, index in value.uses():
        if node.op_type in _RECURRENT and not node.attributes.get_int("layout", 0):
            return _RECURRENT_BATCH_AXES.get(index)
    return None


def may_mix_rows(node: ir.Node) -> bool:
    """Whether the node may let one row along the first axis reach another."""
    if node.op_type == "Transpose":
        return list(node.attributes.get_ints("perm", [1]))[:1] != [0]
    if node.op_type in SOFTMAXES:
        return node.attributes.get_int("axis") == 0
    if node.op_type.startswith("Reduce") or node.op_type == "Unsqueeze":
        return 0 in (reduced_axes(node) or [0])
    return node.op_type in (*_RECURRENT, "CumSum", "Einsum", "Loop", "Scan", "ScatterElements")


def is_additive_mask(value: ir.Value) -> bool:
    """Whether `value` ends in a softmax's scores, and nowhere that infinity would do harm."""
    if value.dtype is None or not value.dtype.is_floating_point():
        return False
    is_used = False
    for node, index in readers_beyond(value, _KEEPING_INFINITY):
        if node.op_type in SOFTMAXES or _BIAS_INPUTS.get((node.domain, node.op_type)) == index:
            is_used = True
        elif node.op_type not in SHAPE_READERS | _COMPARISONS:
            return False
    return is_used


def rescales_pixels(value: ir.Value) -> bool:
    """Whether the model itself brings `value` down from the range 0 to 255."""
    passing = REARRANGING | {"Add", "Sub", "Mul", "Div", "Resize", "Clip"}
    return any(_rescales(node) for node, _ in readers_through(value, passing))


def readers_through(value: ir.Value, passing: Collection[str]) -> Iterator[Use]:
    """The readers of `value`, and of all that the `passing` operators make of it."""
    waiting, seen = [value], {value}
    while waiting:
        for node, index in waiting.pop().uses():
            yield node, index
            if node.op_type in passing:
                waiting += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def readers_beyond(value: ir.Value, passing: Collection[str]) -> Iterator[Use]:
    """The first readers of `value` that are not among the `passing` operators."""
    return (use for use in readers_through(value, passing) if use[0].op_type not in passing)


def _rescales(node: ir.Node) -> bool:
    constants = (constant_of(value) for value in node.inputs)
    sizes = [float(np.abs(x).max()) for x in constants if x is not None and x.size]
    if node.op_type == "Mul":
        return any(size <= 1 / _PIXEL_SCALE for size in sizes)
    if node.op_type in ("Add", "Sub", "Div", "BatchNormalization"):
        return any(size >= _PIXEL_SCALE for size in sizes)
    return node.op_type in _NORMALIZATIONS
