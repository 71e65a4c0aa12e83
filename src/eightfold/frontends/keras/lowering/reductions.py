"""Lowerings of reductions, cumulative sums, sorting and normalizations."""

import math
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from eightfold.frontends.keras.lowering.elementwise import cast, unary
from eightfold.frontends.keras.registry import OPERATIONS, lowers
from eightfold.frontends.keras.tensor import Tensor, Untraceable, as_array, builder_of


def reduce(op_type: str, x: Tensor, axis: Any = None, keepdims: bool = False, **extra: Any) -> Any:
    axes = sorted(map(x.stored_axis, range(x.ndim) if axis is None else np.atleast_1d(axis)))
    is_image = x.ndim > 3 or not x.is_plain
    if op_type == "ReduceMean" and is_image and axes == list(range(2, x.ndim)):
        result = x.stored.onnx("GlobalAveragePool")  # ReduceMean has no integer kernel.
        result = result if keepdims else result.onnx("Flatten")
    else:
        result = x.stored.onnx(op_type, np.array(axes, np.int64), keepdims=int(keepdims))
    result = result.viewed(x.order if keepdims else _axis_order_after_reduce(x, axes))
    if (initial := extra.get("initial")) is not None:
        return (ops.maximum if op_type == "ReduceMax" else ops.minimum)(result, initial)
    return result


def _axis_order_after_reduce(x: Tensor, stored_axes: list[int]) -> list[int]:
    kept = [axis for position, axis in enumerate(x.order) if position not in stored_axes]
    return [sorted(kept).index(axis) for axis in kept]


def _widened_to_int32(x: Tensor) -> Tensor:
    return cast(x, "int32") if x.dtype in ("bool", "int8", "uint8") else x


def _arg_reduce(op_type: str, x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    if axis is None:
        x, axis = ops.reshape(x, (-1,)), 0
    return cast(_widened_to_int32(x).onnx(op_type, axis=axis, keepdims=int(keepdims)), "int32")


@lowers("var")
def variance(x: Tensor, axis: Any = None, keepdims: bool = False) -> Any:
    return ops.mean(ops.square(x - ops.mean(x, axis, keepdims=True)), axis, keepdims)


@lowers("moments")
def moments(x: Tensor, axes: Any, keepdims: bool = False, synchronized: bool = False) -> Any:
    return ops.mean(x, axes, keepdims), variance(x, axes, keepdims)


@lowers("cumsum")
def cumulative_sum(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    if axis is None:
        x, axis = ops.reshape(x, (-1,)), 0
    return unary("CumSum", _widened_to_int32(cast(x, dtype)), np.array(x.stored_axis(axis)))


@lowers("top_k")
def top_k(x: Tensor, k: int, sorted: bool = True, **_: Any) -> tuple[Tensor, Tensor]:
    values, indices = x.builder.node("TopK", x, x.builder.vector([k]), count=2)
    return values, cast(indices, "int32")


def _lower_sort_or_argsort(part: int, x: Tensor, axis: int = -1) -> Tensor:
    """Sort along `axis`. Returns the values if `part` is 0, or else their indices."""
    length = x.builder.vector([x.shape[axis]])
    found = x.builder.node("TopK", x, length, count=2, axis=axis, largest=0)
    return cast(found[1], "int32") if part else found[0]


@lowers("average")
def average(x: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return ops.mean(x, axis)
    if len(weights.shape) != len(x.shape):
        weights = _reshape_to_broadcast(weights, x, axis)
    return ops.sum(x * weights, axis) / ops.sum(weights, axis)


@lowers("prod")
def product(x: Any, *args: Any, **kwargs: Any) -> Any:
    is_shape = isinstance(x, list | tuple) and all(isinstance(size, int) for size in x)
    return math.prod(x) if is_shape else reduce("ReduceProd", cast(x), *args, **kwargs)


@lowers("norm")
def norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, "fro") and not (ord in (1, 2) and isinstance(axis, int)):
        raise Untraceable(f"there is no lowering for a norm of order {ord!r}")
    return reduce("ReduceL1" if ord == 1 else "ReduceL2", x, axis, keepdims)


@lowers("batch_normalization")
def batch_normalization(
    x: Tensor,
    mean: Any,
    variance: Any,
    axis: int,
    offset: Any = None,
    scale: Any = None,
    epsilon: float = 1e-3,
) -> Any:
    channels = x.shape[axis]
    scale = np.ones(channels, "f") if scale is None else scale
    offset = np.zeros(channels, "f") if offset is None else offset
    if not builder_of(mean, variance, offset, scale) and x.stored_axis(axis) == 1:
        statistics = map(as_array, (scale, offset, mean, variance))
        return unary("BatchNormalization", x, *statistics, epsilon=float(epsilon))
    factor = ops.multiply(scale, ops.rsqrt(ops.add(variance, epsilon)))
    shift = ops.subtract(offset, ops.multiply(mean, factor))
    return x * _reshape_to_broadcast(factor, x, axis) + _reshape_to_broadcast(shift, x, axis)


@lowers("rms_normalization")
def rms_normalization(x: Tensor, scale: Any = None, axis: Any = -1, epsilon: Any = None) -> Any:
    energy = ops.mean(ops.square(x), axis, keepdims=True)
    scaled = x * ops.rsqrt(energy + (keras.config.epsilon() if epsilon is None else epsilon))
    return scaled if scale is None else scaled * _reshape_to_broadcast(scale, x, axis)


@lowers("layer_normalization")
def layer_normalization(
    x: Tensor, gamma: Any = None, beta: Any = None, axis: Any = -1, epsilon: Any = None
) -> Any:
    scaled = rms_normalization(x - ops.mean(x, axis, keepdims=True), gamma, axis, epsilon)
    return scaled if beta is None else scaled + _reshape_to_broadcast(beta, x, axis)


def _reshape_to_broadcast(weights: Any, x: Tensor, axis: Any) -> Any:
    """Reshape `weights`, which lie along `axis`, to broadcast over `x`."""
    axes = np.atleast_1d(axis) % x.ndim
    return ops.reshape(weights, [size if i in axes else 1 for i, size in enumerate(x.shape)])


_REDUCTIONS: dict[str, Any] = {
    **dict.fromkeys(("max", "amax"), partial(reduce, "ReduceMax")),
    **dict.fromkeys(("min", "amin"), partial(reduce, "ReduceMin")),
    "all": lambda x, axis=None, keepdims=False: ~ops.any(ops.logical_not(x), axis, keepdims),
    "any": lambda x, axis=None, keepdims=False: ops.sum(cast(x, "bool"), axis, keepdims) > 0,
    "argmax": partial(_arg_reduce, "ArgMax"),
    "argmin": partial(_arg_reduce, "ArgMin"),
    "argsort": partial(_lower_sort_or_argsort, 1),
    "logsumexp": partial(reduce, "ReduceLogSumExp"),
    "mean": lambda x, *args, **kwargs: reduce("ReduceMean", cast(x, "float32"), *args, **kwargs),
    "sort": partial(_lower_sort_or_argsort, 0),
    "std": lambda x, axis=None, keepdims=False: ops.sqrt(variance(x, axis, keepdims)),
    "sum": lambda x, *args, **kwargs: reduce("ReduceSum", _widened_to_int32(x), *args, **kwargs),
}
OPERATIONS.update(_REDUCTIONS)
