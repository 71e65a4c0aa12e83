"""The TensorFlow operations for each of LiteRT's operators that has no weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from eightfold.backends.litert.model import Operator

Write = Callable[..., Any]
"""A function from a LiteRT operator and its float inputs to its TensorFlow output or outputs."""


def _plain(function: Callable[..., Any], **defaults: Any) -> Write:
    """Make a writer that calls `function` with the inputs, then the options named in `defaults`."""

    def write(operator: Operator, *inputs: Any) -> Any:
        return function(*inputs, *(operator.options.get(*item) for item in defaults.items()))

    return write


def _all_plain(functions: dict[str, Callable[..., Any]], **defaults: Any) -> dict[str, Write]:
    return {kind: _plain(function, **defaults) for kind, function in functions.items()}


def _write_pool(function: Callable[..., Any], operator: Operator, x: Any) -> Any:
    options = operator.options
    window = options["filterHeight"], options["filterWidth"]
    strides = options["strideH"], options["strideW"]
    return function(x, window, strides, options.get("padding", "SAME"))


def _resize_writer(function: Callable[..., Any]) -> Write:
    def resize(x: Any, size: Any, corners: bool, centers: bool) -> Any:
        return function(images=x, size=size, align_corners=corners, half_pixel_centers=centers)

    return _plain(resize, alignCorners=False, halfPixelCenters=False)


def _write_strided_slice(operator: Operator, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    kinds = ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
    masks = [operator.options.get(f"{kind}Mask", 0) for kind in kinds]
    return tf.strided_slice(x, begin, end, strides, *masks)


def _arg_min_max_writer(function: Callable[..., Any]) -> Write:
    return lambda op, x, axis: function(x, tf.reshape(axis, []), op.outputs[0].dtype)


def _softmax_with_beta(x: Any, beta: float) -> Any:
    return tf.nn.softmax(x if beta == 1 else x * beta)


def _divide_int_or_float(a: Any, b: Any) -> Any:
    return tf.truncatediv(a, b) if a.dtype.is_integer else tf.realdiv(a, b)


_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "RELU": tf.nn.relu,
    "RELU6": tf.nn.relu6,
    "RELU_0_TO_1": lambda x: tf.maximum(tf.minimum(x, 1.0), 0.0),
    "RELU_N1_TO_1": lambda x: tf.maximum(tf.minimum(x, 1.0), -1.0),
    "TANH": tf.tanh,
}

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **_ACTIVATIONS,
    "ABS": tf.abs,
    "ADD": tf.add,
    "CEIL": tf.math.ceil,
    "COS": tf.cos,
    "DIV": _divide_int_or_float,
    "ELU": tf.nn.elu,
    "EQUAL": tf.equal,
    "EXP": tf.exp,
    "FLOOR": tf.floor,
    "FLOOR_DIV": tf.math.floordiv,
    "FLOOR_MOD": tf.math.floormod,
    "GREATER": tf.greater,
    "GREATER_EQUAL": tf.greater_equal,
    "HARD_SWISH": lambda x: x * tf.nn.relu6(x + 3.0) * (1 / 6),
    "LESS": tf.less,
    "LESS_EQUAL": tf.less_equal,
    "LOG": tf.math.log,
    "LOGICAL_AND": tf.logical_and,
    "LOGICAL_NOT": tf.logical_not,
    "LOGICAL_OR": tf.logical_or,
    "LOGISTIC": tf.sigmoid,
    "MAXIMUM": tf.maximum,
    "MINIMUM": tf.minimum,
    "MUL": tf.multiply,
    "NEG": tf.negative,
    "NOT_EQUAL": tf.not_equal,
    "POW": tf.pow,
    "PRELU": lambda x, slope: tf.nn.relu(x) + -slope * tf.nn.relu(-x),
    "ROUND": tf.round,
    "RSQRT": tf.math.rsqrt,
    "SELECT_V2": tf.where,
    "SIGN": tf.sign,
    "SIN": tf.sin,
    "SQRT": tf.sqrt,
    "SQUARE": tf.square,
    "SQUARED_DIFFERENCE": tf.math.squared_difference,
    "SUB": tf.subtract,
}

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "MEAN": tf.reduce_mean,
    "REDUCE_ALL": tf.reduce_all,
    "REDUCE_ANY": tf.reduce_any,
    "REDUCE_MAX": tf.reduce_max,
    "REDUCE_MIN": tf.reduce_min,
    "REDUCE_PROD": tf.reduce_prod,
    "SUM": tf.reduce_sum,
}

MOVERS: dict[str, Write] = {
    "BROADCAST_TO": _plain(tf.broadcast_to),
    "DEPTH_TO_SPACE": _plain(tf.nn.depth_to_space, blockSize=0),
    "EXPAND_DIMS": _plain(tf.expand_dims),
    "GATHER": lambda op, x, at: tf.gather(
        x, at, axis=op.options.get("axis", 0), batch_dims=op.options.get("batchDims", 0)
    ),
    "GATHER_ND": _plain(tf.gather_nd),
    "MAX_POOL_2D": partial(_write_pool, tf.nn.max_pool2d),
    "MIRROR_PAD": lambda op, x, pads: tf.pad(
        x, pads, ("REFLECT", "SYMMETRIC")[op.options.get("mode", 0)]
    ),
    "PAD": _plain(tf.pad),
    "RESHAPE": _plain(tf.reshape),
    "RESIZE_NEAREST_NEIGHBOR": _resize_writer(tf.raw_ops.ResizeNearestNeighbor),
    "REVERSE_V2": _plain(tf.reverse),
    "SLICE": _plain(tf.slice),
    "SPACE_TO_DEPTH": _plain(tf.nn.space_to_depth, blockSize=0),
    "SPLIT_V": lambda op, x, sizes, axis: tf.split(x, sizes, tf.reshape(axis, []), len(op.outputs)),
    "SQUEEZE": _plain(tf.squeeze, squeezeDims=None),
    "STRIDED_SLICE": _write_strided_slice,
    "TILE": _plain(tf.tile),
    "TRANSPOSE": _plain(tf.transpose),
    "UNPACK": _plain(tf.unstack, num=None, axis=0),
    # These are identities, since the caller adds the fake-quant after every operator.
    **dict.fromkeys(("DEQUANTIZE", "QUANTIZE"), lambda _, x: x),
}
"""The operators whose outputs hold only elements of their first input, or zeros."""

OPERATORS: dict[str, Write] = {
    **MOVERS,
    **_all_plain(_ELEMENTWISE),
    **_all_plain(_REDUCTIONS, keepDims=False),
    "ARG_MAX": _arg_min_max_writer(tf.argmax),
    "ARG_MIN": _arg_min_max_writer(tf.argmin),
    "AVERAGE_POOL_2D": partial(_write_pool, tf.nn.avg_pool2d),
    "CAST": lambda op, x: tf.cast(x, op.outputs[0].dtype),
    "CONCATENATION": lambda op, *parts: tf.concat(parts, op.options.get("axis", 0)),
    "CUMSUM": _plain(tf.cumsum, exclusive=False, reverse=False),
    "FILL": _plain(tf.fill),
    "GELU": _plain(tf.nn.gelu, approximate=False),
    "LEAKY_RELU": _plain(tf.nn.leaky_relu, alpha=0.0),
    "LOCAL_RESPONSE_NORMALIZATION": _plain(tf.nn.lrn, radius=0, bias=0.0, alpha=0.0, beta=0.0),
    "LOG_SOFTMAX": _plain(tf.nn.log_softmax),
    "PACK": lambda op, *parts: tf.stack(parts, op.options.get("axis", 0)),
    "PADV2": lambda _, x, pads, fill: tf.pad(x, pads, constant_values=tf.reshape(fill, [])),
    "RANGE": _plain(tf.range),
    "RESIZE_BILINEAR": _resize_writer(tf.raw_ops.ResizeBilinear),
    "SHAPE": lambda op, x: tf.shape(x, op.outputs[0].dtype),
    "SOFTMAX": _plain(_softmax_with_beta, beta=1.0),
    "SPLIT": lambda op, axis, x: tf.split(x, len(op.outputs), tf.reshape(axis, [])),
    "TOPK_V2": _plain(tf.math.top_k),
}


def activated(operator: Operator, y: Any) -> Any:
    """`y` after the activation that is fused into `operator`."""
    name = operator.options.get("fusedActivationFunction", "NONE")
    return y if name == "NONE" else _ACTIVATIONS[name](y)
