"""Lifts the operators that reshape, join or create tensors. Most rearrangements need no node."""

import numpy as np
import onnx_ir as ir

from eightfold.backends.litert.lifting.builder import Builder, Lift
from eightfold.backends.litert.lifting.elementwise import shared_order
from eightfold.backends.litert.lifting.layouts import (
    Order,
    View,
    groups_of,
    held,
    plain,
    regrouped,
    renumbered,
)
from eightfold.backends.litert.lifting.operands import axis_in, operand, operands
from eightfold.backends.litert.lifting.sizes import fixed
from eightfold.backends.litert.model import Operator, Tensor

END = np.iinfo(np.int64).max
"""The `ends` value that makes a Slice run to the end of its axis."""


def _lift_transpose(b: Builder, operator: Operator) -> View:
    x = operand(operator)
    axes = [axis_in(axis, b.rank(x)) for axis in b.sizes.setting(operator, 1)]
    if sorted(axes) != list(range(b.rank(x))):
        raise ValueError(f"{axes} is no order of {b.rank(x)} axes")
    view = b.view(x)
    return View(view.value, renumbered(view.order, axes))


def _lift_reshape(b: Builder, operator: Operator) -> View:
    x, given = operand(operator), operator.input(1)
    before, after = b.dims(x), b.dims(operator.outputs[0])
    groups = groups_of(before, after)
    if all(len(old) == len(new) == 1 for old, new in groups):
        sources = {new[0]: old[0] for old, new in groups}
        view = b.view(x)
        return View(view.value, renumbered(view.order, [*map(sources.get, range(len(after)))]))
    source = b.order(x)
    if (order := regrouped(source, groups)) is None:
        source, order = plain(len(before)), plain(len(after))
    # In ONNX's Reshape, a zero copies the input's size on the same axis.
    same = dict(enumerate(held(before, source)))
    shape = [
        size if isinstance(size, int) else 0 if same.get(at) == size else -1
        for at, size in enumerate(held(after, order))
    ]
    if shape.count(-1) <= 1:
        return View(b.add("Reshape", b.get(x, source), shape), order)
    if given is None or operator.kind != "RESHAPE":
        raise ValueError("its shape leaves more than one length open")
    return View(b.add("Reshape", b.get(x, source), _in_order(b, given, order)), order)


def _lift_squeeze(b: Builder, operator: Operator) -> View:
    """Lift SQUEEZE. A dynamic axis that it names is taken to have size 1."""
    x = operand(operator)
    axes = {axis_in(axis, b.rank(x)) for axis in operator.options.get("squeezeDims") or ()}
    if all(b.dims(x)[axis] == 1 for axis in axes):
        return _lift_reshape(b, operator)
    order, left = b.order(x, axes), [axis for axis in range(b.rank(x)) if axis not in axes]
    result = b.add("Squeeze", b.get(x, order), sorted(map(order.index, axes)))
    return View(result, renumbered(tuple(axis for axis in order if axis not in axes), left))


def _in_order(b: Builder, tensor: Tensor, order: Order) -> ir.Value:
    """A per-axis integer vector, permuted to `order`, which must have no extra axes."""
    return b.integers(tensor, [axis for axis in order if axis is not None])


def _full_rank_axis_order(b: Builder, tensor: Tensor) -> Order:
    """The cheapest axis order that has all the tensor's axes, and no extra one of size 1."""
    return tuple(x for x in b.order(tensor, range(b.rank(tensor))) if x is not None)


def _lift_shape_op(b: Builder, operator: Operator) -> View:
    x, dtype = operand(operator), operator.outputs[0].dtype
    view, lengths = b.view(x), fixed(b.dims(x))
    if lengths is not None:
        return View(b.literal(np.array(lengths, dtype), b.scope), (0,))
    shape = b.add("Shape", view.value)
    if view.order != plain(b.rank(x)):
        picks = [view.order.index(i) if i in view.order else -1 for i in range(b.rank(x))]
        shape = b.add("Concat", shape, [1], axis=0) if -1 in picks else shape
        shape = b.add("Gather", shape, [at % (len(view.order) + 1) for at in picks])
    return View(shape if dtype == np.int64 else b.cast(shape, dtype), (0,))


def _lift_concatenation(b: Builder, operator: Operator) -> View:
    parts = operands(operator)
    axis = axis_in(operator.options.get("axis", 0), b.rank(parts[0]))
    order = shared_order(b, parts, [axis])
    return View(b.add("Concat", *(b.get(x, order) for x in parts), axis=order.index(axis)), order)


def _lift_pack(b: Builder, operator: Operator) -> View:
    parts = operands(operator)
    rank = b.rank(parts[0])
    axis = axis_in(operator.options.get("axis", 0), rank + 1)
    order = (*range(axis), None, *range(axis, rank))
    return View(b.add("Concat", *(b.get(x, order) for x in parts), axis=axis), plain(rank + 1))


def _lift_split(b: Builder, operator: Operator) -> list[View]:
    """Lift SPLIT, which takes (axis, x), or SPLIT_V, which takes (x, lengths, axis)."""
    is_even, count = operator.kind == "SPLIT", len(operator.outputs)
    x = operand(operator, int(is_even))
    axis = axis_in(b.sizes.setting(operator, 0 if is_even else 2)[0], b.rank(x))
    order = b.order(x, [axis])
    value, length = b.get(x, order), b.dims(x)[axis]
    at, lengths = order.index(axis), None if is_even else b.sizes.constant(operand(operator, 1))
    if is_even and not isinstance(length, int):
        node = b.node("Split", value, count=count, axis=at)
        node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", count)
        return [View(part, order) for part in node.outputs]
    given: ir.Value | list[int]
    if isinstance(length, int) and (is_even or lengths):
        lengths = lengths or [length // count] * count
        given = [length - sum(lengths) - 1 if n == -1 else n for n in lengths]
    else:  # One split length may be -1, which means the remainder of the axis.
        given, whole = b.integers(operand(operator, 1)), b.add("Shape", value, start=at, end=at + 1)
        rest = b.add("Sub", b.add("Sub", whole, b.add("ReduceSum", given)), 1)
        given = b.add("Where", b.add("Less", given, 0), rest, given)
    return [View(x, order) for x in b.node("Split", value, given, count=count, axis=at).outputs]


def _lift_pad(b: Builder, operator: Operator) -> View:
    x, amounts, fill = operand(operator), operand(operator, 1), operator.input(2)
    known = b.sizes.constant(amounts)
    padded = [i for i in range(b.rank(x)) if known is None or any(known[2 * i : 2 * i + 2])]
    order = tuple(axis for axis in b.order(x, padded) if axis is not None)
    value = b.get(x, order)
    pads = b.integers(amounts, [2 * axis + end for end in (0, 1) for axis in order])
    if operator.kind != "MIRROR_PAD":
        return View(b.add("Pad", value, pads, *([b.get(fill, ())] if fill else [])), order)
    if not operator.options.get("mode"):
        return View(b.add("Pad", value, pads, mode="reflect"), order)
    if known is not None and max(known) <= 1:
        return View(b.add("Pad", value, pads, mode="edge"), order)
    for axis in padded:  # ONNX's Pad has no symmetric mode, so it is built from slices.
        at, (first, last) = order.index(axis), (b.integers(amounts, [2 * axis + i]) for i in (0, 1))
        flipped = b.add("Slice", value, [-1], [-END], [at], [-1])
        length = b.add("Shape", value, start=at, end=at + 1)
        before = b.add("Slice", flipped, b.add("Sub", length, first), [END], [at])
        value = b.add("Concat", before, value, b.add("Slice", flipped, [0], last, [at]), axis=at)
    return View(value, order)


def _lift_tile(b: Builder, operator: Operator) -> View:
    x = operand(operator)
    order = _full_rank_axis_order(b, x)
    return View(b.add("Tile", b.get(x, order), _in_order(b, operand(operator, 1), order)), order)


def _lift_broadcast_or_fill(b: Builder, operator: Operator) -> View:
    x, shape = operands(operator)[:: -1 if operator.kind == "FILL" else 1]
    rank = b.rank(operator.outputs[0])
    order = _full_rank_axis_order(b, x) if b.rank(x) == rank else plain(rank)
    value = b.get(x, order) if b.rank(x) == rank else b.get(x)
    return View(b.add("Expand", value, _in_order(b, shape, order)), order)


def _lift_broadcast_args(b: Builder, operator: Operator) -> View:
    rank = (fixed(b.dims(operator.outputs[0])) or [])[0]
    x, y = (
        b.add(
            "Slice", b.add("Concat", [1] * min(rank, 64), b.integers(each), axis=0), [-rank], [END]
        )
        for each in operands(operator)
    )
    lengths = b.add("Where", b.add("Equal", x, 1), y, x)
    return View(b.cast(lengths, operator.outputs[0].dtype), (0,))


def _lift_range(b: Builder, operator: Operator) -> View:
    return View(b.add("Range", *(b.get(x, ()) for x in operands(operator))), (0,))


def _lift_one_hot(b: Builder, operator: Operator) -> View:
    """Lift ONE_HOT without ONNX's OneHot, which wraps a negative index where LiteRT gives `off`."""
    places, depth, on, off = operands(operator)
    rank = b.rank(places)
    axis = axis_in(operator.options.get("axis", 0), rank + 1)
    classes = b.add("Range", np.zeros((), depth.dtype), b.get(depth, ()), np.ones((), depth.dtype))
    classes = b.add("Reshape", b.cast(classes, places.dtype), [-1] + [1] * (rank - axis))
    is_hot = b.add("Equal", b.get(places, (*range(axis), None, *range(axis, rank))), classes)
    return View(b.add("Where", is_hot, b.get(on, ()), b.get(off, ())), plain(rank + 1))


def _lift_space_to_batch(b: Builder, operator: Operator) -> View:
    x, block = operand(operator), b.sizes.setting(operator, 1)
    count, rest = len(block), b.rank(x) - len(block) - 1
    sides = [2 * axis + end for end in (0, 1) for axis in range(count)]
    pads = b.integers(operand(operator, 2), sides)
    padded = b.add("Pad", b.get(x), pads, None, list(range(1, count + 1)))
    cells = b.add("Div", b.add("Shape", padded, start=1), block + [1] * rest)
    # Reshape to (batch, cell, block, cell, block, ..., rest), to move the blocks into the batch.
    lengths = b.add("Concat", [-1], block, cells, axis=0)
    pairs = [at for axis in range(1, count + 1) for at in (count + axis, axis)]
    tail = list(range(2 * count + 1, 2 * count + 1 + rest))
    split = b.add("Reshape", padded, b.add("Gather", lengths, [0, *pairs, *tail]))
    perm = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *tail]
    moved = b.add("Transpose", split, perm=perm)
    return View(b.add("Reshape", moved, b.add("Concat", [-1], cells, axis=0)), plain(b.rank(x)))


def _lift_batch_to_space(b: Builder, operator: Operator) -> View:
    x, block, crops = operand(operator), b.sizes.setting(operator, 1), operand(operator, 2)
    count, rest = len(block), b.rank(x) - len(block) - 1
    value = b.get(x)
    cells = b.add("Shape", value, start=1)
    split = b.add("Reshape", value, b.add("Concat", [*block, -1], cells, axis=0))
    pairs = [at for axis in range(count) for at in (count + 1 + axis, axis)]
    tail = range(2 * count + 1, 2 * count + 1 + rest)
    moved = b.add("Transpose", split, perm=[count, *pairs, *tail])
    lengths = b.add("Mul", cells, block + [1] * rest)
    whole = b.add("Reshape", moved, b.add("Concat", [-1], lengths, axis=0))
    starts, last = (b.integers(crops, range(end, 2 * count, 2)) for end in (0, 1))
    ends = b.add("Sub", b.add("Slice", lengths, [0], [count]), last)
    return View(b.add("Slice", whole, starts, ends, list(range(1, count + 1))), plain(b.rank(x)))


LIFTS: dict[str, Lift] = {
    **dict.fromkeys(("BROADCAST_TO", "FILL"), _lift_broadcast_or_fill),
    **dict.fromkeys(("EXPAND_DIMS", "RESHAPE"), _lift_reshape),
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), _lift_pad),
    **dict.fromkeys(("SPLIT", "SPLIT_V"), _lift_split),
    "BATCH_TO_SPACE_ND": _lift_batch_to_space,
    "BROADCAST_ARGS": _lift_broadcast_args,
    "CONCATENATION": _lift_concatenation,
    "ONE_HOT": _lift_one_hot,
    "PACK": _lift_pack,
    "RANGE": _lift_range,
    "SHAPE": _lift_shape_op,
    "SPACE_TO_BATCH_ND": _lift_space_to_batch,
    "SQUEEZE": _lift_squeeze,
    "TILE": _lift_tile,
    "TRANSPOSE": _lift_transpose,
}
