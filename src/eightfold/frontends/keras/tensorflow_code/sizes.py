"""Arithmetic on what `tf.shape` returns, kept as arrays of `Size` so that it can shape tensors."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from keras import ops

from eightfold.arithmetic import Array
from eightfold.frontends.keras.registry import OPERATIONS
from eightfold.frontends.keras.tensor import Size, Tensor, builder_of, samples_of


def are_sizes(value: Any) -> bool:
    """Whether `value` is an array of integers, of which some are dynamic sizes."""
    return isinstance(value, np.ndarray) and value.dtype == object and bool(builder_of(*value.flat))


def varies(value: Any) -> bool:
    return isinstance(value, Tensor) or are_sizes(value)


def are_whole(value: Any) -> bool:
    return are_sizes(value) or (isinstance(value, np.ndarray) and value.dtype.kind == "i")


def as_sizes(numbers: Any, dtype: Any) -> Array:
    """An object array of sizes, or an array of `dtype` if none of them is dynamic."""
    array = np.array(numbers, object)
    return array if are_sizes(array) else array.astype(dtype)


def as_tensor(sizes: Array, dtype: str) -> Any:
    builder = builder_of(*sizes.flat)
    assert builder is not None
    tensor = OPERATIONS["reshape"](builder.vector(list(sizes.flat)), sizes.shape)
    return OPERATIONS["cast"](tensor, dtype).knowing(*(at(sizes, i).astype(dtype) for i in (0, 1)))


def at(sizes: Array, sample: int) -> Any:
    return np.reshape([samples_of(size)[sample] for size in sizes.flat], sizes.shape)


def sizes_in(tensor: Tensor) -> Array:
    """The entries, as `Size` objects, of a tensor that was computed from sizes alone."""
    assert tensor.known is not None

    def vector(index: int) -> Any:
        return OPERATIONS["cast"](OPERATIONS["reshape"](tensor, -1)[index : index + 1], "int64")

    pairs = enumerate(zip(*(values.ravel().tolist() for values in tensor.known), strict=True))
    found = [Size(tensor.builder, a, b, partial(vector, index)) for index, (a, b) in pairs]
    return np.array(found, object).reshape(tensor.known[0].shape)


def key_of(op: Any) -> tuple[Any, ...]:
    """The Python index (slices, integers, `...`, `None`) that a StridedSlice op encodes."""

    def part(axis: int, begin: Any, end: Any, stride: Any) -> Any:
        masks = (op.ellipsis_mask, op.new_axis_mask, op.shrink_axis_mask)
        for mask, meaning in zip(masks, (..., None, begin), strict=True):
            if mask >> axis & 1:
                return meaning
        begin = None if op.begin_mask >> axis & 1 else begin
        end = None if op.end_mask >> axis & 1 else end
        return slice(begin, end, None if stride == 1 else stride)

    return tuple(map(part, range(len(op.begin)), op.begin, op.end, op.strides))


def cuts_of(op: Any) -> list[int]:
    """The split indices of a SplitV op. One of its lengths may be -1, for the remainder."""
    lengths, total = op.size_splits, op.value.shape[op.split_dim]
    rest = total - sum(lengths) - 1 if -1 in lengths else 0
    return list(itertools.accumulate(rest if n == -1 else n for n in lengths[:-1]))


def _min_or_max_of_sizes(name: str, python: Callable[..., int], op: Any) -> Any:
    def pick(*pair: int) -> Any:
        return getattr(ops, name)(*pair) if builder_of(pair) else python(pair)

    return np.frompyfunc(pick, 2, 1)(op.x, op.y)


ON_SIZES: dict[str, Callable[[Any], Any]] = {
    "AddV2": lambda op: op.x + op.y,
    "Cast": lambda op: op.x,
    "ConcatV2": lambda op: np.concatenate(op.values, op.axis),
    "ExpandDims": lambda op: np.expand_dims(op.input, op.dim),
    "FloorDiv": lambda op: op.x // op.y,
    "FloorMod": lambda op: op.x % op.y,
    "GatherV2": lambda op: np.take(op.params, op.indices.astype(int), op.axis),
    "Maximum": partial(_min_or_max_of_sizes, "maximum", max),
    "Minimum": partial(_min_or_max_of_sizes, "minimum", min),
    "Mul": lambda op: op.x * op.y,
    "Neg": lambda op: -op.x,
    "Pack": lambda op: np.stack(op.values, op.axis),
    "Prod": lambda op: np.prod(op.input, tuple(np.ravel(op.axis)), keepdims=op.keep_dims),
    "Reshape": lambda op: op.tensor.reshape(op.shape),
    "SplitV": lambda op: np.split(op.value, cuts_of(op), op.split_dim),
    "StridedSlice": lambda op: op.input[key_of(op)],
    "Sub": lambda op: op.x - op.y,
    "Unpack": lambda op: list(np.moveaxis(op.value, op.axis, 0)),
}
