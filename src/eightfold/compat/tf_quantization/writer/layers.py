"""Writes convolutions and matrix products in forms that TFLiteConverter keeps quantized."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from eightfold.arithmetic import Array
from eightfold.backends.litert.model import LAYERS, Operator, Quantization, Tensor
from eightfold.compat.tf_quantization.writer.operators import activated
from eightfold.compat.tf_quantization.writer.values import LARGEST_FOLDED, Values
from eightfold.errors import ModelError


@dataclass(frozen=True)
class _Kernel:
    """A layer's weights, with the output channels last, and its bias.

    Attributes:
        quantization: Along the output channels.
        bias: Real values.
    """

    weights: Array
    quantization: Quantization | None
    bias: Array | None

    def channels(self, picked: Array) -> _Kernel:
        quantization = self.quantization
        if quantization and quantization.scale.size > 1:
            quantization = Quantization.of(
                quantization.scale[picked], quantization.zero_point[picked]
            )
        bias = None if self.bias is None else self.bias[picked]
        return _Kernel(self.weights[..., picked], quantization, bias)


class _Layer:
    """A LiteRT layer that is being written to the TensorFlow graph."""

    def __init__(self, values: Values, operator: Operator) -> None:
        self.values, self.operator, self.options = values, operator, operator.options
        source, weights, self._bias = map(operator.input, LAYERS[operator.kind])
        assert source and weights
        self.x, self.weights = values[source], values.source(weights)
        # Only static layers get a weight fake-quant. The converter quantizes the others itself.
        self._is_static = bool(source.quantization and weights.quantization)
        scales = self.weights.quantization.scale.size if self.weights.quantization else 0
        self.marks_channels = self._is_static and scales > 1
        self.is_grouped = operator.kind == "CONV_2D" and source.shape[-1] != weights.shape[-1]
        self.strides = [self.options.get("strideH", 1), self.options.get("strideW", 1)]
        self.dilations = [self.options.get(f"dilation{axis}Factor", 1) for axis in "HW"]
        self.padding = self.options.get("padding", "SAME")

    def kernel(self, *order: int) -> _Kernel:
        bias = None
        if self._bias is not None:
            bias = self._constant_data(self._bias)
            if scales := self.values.source(self._bias).quantization:
                bias = scales.dequantize(bias)
        weights = self._constant_data(self.weights).transpose(order)
        return _Kernel(weights, self.weights.quantization, bias)

    def _constant_data(self, tensor: Tensor) -> Array:
        if (data := self.values.source(tensor).data) is None:
            raise ModelError(f"The weights of {self.operator.name!r} are not constants.")
        return data

    def run(self, kernel: _Kernel, product: Callable[[Any], Any]) -> Any:
        """Write the layer and its fake-quant. `product` applies the dequantized weights."""
        quantization = kernel.quantization and replace(
            kernel.quantization, axis=kernel.weights.ndim - 1
        )
        weights = self.values.real(kernel.weights, quantization)
        if quantization and self._is_static:
            weights = self.values.marked(weights, quantization.scale)
        y = product(weights)
        if kernel.bias is not None and kernel.bias.any():
            # TensorFlow would fuse a BiasAdd into a kernel that cannot run groups.
            add = tf.add if self.is_grouped else tf.nn.bias_add
            y = add(y, self.values.constant(kernel.bias))
        return self.values.rounded(activated(self.operator, y), self.operator.outputs[0])

    def run_in_parts(self, kernel: _Kernel, product: Callable[[Any], Any]) -> Any:
        """`run`, with large weights split by output channel so TensorFlow constant-folds them."""
        channels = kernel.weights.shape[-1]
        most = max(LARGEST_FOLDED // (kernel.weights.size // channels), 1)
        if kernel.quantization is None or channels <= most:
            return self.run(kernel, product)
        groups = np.array_split(np.arange(channels), math.ceil(channels / most))
        parts = [self.run(kernel.channels(group), product) for group in groups]
        return self.values.moved(tf.concat(parts, -1), *parts)


def _write_conv(layer: _Layer) -> Any:
    return (layer.run if layer.is_grouped else layer.run_in_parts)(
        layer.kernel(1, 2, 3, 0),
        lambda w: tf.nn.conv2d(layer.x, w, layer.strides, layer.padding, "NHWC", layer.dilations),
    )


def _write_depthwise_conv(layer: _Layer) -> Any:
    kernel, strides, dilations = layer.kernel(1, 2, 0, 3), layer.strides, layer.dilations
    window = kernel.weights.shape[:2]

    def convolve(x: Any, stride: int, padding: str) -> Any:
        # The fake-quant wants the channels on one axis, and the convolution on two.
        shape, steps = (*window, layer.x.shape[-1], -1), [1, stride, stride, 1]
        return layer.run(
            kernel, lambda w: tf.nn.depthwise_conv2d(x, tf.reshape(w, shape), steps, padding)
        )

    if strides[0] == strides[1] and dilations == [1, 1]:
        return convolve(layer.x, strides[0], layer.padding)
    # TensorFlow's depthwise kernel has one stride and no dilation. Its own workaround adds the bias
    # too late for the converter to keep the layer in integers.
    sizes, same = [_axis_size(layer.x, axis) for axis in (1, 2)], []
    for size, taps, stride, dilation in zip(sizes, window, strides, dilations, strict=True):
        total = tf.maximum((taps - 1) * dilation - (size - 1) % stride, 0)
        same.append([total // 2, total - total // 2])
    base = same if layer.padding == "SAME" else None
    pads, crops = tf.required_space_to_batch_paddings(sizes, dilations, base)
    blocks = convolve(tf.space_to_batch(layer.x, dilations, pads), 1, "VALID")
    y = tf.batch_to_space(blocks, dilations, crops)
    return layer.values.moved(y[:, :: strides[0], :: strides[1]], blocks)


def _write_transposed_conv(layer: _Layer) -> Any:
    kernel = layer.kernel(1, 2, 3, 0)
    size = layer.operator.inputs[0]
    assert size
    shape = layer.values[size]
    if layer.marks_channels:
        return _write_sub_pixel_conv(layer, kernel, shape)
    return layer.run(
        kernel,
        lambda w: tf.nn.conv2d_transpose(
            layer.x, tf.transpose(w, [0, 1, 3, 2]), shape, layer.strides, layer.padding
        ),
    )


def _write_sub_pixel_conv(layer: _Layer, kernel: _Kernel, shape: Any) -> Any:
    """Write a transposed convolution as a sub-pixel one: a `conv2d`, then a pixel shuffle.

    The converter refuses per-channel scales on `conv2d_transpose`.
    """
    (*window, depth, channels), strides = kernel.weights.shape, layer.strides
    taps = [math.ceil(size / stride) for size, stride in zip(window, strides, strict=True)]
    spare = [(0, taps[axis] * strides[axis] - window[axis]) for axis in (0, 1)]
    weights = np.pad(kernel.weights, [*spare, (0, 0), (0, 0)])
    weights = weights.reshape(taps[0], strides[0], taps[1], strides[1], depth, channels)
    weights = weights[::-1, :, ::-1].transpose(0, 2, 4, 1, 3, 5).reshape(*taps, depth, -1)
    repeated = kernel.channels(np.tile(np.arange(channels), math.prod(strides)))
    # A VALID output may be up to a stride longer than its inputs reach.
    extra = int(layer.padding == "VALID")
    x = tf.pad(layer.x, [(0, 0), *((count - 1, count - 1 + extra) for count in taps), (0, 0)])
    blocks = layer.run_in_parts(
        replace(repeated, weights=weights), lambda w: tf.nn.conv2d(x, w, 1, "VALID")
    )
    height, width = _axis_size(blocks, 1), _axis_size(blocks, 2)
    y = tf.reshape(blocks, [-1, width, strides[0], strides[1] * channels])
    y = tf.transpose(y, [0, 2, 1, 3])
    y = tf.reshape(y, [-1, height * strides[0], width * strides[1], channels])
    starts = [0, 0]
    if layer.padding == "SAME":
        reach = [(_axis_size(layer.x, at + 1) - 1) * strides[at] + window[at] for at in (0, 1)]
        starts = [tf.maximum(reach[at] - shape[at + 1], 0) // 2 for at in (0, 1)]
    y = tf.slice(y, [0, *starts, 0], [-1, shape[1], shape[2], channels])
    return layer.values.moved(y, blocks)


def _write_fully_connected(layer: _Layer) -> Any:
    kernel = layer.kernel(1, 0)
    if layer.options.get("keepNumDims") or layer.x.shape[1:] == kernel.weights.shape[:1]:
        return _product(layer, layer.x, kernel)
    return _product(layer, tf.reshape(layer.x, [-1, len(kernel.weights)]), kernel)


def _write_batch_matmul(layer: _Layer) -> Any:
    adjoints = [bool(layer.options.get(name)) for name in ("adjX", "adjY")]
    if layer.weights.data is not None and layer.weights.data.ndim == 2 and not adjoints[0]:
        return _product(layer, layer.x, layer.kernel(*((1, 0) if adjoints[1] else (0, 1))))
    other = layer.operator.inputs[1]
    assert other
    y = tf.matmul(layer.x, layer.values[other], adjoint_a=adjoints[0], adjoint_b=adjoints[1])
    return layer.values.rounded(y, layer.operator.outputs[0])


def _product(layer: _Layer, x: Any, kernel: _Kernel) -> Any:
    """Write `x @ kernel`. The converter takes per-channel scales only on a convolution."""
    rank, (depth, channels) = x.shape.rank, kernel.weights.shape
    # The converter makes an unloadable op of a batched MatMul with int8 input and float output.
    is_mixed = rank > 2 and layer.values.has_rounded and not layer.operator.outputs[0].quantization
    if rank > 1 and not (layer.marks_channels or is_mixed):
        return layer.run_in_parts(kernel, lambda w: tf.matmul(x, w))
    image = tf.reshape(x, [1, 1, -1, depth])
    y = layer.run_in_parts(
        replace(kernel, weights=kernel.weights[None, None]),
        lambda w: tf.nn.conv2d(image, w, 1, "VALID"),
    )
    leading = [_axis_size(x, axis) for axis in range(rank - 1)]
    if x.shape[:-1].as_list().count(None) == 1:
        leading = [size or -1 for size in x.shape[:-1]]
    return layer.values.moved(tf.reshape(y, [*leading, channels]), y)


def _axis_size(x: Any, axis: int) -> Any:
    return tf.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]


_WRITERS: dict[str, Callable[[_Layer], Any]] = {
    "BATCH_MATMUL": _write_batch_matmul,
    "CONV_2D": _write_conv,
    "DEPTHWISE_CONV_2D": _write_depthwise_conv,
    "FULLY_CONNECTED": _write_fully_connected,
    "TRANSPOSE_CONV": _write_transposed_conv,
}


def write_layer(values: Values, operator: Operator) -> Any:
    """Write a convolution or a matrix product, and return its fake-quantized output."""
    return _WRITERS[operator.kind](_Layer(values, operator))
