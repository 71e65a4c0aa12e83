"""Lowers the operators that create, reshape and index tensors."""

from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.frontends.paddle.lowering.builder import (
    INT64,
    Attributes,
    Builder,
    Integers,
    Unsupported,
    known,
    lengths,
    lowers,
    numbers,
    rank,
    type_of,
)

_LARGEST_FILLED = 4096  # A larger constant fill becomes an Expand, and is not stored.


@lowers("builtin.combine")
def _combine(b: Builder, a: Attributes, *parts: ir.Value) -> list[ir.Value]:
    return list(parts)


@lowers("builtin.split")
def _unpack_list(b: Builder, a: Attributes, parts: list[ir.Value]) -> tuple[ir.Value, ...]:
    return tuple(parts)


@lowers("builtin.slice")
def _list_item(b: Builder, a: Attributes, parts: list[ir.Value]) -> ir.Value:
    return parts[int(a["index"])]


@lowers("full")
def _full(b: Builder, a: Attributes) -> ir.Value:
    if np.prod(a["shape"]) > _LARGEST_FILLED:
        return b.emit("Expand", b.constant(a["value"], b.result_type), list(a["shape"]))
    return b.constant(np.full(a["shape"], a["value"]), b.result_type)


@lowers("full_int_array")
def _integers(b: Builder, a: Attributes) -> ir.Value:
    return b.constant(a["value"], b.result_type)


@lowers("assign_value")
def _values(b: Builder, a: Attributes, target: Any = None) -> ir.Value:
    return b.constant(np.reshape(a["values"], a["shape"]), b.result_type)


@lowers("full_with_tensor")
def _full_of_shape(b: Builder, a: Attributes, fill: ir.Value, shape: Integers) -> ir.Value:
    return b.emit("Expand", b.scalar(fill, b.result_type), b.vector(shape))


@lowers("full_like")
def _full_like(b: Builder, a: Attributes, x: ir.Value, fill: ir.Value) -> ir.Value:
    return b.emit("Expand", b.scalar(fill, b.result_type), b.emit("Shape", x))


@lowers("full_batch_size_like")
def _full_of_batch(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    shape, at, given = b.emit("Shape", x), a["output_dim_idx"], list(a["shape"])
    if at != a["input_dim_idx"] or given != [-1 if n is None else n for n in lengths(x)]:
        parts = [given[:at], b.emit("Gather", shape, [a["input_dim_idx"]]), given[at + 1 :]]
        shape = b.emit("Concat", *parts, axis=0)
    return b.emit("Expand", b.constant(a["value"], b.result_type), shape)


@lowers("arange")
def _range(b: Builder, a: Attributes, *ends: ir.Value) -> ir.Value:
    return b.emit("Range", *(b.scalar(x, b.result_type) for x in ends))


@lowers("shape shape64")
def _shape(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    return b.cast(b.emit("Shape", x), b.result_type)


@lowers("reshape")
def _reshape(b: Builder, a: Attributes, x: ir.Value, shape: Integers) -> ir.Value:
    return b.emit("Reshape", x, b.vector(shape))


@lowers("flatten")
def _flatten(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    start, stop = (a[name] % max(rank(x), 1) for name in ("start_axis", "stop_axis"))
    if start == 1 and stop == rank(x) - 1:
        return b.emit("Flatten", x, axis=1)
    shape: Any = [0] * start + [-1]
    if None in (rest := lengths(x)[stop + 1 :]):
        tail = b.emit("Shape", x, start=stop + 1)
        return b.emit("Reshape", x, b.emit("Concat", shape, tail, axis=0))
    return b.emit("Reshape", x, shape + rest)


@lowers("transpose")
def _transpose(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    return b.transpose(x, [axis % rank(x) for axis in a["perm"]])


@lowers("unsqueeze")
def _unsqueeze(b: Builder, a: Attributes, x: ir.Value, axes: Integers) -> ir.Value:
    is_new = [False] * rank(x)
    for axis in numbers(axes):  # Paddle inserts the axes one after another.
        is_new.insert(axis % (len(is_new) + 1), True)
    return b.unsqueeze(x, [axis for axis, new in enumerate(is_new) if new])


@lowers("squeeze")
def _squeeze(b: Builder, a: Attributes, x: ir.Value, axes: Integers) -> ir.Value:
    """Lower squeeze, which in Paddle ignores an axis that is longer than 1."""
    asked = sorted({axis % max(rank(x), 1) for axis in numbers(axes)}) or range(rank(x))
    count = rank(x) - len(b.op.result(0).shape)
    # The result's rank shows whether Paddle assumed that a dynamic axis has length 1.
    found = [axis for n in (1, None) for axis in asked if count and lengths(x)[axis] == n]
    return b.squeeze(x, sorted(found[:count]))


@lowers("concat")
def _concat(b: Builder, a: Attributes, parts: list[ir.Value], axis: ir.Value) -> ir.Value:
    return b.emit("Concat", *parts, axis=int(numbers(axis)[0]))


@lowers("stack")
def _stack(b: Builder, a: Attributes, parts: list[ir.Value]) -> ir.Value:
    axis = a["axis"] % (rank(parts[0]) + 1)
    return b.emit("Concat", *(b.unsqueeze(x, [axis]) for x in parts), axis=axis)


@lowers("split")
def _split(b: Builder, a: Attributes, x: ir.Value, sizes: Integers, axis: ir.Value) -> Any:
    along, given = int(numbers(axis)[0]), b.vector(sizes)
    count = len(b.op.result(0).type().as_vec_type().as_list())
    if (array := known(given)) is not None and (array < 0).any():
        whole = b.emit("Gather", b.emit("Shape", x), [along])
        rest = b.emit("Sub", whole, int(array[array >= 0].sum()))
        given = b.emit("Where", b.emit("Less", given, 0), rest, given)
        if (length := lengths(x)[along]) is not None:
            given = b.constant(np.where(array < 0, length - array[array >= 0].sum(), array))
    return b.several(count, "Split", x, given, axis=along)


@lowers("split_with_num")
def _split_evenly(b: Builder, a: Attributes, x: ir.Value, axis: ir.Value) -> list[ir.Value]:
    along, count = int(numbers(axis)[0]), a["num"]
    if (length := lengths(x)[along]) is not None:
        return b.several(count, "Split", x, [length // count] * count, axis=along)
    parts = b.several(count, "Split", x, axis=along)
    b.nodes[-1].attributes["num_outputs"] = ir.AttrInt64("num_outputs", count)
    return parts


@lowers("unbind unstack")
def _unstack(b: Builder, a: Attributes, x: ir.Value) -> list[ir.Value]:
    count = a.get("num") or lengths(x)[a["axis"]]
    return [b.emit("Gather", x, b.constant(index), axis=a["axis"]) for index in range(count)]


@lowers("slice strided_slice")
def _slice(b: Builder, a: Attributes, x: ir.Value, *bounds: Integers) -> ir.Value:
    axes, dropped = list(a["axes"]), list(a.get("decrease_axis", ()))
    if len(dropped) == rank(x) and b.op.result(0).shape:  # Before 2.5, Paddle had no scalars.
        dropped.pop()
    starts, ends, *steps = map(b.vector, bounds)
    if len(axes) == 1 and dropped == axes and (index := known(starts)) is not None:
        return b.emit("Gather", x, b.constant(index[0]), axis=axes[0])
    return b.squeeze(b.emit("Slice", x, starts, ends, axes, *steps), sorted(dropped))


@lowers("set_value set_value_with_tensor")
def _set_slice(b: Builder, a: Attributes, x: ir.Value, *operands: Any) -> ir.Value:
    """Lower slice assignment: slice a tensor of flat indices, and scatter the values there."""
    *given, starts, ends, steps = operands
    if a["none_axes"]:
        raise Unsupported("its index has a None", "Leave that out")
    fill = given[0] if given else b.constant(np.reshape(a["values"], a["shape"]), type_of(x))
    shape, bounds = b.emit("Shape", x), (b.vector(starts), b.vector(ends))
    places = b.emit("Reshape", b.emit("Range", 0, b.emit("Size", x), 1), shape)
    if a["axes"]:
        places = b.emit("Slice", places, *bounds, list(a["axes"]), b.vector(steps))
    places = b.squeeze(places, sorted(a["decrease_axes"]))
    fill = b.emit("Expand", b.cast(fill, type_of(x)), b.emit("Shape", places))
    flat = [b.emit("Reshape", each, [-1]) for each in (x, places, fill)]
    return b.emit("Reshape", b.emit("ScatterElements", *flat), shape)


@lowers("expand")
def _expand(b: Builder, a: Attributes, x: ir.Value, shape: Integers) -> ir.Value:
    """Lower expand. Paddle's -1 keeps an axis's length, as a 1 does in ONNX."""
    array = known(shape)
    wanted = b.emit("Abs", b.vector(shape)) if array is None else b.constant(np.abs(array))
    return b.emit("Expand", x, wanted)


@lowers("expand_as")
def _expand_as(b: Builder, a: Attributes, x: ir.Value, like: ir.Value | None) -> ir.Value:
    return b.emit("Expand", x, b.emit("Shape", like) if like else list(a["target_shape"]))


@lowers("meshgrid")
def _meshgrid(b: Builder, a: Attributes, vectors: list[ir.Value]) -> list[ir.Value]:
    shape = b.emit("Concat", *(b.emit("Shape", x) for x in vectors), axis=0)
    axes = range(len(vectors))
    turned = (b.unsqueeze(x, [i for i in axes if i != at]) for at, x in enumerate(vectors))
    return [b.emit("Expand", x, shape) for x in turned]


@lowers("tile")
def _tile(b: Builder, a: Attributes, x: ir.Value, repeats: Integers) -> ir.Value:
    extra = (len(repeats) if isinstance(repeats, list) else lengths(repeats)[0]) - rank(x)
    times = b.vector(repeats)
    times = b.emit("Concat", [1] * -extra, times, axis=0) if extra < 0 else times
    return b.emit("Tile", b.unsqueeze(x, list(range(extra))), times)


@lowers("flip")
def _flip(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    back, first = [-1] * len(a["axis"]), [np.iinfo(np.int64).min] * len(a["axis"])
    return b.emit("Slice", x, back, first, list(a["axis"]), back)


@lowers("roll")
def _roll(b: Builder, a: Attributes, x: ir.Value, shifts: Integers) -> ir.Value:
    if not a["axis"]:
        raise Unsupported("it has no axis", "Pass `axis`")
    shape = lengths(x)
    for axis, shift in zip(a["axis"], numbers(shifts), strict=True):
        cut = [-(shift % shape[axis] if shape[axis] else shift)]
        tail = b.emit("Slice", x, cut, [np.iinfo(np.int64).max], [axis])
        x = b.emit("Concat", tail, b.emit("Slice", x, [0], cut, [axis]), axis=axis)
    return x


@lowers("tril triu")
def _triangle(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    return b.emit("Trilu", x, b.constant(a["diagonal"]), upper=int(b.kind.startswith("triu")))


@lowers("gather index_select")
def _gather(b: Builder, a: Attributes, x: ir.Value, index: ir.Value, axis: Any = None) -> ir.Value:
    index = b.emit("Reshape", index, [-1]) if rank(index) > 1 else index
    return b.emit("Gather", x, index, axis=a["axis"] if axis is None else int(numbers(axis)[0]))


@lowers("gather_nd")
def _gather_nd(b: Builder, a: Attributes, x: ir.Value, index: ir.Value) -> ir.Value:
    return b.emit("GatherND", x, b.cast(index, INT64))


@lowers("take_along_axis")
def _take_along(b: Builder, a: Attributes, x: ir.Value, index: ir.Value) -> ir.Value:
    return b.emit("GatherElements", x, index, axis=a["axis"])


@lowers("repeat_interleave")
def _repeat(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    length = b.emit("Gather", b.emit("Shape", x), b.constant(a["axis"]))
    steps = b.emit("Range", 0, b.emit("Mul", length, a["repeats"]), 1)
    return b.emit("Gather", x, b.emit("Div", steps, a["repeats"]), axis=a["axis"])


@lowers("one_hot")
def _one_hot(b: Builder, a: Attributes, x: ir.Value, depth: ir.Value) -> ir.Value:
    classes = b.emit("Range", 0, b.scalar(depth, INT64), 1)
    return b.cast(b.emit("Equal", b.unsqueeze(b.cast(x, INT64), [rank(x)]), classes), b.result_type)
