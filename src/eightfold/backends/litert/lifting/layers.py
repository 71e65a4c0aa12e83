"""Lifts convolutions, matrix products, and the operators that ONNX has only for NCHW images."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.backends.litert.lifting.builder import Builder, Lift
from eightfold.backends.litert.lifting.layouts import View, channels_first, plain
from eightfold.backends.litert.lifting.operands import UnreadError, is_coded, operand
from eightfold.backends.litert.lifting.sizes import Size, dims_from, draws, fixed
from eightfold.backends.litert.model import LAYERS, Operator, Quantization, Tensor

_NCHW = channels_first(4)
_SPATIAL_AXES = {1: "H", 2: "W"}


def _input(b: Builder, x: Tensor, weights: Tensor, value: ir.Value) -> ir.Value:
    """A layer's input, with dynamic quantization added if only the weights are quantized."""
    if is_coded(x) or not is_coded(weights):
        return value
    return b.add("DequantizeLinear", *b.node("DynamicQuantizeLinear", value, count=3).outputs)


def _lift_bias(b: Builder, operator: Operator) -> list[ir.Value]:
    x, weights, bias = map(operator.input, LAYERS[operator.kind])
    if bias is None:
        return []
    if bias.dtype.kind == "i" and x and x.quantization and weights and weights.quantization:
        # LiteRT adds the bias codes to the accumulator, ignoring the bias scale in the file.
        scale = x.quantization.scale * weights.quantization.scale
        bias = replace(bias, quantization=Quantization.of(scale)) if bias.data is not None else bias
    return [b.get(bias, (b.rank(bias) - 1,) if b.rank(bias) else (None,))]


def _spatial_axes(b: Builder, x: Tensor, kernel: dict[int, Size]) -> list[int]:
    """The kernel's spatial axes: only one, if the other was added to run a 1-D layer as 2-D."""
    order = b.order(x)
    real = [side for side in _SPATIAL_AXES if side in order or kernel[side] != 1]
    return real if len(order) == 3 and len(real) == 1 else list(_SPATIAL_AXES)


def _height_width_option(operator: Operator, sides: list[int], option: str) -> list[int]:
    steps = [operator.options.get(option.format(_SPATIAL_AXES[side]), 1) for side in sides]
    if min(steps) < 1:
        raise ValueError(f"its {option.format('')} is {min(steps)}")
    return steps


def _window(
    b: Builder, operator: Operator, sides: list[int], kernel: dict[int, Size]
) -> dict[str, Any]:
    """ONNX's kernel, stride and pad attributes. SAME padding puts the odd pixel at the end."""
    taps, dims = fixed([kernel[side] for side in sides]), b.dims(operand(operator))
    if taps is None:
        raise UnreadError("has a kernel whose size changes as it runs")
    strides = _height_width_option(operator, sides, "stride{}")
    dilations = _height_width_option(operator, sides, "dilation{}Factor")
    window: dict[str, Any] = {"kernel_shape": taps, "strides": strides}
    window |= {"dilations": dilations} if max(dilations) > 1 else {}
    if given := operator.options.get("pads"):
        return window | {"pads": [given[side - 1][end] for end in (0, 1) for side in sides]}
    if operator.options.get("padding", "SAME") == "VALID":
        return window
    spans = (draws(*taps) - 1) * draws(*dilations) + 1
    total = spans - 1 - (draws(*(dims[side] for side in sides)) - 1) % draws(*strides)
    total = np.maximum(total, 0)
    pads = fixed(dims_from(np.concatenate([total // 2, total - total // 2])))
    return window | ({"auto_pad": "SAME_UPPER"} if pads is None else {"pads": pads})


def _lift_convolution(b: Builder, operator: Operator) -> View:
    x, weights = operand(operator), operand(operator, 1)
    (_, *_, channels), (_, height, width, depth) = b.dims(x), b.dims(weights)
    kernel = {1: height, 2: width}
    sides = _spatial_axes(b, x, kernel)
    order, is_depthwise = (0, 3, *sides), operator.kind == "DEPTHWISE_CONV_2D"
    if not isinstance(depth, int):
        raise UnreadError("has a kernel whose size changes as it runs")
    if isinstance(channels, int):
        groups = channels if is_depthwise else channels // depth
    else:
        groups = depth // (operator.options.get("depthMultiplier") or 1) if is_depthwise else 1
    inputs = [
        _input(b, x, weights, b.get(x, order)),
        b.get(weights, (3, 0, *sides) if is_depthwise else order),
        *_lift_bias(b, operator),
    ]
    return View(b.add("Conv", *inputs, group=groups, **_window(b, operator, sides, kernel)), order)


def _lift_transpose_conv(b: Builder, operator: Operator) -> View:
    """Lift TRANSPOSE_CONV, whose output size is an input, and which crops the SAME padding."""
    wanted, weights, x = (operand(operator, index) for index in range(3))
    _, height, width, _ = b.dims(weights)
    before, after = b.dims(x), b.dims(operator.outputs[0])
    kernel = {1: height, 2: width}
    extents = {side: taps if taps != 1 else after[side] for side, taps in kernel.items()}
    sides = _spatial_axes(b, x, extents)
    order, strides = (0, 3, *sides), _height_width_option(operator, sides, "stride{}")
    taps, given, made = (draws(*(each[side] for side in sides)) for each in (kernel, before, after))
    is_same = operator.options.get("padding", "SAME") == "SAME"
    whole = (given - 1) * draws(*strides) + taps
    first = np.maximum(taps - 1 - (made - 1) % draws(*strides), 0) // 2 * is_same
    last = whole - first - made
    pads = fixed(dims_from(np.concatenate([first, np.maximum(last, 0)])))
    extra = fixed(dims_from(np.maximum(-last, 0)))
    inputs = [_input(b, x, weights, b.get(x, order)), b.get(weights, (3, 0, *sides))]
    inputs += _lift_bias(b, operator)
    if pads is not None and extra is not None:
        result = b.add("ConvTranspose", *inputs, strides=strides, pads=pads, output_padding=extra)
        return View(result, order)
    result = b.add(
        "ConvTranspose", *inputs, strides=strides, output_padding=[n - 1 for n in strides]
    )
    size, start = b.integers(wanted, sides), b.literal([0] * len(sides), f"{b.scope}/start")
    if is_same:
        rest = b.add("Mod", b.add("Sub", size, 1), strides)
        start = b.add("Div", b.add("Max", b.add("Sub", taps[:, 0] - 1, rest), 0), 2)
    axes = list(range(2, len(order)))
    return View(b.add("Slice", result, start, b.add("Add", start, size), axes), order)


def _lift_pooling(b: Builder, operator: Operator) -> View:
    x, options = operand(operator), operator.options
    kernel = {1: options["filterHeight"], 2: options["filterWidth"]}
    sides = _spatial_axes(b, x, kernel)
    kind = "MaxPool" if operator.kind == "MAX_POOL_2D" else "AveragePool"
    order = (0, 3, *sides)
    return View(b.add(kind, b.get(x, order), **_window(b, operator, sides, kernel)), order)


def _lift_fully_connected(b: Builder, operator: Operator) -> View:
    x, weights = operand(operator), operand(operator, 1)
    if operator.options.get("weightsFormat"):
        raise UnreadError("has shuffled weights")
    dims, (_, depth), keeps = b.dims(x), b.dims(weights), operator.options.get("keepNumDims")
    is_matrix = len(dims) > 1 and dims[-1] == depth and set(dims[1:-1]) <= {1}
    if keeps and not is_matrix:
        result = b.add("MatMul", _input(b, x, weights, b.get(x)), b.get(weights, (1, 0)))
        for bias in _lift_bias(b, operator):
            result = b.add("Add", result, bias)
        return View(result, plain(len(dims)))
    if is_matrix:
        rows = b.get(x, (0, len(dims) - 1))
    else:
        rows = b.rounded(b.add("Reshape", b.get(x), [-1, depth]), x)
    inputs = [_input(b, x, weights, rows), b.get(weights), *_lift_bias(b, operator)]
    return View(b.add("Gemm", *inputs, transB=1), (0, len(dims) - 1 if keeps else 1))


def _lift_batch_matmul(b: Builder, operator: Operator) -> View:
    def matrices(tensor: Tensor, option: str) -> ir.Value:
        *leading, rows, columns = range(b.rank(tensor))
        last = (columns, rows) if operator.options.get(option) else (rows, columns)
        return b.get(tensor, (*leading, *last))

    x, y = operand(operator), operand(operator, 1)
    result = b.add("MatMul", _input(b, x, y, matrices(x, "adjX")), matrices(y, "adjY"))
    return View(result, plain(max(b.rank(x), b.rank(y))))


def _lift_resize(b: Builder, operator: Operator) -> View:
    x, size, options = operand(operator), operand(operator, 1), operator.options
    image, dims, wanted = b.get(x, _NCHW), b.dims(x), b.sizes.value(size)
    given, is_nearest = draws(*dims[1:3]), operator.kind == "RESIZE_NEAREST_NEIGHBOR"
    is_whole = wanted is not None and given.all() and not (wanted % given).any()
    factors = fixed(dims_from(wanted // given)) if wanted is not None and is_whole else None
    mapping = "half_pixel" if options.get("halfPixelCenters") else "asymmetric"
    mapping = "align_corners" if options.get("alignCorners") else mapping
    if is_nearest and factors and mapping != "align_corners":
        return View(_emit_nearest_resize(b, image, [1, 1, *factors]), _NCHW)
    how = {"mode": "nearest" if is_nearest else "linear", "coordinate_transformation_mode": mapping}
    if is_nearest:
        how["nearest_mode"] = "floor" if mapping == "asymmetric" else "round_prefer_ceil"
    if factors:
        scales = np.array([1, 1, *factors], np.float32)
        return View(b.add("Resize", image, None, scales, **how), _NCHW)
    leading = fixed([dims[0], dims[3]]) or b.add("Shape", image, end=2)
    sizes = b.add("Concat", leading, b.integers(size), axis=0)
    return View(b.add("Resize", image, None, None, sizes, **how), _NCHW)


def _emit_nearest_resize(b: Builder, x: ir.Value, factors: list[int]) -> ir.Value:
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return b.add("Resize", x, None, np.array(factors, np.float32), mode="nearest", **how)


def _lift_upsampling(b: Builder, operator: Operator) -> View:
    x, factors = operand(operator), operator.options["factors"]
    order = b.order(x, range(b.rank(x)))
    times = [1 if axis is None else factors[axis] for axis in order]
    return View(_emit_nearest_resize(b, b.get(x, order), times), order)


def _lift_pixel_shuffle(b: Builder, operator: Operator) -> View:
    kind = operator.kind.title().replace("_", "")
    image = b.get(operand(operator), _NCHW)
    return View(b.add(kind, image, blocksize=operator.options["blockSize"]), _NCHW)


def _lift_local_response_norm(b: Builder, operator: Operator) -> View:
    """Lift LRN. ONNX divides `alpha` by the window's size, and LiteRT does not."""
    options, image = operator.options, b.get(operand(operator), _NCHW)
    size = 2 * options["radius"] + 1
    how = {"alpha": options["alpha"] * size, "beta": options["beta"], "bias": options["bias"]}
    return View(b.add("LRN", image, size=size, **how), _NCHW)


LIFTS: dict[str, Lift] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _lift_convolution),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), _lift_pooling),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _lift_resize),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), _lift_pixel_shuffle),
    "BATCH_MATMUL": _lift_batch_matmul,
    "FULLY_CONNECTED": _lift_fully_connected,
    "LOCAL_RESPONSE_NORMALIZATION": _lift_local_response_norm,
    "TRANSPOSE_CONV": _lift_transpose_conv,
}
MERGED: dict[str, Lift] = {"upsampling": _lift_upsampling}
