"""Lowers the operators that work element by element, and Q and DQ."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.backends.litert.lowering.builder import (
    BOOL,
    FLOAT,
    INT32,
    Builder,
    Lowering,
    Unsupported,
    View,
    lowers,
    setting,
)
from eightfold.backends.litert.model import Quantization
from eightfold.graph.editing import input_of, operand
from eightfold.graph.qdq.reader import QdqNode

_UNARY = {
    **{name: name.upper() for name in "Abs Ceil Cos Exp Floor Log Neg Relu Round".split()},
    **{name: name.upper() for name in "Sign Sin Sqrt Tanh".split()},
    "HardSwish": "HARD_SWISH",
    "Not": "LOGICAL_NOT",
    "Sigmoid": "LOGISTIC",
}
_ARITHMETIC = {"Add": "ADD", "Sum": "ADD", "Sub": "SUB", "Mul": "MUL", "Div": "DIV"}
_LOGICAL = {
    **{name: name.upper() for name in ("Equal", "Greater", "Less")},
    **{f"{name}OrEqual": f"{name.upper()}_EQUAL" for name in ("Greater", "Less")},
    "And": "LOGICAL_AND",
    "Or": "LOGICAL_OR",
    "Xor": "NOT_EQUAL",
}
_BINARY = {**_ARITHMETIC, **_LOGICAL, "Max": "MAXIMUM", "Min": "MINIMUM"}
_CLAMPS: dict[tuple[float, float], str] = {
    (0, np.inf): "RELU",
    (0, 6): "RELU6",
    (-1, 1): "RELU_N1_TO_1",
}
_POWERS = {2: "SQUARE", 0.5: "SQRT", -0.5: "RSQRT"}
# erf(x) = tanh(x * p(x^2)) to 4e-6: a least-squares fit of p, highest power first, up to the limit.
_ERF = (2.965369587e-05, -3.959132801e-04, -5.379074280e-04, 0.1029603436, 1.128354137)
_ERF_LIMIT = 4.0


def apply(b: Builder, kind: str, *operands: Any) -> View:
    """Emit a broadcasting operator. Plain numbers take the dtype of the last view."""
    like = [x for x in operands if isinstance(x, View)][-1].dtype
    views = [x if isinstance(x, View) else b.constant(np.asarray(x, like)) for x in operands]
    options: dict[str, Any] = (
        {"fusedActivationFunction": "NONE"} if kind in _ARITHMETIC.values() else {}
    )
    return b.emit(kind, *b.aligned(views), BOOL if kind in _LOGICAL.values() else like, **options)


def clipped(b: Builder, x: View, low: float, high: float) -> View:
    if x.dtype == FLOAT and (kind := _CLAMPS.get((low, high))):
        return b.emit(kind, [x])
    if low > -np.inf:
        x = b.emit("RELU", [x]) if low == 0 and x.dtype == FLOAT else apply(b, "MAXIMUM", x, low)
    return x if high == np.inf else apply(b, "MINIMUM", x, high)


def cast(b: Builder, x: View, dtype: Any) -> View:
    if x.dtype == dtype:
        return x
    return b.constant(x.array.astype(dtype)) if x.is_constant else b.emit("CAST", [x], dtype=dtype)


def inner_type(dtype: ir.DataType) -> np.dtype[Any]:
    """The dtype that LiteRT computes in for the ONNX type `dtype`."""
    if dtype.is_floating_point():
        return FLOAT
    if dtype.is_integer() or dtype is ir.DataType.BOOL:
        return dtype.numpy() if dtype.bitwidth == 8 else INT32
    raise Unsupported(f"it has values of the type {dtype.name.lower()}")


@lowers(" ".join(_UNARY))
def _unary(b: Builder, node: ir.Node, x: View) -> View:
    return b.emit(_UNARY[node.op_type], [x])


@lowers(" ".join(_BINARY))
def _binary(b: Builder, node: ir.Node, *operands: View) -> View:
    if node.op_type == "Div" and operands[1].is_constant and operands[1].dtype == FLOAT:
        return apply(b, "MUL", operands[0], 1 / operands[1].array)  # MUL has int8 kernels; DIV not.
    return reduce(lambda x, y: apply(b, _BINARY[node.op_type], x, y), operands)


def _emit_elu(b: Builder, x: View, alpha: float, factor: float = 1) -> View:
    if (alpha, factor) == (1, 1):
        return b.emit("ELU", [x])
    below = apply(b, "MUL", b.emit("ELU", [apply(b, "MINIMUM", x, 0)]), alpha * factor)
    return apply(b, "ADD", apply(b, "MUL", b.emit("RELU", [x]), factor), below)


def _emit_softplus(b: Builder, x: View) -> View:
    tail = apply(b, "ADD", b.emit("EXP", [b.emit("NEG", [b.emit("ABS", [x])])]), 1)
    return apply(b, "ADD", b.emit("RELU", [x]), b.emit("LOG", [tail]))


def _emit_erf_approximation(b: Builder, x: View) -> View:
    x = clipped(b, x, -_ERF_LIMIT, _ERF_LIMIT)
    square, total = b.emit("SQUARE", [x]), b.constant(_ERF[0])
    for coefficient in _ERF[1:]:
        total = apply(b, "ADD", apply(b, "MUL", square, total), coefficient)
    return b.emit("TANH", [apply(b, "MUL", x, total)])


_FORMULAS: dict[str, Any] = {
    "Elu": lambda b, x, alpha=1.0: _emit_elu(b, x, alpha),
    "Erf": _emit_erf_approximation,
    "Gelu": lambda b, x, approximate="": b.emit("GELU", [x], approximate=approximate == "tanh"),
    "HardSigmoid": lambda b, x, alpha=0.2, beta=0.5: clipped(
        b, apply(b, "ADD", apply(b, "MUL", x, alpha), beta), 0, 1
    ),
    "Identity": lambda b, x: x,
    "IsInf": lambda b, x, detect_negative=1, detect_positive=1: apply(
        b,
        "LOGICAL_OR",
        apply(b, "EQUAL", x, -np.inf if detect_negative else np.nan),
        apply(b, "EQUAL", x, np.inf if detect_positive else np.nan),
    ),
    "IsNaN": lambda b, x: apply(b, "NOT_EQUAL", x, x),
    "LeakyRelu": lambda b, x, alpha=0.01: b.emit("LEAKY_RELU", [x], alpha=alpha),
    "Mish": lambda b, x: apply(b, "MUL", x, b.emit("TANH", [_emit_softplus(b, x)])),
    "Reciprocal": lambda b, x: apply(b, "DIV", 1, x),
    "Selu": lambda b, x, alpha=1.67326319, gamma=1.05070102: _emit_elu(b, x, alpha, gamma),
    "Softplus": _emit_softplus,
    "Softsign": lambda b, x: apply(b, "DIV", x, apply(b, "ADD", b.emit("ABS", [x]), 1)),
}


@lowers(" ".join(_FORMULAS))
def _formula(b: Builder, node: ir.Node, x: View, *_: View | None) -> View | Sequence[View]:
    formula: Lowering = _FORMULAS[node.op_type]
    return formula(b, x, **{name: a.value for name, a in node.attributes.items()})


@lowers("Dropout")
def _dropout(b: Builder, node: ir.Node, x: View, *settings: View | None) -> View:
    if settings[1:] and all(each is None or each.array.any() for each in settings):
        raise Unsupported("it draws random numbers, as in training")
    return x


@lowers("Clip")
def _clip(b: Builder, node: ir.Node, x: View, *limits: View | None) -> View:
    if not all(limit.is_constant for limit in limits if limit):
        for kind, limit in zip(("MAXIMUM", "MINIMUM"), limits, strict=False):
            x = apply(b, kind, x, limit) if limit else x
        return x
    bounds = [-np.inf, np.inf]
    for side, limit in enumerate(limits):
        bounds[side] = real_number(x, limit) if limit else bounds[side]
    return clipped(b, x, *bounds)


def real_number(x: View, constant: View) -> float:
    """The real value of a clip limit or pad value, which is a code if `x` is quantized."""
    codes, number = x.tensor.quantization, constant.array
    if codes and constant.dtype != FLOAT:
        number = codes.dequantize(number.astype(np.int16) - 128 * (constant.dtype == np.uint8))
    return float(number.item())


@lowers("PRelu")
def _prelu(b: Builder, node: ir.Node, x: View, slope: View) -> View:
    """Lower PRelu. PRELU takes four axes at most, so more use relu(x) + slope * min(x, 0)."""
    if x.dtype == FLOAT and x.rank <= 4 and slope.is_constant:
        return apply(b, "PRELU", x, slope)
    below = apply(b, "MUL", apply(b, "MINIMUM", x, 0), slope)
    return apply(b, "ADD", b.emit("RELU", [x]), below)


@lowers("Pow")
def _power(b: Builder, node: ir.Node, x: View, exponent: View) -> View:
    is_number = exponent.is_constant and not exponent.long_axes and exponent.rank <= x.rank
    power = exponent.array.item() if is_number and x.dtype == FLOAT else None
    if power == 3:
        return apply(b, "MUL", b.emit("SQUARE", [x]), x)
    if power == 2 and (b.micro or x.tensor.quantization):  # SQUARE has no integer kernel.
        return apply(b, "MUL", x, x)
    if power in _POWERS:
        return b.emit(_POWERS[power], [x])
    return apply(b, "POW", x, cast(b, exponent, x.dtype))


@lowers("Mod")
def _modulo(b: Builder, node: ir.Node, x: View, y: View) -> View:
    if setting(node, "fmod"):
        raise Unsupported("LiteRT's remainder takes the divisor's sign")
    return apply(b, "FLOOR_MOD", x, y)


@lowers("Where")
def _where(b: Builder, node: ir.Node, *operands: View) -> View:
    return apply(b, "SELECT_V2", *operands)


@lowers("Cast CastLike")
def _cast(b: Builder, node: ir.Node, x: View, like: View | None = None) -> View:
    return cast(b, x, like.dtype if like else inner_type(ir.DataType(setting(node, "to"))))


def quantization_of(qdq: QdqNode) -> Quantization:
    """A Q or DQ node's scale and zero point for LiteRT. uint8 shifts down by 128."""
    scale, zero_point, kind = qdq.scale, qdq.zero_point, qdq.code_type
    if scale is None or zero_point is None or qdq.block_size:
        raise Unsupported("its scales are computed, or are for blocks of weights")
    is_wide = kind is ir.DataType.INT16 and not zero_point.any()
    if kind and not is_wide and kind.name not in ("INT4", "INT8", "UINT8", "INT32"):
        raise Unsupported(
            f"its codes are {kind.name.lower()}, where LiteRT takes int8 or symmetric int16"
        )
    shift = 128 * (kind is ir.DataType.UINT8)
    return Quantization.of(
        scale, zero_point.astype(np.int64) - shift, qdq.axis, 16 if is_wide else 8
    )


def quantized(b: Builder, x: View, quantization: Quantization) -> View:
    format = quantization.format
    if x.is_constant:
        shape = [-1 if axis == quantization.axis else 1 for axis in range(x.rank)]
        scale, zero = quantization.scale.reshape(shape), quantization.zero_point.reshape(shape)
        codes = (np.rint(x.array / scale) + zero).clip(format.lowest, format.highest)
        return b.constant(codes.astype(format.storage), quantization)
    if quantization.scale.size > 1:
        raise Unsupported("LiteRT's activations have one scale")
    result = b.emit("QUANTIZE", [x], dtype=format.storage)
    result.tensor.quantization = quantization
    return result


@lowers("QuantizeLinear")
def _quantize(b: Builder, node: ir.Node, x: View, *_: View | None) -> View:
    return quantized(b, x, quantization_of(QdqNode(node)))


@lowers("DynamicQuantizeLinear")
def _dynamic_quantize(b: Builder, node: ir.Node, x: View) -> list[View]:
    """Emit nothing, since LiteRT's dynamic-range layers quantize their own input."""
    if any(reader.op_type != "DequantizeLinear" for reader in node.successors()):
        raise Unsupported("its codes go to one of ONNX Runtime's own integer operators")
    return [x] * 3


def is_dynamic(value: ir.Value | None) -> bool:
    """Whether `value` is dynamically quantized, with a range that is computed at run time."""
    node = value.producer() if value else None
    finder = input_of(node, 0) if node and node.op_type == "DequantizeLinear" else None
    return bool(finder and (node := finder.producer()) and node.op_type == "DynamicQuantizeLinear")


@lowers("DequantizeLinear")
def _dequantize(b: Builder, node: ir.Node, x: View, *_: View | None) -> View:
    if is_dynamic(node.outputs[0]):
        return x
    wanted = quantization_of(QdqNode(node))
    if x.is_constant and not x.tensor.quantization:
        codes = (x.array ^ 128).view(np.int8) if x.dtype == np.uint8 else x.array
        axis = wanted.axis % max(x.rank, 1)
        result = b.constant(codes, replace(wanted, axis=axis))
        result.tensor.name = x.tensor.name
        return result
    if x.dtype != FLOAT:  # Raw codes, such as embedding rows, are dequantized by arithmetic.
        zero_point = wanted.zero_point.item() + 128 * (x.dtype == np.uint8)
        steps = cast(b, x, FLOAT)
        steps = apply(b, "SUB", steps, zero_point) if zero_point else steps
        return apply(b, "MUL", steps, wanted.scale.item())
    source = operand(node).producer()
    while source and source.op_type != "QuantizeLinear":
        source = operand(source).producer()
    own = quantization_of(QdqNode(source)) if source else x.tensor.quantization or wanted
    if x.is_constant or own.scale == wanted.scale:
        return x
    # A tensor has only one scale, so a DQ at another scale than its Q becomes an exact MUL.
    one = np.ones((), own.format.storage)
    ratio = b.constant(one, Quantization.of(wanted.scale / own.scale, bits=own.bits))
    return quantized(b, apply(b, "MUL", x, ratio), replace(own, scale=wanted.scale))
