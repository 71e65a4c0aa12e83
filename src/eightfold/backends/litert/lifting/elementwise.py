"""Lifts elementwise operators and reductions to ONNX, in their input's current axis order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.backends.litert.lifting.builder import Builder, Lift, real_type
from eightfold.backends.litert.lifting.layouts import Order, View, plain, renumbered
from eightfold.backends.litert.lifting.operands import (
    BINARY,
    CLAMPS,
    REDUCTIONS,
    UNARY,
    axis_in,
    is_coded,
    operand,
    operands,
)
from eightfold.backends.litert.model import Operator, Tensor

_MIN_NORM = 1e-6  # The epsilon of LiteRT's L2_NORMALIZATION.


def shared_order(b: Builder, tensors: Sequence[Tensor], needed: Iterable[int] = ()) -> Order:
    """The operands' axis order that adds the fewest Transposes. Ties go to a convolution's."""
    rank = max(map(b.rank, tensors))
    long = {*needed} | {
        axis for x in tensors for axis, n in enumerate(b.dims(x), rank - b.rank(x)) if n != 1
    }
    widest = [x for x in tensors if x in b.views and b.rank(x) == rank]

    def cost(order: Order) -> tuple[int, int, bool]:
        moved = sum(not b.is_at_hand(x, _for_rank(order, rank, b.rank(x))) for x in tensors)
        return moved, -len(order), order == plain(rank)

    return min((b.order(x, long) for x in widest), key=cost, default=plain(rank))


def _for_rank(order: Order, rank: int, own: int) -> Order:
    """The axis order for a lower-rank operand, which broadcasting aligns from the last axis."""
    axes = [None if axis is None or axis < rank - own else axis - rank + own for axis in order]
    while own < rank and axes and axes[0] is None:
        axes.pop(0)
    return tuple(axes)


def _make_elementwise_lift(compute: Callable[..., ir.Value]) -> Lift:
    """Make an elementwise lift from `compute(builder, operator, *operands in one axis order)`."""

    def lift(b: Builder, operator: Operator) -> View:
        tensors = operands(operator)
        order, rank = shared_order(b, tensors), max(map(b.rank, tensors))
        values = [b.get(x, _for_rank(order, rank, b.rank(x))) for x in tensors]
        return View(compute(b, operator, *values), order)

    return lift


def clamped(b: Builder, kind: str, x: ir.Value, dtype: np.dtype[Any]) -> ir.Value:
    """Add the ONNX node for a LiteRT activation that can be fused, such as RELU6 or TANH."""
    if kind in ("RELU", "TANH"):
        return b.add(kind.title(), x)
    return b.add("Clip", x, *(np.array(limit, dtype) for limit in CLAMPS[kind]))


def _select(b: Builder, operator: Operator, mask: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    if operator.outputs[0].dtype != np.bool_:
        return b.add("Where", mask, x, y)
    return b.add("Or", b.add("And", mask, x), b.add("And", b.add("Not", mask), y))


def _lift_select_v1(b: Builder, operator: Operator) -> View | Sequence[View]:
    """Lift SELECT, which unlike SELECT_V2 aligns a 1-D mask with the first axis."""
    mask, x, y = operands(operator)
    if not b.rank(mask) == 1 < b.rank(x):
        return _make_elementwise_lift(_select)(b, operator)
    column = b.get(mask, (0, *[None] * (b.rank(x) - 1)))
    return View(_select(b, operator, column, b.get(x), b.get(y)), plain(b.rank(x)))


def _lift_floor_div(b: Builder, operator: Operator, x: ir.Value, y: ir.Value) -> ir.Value:
    if real_type(operator.outputs[0]).kind == "f":
        return b.add("Floor", b.add("Div", x, y))
    return b.add("Div", b.add("Sub", x, b.add("Mod", x, y)), y)


def _lift_floor_mod(b: Builder, operator: Operator, x: ir.Value, y: ir.Value) -> ir.Value:
    if real_type(operator.outputs[0]).kind == "f":
        return b.add("Sub", x, b.add("Mul", _lift_floor_div(b, operator, x, y), y))
    return b.add("Mod", x, y)


def _emit_square(b: Builder, x: ir.Value) -> ir.Value:
    return b.add("Mul", x, x)


def _lift_cast(b: Builder, operator: Operator) -> View:
    """Lift CAST, which acts on a quantized tensor's integer codes, not on its real values."""
    x, result = operand(operator), operator.outputs[0]
    order = b.order(x)
    value = b.get(x, order)
    value = b.cast(b.encoded(value, x) if is_coded(x) else value, result.dtype)
    return View(b.decoded(value, result) if is_coded(result) else value, order)


def _lift_quantize_dequantize(b: Builder, operator: Operator) -> View | list[View]:
    """Lift QUANTIZE or DEQUANTIZE. The builder adds the Q/DQ from the two tensors' types."""
    x, result = operand(operator), operator.outputs[0]
    if x.data is not None and result.dtype == np.float32:
        b.stored[result] = x if is_coded(x) else replace(x, data=x.data.astype(np.float32))
        return []
    if real_type(x) != real_type(result):
        return _lift_cast(b, operator)
    return View(b.get(x, b.order(x)), b.order(x))


def _lift_zeros_like(b: Builder, operator: Operator, x: ir.Value) -> ir.Value:
    return b.add("Expand", np.zeros((), real_type(operator.outputs[0])), b.add("Shape", x))


def _with_axis(b: Builder, operator: Operator, axis: int = -1) -> tuple[ir.Value, Order, int]:
    """The first operand's value, its axis order, and the position of `axis` in that order."""
    x = operand(operator)
    axis = axis_in(axis, b.rank(x))
    order = b.order(x, [axis])
    return b.get(x, order), order, order.index(axis)


def _lift_softmax(b: Builder, operator: Operator) -> View:
    x, order, axis = _with_axis(b, operator)
    if operator.kind == "LOG_SOFTMAX":
        return View(b.add("LogSoftmax", x, axis=axis), order)
    if (beta := operator.options.get("beta", 0.0)) != 1:
        x = b.add("Mul", x, np.float32(beta))
    return View(b.add("Softmax", x, axis=-1 if axis == len(order) - 1 else axis), order)


def _lift_l2_normalization(b: Builder, operator: Operator) -> View:
    x, order, axis = _with_axis(b, operator)
    length = b.add("Max", b.add("ReduceL2", x, [axis]), np.float32(_MIN_NORM))
    return View(b.add("Div", x, length), order)


def _lift_cumsum(b: Builder, operator: Operator) -> View:
    x, order, axis = _with_axis(b, operator, b.sizes.setting(operator, 1)[0])
    flags = {key: int(operator.options.get(key, 0)) for key in ("exclusive", "reverse")}
    return View(b.add("CumSum", x, axis, **flags), order)


def _lift_arg_min_max(b: Builder, operator: Operator) -> View:
    x, order, axis = _with_axis(b, operator, b.sizes.setting(operator, 1)[0])
    found = b.add(operator.kind.title().replace("_", ""), x, axis=axis, keepdims=0)
    left = [each for each in range(b.rank(operand(operator))) if each != order[axis]]
    order = renumbered(order[:axis] + order[axis + 1 :], left)
    return View(_cast_indices(b, found, operator.outputs[0]), order)


def _lift_top_k(b: Builder, operator: Operator) -> list[View]:
    x, order, axis = _with_axis(b, operator)
    values, places = b.node("TopK", x, b.integers(operand(operator, 1)), count=2, axis=axis).outputs
    return [View(values, order), View(_cast_indices(b, places, operator.outputs[1]), order)]


def _cast_indices(b: Builder, positions: ir.Value, tensor: Tensor) -> ir.Value:
    return positions if tensor.dtype == np.int64 else b.cast(positions, tensor.dtype)


def _lift_reduction(b: Builder, operator: Operator) -> View:
    x, keeps = operand(operator), bool(operator.options.get("keepDims"))
    axes = {axis_in(axis, b.rank(x)) for axis in b.sizes.setting(operator, 1)}
    order = b.order(x, axes)
    value = b.get(x, order)
    places = sorted(order.index(axis) for axis in axes)
    is_image = places == [2, 3] and len(order) == 4
    is_pooling = is_image or (places == [2] and order == (0, 2, 1))
    if operator.kind == "MEAN" and is_pooling and real_type(x).kind == "f":
        value = b.add("GlobalAveragePool", value)
    elif places:
        value = b.cast(value, np.int32) if x.dtype == np.bool_ else value
        value = b.add(REDUCTIONS[operator.kind], value, places, keepdims=int(keeps))
        value = b.cast(value, np.bool_) if x.dtype == np.bool_ else value
        order = tuple(axis for axis in order if keeps or axis not in axes)
    return View(value, renumbered(order, [i for i in range(b.rank(x)) if keeps or i not in axes]))


def _lift_segment_prod(b: Builder, operator: Operator) -> View:
    """Lift UNSORTED_SEGMENT_PROD, which the converter uses to merge dimensions of a shape."""
    x, segments, count = operands(operator)
    wanted = b.add("Range", 0, b.add("Squeeze", b.integers(count)), 1)
    is_in = b.add("Equal", b.add("Unsqueeze", wanted, [1]), b.integers(segments))
    is_in = b.add("Unsqueeze", is_in, list(range(2, b.rank(x) + 1))) if b.rank(x) > 1 else is_in
    factors = b.add("Where", is_in, b.get(x), np.ones((), x.dtype))
    return View(b.add("ReduceProd", factors, [1], keepdims=0), plain(b.rank(x)))


def _lift_layer_norm(b: Builder, operator: Operator) -> View:
    values = [b.get(x) for x in operands(operator)]
    result = b.add("LayerNormalization", *values, axis=-1, epsilon=operator.options["epsilon"])
    return View(result, plain(b.rank(operand(operator))))


_POINTWISE: dict[str, Callable[..., ir.Value]] = {
    **dict.fromkeys(UNARY, lambda b, op, x: b.add(UNARY[op.kind], x)),
    **dict.fromkeys(BINARY, lambda b, op, x, y: b.add(BINARY[op.kind], x, y)),
    **dict.fromkeys(CLAMPS, lambda b, op, x: clamped(b, op.kind, x, real_type(op.outputs[0]))),
    "ADD_N": lambda b, _, *terms: reduce(lambda x, y: b.add("Add", x, y), terms),
    "FLOOR_DIV": _lift_floor_div,
    "FLOOR_MOD": _lift_floor_mod,
    "GELU": lambda b, op, x: b.add(
        "Gelu", x, approximate="tanh" if op.options.get("approximate") else "none"
    ),
    "LEAKY_RELU": lambda b, op, x: b.add("LeakyRelu", x, alpha=float(op.options.get("alpha", 0))),
    "NOT_EQUAL": lambda b, _, x, y: b.add("Not", b.add("Equal", x, y)),
    "PRELU": lambda b, _, x, slope: b.add("PRelu", x, slope),
    "RSQRT": lambda b, _, x: b.add("Reciprocal", b.add("Sqrt", x)),
    "SELECT_V2": _select,
    "SQUARE": lambda b, _, x: _emit_square(b, x),
    "SQUARED_DIFFERENCE": lambda b, _, x, y: _emit_square(b, b.add("Sub", x, y)),
    "ZEROS_LIKE": _lift_zeros_like,
}

LIFTS: dict[str, Lift] = {
    **{kind: _make_elementwise_lift(compute) for kind, compute in _POINTWISE.items()},
    **dict.fromkeys(REDUCTIONS, _lift_reduction),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _lift_arg_min_max),
    **dict.fromkeys(("DEQUANTIZE", "QUANTIZE"), _lift_quantize_dequantize),
    **dict.fromkeys(("LOG_SOFTMAX", "SOFTMAX"), _lift_softmax),
    "CAST": _lift_cast,
    "CUMSUM": _lift_cumsum,
    "L2_NORMALIZATION": _lift_l2_normalization,
    "SELECT": _lift_select_v1,
    "TOPK_V2": _lift_top_k,
    "UNSORTED_SEGMENT_PROD": _lift_segment_prod,
}
MERGED: dict[str, Lift] = {"layer normalization": _lift_layer_norm}
"""The lifts for the fused operators that `patterns` creates."""
