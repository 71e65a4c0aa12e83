"""Fits a model whose kernels are chosen to the limits of tflite-micro's."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from eightfold.backends.litert.lowering import fusion
from eightfold.backends.litert.lowering.builder import INT32
from eightfold.backends.litert.model import Model, Operator, Tensor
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
    return fusion.without_double_reshapes(replace(model, operators=operators))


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
        bias = Tensor(f"{name}/bias", INT32, (outputs,), np.zeros(outputs, INT32), codes)
    options = {"padding": "VALID", "strideH": 1, "strideW": 1}
    options[fusion.ACTIVATION] = dense.options[fusion.ACTIVATION]
    yield _reshape(x, image, name)
    yield Operator("CONV_2D", [image, kernel, bias], [pixels], options, name)
    yield _reshape(pixels, result, name)


def _reshape(x: Tensor, result: Tensor, name: str) -> Operator:
    sizes = np.array([size or 1 for size in result.shape], INT32)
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
