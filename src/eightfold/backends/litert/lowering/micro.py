"""Fits a model whose kernels are chosen to the limits of tflite-micro's, and of int16 ones."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from eightfold.backends.litert.lowering import fusion
from eightfold.backends.litert.lowering.builder import INT32
from eightfold.backends.litert.model import Model, Operator, Quantization, Tensor
from eightfold.backends.litert.rules import MOST_JOINED, has_scales_by_channel


def within_limits(model: Model) -> Model:
    operators: list[Operator] = []
    for each in model.operators:
        if each.kind == "FULLY_CONNECTED" and has_scales_by_channel(each):
            operators += _as_convolution(each)
        elif each.kind == "CONCATENATION":
            operators += _joined_in_parts(each)
        else:
            operators.append(each)
    _share_equal_weights(operators)
    return fusion.without_double_reshapes(replace(model, operators=operators))


def _share_equal_weights(operators: list[Operator]) -> None:
    """Have the steps of an unrolled layer read one tensor, so its scales are stored once."""
    first: dict[tuple[object, ...], Tensor] = {}
    for each in (x for x in operators if x.kind == "CONV_2D"):
        if (weights := each.inputs[1]) and weights.quantization and weights.data is not None:
            key = weights.quantization, weights.shape, weights.data.tobytes()
            each.inputs[1] = first.setdefault(key, weights)


def _as_convolution(dense: Operator) -> Iterator[Operator]:
    """A dense layer as a 1x1 convolution, which has always taken a scale for each channel.

    Until the middle of 2024, FULLY_CONNECTED used the first channel's scale for all of them.
    """
    x, weights, bias, result = *map(dense.input, range(3)), dense.outputs[0]
    assert x and x.quantization and weights and weights.quantization and weights.data is not None
    (outputs, inputs), name = weights.data.shape, dense.name
    rows = math.prod(size or 1 for size in x.shape) // inputs
    image = replace(x, name=f"{name}/image", shape=(1, 1, rows, inputs), data=None)
    pixels = replace(result, name=f"{name}/pixels", shape=(1, 1, rows, outputs))
    kernel = replace(weights, shape=(outputs, 1, 1, inputs), data=weights.data[:, None, None])
    if bias is None:
        codes = replace(
            weights.quantization, scale=x.quantization.scale * weights.quantization.scale
        )
        zeros = np.zeros(outputs, np.int32)
        if x.quantization.bits > 8:  # No int16 kernel reads these scales, of 12 bytes a channel.
            zeros, codes = zeros.astype(np.int64), Quantization.of(codes.scale.max())
        bias = Tensor(f"{name}/bias", zeros.dtype, zeros.shape, zeros, codes)
    options = {"padding": "VALID", "strideH": 1, "strideW": 1}
    options[fusion.ACTIVATION] = dense.options[fusion.ACTIVATION]
    yield _reshape(x, image, name)
    yield Operator("CONV_2D", [image, kernel, bias], [pixels], options, name)
    yield _reshape(pixels, result, name)


def without_wide_shuffles(model: Model) -> Model:
    """Write each int16 DEPTH_TO_SPACE, which no runtime has a kernel for, as a TRANSPOSE."""
    operators: list[Operator] = []
    for each in model.operators:
        x, result, name = each.inputs[0], each.outputs[0], each.name
        if not (x and each.kind == "DEPTH_TO_SPACE" and x.dtype == np.int16 and all(x.shape[1:])):
            operators.append(each)
            continue
        block, (batch, height, width, channels) = each.options["blockSize"], x.shape
        assert height and channels
        rows, depth = batch and batch * height, channels // block
        split = replace(x, name=f"{name}/split", shape=(rows, width, block, depth), data=None)
        turned = replace(split, name=f"{name}/turned", shape=(rows, block, width, depth))
        order = Tensor(f"{name}/order", INT32, (4,), np.array([0, 2, 1, 3], INT32))
        transpose = Operator("TRANSPOSE", [split, order], [turned], name=name)
        operators += [_reshape(x, split, name), transpose, _reshape(turned, result, name)]
    return replace(model, operators=operators)


def _reshape(x: Tensor, result: Tensor, name: str) -> Operator:
    sizes = np.array([size or -1 for size in result.shape], INT32)
    shape = Tensor(f"{result.name}/shape", INT32, sizes.shape, sizes)
    return Operator("RESHAPE", [x, shape], [result], name=name)


def _joined_in_parts(join: Operator) -> Iterator[Operator]:
    """The join, after one for each ten of its inputs if it has more."""
    parts, axis, result = [x for x in join.inputs if x], join.options["axis"], join.outputs[0]
    while len(parts) > MOST_JOINED:
        first, shape = parts[:MOST_JOINED], list(result.shape)
        shape[axis] = sum(x.shape[axis] or 0 for x in first)
        joined = replace(result, name=f"{join.name}/part", shape=tuple(shape))
        yield replace(join, inputs=[*first], outputs=[joined])
        parts[:MOST_JOINED] = [joined]
    yield replace(join, inputs=[*parts])
