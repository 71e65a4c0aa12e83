"""Infers what data a model input expects, from the nodes that consume it."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from eightfold.data.spec import Dims
from eightfold.graph.editing import Use, reduced_axes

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
# The batch axis of an RNN's inputs X, sequence_lens, initial_h and initial_c, in layout 0.
_RECURRENT_BATCH_AXES = {0: 1, 4: 0, 5: 1, 6: 1}
_KEEPING_INFINITY = REARRANGING | {"Add", "Sum", "Where", "Min", "Max", "Clip", "Mul", "Div"}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf"}
# For each fused attention operator, the index of the input that is added to its scores.
_BIAS_INPUTS = {
    ("", "Attention"): 3,
    ("com.microsoft", "Attention"): 5,
    ("com.microsoft", "MultiHeadAttention"): 5,
    ("com.microsoft", "GroupQueryAttention"): 10,
}
_NORMALIZATIONS = {
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"),
    "MeanVarianceNormalization",
}
# Operators that may come before a model rescales its pixels, or that compute their statistics.
_PREPROCESSING = REARRANGING | {
    *("Add", "Sub", "Mul", "Div", "Clip", "Max", "Min", "Where", "Round", "Floor", "Pow", "Sqrt"),
    *("Resize", "CenterCropPad", "AveragePool", "MaxPool", "SpaceToDepth"),
    *("ReduceMax", "ReduceMean", "ReduceSum", "QuantizeLinear", "DequantizeLinear"),
}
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
    """Whether the node may mix values between samples along the first axis."""
    if node.op_type == "Transpose":
        return list(node.attributes.get_ints("perm", [1]))[:1] != [0]
    if node.op_type in SOFTMAXES:
        return node.attributes.get_int("axis") == 0
    if node.op_type.startswith("Reduce") or node.op_type == "Unsqueeze":
        return 0 in (reduced_axes(node) or [0])
    return node.op_type in (*_RECURRENT, "CumSum", "Einsum", "Loop", "Scan", "ScatterElements")


def is_additive_mask(value: ir.Value) -> bool:
    """Whether `value` is an additive attention mask, in which infinity is harmless."""
    if value.dtype is None or not value.dtype.is_floating_point():
        return False
    is_used = False
    for node, index in readers_beyond(value, _KEEPING_INFINITY):
        if node.op_type in SOFTMAXES or _BIAS_INPUTS.get((node.domain, node.op_type)) == index:
            is_used = True
        elif node.op_type not in SHAPE_READERS | _COMPARISONS:
            return False
    return is_used


def needs_scaled_pixels(value: ir.Value) -> bool:
    """Whether this is a float input that the model does not itself rescale from 0..255."""
    is_real = value.dtype is not None and value.dtype.is_floating_point()
    return is_real and not rescales_pixels(value)


def rescales_pixels(value: ir.Value) -> bool:
    """Whether the model itself brings `value` down from the range 0 to 255."""
    waiting, factors = [value], {value: 1.0}
    while waiting:
        current = waiting.pop()
        for node, index in current.uses():
            factor = factors[current] * _input_multiplier(node, index)
            if factor <= 1 / _PIXEL_SCALE or _expects_0_255_pixels(node, index, factor):
                return True
            if node.op_type in _PREPROCESSING:
                fresh = [output for output in node.outputs if output not in factors]
                factors |= dict.fromkeys(fresh, factor)
                waiting += fresh
    return False


def readers_through(value: ir.Value, passing: Collection[str]) -> Iterator[Use]:
    """Yield the uses of `value`, following it through the outputs of the `passing` operators."""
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


def _input_multiplier(node: ir.Node, index: int) -> float:
    """The largest factor by which the node multiplies its input `index`."""
    other = _constant_absmax(node.inputs[1 - index]) if node.op_type in ("Div", "Mul") else 0
    if not other or (node.op_type == "Div" and index == 1):
        return 1
    return other if node.op_type == "Mul" else 1 / other


def _expects_0_255_pixels(node: ir.Node, index: int, factor: float) -> bool:
    """Whether the node suits pixels from 0 to 255 that have been multiplied by `factor`."""
    if node.op_type in ("Add", "Sub"):
        return _constant_absmax(node.inputs[1 - index]) >= _PIXEL_SCALE * factor
    if node.op_type == "BatchNormalization":
        mean, variance = map(_constant_absmax, node.inputs[3:5])
        return bool(max(mean, variance**0.5) >= _PIXEL_SCALE * factor)
    # Dividing by a statistic of the photo itself, as a normalization does, suits any range.
    return node.op_type in _NORMALIZATIONS or (node.op_type == "Div" and index == 1)


def _constant_absmax(value: ir.Value | None) -> float:
    """The largest magnitude in a constant, which exporters may cast or reshape first, or else 0."""
    while value and (node := value.producer()) and node.op_type in REARRANGING - {"Concat"}:
        value = node.inputs[0]
    constant = ir.convenience.get_const_tensor(value) if value else None
    return 0 if constant is None else float(np.abs(constant.numpy().astype(float)).max(initial=0))
