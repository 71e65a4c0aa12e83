"""Lowerings of operations that reshape, slice, gather, join or pad tensors."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from keras import ops

from eightfold.frontends.keras.lowering.elementwise import (
    aligned,
    builder_for,
    cast,
    common_type,
    unary,
)
from eightfold.frontends.keras.registry import OPERATIONS, lowers
from eightfold.frontends.keras.tensor import (
    Size,
    Tensor,
    Untraceable,
    as_array,
    builder_of,
    samples_of,
)

_SLICE_END = 2**62


def _listed(items: Any) -> list[Any]:
    if isinstance(items, Tensor):
        return _sizes_in(items) if items.known and items.ndim == 1 else [items]
    if ops.is_tensor(items):
        items = np.atleast_1d(as_array(items))
    return list(items) if isinstance(items, list | tuple | np.ndarray) else [items]


def _sizes_in(vector: Tensor) -> list[int]:
    def size(index: int, first: int, second: int) -> Any:
        part = partial(cast, vector[index : index + 1], "int64")
        return first if first == second else Size(vector.builder, first, second, part)

    samples = np.stack(vector.known or (), axis=1).tolist()
    return [size(index, *pair) for index, pair in enumerate(samples)]


@lowers("reshape")
def reshape(x: Any, newshape: Any) -> Tensor:
    builder, sizes = builder_for(x, newshape), _listed(newshape)
    x = builder.tensor(x)
    if list(map(samples_of, sizes)) == list(map(samples_of, x.shape)) and _dynamic_count(sizes) < 2:
        return x  # type: ignore[no-any-return]
    # Reshape's special sizes 0 and -1 cover most dynamic sizes, which saves a Shape node.
    sizes = [
        0 if isinstance(s, Size) and x.shape[i : i + 1] and s is x.shape[i] else s
        for i, s in enumerate(sizes)
    ]
    if _dynamic_count(sizes) == 1 and -1 not in sizes:
        sizes = [-1 if isinstance(size, Size) else size for size in sizes]
    return x.onnx("Reshape", builder.vector(sizes))  # type: ignore[no-any-return]


def _dynamic_count(sizes: Sequence[Any]) -> int:
    return sum(isinstance(size, Size) for size in sizes)


@lowers("transpose")
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return x.transposed(range(x.ndim)[::-1] if axes is None else axes)


@lowers("swapaxes")
def swap_axes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    axes = list(range(x.ndim))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return x.transposed(axes)


@lowers("moveaxis")
def move_axis(x: Tensor, source: Any, destination: Any) -> Tensor:
    return x.transposed(np.moveaxis(np.empty(range(x.ndim)), source, destination).shape)


@lowers("expand_dims")
def expand_dims(x: Any, axis: Any) -> Tensor:
    return cast(x).onnx("Unsqueeze", np.array(_listed(axis), np.int64))


@lowers("squeeze")
def squeeze(x: Tensor, axis: Any = None) -> Tensor:
    ones = [index for index, size in enumerate(x.shape) if samples_of(size) == (1, 1)]
    axes = ones if axis is None else _listed(axis)
    return x.onnx("Squeeze", np.array(axes, np.int64)) if axes else x


@lowers("concatenate")
def concatenate(xs: Sequence[Any], axis: int = 0) -> Tensor:
    operands, order = aligned(xs, [common_type(*xs)] * len(xs))
    stored_axis = order.index(axis % len(order))
    return builder_for(xs).node("Concat", *operands, axis=stored_axis)[0].viewed(order)


@lowers("stack")
def stack(x: Sequence[Any], axis: int = 0) -> Tensor:
    builder = builder_for(x)
    return concatenate([expand_dims(builder.tensor(part), axis) for part in x], axis)


@lowers("unstack")
def unstack(x: Tensor, num: int | None = None, axis: int = 0) -> list[Tensor]:
    if isinstance(x.shape[axis], Size):
        raise Untraceable("it loops over an axis of dynamic length")
    return [take(x, index, axis) for index in range(x.shape[axis])]


@lowers("split")
def split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    length = x.shape[axis]
    if isinstance(indices_or_sections, int):
        sizes = [length // indices_or_sections] * indices_or_sections
    else:
        cuts = [cut + length if cut < 0 else cut for cut in _listed(indices_or_sections)]
        sizes = [end - start for start, end in pairwise([0, *cuts, length])]
    lengths = x.builder.vector(sizes)
    parts = x.builder.node("Split", x.stored, lengths, count=len(sizes), axis=x.stored_axis(axis))
    return [part.viewed(x.order) for part in parts]


@lowers("__getitem__")
def get_item(x: Any, key: Any) -> Any:
    x = builder_for(x, key).tensor(x)
    # TensorFlow and PyTorch read a list of slices as a tuple.
    is_slice_list = isinstance(key, list) and any(p is None or isinstance(p, slice) for p in key)
    keys = list(key) if isinstance(key, tuple) or is_slice_list else [key]
    spare = x.ndim - sum(part is not None and part is not ... for part in keys)
    at = next((index for index, part in enumerate(keys) if part is ...), len(keys))
    keys[at : at + 1] = [slice(None)] * spare
    picks = [part for part in keys if part is not None]
    arrays = [part for part in picks if not isinstance(part, slice | int | np.integer)]
    if len(arrays) > 1:
        if any(a is not b for a, b in zip(arrays, keys, strict=False)) or any(
            _is_partial_index(p) for p in keys[len(arrays) :]
        ):
            raise Untraceable("it indexes with several arrays that are not alone on the first axes")
        places: list[Any] = [cast(x.builder.tensor(array), "int64") for array in arrays]
        zeros = sum(place * 0 for place in places)  # Adding this broadcasts the indices together.
        return x.onnx("GatherND", stack([place + zeros for place in places], -1))
    x = _sliced(x, {a: s for a, s in enumerate(picks) if isinstance(s, slice) and s != slice(None)})
    for axis, part in reversed(list(enumerate(picks))):
        if not isinstance(part, slice):
            x = take(x, part, axis)
    remaining = [part for part in keys if not isinstance(part, int | np.integer)]
    new_axes = [axis for axis, part in enumerate(remaining) if part is None]
    return expand_dims(x, new_axes) if new_axes else x


def _is_partial_index(key: Any) -> bool:
    return not isinstance(key, slice) or key != slice(None)


def _sliced(x: Tensor, slices: dict[int, slice]) -> Tensor:
    if not slices:
        return x
    rows = []
    for axis, part in slices.items():
        step = part.step or 1
        start, stop = (0, _SLICE_END) if step > 0 else (-1, -_SLICE_END)
        start = start if part.start is None else part.start
        stop = stop if part.stop is None else part.stop
        rows.append((start, stop, x.stored_axis(axis), step))
    return unary("Slice", x, *map(x.builder.vector, zip(*rows, strict=True)))


@lowers("slice")
def slice_from(inputs: Any, start_indices: Any, shape: Any) -> Any:
    spans = zip(_listed(start_indices), _listed(shape), strict=True)
    return get_item(inputs, tuple(slice(at, None if n == -1 else at + n) for at, n in spans))


@lowers("flip")
def flip(x: Tensor, axis: Any = None) -> Tensor:
    axes = range(x.ndim) if axis is None else _listed(axis)
    return _sliced(x, dict.fromkeys(axes, slice(None, None, -1)))


@lowers("roll")
def roll(x: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape)
    for steps, along in np.broadcast(shift, axis):
        cut = -int(steps) % x.shape[along]
        x = concatenate([_sliced(x, {along: s}) for s in (slice(cut, None), slice(cut))], along)
    return x


@lowers("take")
def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    builder = builder_for(x, indices)
    table, positions = builder.tensor(x), builder.tensor(indices)
    if axis is None:
        table, axis = reshape(table, -1), 0
    positions = positions if positions.dtype in ("int32", "int64") else cast(positions, "int64")
    rows = table.onnx("Gather", positions, axis=axis % table.ndim)
    if not builder_of(x):
        builder.kernels[builder.nodes[-1]] = x, (0,)
    return rows


@lowers("take_along_axis")
def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Tensor:
    builder = builder_for(x, indices)
    x, indices = builder.tensor(x), builder.tensor(indices)
    shape = list(x.shape)
    shape[axis] = indices.shape[axis]
    return x.onnx("GatherElements", broadcast_to(cast(indices, "int64"), shape), axis=axis)  # type: ignore[no-any-return]


@lowers("one_hot")
def one_hot(x: Tensor, num_classes: int, axis: int = -1, dtype: Any = None, **_: Any) -> Tensor:
    matches = ops.equal(expand_dims(cast(x, "int32"), -1), np.arange(num_classes, dtype=np.int32))
    return move_axis(cast(matches, dtype or "float32"), -1, axis)


@lowers("pad")
def pad(x: Tensor, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Tensor:
    pairs = np.broadcast_to(np.array(pad_width, object), (x.ndim, 2))
    if mode == "symmetric":
        for axis, (before, after) in enumerate(pairs):
            parts = [slice(None)]
            if before:
                parts.insert(0, slice(before - 1, None, -1))
            if after:
                parts.append(slice(None, -after - 1, -1))
            x = concatenate([_sliced(x, {axis: p}) for p in parts], axis) if len(parts) > 1 else x
        return x
    amounts = x.builder.vector(list(pairs[list(x.order)].T.ravel()))
    fill = [] if constant_values is None else [as_array(constant_values).astype(x.dtype)]
    return unary("Pad", x, amounts, *fill, mode=mode)


@lowers("broadcast_to")
def broadcast_to(x: Any, shape: Any) -> Tensor:
    builder = builder_for(x, shape)
    return builder.tensor(x).onnx("Expand", builder.vector(_listed(shape)))


@lowers("tile")
def tile(x: Any, repeats: Any) -> Tensor:
    builder, counts = builder_for(x, repeats), _listed(repeats)
    tensor = builder.tensor(x)
    if len(counts) > tensor.ndim:
        tensor = expand_dims(tensor, list(range(len(counts) - tensor.ndim)))
    counts = [1] * (tensor.ndim - len(counts)) + counts
    return unary("Tile", tensor, builder.vector([counts[axis] for axis in tensor.order]))


@lowers("repeat")
def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    tensor = builder_for(x, repeats).tensor(x)
    if axis is None:
        tensor, axis = reshape(tensor, -1), 0
    axis, length = axis % tensor.ndim, tensor.shape[axis]
    if not builder_of(length, repeats):
        if as_array(repeats).tolist() == 1:
            return tensor
        positions = np.repeat(np.arange(length), as_array(repeats))
    else:
        positions = ops.arange(length * repeats) // repeats
    return take(tensor.stored, positions, tensor.stored_axis(axis)).viewed(tensor.order)


@lowers("diff")
def differences(a: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        a = ops.subtract(*(_sliced(a, {axis: part}) for part in (slice(1, None), slice(-1))))
    return a


_ONE_LINE_LOWERINGS: dict[str, Any] = {
    "append": lambda x1, x2, axis: concatenate([x1, x2], axis),
    "ndim": lambda x: x.ndim,
    "ravel": lambda x: reshape(x, -1),
    "shape": lambda x: x.shape,
    "size": lambda x: math.prod(x.shape),
}
OPERATIONS.update(_ONE_LINE_LOWERINGS)
