"""Lowerings of elementwise operations, which keep their operands' stored layout."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import onnx_ir as ir
from keras import ops

from eightfold.frontends.keras.registry import OPERATIONS, lowers
from eightfold.frontends.keras.tensor import (
    Builder,
    Size,
    Tensor,
    Untraceable,
    as_array,
    builder_of,
)


def builder_for(*operands: Any) -> Builder:
    builder = builder_of(*operands)
    assert builder is not None
    return builder


@lowers("cast", "convert_to_tensor", "array")
def cast(x: Any, dtype: Any = None, **_: Any) -> Tensor:
    builder = builder_for(x)
    if isinstance(x, list | tuple):
        x = OPERATIONS["stack"](x)
    tensor = builder.tensor(x)
    wanted = exported_type(dtype or tensor.dtype)
    if wanted == tensor.dtype:
        return tensor
    return unary("Cast", tensor, to=ir.DataType.from_numpy(np.dtype(wanted)))


def exported_type(dtype: Any) -> str:
    name = str(keras.backend.standardize_dtype(dtype))
    return "float32" if "float" in name else name


@lowers("stop_gradient", "copy")
def identity(x: Tensor) -> Tensor:
    return x


def unary(op_type: str, x: Any, *settings: Any, **attributes: Any) -> Tensor:
    tensor = builder_for(x).tensor(x)
    return tensor.stored.onnx(op_type, *settings, **attributes).viewed(tensor.order)


def aligned(operands: Sequence[Any], dtypes: Sequence[str]) -> tuple[list[Any], tuple[int, ...]]:
    """Cast operands to `dtypes` and store them in one axis order, which is also returned."""
    converted = [
        cast(x, dtype) if builder_of(x) else as_array(x).astype(dtype)
        for x, dtype in zip(operands, dtypes, strict=True)
    ]
    rank = max(x.ndim for x in converted)
    widest = (x for x in converted if isinstance(x, Tensor) and x.ndim == rank)
    order = next((x.order for x in widest if not x.is_plain), tuple(range(rank)))
    if order == tuple(range(rank)):
        return converted, order
    return [x if x.ndim == 0 else _to_stored_axis_order(x, order) for x in converted], order


def _to_stored_axis_order(x: Any, order: tuple[int, ...]) -> Any:
    missing = tuple(range(len(order) - x.ndim))
    if not isinstance(x, Tensor):
        return np.ascontiguousarray(np.expand_dims(x, missing).transpose(order))
    return (x.onnx("Unsqueeze", np.array(missing)) if missing else x).transposed(order)


def common_type(*operands: Any) -> str:
    """The result dtype of the operands. Python numbers and sizes are weakly typed, as in Keras."""
    kinds = [
        (int if isinstance(x, Size) else type(x))
        if isinstance(x, int | float) and not isinstance(x, np.generic)
        else (x if isinstance(x, Tensor) else as_array(x)).dtype
        for x in operands
    ]
    if "int64" in map(str, kinds) and not any("float" in str(kind) for kind in kinds):
        return "int64"
    return exported_type(keras.backend.result_type(*kinds))


def binary(op_type: str, x1: Any, x2: Any, dtype: str | None = None, **attributes: Any) -> Tensor:
    dtype = dtype or common_type(x1, x2)
    if dtype == "bool" and op_type not in ("And", "Or", "Xor", "Equal"):
        return cast(binary(op_type, x1, x2, "int32"), "bool")
    operands, order = aligned((x1, x2), (dtype, dtype))
    return builder_for(x1, x2).node(op_type, *operands, **attributes)[0].viewed(order)


@lowers("multiply")
def multiply(x1: Any, x2: Any) -> Tensor:
    is_one = not builder_of(x2) and as_array(x2).tolist() == 1 and not as_array(x2).ndim
    return cast(x1, common_type(x1, x2)) if is_one else binary("Mul", x1, x2)


def _lower_min_or_max(name: str, op_type: str, x1: Any, x2: Any) -> Any:
    """Lower `minimum` or `maximum`. Two sizes give a `Size`, which shapes can still use."""
    if all(isinstance(x, int) for x in (x1, x2)):
        return next(x for x in (x1, x2) if isinstance(x, Size)).combined(name, x1, x2)
    return binary(op_type, x1, x2)


@lowers("nan_to_num")
def nan_to_num(x: Tensor, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    largest = float(np.finfo(np.float32).max)
    x = where(real("IsNaN", x), nan, x)
    x = where(binary("Equal", x, np.inf), largest if posinf is None else posinf, x)
    return where(binary("Equal", x, -np.inf), -largest if neginf is None else neginf, x)


@lowers("where")
def where(condition: Any, x1: Any = None, x2: Any = None) -> Tensor:
    if x1 is None or x2 is None:
        raise Untraceable("`where` with one argument has a shape that depends on the data")
    dtype = common_type(x1, x2)
    chosen = "int32" if dtype == "bool" else dtype  # ONNX Runtime has no Where for booleans.
    operands, order = aligned((condition, x1, x2), ("bool", chosen, chosen))
    return cast(builder_for(condition, x1, x2).node("Where", *operands)[0].viewed(order), dtype)


@lowers("clip")
def clip(x: Any, x_min: Any, x_max: Any) -> Tensor:
    if builder_of(x_min, x_max) or any(as_array(limit).size > 1 for limit in (x_min, x_max)):
        return binary("Min", binary("Max", x, x_min), x_max)
    x = cast(x, common_type(x, x_min, x_max))
    limits = [as_array(limit).astype(x.dtype).reshape(()) for limit in (x_min, x_max)]
    relu = x.value.producer()
    if relu and relu.op_type == "Relu" and limits[0] >= 0:  # Keras's bounded ReLU is Relu + Clip.
        assert relu.inputs[0] is not None
        x = Tensor(x.builder, relu.inputs[0], x.stored_shapes, x.order)
    return unary("Clip", x, *limits)


@lowers("not_equal")
def not_equal(x1: Any, x2: Any) -> Tensor:
    return unary("Not", binary("Equal", x1, x2))


@lowers("mod")
def mod(x1: Any, x2: Any) -> Tensor:
    if common_type(x1, x2) != "float32":
        return binary("Mod", x1, x2)
    return binary("Sub", x1, binary("Mul", floor_divide(x1, x2), x2))


@lowers("floor_divide")
def floor_divide(x1: Any, x2: Any) -> Tensor:
    if common_type(x1, x2) == "float32":
        return unary("Floor", binary("Div", x1, x2))
    return binary("Div", binary("Sub", x1, mod(x1, x2)), x2)


@lowers("round")
def round_to(x: Any, decimals: int = 0) -> Tensor:
    if not decimals:
        return real("Round", x)
    return binary("Div", real("Round", binary("Mul", x, 10.0**decimals)), 10.0**decimals)


def real(op_type: str, x: Any) -> Tensor:
    return unary(op_type, cast(x, "float32"))


_FLOAT_UNARY = {
    "arccos": "Acos", "arccosh": "Acosh", "arcsin": "Asin", "arcsinh": "Asinh", "arctan": "Atan",
    "arctanh": "Atanh", "ceil": "Ceil", "cos": "Cos", "cosh": "Cosh", "erf": "Erf", "exp": "Exp",
    "floor": "Floor", "isinf": "IsInf", "isnan": "IsNaN", "log": "Log", "reciprocal": "Reciprocal",
    "sin": "Sin", "sinh": "Sinh", "sqrt": "Sqrt", "tan": "Tan", "tanh": "Tanh",
}  # fmt: skip
_UNARY = {"abs": "Abs", "absolute": "Abs", "negative": "Neg", "sign": "Sign"}
_BINARY = {
    "add": "Add", "subtract": "Sub", "power": "Pow", "equal": "Equal",
    "greater": "Greater", "greater_equal": "GreaterOrEqual",
    "less": "Less", "less_equal": "LessOrEqual",
}  # fmt: skip
_LOGICAL = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"}
_COMPOSED: dict[str, Any] = {
    "divide": partial(binary, "Div", dtype="float32"),
    "true_divide": partial(binary, "Div", dtype="float32"),
    "divide_no_nan": lambda x1, x2: (
        where(binary("Equal", x2, 0), 0.0, x1 / x2)
        if builder_of(x2)
        else x1 * np.divide(1, (d := as_array(x2)), out=np.zeros(d.shape, "f"), where=d != 0)
    ),
    "erfc": lambda x: 1 - keras.ops.erf(x),
    "exp2": lambda x: 2.0**x,
    "expm1": lambda x: keras.ops.exp(x) - 1,
    "isfinite": lambda x: abs(x) < np.inf,
    "log10": lambda x: keras.ops.log(x) / np.log(10),
    "log1p": lambda x: keras.ops.log(x + 1),
    "log2": lambda x: keras.ops.log(x) / np.log(2),
    "logaddexp": lambda x1, x2: ops.maximum(x1, x2) + ops.softplus(-abs(ops.subtract(x1, x2))),
    "logical_not": lambda x: unary("Not", cast(x, "bool")),
    "maximum": partial(_lower_min_or_max, "maximum", "Max"),
    "minimum": partial(_lower_min_or_max, "minimum", "Min"),
    "rsqrt": lambda x: real("Reciprocal", real("Sqrt", x)),
    "square": lambda x: binary("Mul", x, x),
    "trunc": lambda x: ops.sign(x) * ops.floor(abs(x)) if x.dtype == "float32" else x,
}

OPERATIONS.update({name: partial(real, op_type) for name, op_type in _FLOAT_UNARY.items()})
OPERATIONS.update({name: partial(unary, op_type) for name, op_type in _UNARY.items()})
OPERATIONS.update({name: partial(binary, op_type) for name, op_type in _BINARY.items()})
OPERATIONS.update({name: partial(binary, op, dtype="bool") for name, op in _LOGICAL.items()})
OPERATIONS.update(_COMPOSED)


def _lower_softmax(op_type: str, x: Tensor, axis: Any = -1) -> Any:
    if isinstance(axis, int):
        return unary(op_type, x, axis=x.stored_axis(axis))
    logarithms = x - ops.logsumexp(x, axis=axis, keepdims=True)
    return ops.exp(logarithms) if op_type == "Softmax" else logarithms


@lowers("glu")
def glu(x: Tensor, axis: int = -1) -> Any:
    values, gates = ops.split(x, 2, axis)
    return values * ops.sigmoid(gates)


@lowers("sparsemax")
def sparsemax(x: Tensor, axis: int = -1) -> Any:
    """Lower sparsemax, whose threshold is the maximum over k of (sum of the top k - 1) / k."""
    last = ops.moveaxis(x, axis, -1)
    descending, _ = ops.top_k(last, last.shape[-1])
    candidates = (ops.cumsum(descending, axis=-1) - 1) / ops.arange(1, last.shape[-1] + 1)
    return ops.moveaxis(ops.relu(last - ops.max(candidates, axis=-1, keepdims=True)), -1, axis)


_ACTIVATIONS: dict[str, Any] = {
    "celu": lambda x, alpha=1.0: unary("Celu", x, alpha=float(alpha)),
    "elu": lambda x, alpha=1.0: unary("Elu", x, alpha=float(alpha)),
    "gelu": lambda x, approximate=True: unary(
        "Gelu", x, approximate="tanh" if approximate else "none"
    ),
    "hard_shrink": lambda x, threshold=0.5: unary("Shrink", x, lambd=float(threshold)),
    "hard_sigmoid": lambda x: unary("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "hard_silu": lambda x: x * ops.hard_sigmoid(x),
    "hard_tanh": lambda x: clip(x, -1.0, 1.0),
    "leaky_relu": lambda x, negative_slope=0.2: unary("LeakyRelu", x, alpha=float(negative_slope)),
    "log_sigmoid": lambda x: -ops.softplus(-x),
    "log_softmax": lambda x, axis=-1: _lower_softmax("LogSoftmax", x, axis),
    "relu": lambda x: unary("Relu", x),
    "relu6": lambda x: clip(x, 0.0, 6.0),
    "selu": lambda x: unary("Selu", x),
    "sigmoid": lambda x: unary("Sigmoid", x),
    "silu": lambda x: x * ops.sigmoid(x),
    "soft_shrink": lambda x, threshold=0.5: unary(
        "Shrink", x, lambd=float(threshold), bias=float(threshold)
    ),
    "softmax": lambda x, axis=-1: _lower_softmax("Softmax", x, axis),
    "softplus": lambda x: unary("Softplus", x),
    "softsign": lambda x: unary("Softsign", x),
    "sparse_plus": lambda x: ops.where(x < 1, ops.square(ops.maximum(x, -1) + 1) / 4, x),
    "sparse_sigmoid": lambda x: unary("HardSigmoid", x, alpha=0.5, beta=0.5),
    "squareplus": lambda x, b=4: (x + ops.sqrt(x * x + b)) / 2,
    "tanh_shrink": lambda x: x - ops.tanh(x),
    "threshold": lambda x, threshold, default_value: ops.where(x > threshold, x, default_value),
}
OPERATIONS.update(_ACTIVATIONS)
