"""The TensorFlow functions that a Keras 2 file names in its TFOpLambda layers, in `keras.ops`.

A file can name any function of TensorFlow, those that write files too. Only these are ever run.
"""

import json
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import keras
import numpy as np
from keras import ops

_PREFIXES = ("compat.v1.", "__operators__.", "math.", "nn.", "linalg.", "keras.backend.")
_STAND_IN_SIZES = (480, 960)  # These divide by the block sizes and head counts that are in use.


def short_name(function: str) -> str:
    """A function's name without the modules that only add aliases, as in `compat.v1.nn.relu`."""
    return reduce(str.removeprefix, _PREFIXES, function)


def _like(value: Any, other: Any) -> Any:
    """A constant in the type of the tensor that it meets, as TensorFlow converts it."""
    if isinstance(value, list) and not any(map(ops.is_tensor, keras.tree.flatten(value))):
        is_integer = "int" in str(getattr(other, "dtype", "float32"))
        return np.array(value, "int32" if is_integer else "float32")
    return value


def _binary(function: Callable[..., Any], x: Any, y: Any) -> Any:
    return function(_like(x, y), _like(y, x))


def _reduction(
    function: Callable[..., Any], x: Any, axis: Any = None, keepdims: Any = None, **old: Any
) -> Any:
    axis = old.get("reduction_indices") if axis is None else axis
    axis = tuple(axis) if isinstance(axis, list) else axis
    return function(x, axis=axis, keepdims=bool(keepdims or old.get("keep_dims")))


def _getitem(x: Any, slice_spec: Any, var: Any = None) -> Any:
    return x[tuple(slice_spec) if isinstance(slice_spec, list) else slice_spec]


def _matmul(a: Any, b: Any, **flags: bool) -> Any:
    a, b = _like(a, b), _like(b, a)
    if flags.get("transpose_a") or flags.get("adjoint_a"):
        a = ops.swapaxes(a, -1, -2)
    if flags.get("transpose_b") or flags.get("adjoint_b"):
        b = ops.swapaxes(b, -1, -2)
    return ops.matmul(a, b)


def _split(x: Any, num_or_size_splits: Any, axis: int = 0, num: Any = None) -> Any:
    if not isinstance(sizes := num_or_size_splits, list):
        return ops.split(x, sizes, axis)
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return ops.split(x, np.cumsum(sizes)[:-1].tolist(), axis)


def _squeeze(x: Any, axis: Any = None, squeeze_dims: Any = None) -> Any:
    axis = squeeze_dims if axis is None else axis
    return ops.squeeze(x, tuple(axis) if isinstance(axis, list) else axis)


def _pad(x: Any, paddings: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    is_constant = mode.lower() == "constant"
    return ops.pad(x, paddings, mode.lower(), constant_values if is_constant else None)


def _gather(x: Any, indices: Any, axis: int = 0, batch_dims: int = 0) -> Any:
    if batch_dims:
        raise ValueError("batch_dims is not supported")
    indices = np.array(indices, "int32") if isinstance(indices, list) else indices
    return ops.take(_like(x, None), indices, axis)


def _l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12, dim: Any = None) -> Any:
    squares = _reduction(ops.sum, x * x, dim if axis is None else axis, True)
    return x * ops.rsqrt(ops.maximum(squares, epsilon))


def _depth_to_space(x: Any, block_size: int, data_format: str = "NHWC") -> Any:
    if data_format != "NHWC":
        return ops.moveaxis(_depth_to_space(ops.moveaxis(x, 1, -1), block_size), -1, 1)
    (batch, rows, columns, _), n = ops.shape(x), block_size
    depth = x.shape[3] // n**2
    blocks = ops.swapaxes(ops.reshape(x, (batch, rows, columns, n, n, depth)), 2, 3)
    return ops.reshape(blocks, (batch, rows * n, columns * n, depth))


def _space_to_depth(x: Any, block_size: int, data_format: str = "NHWC") -> Any:
    if data_format != "NHWC":
        return ops.moveaxis(_space_to_depth(ops.moveaxis(x, 1, -1), block_size), -1, 1)
    (batch, rows, columns, depth), n = ops.shape(x), block_size
    blocks = ops.swapaxes(ops.reshape(x, (batch, rows // n, n, columns // n, n, depth)), 2, 3)
    return ops.reshape(blocks, (batch, rows // n, columns // n, n * n * depth))


def _resize(
    x: Any,
    size: Any,
    method: str = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
) -> Any:
    if preserve_aspect_ratio:
        raise ValueError("preserve_aspect_ratio is not supported")
    return ops.image.resize(x, tuple(size), method, antialias, data_format="channels_last")


def _dtype(name: Any) -> str:
    """A type's name. Files hold those of `tf.shape` and `tf.argmax` as numbers, too."""
    return str({3: "int32", 9: "int64"}.get(name, name))


_UNARY = (
    "abs ceil cos cosh elu erf exp expm1 floor log log1p log_sigmoid logical_not negative "
    "reciprocal relu relu6 round rsqrt selu sigmoid sign silu sin sinh softplus softsign sqrt "
    "square stop_gradient tan tanh".split()
)
_BINARY = {
    name: name
    for name in "add divide divide_no_nan equal greater greater_equal less less_equal logical_and "
    "logical_or maximum minimum multiply not_equal subtract".split()
} | {
    "eq": "equal", "ne": "not_equal", "floordiv": "floor_divide", "floor_div": "floor_divide",
    "floormod": "mod", "pow": "power", "truediv": "divide", "realdiv": "divide",
}  # fmt: skip
_REDUCTIONS = "all any logsumexp max mean min prod std sum".split()

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in _UNARY},
    **{name: partial(_binary, getattr(ops, ours)) for name, ours in _BINARY.items()},
    **{f"reduce_{name}": partial(_reduction, getattr(ops, name)) for name in _REDUCTIONS},
    "add_n": lambda tensors: reduce(ops.add, tensors),
    "argmax": lambda x, axis=0, output_type="int64": ops.argmax(x, axis or 0),
    "argmin": lambda x, axis=0, output_type="int64": ops.argmin(x, axis or 0),
    "broadcast_to": lambda x, shape: ops.broadcast_to(x, tuple(shape)),
    "cast": lambda x, dtype: ops.cast(x, _dtype(dtype)),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: ops.clip(
        x, _like(clip_value_min, x), _like(clip_value_max, x)
    ),
    "concat": lambda values, axis: ops.concatenate([_like(x, None) for x in values], axis),
    "convert_to_tensor": lambda x, dtype=None, dtype_hint=None: x,
    "depth_to_space": _depth_to_space,
    "expand_dims": lambda x, axis=None, dim=None: ops.expand_dims(x, dim if axis is None else axis),
    "gather": _gather,
    "gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "getitem": _getitem,
    "identity": lambda x: x,
    "image.resize": _resize,
    "l2_normalize": _l2_normalize,
    "leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "log_softmax": lambda x, axis=None: ops.log_softmax(x, -1 if axis is None else axis),
    "matmul": _matmul,
    "matrix_transpose": lambda x: ops.swapaxes(x, -1, -2),
    "one_hot": lambda x, depth: ops.one_hot(x, depth),
    "ones_like": lambda x, dtype=None: ops.ones_like(x, dtype),
    "pad": _pad,
    "range": lambda start, limit=None, delta=1, dtype=None: ops.arange(start, limit, delta, dtype),
    "reduce_variance": partial(_reduction, ops.var),
    "repeat": lambda x, repeats, axis=None: ops.repeat(x, repeats, axis),
    "reshape": lambda x, shape: ops.reshape(x, tuple(shape)),
    "reverse": lambda x, axis: ops.flip(x, tuple(axis)),
    "roll": lambda x, shift, axis: ops.roll(x, shift, axis),
    "softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "space_to_depth": _space_to_depth,
    "split": _split,
    "squared_difference": lambda x, y: ops.square(_binary(ops.subtract, x, y)),
    "squeeze": _squeeze,
    "stack": lambda values, axis=0: ops.stack(values, axis),
    "swish": ops.silu,
    "tensordot": lambda a, b, axes: ops.tensordot(_like(a, b), _like(b, a), axes),
    "tile": lambda x, multiples: ops.tile(x, multiples),
    "transpose": lambda x, perm=None, conjugate=False: ops.transpose(x, perm),
    "unstack": lambda x, num=None, axis=0: ops.unstack(x, axis=axis),
    "where": lambda condition, x, y: ops.where(condition, _like(x, y), _like(y, x)),
    "zeros_like": lambda x, dtype=None: ops.zeros_like(x, dtype),
}


def _on_sizes(function: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    """Arithmetic on sizes and lists of them, which stay Python values so that shapes are known."""
    if not (isinstance(x, list) or isinstance(y, list)):
        return function(x, y)
    count = len(x if isinstance(x, list) else y)
    lists = (each if isinstance(each, list) else [each] * count for each in (x, y))
    return [function(*pair) for pair in zip(*lists, strict=True)]


def _cast_size(x: Any, dtype: Any) -> Any:
    if isinstance(x, list):
        return [_cast_size(each, dtype) for each in x]
    is_integer = "int" in _dtype(dtype)
    if type(x) in (int, float):
        return int(x) if is_integer else float(x)
    return x if is_integer and not ops.is_tensor(x) else ops.cast(x, _dtype(dtype))


ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": partial(_on_sizes, operator.add),
    "cast": _cast_size,
    "concat": lambda values, axis: keras.tree.flatten(values),
    "floor_div": partial(_on_sizes, operator.floordiv),
    "floordiv": partial(_on_sizes, operator.floordiv),
    "getitem": _getitem,
    "multiply": partial(_on_sizes, operator.mul),
    "reduce_prod": lambda x, axis=None: math.prod(x),
    "shape": lambda x, out_type=None: list(ops.shape(x)),
    "stack": lambda values, axis=0: list(values),
    "subtract": partial(_on_sizes, operator.sub),
    "truediv": partial(_on_sizes, operator.truediv),
    "unstack": lambda x, num=None, axis=0: x,
}


@keras.saving.register_keras_serializable("eightfold")
class TensorFlowFunction(keras.Layer):
    """Evaluates an expression on a list of tensors.

    The expression is JSON. Besides constants and lists, it holds `{"input": position}`,
    `{"slice": [start, stop, step]}`, `{"ellipsis": true}`, and calls: `{"function": name, "first":
    argument, "keywords": {...}, "on_sizes": flag}`.
    """

    def __init__(self, expression: str, **kwargs: Any) -> None:
        super().__init__(**kwargs, autocast=False)
        self.expression = expression

    def call(self, tensors: Any) -> Any:
        return _evaluate(json.loads(self.expression), tensors)

    def compute_output_spec(self, tensors: Any) -> Any:
        """Infer shapes at two sizes of the dynamic axes, since JAX cannot divide symbolic ones."""
        first, second = (self._spec_at(tensors, size) for size in _STAND_IN_SIZES)

        def merged(a: Any, b: Any) -> Any:
            shape = [m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)]
            return keras.KerasTensor(shape, a.dtype)

        return keras.tree.map_structure(merged, first, second)

    def _spec_at(self, tensors: Any, size: int) -> Any:
        filled = [
            keras.KerasTensor([size if n is None else n for n in x.shape], x.dtype) for x in tensors
        ]
        call = json.loads(self.expression)
        if call["function"] != "reshape" or not any(None in x.shape for x in tensors):
            return super().compute_output_spec(filled)
        # The dynamic axes of different tensors may be related, so the made-up sizes need not fit.
        shape = [None if n == -1 else n for n in _evaluate(call["keywords"]["shape"], filled)]
        return keras.KerasTensor(shape, tensors[0].dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        """No mask, since Keras 2 drops it at such a layer."""

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "expression": self.expression}


def _evaluate(part: Any, tensors: Any) -> Any:
    if isinstance(part, list):
        return [_evaluate(each, tensors) for each in part]
    if not isinstance(part, Mapping):
        return part
    if "input" in part:
        return tensors[part["input"]]
    if "slice" in part:
        return slice(*_evaluate(part["slice"], tensors))
    if "ellipsis" in part:
        return ...
    function = (ON_SIZES if part["on_sizes"] else FUNCTIONS)[part["function"]]
    keywords = {key: _evaluate(value, tensors) for key, value in part["keywords"].items()}
    return function(_evaluate(part["first"], tensors), **keywords)
