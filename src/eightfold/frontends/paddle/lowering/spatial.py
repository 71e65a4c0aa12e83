"""Lowers convolutions, pooling, resizing and padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.frontends.paddle.lowering.builder import (
    Attributes,
    Builder,
    Integers,
    Unsupported,
    inserted_axes,
    is_last,
    kind_of,
    known,
    lengths,
    lowers,
    numbers,
    rank,
    type_of,
)

_FIXED_SIZE = "Give the input a fixed height and width"
_RESIZING = {
    "bicubic_interp": "cubic",
    "nearest_interp": "nearest",
    **{f"{name}_interp": "linear" for name in ("linear", "bilinear", "trilinear")},
}
_PADDING = {"circular": "wrap", "constant": "constant", "reflect": "reflect", "replicate": "edge"}


class _Spatial:
    """A spatial operand made channels-first, without the dummy axis of Paddle's 1-D layers."""

    def __init__(self, b: Builder, a: Attributes, x: ir.Value, is_idle: Callable[[int], bool]):
        last = is_last(a.get("data_format", "NCHW"))
        first, count = 1 if last else 2, rank(x) - 2
        idle = [axis - first for axis in inserted_axes(x)]
        if not all(0 <= i < count and is_idle(i) for i in idle) or len(idle) == count:
            idle = []
        self.idle, self._b, self._extra = idle, b, [i + first for i in idle]
        self.sizes = self.kept(lengths(x)[first : first + count])
        self._layout = ("N{}C" if last else "NC{}").format("S" * len(self.sizes))
        self.x = b.channels_first(b.squeeze(x, self._extra), self._layout)

    def kept(self, values: Sequence[Any]) -> list[Any]:
        return [value for i, value in enumerate(values) if i not in self.idle]

    def pads(self, pairs: Sequence[Sequence[int]]) -> list[int]:
        return [pair[side] for side in (0, 1) for pair in self.kept(pairs)]

    def back(self, result: ir.Value) -> ir.Value:
        return self._b.unsqueeze(self._b.channels_back(result, self._layout), self._extra)


def _explicit_padding_pairs(a: Attributes, count: int) -> list[list[int]]:
    """The explicit padding before and after each axis."""
    given = a["paddings"] if a.get("padding_algorithm", "EXPLICIT") == "EXPLICIT" else [0] * count
    return [[n, n] for n in given] if len(given) == count else np.reshape(given, (-1, 2)).tolist()


def _window_input_and_options(
    b: Builder, a: Attributes, x: ir.Value, kernel: list[int]
) -> tuple[_Spatial, dict[str, Any]]:
    pairs = _explicit_padding_pairs(a, len(kernel))
    space = _Spatial(b, a, x, lambda i: kernel[i] == a["strides"][i] == 1 and not any(pairs[i]))
    kernel, strides = space.kept(kernel), space.kept(a["strides"])
    options: dict[str, Any] = {"kernel_shape": kernel, "strides": strides}
    if a.get("padding_algorithm") != "SAME":
        return space, {**options, "pads": space.pads(pairs)}
    if None in space.sizes and max(strides) > 1:
        if "transpose" in b.kind:
            raise Unsupported("it pads 'SAME' on an axis of any length", _FIXED_SIZE)
        return space, {**options, "auto_pad": "SAME_UPPER"}
    spans = zip(space.sizes, kernel, strides, strict=True)
    totals = [max(k - 1 - ((n or 1) - 1) % s, 0) for n, k, s in spans]
    return space, {**options, "pads": [n // 2 for n in totals] + [n - n // 2 for n in totals]}


@lowers("conv2d conv3d depthwise_conv2d")
@lowers("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose")
def _conv(b: Builder, a: Attributes, x: ir.Value, weight: ir.Value, size: Any = None) -> ir.Value:
    space, options = _window_input_and_options(b, a, x, lengths(weight)[2:])
    # Paddle ignores the dilation under 'SAME'.
    dilations = [1 if a["padding_algorithm"] == "SAME" else n for n in a["dilations"]]
    options.update(group=a["groups"], dilations=space.kept(dilations))
    if is_transposed := "transpose" in b.kind:
        extra = space.kept(a["output_padding"])
        if wanted := space.kept(a.get("output_size", []) if size is None else numbers(size)):
            extra = _output_padding_for_size(space.sizes, wanted, options)
        if any(extra):
            options["output_padding"] = extra
    operands = [space.x, b.squeeze(weight, [2 + i for i in space.idle])]
    bias, add = _find_conv_bias_add(b, rank(x) - 1 if is_last(a["data_format"]) else 1)
    result = b.emit("ConvTranspose" if is_transposed else "Conv", *operands, *bias, **options)
    result = space.back(result)
    if add is not None:
        b.absorbed.add(add.id())
        b.values[add.result(0).hash()] = result
    return result


def _output_padding_for_size(sizes: list[Any], wanted: list[int], options: Attributes) -> list[int]:
    if None in sizes:
        raise Unsupported("it has an `output_size` for an input of any size", _FIXED_SIZE)
    reach = np.multiply(options["dilations"], np.subtract(options["kernel_shape"], 1)) + 1
    plain = np.subtract(sizes, 1) * options["strides"] + reach
    return list((wanted - plain + np.reshape(options["pads"], (2, -1)).sum(0)).tolist())


def _find_conv_bias_add(b: Builder, axis: int) -> tuple[list[ir.Value], Any]:
    """The bias that Paddle reshapes and adds after this convolution, and the add operator."""
    result = b.op.result(0)
    users = result.all_used_ops()
    if len(users) != 1 or kind_of(users[0]) != "add":
        return [], None
    term = users[0].operand_source(1)
    wanted = [length if i == axis else 1 for i, length in enumerate(result.shape)]
    if kind_of(reshape := term.get_defining_op()) != "reshape" or list(term.shape) != wanted:
        return [], None
    bias = b.values.get(reshape.operand_source(0).hash())
    return ([bias], users[0]) if bias is not None and rank(bias) == 1 else ([], None)


@lowers("pool2d pool3d max_pool2d_with_index max_pool3d_with_index")
def _pool(b: Builder, a: Attributes, x: ir.Value, size: Integers | None = None) -> ir.Value:
    kernel = list(a["kernel_size"] if size is None else numbers(size))
    op_type = "AveragePool" if a.get("pooling_type") == "avg" else "MaxPool"
    if a["global_pooling"] or a["adaptive"]:
        wanted = [1] * len(kernel) if a["global_pooling"] else kernel
        space = _Spatial(b, a, x, lambda i: wanted[i] == 1)
        return space.back(_lower_adaptive_pool(b, op_type, space, space.kept(wanted)))
    space, options = _window_input_and_options(b, a, x, kernel)
    kernel, strides = options["kernel_shape"], options["strides"]
    pads = np.reshape(options.get("pads", [0] * 2 * len(kernel)), (2, -1)).T.tolist()
    axes = [_PoolAxis(*each) for each in zip(space.sizes, kernel, strides, pads, strict=True)]
    if any(max(axis.pads) >= axis.kernel for axis in axes):
        raise Unsupported("its padding is as wide as its window", "Use less padding")
    is_same = "auto_pad" in options
    if a.get("ceil_mode") and not is_same:
        options["ceil_mode"] = 1
    counts_padding = op_type == "AveragePool" and not a["exclusive"]
    is_even = not is_same and all(before == after for before, after in pads)
    if op_type == "AveragePool":
        options["count_include_pad"] = int(counts_padding and is_even)
    y = b.emit(op_type, _crop_to_windows(b, space.x, axes) if is_same else space.x, **options)
    for at, axis in enumerate(axes, 2):
        if counts_padding and not is_even:
            shares = _unpadded_fraction(b, space.x, y, at, axis, is_same)
            y = b.emit("Mul", y, b.unsqueeze(shares, [*range(1, len(axes) + 2 - at)]))
    if a.get("ceil_mode") and any(axis.may_have_empty_window() for axis in axes):
        y = _append_empty_pool_windows(b, op_type, space.x, y, axes, is_same)
    return space.back(y)


@dataclass(frozen=True)
class _PoolAxis:
    """A pooling's window, stride and padding along one axis. `length` is `None` if dynamic."""

    length: int | None
    kernel: int
    stride: int
    pads: list[int]

    def may_have_empty_window(self) -> bool:
        """Whether `ceil_mode` can add a window that starts beyond the end of the input."""
        if self.length is None:
            return self.stride + self.pads[1] > self.kernel
        last = -(-(self.length + sum(self.pads) - self.kernel) // self.stride) * self.stride
        return last >= self.length + self.pads[0]


def _crop_to_windows(b: Builder, x: ir.Value, axes: list[_PoolAxis]) -> ir.Value:
    """Crop the input after the last window, where ONNX's 'SAME' would need negative padding."""
    for at, axis in enumerate(axes, 2):
        if axis.kernel < axis.stride:
            last = b.emit("Div", b.emit("Sub", b.length(x, at), 1), axis.stride)
            end = b.emit("Add", b.emit("Mul", last, axis.stride), [axis.kernel])
            x = b.emit("Slice", x, [0], end, [at])
    return x


def _unpadded_fraction(
    b: Builder, x: ir.Value, y: ir.Value, at: int, axis: _PoolAxis, is_same: bool
) -> ir.Value:
    """For each pooling window, the fraction of Paddle's divisor that is input and not padding.

    Paddle counts as much padding after the values as there is before them, whatever is there.
    """
    length, count = b.length(x, at), b.length(y, at)
    before = b.constant(axis.pads[0])
    if is_same:
        covered = b.emit("Add", b.emit("Mul", count, axis.stride), axis.kernel - axis.stride)
        before = b.emit("Div", b.emit("Max", b.emit("Sub", covered, length), 0), 2)
    starts = b.emit("Sub", b.emit("Mul", b.emit("Range", 0, count, 1), axis.stride), before)
    ends = b.emit("Add", starts, axis.kernel)
    values = b.emit("Sub", b.emit("Min", ends, length), b.emit("Max", starts, 0))
    divisors = b.emit("Sub", b.emit("Min", ends, b.emit("Add", length, before)), starts)
    return b.emit("Div", b.cast(values, b.result_type), b.cast(divisors, b.result_type))


def _append_empty_pool_windows(
    b: Builder, op_type: str, x: ir.Value, y: ir.Value, axes: list[_PoolAxis], is_same: bool
) -> ir.Value:
    """Append the last pooling window that holds only padding, which Paddle keeps and ONNX drops.

    Its maximum is the lowest float. Its mean is 0, or in Paddle NaN if padding does not count.
    """
    missing = []
    for at, axis in enumerate(axes, 2):
        # Under 'SAME', the total padding is the kernel size minus the stride, if positive.
        padding = max(axis.kernel - axis.stride, 0) if is_same else sum(axis.pads)
        spare = b.emit("Add", b.length(x, at), padding - axis.kernel + 2 * axis.stride - 1)
        count = b.emit("Sub", b.emit("Div", spare, axis.stride), b.length(y, at))
        missing.append(b.unsqueeze(count, [0]))
    pads = b.emit("Concat", b.constant([0] * (len(axes) + 4)), *missing, axis=0)
    fill = np.finfo(np.float32).min if op_type == "MaxPool" else 0
    return b.emit("Pad", y, pads, b.constant(fill, b.result_type))


def _lower_adaptive_pool(b: Builder, op_type: str, space: _Spatial, wanted: list[int]) -> ir.Value:
    x, is_mean, sizes = space.x, op_type == "AveragePool", space.sizes
    if set(wanted) == {1}:
        return b.emit(f"Global{op_type}", x)
    if sizes == wanted:
        return x
    if all(n and n % m == 0 for n, m in zip(sizes, wanted, strict=True)):
        kernel = [n // m for n, m in zip(sizes, wanted, strict=True)]
        return b.emit(op_type, x, kernel_shape=kernel, strides=kernel)
    for axis, (n, m) in enumerate(zip(sizes, wanted, strict=True), 2):
        if m == 1:
            x = b.emit("ReduceMean" if is_mean else "ReduceMax", x, [axis])
        elif n is None:
            raise Unsupported(f"it pools an axis of any length to {m}", _FIXED_SIZE)
        elif n != m:
            # Windows differ in length, so a short one repeats its last index, with weight zero.
            starts, ends = np.arange(m)[:, None] * n // m, -(-np.arange(1, m + 1)[:, None] * n // m)
            places = starts + np.arange((ends - starts).max())
            x = b.emit("Gather", x, b.constant(np.minimum(places, ends - 1)), axis=axis)
            if is_mean:
                shares = (places < ends) / (ends - starts)
                shares = shares.reshape(*shares.shape, *[1] * (len(sizes) + 1 - axis))
                x = b.emit("Mul", x, b.constant(shares, b.result_type))
            x = b.emit("ReduceSum" if is_mean else "ReduceMax", x, [axis + 1], keepdims=0)
    return x


@lowers(_RESIZING)
def _resize(b: Builder, a: Attributes, x: ir.Value, *given: Any) -> ir.Value:
    size, sizes, scale = given
    count, mode = rank(x) - 2, _RESIZING[b.kind]
    space = _Spatial(b, a, x, lambda i: False)
    is_shifted = mode == "cubic" or (mode == "linear" and a["align_mode"] == 0)
    grid = "align_corners" if a["align_corners"] else "half_pixel" if is_shifted else "asymmetric"
    shape = list(b.op.result(0).shape)
    made = shape[1:-1] if is_last(a["data_format"]) else shape[2:]  # A dynamic length is -1.
    if grid == "half_pixel" and min(made) <= 1:
        if b.kind == "bilinear_interp":  # Paddle takes the first pixel for an output size of 1.
            grid = "pytorch_half_pixel"
        elif mode == "cubic" and any(m == 1 != n for n, m in zip(space.sizes, made, strict=True)):
            raise Unsupported("it resizes bicubically to one pixel", "Use the mode 'bilinear'")
    options = {"mode": mode, "coordinate_transformation_mode": grid}
    if mode == "nearest":
        options["nearest_mode"] = "round_prefer_ceil" if a["align_corners"] else "floor"
    factors = list(a["scale"]) if scale is None else numbers(scale)
    if (wanted := sizes or size) is None and not factors:
        wanted = b.constant([a[name] for name in ("out_d", "out_h", "out_w")[-count:]])
    if wanted is not None:
        array = known(wanted)
        if array is None or None in space.sizes or (array % space.sizes).any():
            whole = b.emit("Concat", b.emit("Shape", space.x, end=2), b.vector(wanted), axis=0)
            return space.back(b.emit("Resize", space.x, None, None, whole, **options))
        factors = list(array // space.sizes)
    scales = b.constant([1, 1, *np.broadcast_to(factors, count)], ir.DataType.FLOAT)
    return space.back(b.emit("Resize", space.x, None, scales, **options))


@lowers("pad3d")
def _pad_space(b: Builder, a: Attributes, x: ir.Value, amounts: Integers) -> ir.Value:
    """Lower pad3d, whose amounts are pairs from the last axis back. 2-D padding uses it too."""
    axes = [3, 2, 1] if is_last(a["data_format"]) else [4, 3, 2]
    # For each ONNX pad amount, its index among Paddle's six. Index 6 is an appended zero.
    places = np.full((2, 5), 6)
    places[:, axes] = np.arange(6).reshape(3, 2).T
    extra: list[int] = []
    if (array := known(amounts)) is None:
        padded = b.emit("Concat", b.vector(amounts), [0], axis=0)
        pads = b.emit("Gather", padded, places.ravel().tolist())
    elif a["mode"] == "circular" and (array < 0).any():
        raise Unsupported("it crops as it pads in a circle", "Crop with a slice")
    else:
        table = np.append(array, 0)[places]
        extra = [] if table[:, inserted_axes(x)].any() else inserted_axes(x)
        pads = b.constant(np.delete(table, extra, axis=1).ravel())
    fill = [b.constant(a["pad_value"], type_of(x))] if a["mode"] == "constant" else []
    result = b.emit("Pad", b.squeeze(x, extra), pads, *fill, mode=_PADDING[a["mode"]])
    return b.unsqueeze(result, extra)


@lowers("pad")
def _pad(b: Builder, a: Attributes, x: ir.Value, fill: ir.Value) -> ir.Value:
    pads = [*a["paddings"][::2], *a["paddings"][1::2]]
    return b.emit("Pad", x, pads, b.scalar(fill, type_of(x)))


@lowers("pixel_shuffle")
def _pixel_shuffle(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    x = b.channels_first(x, a["data_format"])
    result = b.emit("DepthToSpace", x, blocksize=a["upscale_factor"], mode="CRD")
    return b.channels_back(result, a["data_format"])


@lowers("pixel_unshuffle channel_shuffle")
def _shuffle(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    channels, layout = b.op.result(0).shape[a["data_format"].index("C")], a["data_format"]
    x, groups = b.channels_first(x, layout), a.get("groups")
    if groups is None:  # ONNX orders the new channels by offset first, and Paddle by source.
        x = b.emit("SpaceToDepth", x, blocksize=a["downscale_factor"])
        groups = a["downscale_factor"] ** 2
    order = np.arange(channels).reshape(groups, -1).T.ravel().tolist()
    return b.channels_back(b.emit("Gather", x, order, axis=1), layout)


@lowers("grid_sample")
def _grid_sample(b: Builder, a: Attributes, x: ir.Value, grid: ir.Value) -> ir.Value:
    options = {"padding_mode": a["padding_mode"], "align_corners": int(a["align_corners"])}
    return b.emit("GridSample", x, grid, mode=a["mode"].removeprefix("bi"), **options)
