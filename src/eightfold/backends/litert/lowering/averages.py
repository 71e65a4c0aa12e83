"""Rewrites of averages that round only once, at the output's scale.

An average of many values is far smaller than the largest of them. Rounding it at their scale, as
AVERAGE_POOL_2D does, can leave it only a few codes.
"""

import math
from dataclasses import replace

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.lowering import fusion
from eightfold.backends.litert.lowering.builder import FLOAT, INT32
from eightfold.backends.litert.model import Model, Operator, Quantization, Tensor


def make_depthwise(pool: Operator) -> None:
    """Turn an AVERAGE_POOL_2D into a depthwise convolution with ones, which counts any padding."""
    options, channels = pool.options, _sizes(pool.outputs[0])[-1]
    shape = (1, options.pop("filterHeight"), options.pop("filterWidth"), channels)
    ones = Quantization.of(1 / (shape[1] * shape[2]))
    pool.kind, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", 1
    pool.inputs += [
        Tensor(f"{pool.name}/weight", np.dtype(np.int8), shape, np.ones(shape, np.int8), ones),
        Tensor(f"{pool.name}/bias", FLOAT, shape[3:], np.zeros(channels, FLOAT)),
    ]


def border_gains(pool: Operator, x: Tensor) -> Array:
    """Per-pixel factors that take the padding out of a mean: window size / real pixels."""
    factors = []
    for axis, name in ((1, "Height"), (2, "Width")):
        taps, stride = pool.options[f"filter{name}"], pool.options[f"stride{name[0]}"]
        size, starts = _sizes(x)[axis], np.arange(_sizes(pool.outputs[0])[axis]) * stride
        starts -= max(starts[-1] + taps - size, 0) // 2  # SAME pads the odd pixel at the end.
        factors.append(taps / (np.minimum(starts + taps, size) - np.maximum(starts, 0)))
    return np.asarray(np.outer(*factors)[None, :, :, None], FLOAT)


def count_of(mean: Operator) -> int:
    """How many values go into each result of a MEAN."""
    return math.prod(_sizes(mean.inputs[0])) // math.prod(_sizes(mean.outputs[0]))


def with_means_joined(model: Model) -> Model:
    """Merge a MEAN of a MEAN, as in `x.mean(3).mean(2)`, into one. All shapes must be static."""
    readers = fusion.readers_in(model)
    for first in model.operators:
        middle = first.outputs[0]
        second = _only_reader(readers[middle]) if first.kind == "MEAN" else None
        while second and second.kind in fusion.RESHAPING:
            second = _only_reader(readers[second.outputs[0]])
        if second and second.kind == "MEAN":
            _merge_two_means(first, second)
    return fusion.pruned(model)


def _merge_two_means(first: Operator, second: Operator) -> None:
    """Make the `first` MEAN reduce the axes of both, and turn the `second` into a RESHAPE."""
    before, between = _sizes(first.outputs[0]), _sizes(second.inputs[0])
    if [n for n in before if n > 1] != [n for n in between if n > 1]:
        return
    result = _sizes(second.outputs[0])
    kept = iter(after for size, after in zip(between, result, strict=True) if size > 1)
    shape = tuple(next(kept) if size > 1 else 1 for size in before)
    axes = [axis for axis, size in enumerate(_sizes(first.inputs[0])) if size != shape[axis]]
    if axes:
        first.inputs[1] = _int32_constant(f"{first.name}/axes", axes)
        first.outputs = [replace(first.outputs[0], shape=shape)]
        second.kind, second.options = "RESHAPE", {}
        second.inputs = [first.outputs[0], _int32_constant(f"{second.name}/shape", result)]


def _only_reader(readers: list[Operator | None]) -> Operator | None:
    return readers[0] if len(readers) == 1 else None


def _sizes(tensor: Tensor | None) -> list[int]:
    assert tensor is not None
    return [size or 1 for size in tensor.shape]


def _int32_constant(name: str, values: list[int]) -> Tensor:
    return Tensor(name, INT32, (len(values),), np.array(values, INT32))
