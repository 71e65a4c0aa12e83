"""Lowerings of convolutions, pooling and resizing, which are channels-first in ONNX."""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from eightfold.arithmetic import Array
from eightfold.frontends.keras.lowering.shapes import move_axis
from eightfold.frontends.keras.registry import OPERATIONS, lowers
from eightfold.frontends.keras.tensor import Tensor, Untraceable, as_array, builder_of


def _channel_axis(data_format: str | None) -> int:
    return -1 if (data_format or keras.config.image_data_format()) == "channels_last" else 1


def _per_spatial_axis(setting: Any, x: Tensor) -> list[int]:
    return [int(size) for size in np.broadcast_to(setting, x.ndim - 2)]


def _window(
    x: Tensor, kernel: Any, strides: Any, padding: str, dilations: Any = 1
) -> dict[str, Any]:
    """The attributes of a sliding window over `x`, which is channels-first."""
    sizes, steps = _per_spatial_axis(kernel, x), np.array(_per_spatial_axis(strides, x))
    attributes: dict[str, Any] = {"kernel_shape": sizes, "strides": steps.tolist()}
    if padding.lower() == "valid" or max(sizes) == 1:
        return attributes
    if steps.max() > 1 and builder_of(x.shape[2:]):
        return attributes | {"auto_pad": "SAME_UPPER"}
    spans = (np.array(sizes) - 1) * _per_spatial_axis(dilations, x) + 1
    total = np.maximum(spans - 1 - (np.array(x.shape_at(0)[2:]) - 1) % steps, 0)
    return attributes | {"pads": [*(total // 2).tolist(), *(total - total // 2).tolist()]}


def _emit_conv(
    inputs: Tensor,
    given: Any,
    kernel: Any,
    channel_axes: tuple[int, ...],
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    """Add a Conv. `kernel` is (*spatial, inputs, outputs); `given` is the layer's own weight."""
    axis = _channel_axis(data_format)
    x = move_axis(inputs, axis, 1)
    attributes = _window(x, kernel.shape[:-2], strides, padding, dilation_rate)
    groups = x.shape[1] // kernel.shape[-2]
    dilations = _per_spatial_axis(dilation_rate, x)
    y = x.onnx("Conv", _onnx_kernel(kernel), dilations=dilations, group=groups, **attributes)
    x.builder.kernels[x.builder.nodes[-1]] = given, channel_axes
    return move_axis(y, 1, axis)


def _onnx_kernel(kernel: Any) -> Any:
    axes = [kernel.ndim - 1, kernel.ndim - 2, *range(kernel.ndim - 2)]
    if isinstance(kernel, Tensor):
        return kernel.transposed(axes)
    return np.ascontiguousarray(kernel.transpose(axes))


def _array_or_tensor(kernel: Any) -> Tensor | Array:
    return kernel if isinstance(kernel, Tensor) else as_array(kernel)


@lowers("conv")
def conv(inputs: Tensor, kernel: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _emit_conv(inputs, kernel, _array_or_tensor(kernel), (inputs.ndim - 1,), *args, **kwargs)


@lowers("depthwise_conv")
def depthwise_conv(inputs: Tensor, kernel: Any, *args: Any, **kwargs: Any) -> Tensor:
    grouped = as_array(kernel).reshape(*kernel.shape[:-2], 1, -1)
    return _emit_conv(inputs, kernel, grouped, (inputs.ndim - 2, inputs.ndim - 1), *args, **kwargs)


@lowers("separable_conv")
def separable_conv(
    inputs: Tensor,
    depthwise_kernel: Any,
    pointwise_kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    x = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(x, pointwise_kernel, data_format=data_format)


@lowers("conv_transpose")
def conv_transpose(
    inputs: Tensor,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    output_padding: Any = None,
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    axis = _channel_axis(data_format)
    x = move_axis(inputs, axis, 1)
    steps, dilations = np.array(_per_spatial_axis(strides, x)), _per_spatial_axis(dilation_rate, x)
    spans = (np.array(kernel.shape[:-2]) - 1) * dilations + 1
    extra = None if output_padding is None else np.array(_per_spatial_axis(output_padding, x))
    # How much Keras crops from the full output, at the start and in total. Negative is padding.
    if padding.lower() == "valid":
        before, total = 0 * spans, -(np.maximum(steps - spans, 0) if extra is None else extra)
    else:
        total = spans - steps if extra is None else spans // 2 * 2 - extra
        before = np.maximum(total, 0) // 2
    after = total - before
    if keras.backend.backend() == "torch" and padding.lower() == "same":
        extras = [None] * len(steps) if extra is None else extra.tolist()
        settings = zip(kernel.shape[:-2], steps.tolist(), dilations, extras, strict=True)
        before, after = np.transpose([_measured_crops(*each) for each in settings])
    y = x.onnx(
        "ConvTranspose",
        _onnx_kernel(as_array(kernel)),
        strides=steps.tolist(),
        dilations=dilations,
        pads=[*before.tolist(), *np.maximum(after, 0).tolist()],
        output_padding=np.maximum(-after, 0).tolist(),
    )
    x.builder.kernels[x.builder.nodes[-1]] = kernel, (x.ndim - 2,)
    return move_axis(y, 1, axis)


def _measured_crops(taps: int, stride: int, dilation: int, extra: int | None) -> tuple[int, int]:
    """Measure a transposed convolution's crops by an impulse: older Keras on torch is one off."""
    span = (taps - 1) * dilation + 1
    impulse = np.eye(2 * span + 1, dtype=np.float32)[span].reshape(1, -1, 1)
    kernel = np.ones((taps, 1, 1), np.float32)
    settings = (stride, "same", extra, "channels_last", dilation)
    response = as_array(ops.conv_transpose(impulse, kernel, *settings)).ravel()
    before = span * stride - int(np.argmax(response > 0.5))
    return before, 2 * span * stride + span - before - len(response)


def _lower_pool(
    op_type: str,
    inputs: Tensor,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    axis = _channel_axis(data_format)
    x = move_axis(inputs, axis, 1)
    attributes = _window(x, pool_size, pool_size if strides is None else strides, padding)
    return move_axis(x.onnx(op_type, **attributes), 1, axis)


def _lower_adaptive_pool(
    op_type: str, inputs: Tensor, output_size: Any, data_format: Any = None
) -> Tensor:
    sizes = move_axis(inputs, _channel_axis(data_format), 1).shape[2:]
    window, rest = np.divmod([int(size) for size in sizes], output_size)
    if builder_of(sizes) or rest.any():
        raise Untraceable("adaptive pooling needs fixed sizes that its output size divides")
    return _lower_pool(op_type, inputs, window, data_format=data_format)


@lowers("depth_to_space")
def depth_to_space(x: Tensor, block_size: int, data_format: str = "channels_last") -> Tensor:
    axis = _channel_axis(data_format)
    mode = "DCR" if axis == -1 else "CRD"
    moved = move_axis(x, axis, 1).onnx("DepthToSpace", blocksize=block_size, mode=mode)
    return move_axis(moved, 1, axis)


OPERATIONS.update(
    max_pool=partial(_lower_pool, "MaxPool"),
    average_pool=partial(_lower_pool, "AveragePool"),
    adaptive_max_pool=partial(_lower_adaptive_pool, "MaxPool"),
    adaptive_average_pool=partial(_lower_adaptive_pool, "AveragePool"),
)

_RESIZE_MODES: dict[str, dict[str, Any]] = {
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
}


def _min_of_sizes(a: int, b: int) -> Any:
    return OPERATIONS["minimum"](a, b) if builder_of(a, b) else min(a, b)


@lowers("resize")
def resize(
    images: Tensor,
    size: Any,
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: str | None = None,
) -> Tensor:
    if interpolation not in _RESIZE_MODES or pad_to_aspect_ratio or images.ndim != 4:
        raise Untraceable(
            "only batches resize, by nearest, bilinear or bicubic, and with no padding"
        )
    axis = _channel_axis(data_format)
    x = move_axis(ops.cast(images, "float32"), axis, 1)
    if crop_to_aspect_ratio:
        if builder_of(size):
            raise Untraceable("cropping to an aspect ratio needs a fixed size to resize to")
        height, width = x.shape[2:]
        rows = _min_of_sizes(height, width * size[0] // size[1])
        columns = _min_of_sizes(width, height * size[1] // size[0])
        top, left = (height - rows) // 2, (width - columns) // 2
        x = x[:, :, top : top + rows, left : left + columns]
    attributes = dict(_RESIZE_MODES[interpolation])
    if antialias and interpolation != "nearest":
        attributes |= {"antialias": 1, "exclude_outside": 1}
    if keras.backend.backend() == "torch" and interpolation == "bicubic" and not antialias:
        attributes |= {"exclude_outside": 0, "cubic_coeff_a": -0.75}  # PyTorch's bicubic.
    y = x.onnx("Resize", None, None, x.builder.vector([*x.shape[:2], *size]), **attributes)
    return move_axis(y, 1, axis)
