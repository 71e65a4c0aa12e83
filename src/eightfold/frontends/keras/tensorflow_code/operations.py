"""Lowers common TensorFlow graph ops through `keras.ops`, which keeps transposes lazy."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from keras import ops

from eightfold.frontends.keras.registry import OPERATIONS
from eightfold.frontends.keras.tensor import Tensor, Untraceable, builder_of
from eightfold.frontends.keras.tensorflow_code import groups, sizes


def require(condition: Any) -> None:
    if not condition:
        raise Untraceable("the table does not cover this form of the operation")


def _lower_multiply(op: Any) -> Any:
    """Lower Mul with the constant last, so that a factor of one (`tf.nn.silu`) is dropped."""
    return ops.multiply(*(op.inputs if builder_of(op.x) else op.inputs[::-1]))


def _lower_matmul(x: Any, y: Any, transpose_x: bool, transpose_y: bool) -> Any:
    x = ops.swapaxes(x, -1, -2) if transpose_x else x
    if transpose_y and not builder_of(y) and len(y.shape) == 2:
        return ops.einsum("...i,oi->...o", x, y)  # A transposed copy would lose its variable.
    return ops.matmul(x, ops.swapaxes(y, -1, -2) if transpose_y else y)


def _window(op: Any, *names: str) -> dict[str, Any]:
    """Keras's sliding-window arguments for `op`. `names` are its per-axis attributes."""
    is_last = op.data_format.endswith("C")
    require(op.padding != "EXPLICIT" and isinstance(op.inputs[0], Tensor))
    found = {"padding": op.padding.lower(), "data_format": _keras_data_format(op)}
    for name in names:
        steps = getattr(op, name)
        spatial = steps[1:-1] if is_last else steps[2:]
        require(np.prod(spatial) == np.prod(steps))
        found[{"dilations": "dilation_rate", "ksize": "pool_size"}.get(name, name)] = spatial
    return found


def _keras_data_format(op: Any) -> str:
    return "channels_last" if op.data_format.endswith("C") else "channels_first"


def _lower_conv(convolve: Callable[..., Any], op: Any) -> Any:
    if op.padding == "EXPLICIT":
        op.inputs[0] = ops.pad(op.input, np.reshape(op.explicit_paddings, (-1, 2)).tolist())
        op.padding = "VALID"
    return convolve(*op.inputs, **_window(op, "strides", "dilations"))


def _lower_conv1d(group: Any) -> Any:
    """Lower a 1-D convolution, which TensorFlow builds as a Conv2D of height one."""
    require(len(group.inputs) == 4)
    (x, x_axis, kernel, kernel_axis), op = group.inputs, group.Conv2D
    height = -3 if op.data_format == "NHWC" else -2
    require([x_axis, kernel_axis, *group.Squeeze.squeeze_dims] == [height, 0, height])
    op.inputs = [x]
    window = _window(op, "strides", "dilations")
    return ops.conv(x, kernel, **window | {n: window[n][1:] for n in ("strides", "dilation_rate")})


def _lower_rfft(group: Any) -> Any:
    """The real and imaginary parts of an RFFT."""
    signal, length = group.inputs
    require(not builder_of(length))
    return ops.rfft(signal, int(length[0]))


def _lower_conv_transpose(op: Any) -> Any:
    op.inputs = [op.out_backprop]
    y = ops.conv_transpose(op.out_backprop, op.filter, **_window(op, "strides", "dilations"))
    wanted = (np.array(op.input_sizes, object)[1:], np.array(y.shape, object)[1:])
    require(all(np.array_equal(*(sizes.at(shape, i) for shape in wanted)) for i in (0, 1)))
    return y


def _lower_bias_add(op: Any) -> Any:
    trailing = 0 if op.data_format.endswith("C") else len(op.value.shape) - 2
    return ops.add(op.value, ops.reshape(op.bias, (-1, *[1] * trailing)) if trailing else op.bias)


def _lower_resize(interpolation: str, op: Any) -> Any:
    require(op.half_pixel_centers and not op.align_corners and isinstance(op.images, Tensor))
    return OPERATIONS["resize"](op.images, op.size, interpolation, data_format="channels_last")


def _lower_depth_space_shuffle(op_type: str, op: Any) -> Any:
    axis = -1 if op.data_format == "NHWC" else 1
    moved = ops.moveaxis(op.input, axis, 1).onnx(op_type, blocksize=op.block_size)
    return ops.moveaxis(moved, 1, axis)


def _lower_extract_patches(op: Any) -> Any:
    x = op.images
    for axis in (2, 1):
        x = _windows(x, axis, op.ksizes[axis], op.strides[axis], op.rates[axis], op.padding)
    batch, rows, tall, columns, wide, depth = x.shape
    return ops.reshape(ops.swapaxes(x, 2, 3), (batch, rows, columns, tall * wide * depth))


def _windows(x: Any, axis: int, size: int, stride: int, rate: int, padding: str) -> Any:
    """Extract sliding windows: `axis` becomes the axes (window, position in the window)."""
    length, span = x.shape[axis], (size - 1) * rate + 1
    count = (length - (1 if padding == "SAME" else span)) // stride + 1
    if not builder_of(length) and size == span == stride and count * size == length:
        return ops.reshape(x, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
    if padding == "SAME":
        total = (count - 1) * stride + span - length
        total = ops.maximum(total, 0) if builder_of(total) else max(total, 0)
        ends = (total // 2, total - total // 2)
        x = ops.pad(x, [ends if i == axis else (0, 0) for i in range(x.ndim)])
    starts = ops.expand_dims(ops.arange(count) * stride, 1)
    return ops.take(x, ops.add(starts, np.arange(0, span, rate, dtype=np.int32)), axis)


def _lower_gather(table: Any, op: Any, axis: int) -> Any:
    require(op.batch_dims == 0)
    return ops.take(table, op.indices, axis)


def _lower_select(op: Any) -> Any:
    """Lower Select, except with a vector condition, which picks rows and does not broadcast."""
    require(len(op.condition.shape) in (0, len(op.t.shape)))
    return ops.where(*op.inputs)


def _lower_matrix_band_part(op: Any) -> Any:
    require(not builder_of(op.num_lower, op.num_upper) and isinstance(op.input, Tensor))
    x = op.input if op.num_lower < 0 else ops.triu(op.input, -int(op.num_lower))
    return x if op.num_upper < 0 else ops.tril(x, int(op.num_upper))


def _lower_one_hot(op: Any) -> Any:
    matches = ops.one_hot(op.indices, op.depth, op.axis, "bool")
    return ops.where(matches, op.on_value, op.off_value)


def _lower_cumsum(op: Any) -> Any:
    options = {"exclusive": int(op.exclusive), "reverse": int(op.reverse)}
    return op.x.onnx("CumSum", np.array(op.axis), **options)


def _lower_as_keras_op(name: str, op: Any) -> Any:
    return OPERATIONS[name](*op.inputs)


def _reduce(name: str, op: Any) -> Any:
    return op.input if op.axis == [] else OPERATIONS[name](op.input, op.axis, op.keep_dims)


_SAME_NAME_IN_KERAS = (
    "Abs Add Ceil Cos Cosh Elu Equal Erf Erfc Exp Expm1 Floor Greater Less Log Log1p Maximum "
    "Minimum Reciprocal Relu Relu6 Reshape Round Rsqrt Selu Sigmoid Sign Sin Sinh Softmax Softplus "
    "Softsign Sqrt Square Tan Tanh Tile Transpose".split()
)
_NAMES = {name: name.lower() for name in _SAME_NAME_IN_KERAS} | {
    "AddV2": "add", "Sub": "subtract", "RealDiv": "divide", "DivNoNan": "divide_no_nan",
    "FloorDiv": "floor_divide", "FloorMod": "mod", "Pow": "power", "Neg": "negative",
    "NotEqual": "not_equal", "GreaterEqual": "greater_equal", "LessEqual": "less_equal",
    "LogicalAnd": "logical_and", "LogicalOr": "logical_or", "LogicalNot": "logical_not",
    "IsNan": "isnan", "IsInf": "isinf", "IsFinite": "isfinite", "LogSoftmax": "log_softmax",
    "SelectV2": "where", "ClipByValue": "clip", "ZerosLike": "zeros_like", "OnesLike": "ones_like",
    "ExpandDims": "expand_dims", "BroadcastTo": "broadcast_to", "ReverseV2": "flip",
    "Slice": "slice", "Range": "arange", "Roll": "roll", "Pad": "pad", "Cast": "copy",
}  # fmt: skip
ON_TENSORS: dict[str, Callable[[Any], Any]] = {
    **{op_type: partial(_lower_as_keras_op, name) for op_type, name in _NAMES.items()},
    **{name: partial(_reduce, name.lower()) for name in "All Any Max Mean Min Prod Sum".split()},
    "AddN": lambda op: reduce(ops.add, op.inputs),
    "ArgMax": lambda op: ops.argmax(op.input, op.axis),
    "ArgMin": lambda op: ops.argmin(op.input, op.axis),
    "AvgPool": lambda op: ops.average_pool(op.value, **_window(op, "ksize", "strides")),
    "BatchMatMulV2": lambda op: _lower_matmul(op.x, op.y, op.adj_x, op.adj_y),
    "BiasAdd": _lower_bias_add,
    "ConcatV2": lambda op: ops.concatenate(op.values, op.axis),
    "Conv2D": partial(_lower_conv, ops.conv),
    "Conv2DBackpropInput": _lower_conv_transpose,
    "Conv3D": partial(_lower_conv, ops.conv),
    "Cumsum": _lower_cumsum,
    "DepthToSpace": partial(_lower_depth_space_shuffle, "DepthToSpace"),
    "DepthwiseConv2dNative": partial(_lower_conv, ops.depthwise_conv),
    "Einsum": lambda op: ops.einsum(op.equation, *op.inputs),
    "ExtractImagePatches": _lower_extract_patches,
    "Fill": lambda op: ops.full(op.dims, op.value, op.T.name),
    "GatherV2": lambda op: _lower_gather(op.params, op, op.axis),
    "LeakyRelu": lambda op: ops.leaky_relu(op.features, op.alpha),
    "MatMul": lambda op: _lower_matmul(op.a, op.b, op.transpose_a, op.transpose_b),
    "MatrixBandPart": _lower_matrix_band_part,
    "MaxPool": lambda op: ops.max_pool(op.input, **_window(op, "ksize", "strides")),
    "MirrorPad": lambda op: ops.pad(op.input, op.paddings, op.mode.lower()),
    "Mul": _lower_multiply,
    "OneHot": _lower_one_hot,
    "Pack": lambda op: ops.stack(op.values, op.axis),
    "PadV2": lambda op: ops.pad(op.input, op.paddings, "constant", op.constant_values),
    "ResizeBicubic": partial(_lower_resize, "bicubic"),
    "ResizeBilinear": partial(_lower_resize, "bilinear"),
    "ResizeNearestNeighbor": partial(_lower_resize, "nearest"),
    "ResourceGather": lambda op: _lower_gather(op.resource, op, 0),
    "Select": _lower_select,
    "SpaceToDepth": partial(_lower_depth_space_shuffle, "SpaceToDepth"),
    "Split": lambda op: ops.split(op.value, op.num_split, op.split_dim),
    "SplitV": lambda op: OPERATIONS["split"](op.value, sizes.cuts_of(op), op.split_dim),
    "SquaredDifference": lambda op: ops.square(ops.subtract(op.x, op.y)),
    "Squeeze": lambda op: ops.squeeze(op.input, op.squeeze_dims or None),
    "StridedSlice": lambda op: OPERATIONS["__getitem__"](op.input, sizes.key_of(op)),
    "TopKV2": lambda op: ops.top_k(op.input, op.k),
    "Unpack": lambda op: ops.unstack(op.value, axis=op.axis),
}
GROUPS: dict[str, Callable[[Any], Any]] = {
    groups.CONV1D: _lower_conv1d,
    groups.GELU: lambda group: ops.gelu(*group.inputs, approximate=False),
    groups.TANH_GELU: lambda group: ops.gelu(*group.inputs, approximate=True),
    "ComplexAbs RFFT": lambda group: ops.sqrt(ops.add(*map(ops.square, _lower_rfft(group)))),
    "Imag RFFT": lambda group: _lower_rfft(group)[1],
    "RFFT Real": lambda group: _lower_rfft(group)[0],
}
