"""Lowers the operators that work element by element."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.frontends.paddle.lowering.builder import (
    BOOL,
    Attributes,
    Builder,
    Unsupported,
    is_last,
    known,
    lowers,
    made_by,
    numbers,
    rank,
    type_of,
)

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor HardSwish IsInf IsNaN Log "
    "Mish Reciprocal Relu Sigmoid Sign Sin Sinh Softsign Sqrt Tan Tanh"
)
# For each unary Paddle operator: its ONNX operator, and Paddle's name for each ONNX attribute.
_UNARY: dict[str, tuple[str, dict[str, str]]] = {
    **{name.lower(): (name, {}) for name in _SAME_NAME.split()},
    "celu": ("Celu", {"alpha": "alpha"}),
    "elu": ("Elu", {"alpha": "alpha"}),
    "hardsigmoid": ("HardSigmoid", {"alpha": "slope", "beta": "offset"}),
    "leaky_relu": ("LeakyRelu", {"alpha": "negative_slope"}),
    "log_softmax": ("LogSoftmax", {"axis": "axis"}),
    "selu": ("Selu", {"alpha": "alpha", "gamma": "scale"}),
    "softmax": ("Softmax", {"axis": "axis"}),
}
_FORMULAS: dict[str, Callable[[Callable[..., ir.Value], Attributes, ir.Value], ir.Value]] = {
    "expm1": lambda op, a, x: op("Sub", op("Exp", x), 1),
    "gelu": lambda op, a, x: op("Gelu", x, approximate="tanh" if a["approximate"] else "none"),
    "hardshrink": lambda op, a, x: op("Shrink", x, lambd=a["threshold"]),
    "hardtanh": lambda op, a, x: op("Clip", x, a["t_min"], a["t_max"]),
    "log10": lambda op, a, x: op("Div", op("Log", x), np.log(10)),
    "log1p": lambda op, a, x: op("Log", op("Add", x, 1)),
    "log2": lambda op, a, x: op("Div", op("Log", x), np.log(2)),
    "logsigmoid": lambda op, a, x: op("Neg", op("Softplus", op("Neg", x))),
    "pow": lambda op, a, x: op("Pow", x, a["y"]),
    "relu6": lambda op, a, x: op("Clip", x, 0, 6),
    "rsqrt": lambda op, a, x: op("Reciprocal", op("Sqrt", x)),
    "silu": lambda op, a, x: op("Mul", x, op("Sigmoid", x)),
    "softshrink": lambda op, a, x: op("Shrink", x, lambd=a["threshold"], bias=a["threshold"]),
    "square": lambda op, a, x: op("Mul", x, x),
    "swish": lambda op, a, x: op("Mul", x, op("Sigmoid", x)),
    "tanh_shrink": lambda op, a, x: op("Sub", x, op("Tanh", x)),
    "thresholded_relu": lambda op, a, x: op(
        "Where", op("Greater", x, a["threshold"]), x, a.get("value", 0)
    ),
}
_ARITHMETIC = {
    "add": "Add",
    "divide": "Div",
    "elementwise_pow": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "subtract": "Sub",
}
_COMPARISONS = {
    "equal": "Equal",
    "greater_equal": "GreaterOrEqual",
    "greater_than": "Greater",
    "less_equal": "LessOrEqual",
    "less_than": "Less",
    "not_equal": "Equal",
}
_LOGIC = {
    f"{family}_{name.lower()}": name
    for family in ("logical", "bitwise")
    for name in ("And", "Not", "Or", "Xor")
}
TRAINING = "Put the model in eval mode, and pass `training=self.training` to its functions"


def _out_of_place_op_name(b: Builder) -> str:
    return b.kind.removesuffix("_")


@lowers(_UNARY)
def _unary(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    op_type, names = _UNARY[_out_of_place_op_name(b)]
    x = x if b.result_type == BOOL else b.cast(x, b.result_type)
    return b.emit(op_type, x, **{ours: a[theirs] for ours, theirs in names.items()})


@lowers(_FORMULAS)
def _formula(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    return _FORMULAS[_out_of_place_op_name(b)](b.emit, a, b.cast(x, b.result_type))


def _undo_scalar_expand(x: ir.Value, other: ir.Value) -> ir.Value:
    """Undo the Expand to `other`'s shape that Paddle adds for a scalar, as in `2 / other`."""
    if (node := made_by(x, "Expand")) and (source := node.inputs[0]) and (size := node.inputs[1]):
        shape = made_by(size, "Shape")
        if shape and not shape.attributes and shape.inputs[0] is other:
            return source
    return x


def _operands(b: Builder, x: ir.Value, y: ir.Value, dtype: ir.DataType) -> list[ir.Value]:
    return [b.cast(_undo_scalar_expand(x, y), dtype), b.cast(_undo_scalar_expand(y, x), dtype)]


@lowers(_ARITHMETIC)
def _arithmetic(b: Builder, a: Attributes, x: ir.Value, y: ir.Value) -> ir.Value:
    op_type = _ARITHMETIC[_out_of_place_op_name(b)]
    if b.result_type == BOOL:
        op_type = {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And"}.get(op_type, op_type)
    return b.emit(op_type, *_operands(b, x, y, b.result_type))


@lowers("floor_divide remainder")
def _division(b: Builder, a: Attributes, x: ir.Value, y: ir.Value) -> ir.Value:
    """Lower floor division and remainder, which round down, while ONNX's integer Div truncates."""
    x, y = _operands(b, x, y, b.result_type)
    wants_rest = _out_of_place_op_name(b) == "remainder"
    if b.result_type.is_floating_point():
        whole = b.emit("Floor", b.emit("Div", x, y))
        return b.emit("Sub", x, b.emit("Mul", whole, y)) if wants_rest else whole
    rest = b.emit("Mod", x, y)
    return rest if wants_rest else b.emit("Div", b.emit("Sub", x, rest), y)


@lowers(_COMPARISONS)
def _comparison(b: Builder, a: Attributes, x: ir.Value, y: ir.Value) -> ir.Value:
    dtype = max(type_of(x), type_of(y), key=lambda t: (t.is_floating_point(), t.bitwidth))
    result = b.emit(_COMPARISONS[_out_of_place_op_name(b)], *_operands(b, x, y, dtype))
    return b.emit("Not", result) if _out_of_place_op_name(b) == "not_equal" else result


@lowers(_LOGIC)
def _logic(b: Builder, a: Attributes, *operands: ir.Value) -> ir.Value:
    op_type = ("" if b.result_type == BOOL else "Bitwise") + _LOGIC[_out_of_place_op_name(b)]
    return b.emit(op_type, *(b.cast(x, b.result_type) for x in operands))


@lowers("add_n")
def _add_n(b: Builder, a: Attributes, terms: list[ir.Value]) -> ir.Value:
    return reduce(lambda x, y: b.emit("Add", x, y), terms)


@lowers("scale")
def _scale(b: Builder, a: Attributes, x: ir.Value, factor: ir.Value) -> ir.Value:
    steps: list[tuple[str, Any]] = []
    if known(factor) is None or numbers(factor) != [1]:
        steps.append(("Mul", b.scalar(factor, type_of(x))))
    if a["bias"]:
        steps.append(("Add", a["bias"]))
    for op_type, operand in steps if a["bias_after_scale"] else reversed(steps):
        x = b.emit(op_type, x, operand)
    return x


@lowers("clip")
def _clip(b: Builder, a: Attributes, x: ir.Value, *limits: ir.Value) -> ir.Value:
    return b.emit("Clip", x, *(b.scalar(limit, type_of(x)) for limit in limits))


@lowers("round")
def _round(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    if a.get("decimals"):
        raise Unsupported("it rounds to decimals", "Multiply, round, and divide")
    return b.emit("Round", x)


@lowers("softplus")
def _softplus(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    scaled = x if a["beta"] == 1 else b.emit("Mul", x, a["beta"])
    result = b.emit("Softplus", scaled)
    result = result if a["beta"] == 1 else b.emit("Div", result, a["beta"])
    if a["threshold"] >= 15:  # Above 15, softplus(x) equals x in float32.
        return result
    return b.emit("Where", b.emit("Greater", scaled, a["threshold"]), x, result)


@lowers("prelu")
def _prelu(b: Builder, a: Attributes, x: ir.Value, slope: ir.Value) -> ir.Value:
    if a["mode"] == "channel" and not is_last(a["data_format"]) and rank(x) > 2:
        slope = b.emit("Reshape", slope, [-1] + [1] * (rank(x) - 2))
    return b.emit("PRelu", x, slope)


@lowers("rrelu")
def _rrelu(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    if not a["is_test"]:
        raise Unsupported("it draws its slopes at random", TRAINING)
    return b.emit("LeakyRelu", x, alpha=(a["lower"] + a["upper"]) / 2)


@lowers("dropout")
def _dropout(b: Builder, a: Attributes, x: ir.Value, seed: Any, share: ir.Value) -> ir.Value:
    (rate,) = numbers(share)
    if rate and not a["is_test"]:
        raise Unsupported("it drops values at random", TRAINING)
    return x if a["mode"] == "upscale_in_train" or not rate else b.emit("Mul", x, 1 - rate)


@lowers("where")
def _where(b: Builder, a: Attributes, test: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    if b.result_type == BOOL:  # ONNX Runtime has no Where kernel for booleans.
        return b.emit("Or", b.emit("And", test, x), b.emit("And", b.emit("Not", test), y))
    return b.emit("Where", b.cast(test, BOOL), x, y)


@lowers("masked_fill")
def _masked_fill(
    b: Builder, a: Attributes, x: ir.Value, mask: ir.Value, fill: ir.Value
) -> ir.Value:
    return b.emit("Where", b.cast(mask, BOOL), b.cast(fill, type_of(x)), x)


@lowers("cast")
def _cast(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    return b.cast(x, b.result_type)


@lowers("assign share_data_ memcpy memcpy_d2h memcpy_h2d print")
def _identity(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    return x


@lowers("assign_out_")
def _assign_to(b: Builder, a: Attributes, x: ir.Value, target: ir.Value) -> ir.Value:
    """Lower a write to a tensor. A buffer must be written before it is read, as in weight_norm."""
    is_buffer = b.op.operand_source(1).get_defining_op().name() == "builtin.parameter"
    if is_buffer and target.uses():
        raise Unsupported("it keeps a state between calls", "Make the state an input and an output")
    return b.overwrite(1, x)
