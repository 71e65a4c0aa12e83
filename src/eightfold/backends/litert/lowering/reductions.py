"""Lowers the operators that work along axes: reductions, Softmax and the normalizations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from eightfold.backends.litert.lowering.builder import (
    BOOL,
    INT32,
    Builder,
    Unsupported,
    View,
    lowers,
    setting,
)
from eightfold.backends.litert.lowering.elementwise import apply
from eightfold.backends.litert.lowering.shapes import axes_in, squeezed
from eightfold.backends.litert.lowering.sizes import sizes_in
from eightfold.backends.litert.model import INT32_TYPE

# For each ONNX op: the LiteRT op before the reduction, the reduction, and the op after it.
_REDUCTIONS = {
    "GlobalAveragePool": (None, "MEAN", None),
    "GlobalMaxPool": (None, "REDUCE_MAX", None),
    "ReduceL1": ("ABS", "SUM", None),
    "ReduceL2": ("SQUARE", "SUM", "SQRT"),
    "ReduceLogSum": (None, "SUM", "LOG"),
    "ReduceMax": (None, "REDUCE_MAX", None),
    "ReduceMean": (None, "MEAN", None),
    "ReduceMin": (None, "REDUCE_MIN", None),
    "ReduceProd": (None, "REDUCE_PROD", None),
    "ReduceSum": (None, "SUM", None),
    "ReduceSumSquare": ("SQUARE", "SUM", None),
}
_LOGICAL = {"REDUCE_MAX": "REDUCE_ANY", "REDUCE_MIN": "REDUCE_ALL"}


def reduced(b: Builder, kind: str, x: View, axes: Sequence[int]) -> View:
    """Emit a reduction over `axes`, which stay in the result with size 1."""
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.sizes)]
    return b.emit(kind, [x, sorted(map(x.axis, axes))], sizes, x.order, keepDims=True)


@lowers(" ".join(_REDUCTIONS))
def _reduce(b: Builder, node: ir.Node, x: View, given: View | None = None) -> View:
    before, kind, after = _REDUCTIONS[node.op_type]
    axes = axes_in(given, x.rank) or [axis % x.rank for axis in setting(node, "axes", ())]
    if not (axes or setting(node, "noop_with_empty_axes")):
        axes = list(range(2 if node.op_type.startswith("Global") else 0, x.rank))
    kind = _LOGICAL.get(kind, kind) if x.dtype == BOOL else kind
    x = b.emit(before, [x]) if before else x
    x = reduced(b, kind, x, axes) if axes else x
    x = b.emit(after, [x]) if after else x
    return x if setting(node, "keepdims", 1) else squeezed(b, x, axes)


def _move_axis_last(b: Builder, x: View, axis: int) -> View:
    return b.arranged(x, sorted(x.order, key=(axis % x.rank).__eq__))


@lowers("Softmax LogSoftmax")
def _softmax(b: Builder, node: ir.Node, x: View) -> View:
    x = _move_axis_last(b, x, setting(node, "axis", -1))
    if node.op_type == "Softmax":
        return b.emit("SOFTMAX", [x], beta=1.0)
    return b.emit("LOG_SOFTMAX", [x])


@lowers("ArgMax ArgMin")
def _arg_min_max(b: Builder, node: ir.Node, x: View) -> View:
    if setting(node, "select_last_index"):
        raise Unsupported("LiteRT picks the first of equal values")
    axis, kind = setting(node, "axis", 0) % x.rank, f"ARG_{node.op_type[3:].upper()}"
    sizes = [size for at, size in enumerate(x.sizes) if at != axis]
    order = tuple(at - (at > axis) for at in x.order if at != axis)
    found = b.emit(kind, [x, x.axis(axis)], sizes, order, INT32, outputType=INT32_TYPE)
    kept = [*sizes[:axis], 1, *sizes[axis:]]
    return b.reshaped(found, kept) if setting(node, "keepdims", 1) else found


@lowers("TopK")
def _top_k(b: Builder, node: ir.Node, x: View, count: View) -> list[View]:
    axis, sign = setting(node, "axis", -1) % x.rank, 1 if setting(node, "largest", 1) else -1
    x = _move_axis_last(b, x if sign == 1 else apply(b, "MUL", x, -1), axis)
    sizes = [*x.sizes[:axis], *sizes_in(b, count), *x.sizes[axis + 1 :]]
    values = b.emit("TOPK_V2", [x, b.reshaped(count, [])], sizes, x.order)
    indices = b.view(sizes, INT32, x.order)
    b.operators[-1].outputs.append(indices.tensor)
    return [values if sign == 1 else apply(b, "MUL", values, -1), indices]


@lowers("CumSum")
def _running_sum(b: Builder, node: ir.Node, x: View, axis: View) -> View:
    exclusive, reverse = (bool(setting(node, name)) for name in ("exclusive", "reverse"))
    return b.emit("CUMSUM", [x, x.axis(axis.array.item())], exclusive=exclusive, reverse=reverse)


def _standardized(b: Builder, node: ir.Node, x: View, axes: Sequence[int]) -> View:
    if node.op_type != "RMSNormalization":
        x = apply(b, "SUB", x, reduced(b, "MEAN", x, axes))
    variance = reduced(b, "MEAN", apply(b, "MUL", x, x), axes)
    inverse_std = b.emit("RSQRT", [apply(b, "ADD", variance, setting(node, "epsilon", 1e-5))])
    return apply(b, "MUL", x, inverse_std)


def _emit_per_channel_affine(b: Builder, x: View, scale: View, shift: View) -> View:
    for kind, vector in (("MUL", scale), ("ADD", shift)):
        x = apply(b, kind, x, b.reshaped(vector, [*vector.sizes, *[1] * (x.rank - 2)]))
    return x


@lowers("LayerNormalization RMSNormalization")
def _layer_norm(b: Builder, node: ir.Node, x: View, scale: View, shift: View | None = None) -> View:
    x = _standardized(b, node, x, range(setting(node, "axis", -1) % x.rank, x.rank))
    x = apply(b, "MUL", x, scale)
    return apply(b, "ADD", x, shift) if shift else x


@lowers("InstanceNormalization")
def _instance_norm(b: Builder, node: ir.Node, x: View, scale: View, shift: View) -> View:
    return _emit_per_channel_affine(b, _standardized(b, node, x, range(2, x.rank)), scale, shift)


@lowers("GroupNormalization")
def _group_norm(b: Builder, node: ir.Node, x: View, *vectors: View) -> View:
    groups, channels = setting(node, "num_groups"), x.sizes[1]
    if not isinstance(channels, int):
        raise Unsupported("its number of channels is not fixed")
    split = b.reshaped(x, [x.sizes[0], groups, channels // groups, *x.sizes[2:]])
    x = b.reshaped(_standardized(b, node, split, range(2, split.rank)), x.sizes)
    # Before opset 21, the scale and the bias have one value per group, not per channel.
    scale, shift = (b.constant(v.array.repeat(channels // v.array.size)) for v in vectors)
    return _emit_per_channel_affine(b, x, scale, shift)


@lowers("BatchNormalization")
def _batch_norm(b: Builder, node: ir.Node, x: View, *vectors: View) -> View:
    gamma, beta, mean, variance = (vector.array for vector in vectors)
    scale = gamma / np.sqrt(variance + np.float32(setting(node, "epsilon", 1e-5)))
    x = replace(x, sizes=(x.sizes[0], len(scale), *x.sizes[2:]))
    return _emit_per_channel_affine(b, x, b.constant(scale), b.constant(beta - mean * scale))


@lowers("LpNormalization")
def _lp_normalize(b: Builder, node: ir.Node, x: View) -> View:
    axes, is_square = [setting(node, "axis", -1) % x.rank], setting(node, "p", 2) == 2
    length = reduced(b, "SUM", b.emit("SQUARE" if is_square else "ABS", [x]), axes)
    length = b.emit("SQRT", [length]) if is_square else length
    return apply(b, "DIV", x, apply(b, "MAXIMUM", length, np.finfo(np.float32).tiny))


@lowers("LRN")
def _local_norm(b: Builder, node: ir.Node, x: View) -> View:
    if x.rank != 4 or not (size := setting(node, "size")) % 2:
        raise Unsupported("LiteRT's window is odd, and for images only")
    return b.emit(
        "LOCAL_RESPONSE_NORMALIZATION",
        [_move_axis_last(b, x, 1)],
        radius=size // 2,
        bias=setting(node, "bias", 1.0),
        alpha=setting(node, "alpha", 1e-4) / size,
        beta=setting(node, "beta", 0.75),
    )
