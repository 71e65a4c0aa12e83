"""Lowers reductions, sorting and other operators that work along axes."""

import math

import onnx_ir as ir

from eightfold.frontends.paddle.lowering.builder import (
    BOOL,
    INT64,
    Attributes,
    Builder,
    Integers,
    Unsupported,
    lowers,
    numbers,
)

_REDUCTIONS = {
    **{name.lower(): f"Reduce{name}" for name in "LogSumExp Max Mean Min Prod Sum".split()},
    "all": "ReduceMin",
    "amax": "ReduceMax",
    "amin": "ReduceMin",
    "any": "ReduceMax",
}
_NORMS = {1: "ReduceL1", 2: "ReduceL2"}
_EXTREMES = {math.inf: "ReduceMax", -math.inf: "ReduceMin"}


@lowers(_REDUCTIONS)
def _reduce(b: Builder, a: Attributes, x: ir.Value, axis: Integers | None = None) -> ir.Value:
    axes = list(a["axis"] if axis is None else numbers(axis))
    over = [axes] if axes and not a.get("reduce_all") else []
    x = b.cast(x, ir.DataType.INT32 if b.result_type == BOOL else b.result_type)
    result = b.emit(_REDUCTIONS[b.kind], x, *over, keepdims=int(a["keepdim"]))
    return b.cast(result, b.result_type)


@lowers("p_norm")
def _norm(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    over, keep, order = [] if a["asvector"] else [[a["axis"]]], int(a["keepdim"]), a["porder"]
    if order in _NORMS:
        return b.emit(_NORMS[order], x, *over, keepdims=keep)
    if order in _EXTREMES:
        return b.emit(_EXTREMES[order], b.emit("Abs", x), *over, keepdims=keep)
    if not order:
        raise Unsupported("its order is 0", "Count the values with a comparison and a sum")
    total = b.emit("ReduceSum", b.emit("Pow", b.emit("Abs", x), order), *over, keepdims=keep)
    return b.emit("Pow", total, 1 / order)


def _along(b: Builder, a: Attributes, x: ir.Value, axis: ir.Value) -> tuple[ir.Value, int]:
    return (b.emit("Reshape", x, [-1]), 0) if a["flatten"] else (x, int(numbers(axis)[0]))


@lowers("argmax argmin")
def _arg_extreme(b: Builder, a: Attributes, x: ir.Value, axis: ir.Value) -> ir.Value:
    x, along = _along(b, a, x, axis)
    op_type = "ArgMax" if b.kind == "argmax" else "ArgMin"
    result = b.emit(op_type, x, axis=along, keepdims=int(a["keepdims"]))
    if a["flatten"] and a["keepdims"]:
        result = b.emit("Reshape", result, list(b.op.result(0).shape))
    return b.cast(result, b.result_type)


@lowers("cumsum")
def _cumsum(b: Builder, a: Attributes, x: ir.Value, axis: ir.Value) -> ir.Value:
    x, along = _along(b, a, b.cast(x, b.result_type), axis)
    options = {name: int(a[name]) for name in ("exclusive", "reverse")}
    return b.emit("CumSum", x, b.constant(along), **options)


@lowers("topk")
def _topk(b: Builder, a: Attributes, x: ir.Value, count: ir.Value) -> tuple[ir.Value, ...]:
    options = {name: int(a[name]) for name in ("axis", "largest", "sorted")}
    return tuple(b.several(2, "TopK", x, b.vector(count), **options))


@lowers("argsort")
def _sort(b: Builder, a: Attributes, x: ir.Value) -> tuple[ir.Value, ...]:
    count = b.emit("Gather", b.emit("Shape", x), [a["axis"]])
    return tuple(b.several(2, "TopK", x, count, axis=a["axis"], largest=int(a["descending"])))


@lowers("numel")
def _size(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    return b.cast(b.emit("Size", x), INT64)
