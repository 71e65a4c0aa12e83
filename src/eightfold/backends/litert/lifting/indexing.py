"""Lifts LiteRT's gather, slice and other indexing operators to ONNX."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from eightfold.backends.litert.lifting.builder import Builder, Lift
from eightfold.backends.litert.lifting.layouts import Order, View, plain, renumbered
from eightfold.backends.litert.lifting.operands import (
    Cut,
    UnreadError,
    are_coded_alike,
    axis_in,
    cuts_of,
    is_coded,
    operand,
    operands,
)
from eightfold.backends.litert.lifting.shapes import END
from eightfold.backends.litert.model import Operator, Tensor


def _lift_gather(b: Builder, operator: Operator) -> View:
    x, places = operands(operator)[:: -1 if operator.kind == "EMBEDDING_LOOKUP" else 1]
    axis, depth = axis_in(operator.options.get("axis", 0), b.rank(x)), b.rank(places)
    if batch := operator.options.get("batchDims", 0):
        if batch % depth != axis:
            raise UnreadError("has other axes between its batch and the one that it picks from")
        columns = b.cast(b.get(places, (*range(depth), None)), np.int64)
        picked = b.add("GatherND", b.get(x), columns, batch_dims=axis)
        return View(picked, plain(b.rank(x) + depth - 1 - axis))
    source, order, result = b.order(x, [axis]), list[int | None](), operator.outputs[0]
    for each in source:
        moved = each if each is None or each < axis else each + depth - 1
        order += range(axis, axis + depth) if each == axis else [moved]
    # Gathering int8 rows before dequantizing them avoids a float copy of the whole table.
    on_codes = x.data is not None and is_coded(x) and are_coded_alike(x, result)
    table = b.get(replace(x, quantization=None) if on_codes else x, source)
    rows = b.add("Gather", table, b.get(places), axis=source.index(axis))
    return View(b.decoded(rows, result) if on_codes else rows, tuple(order))


def _lift_gather_nd(b: Builder, operator: Operator) -> View:
    x, places = operands(operator)
    result = b.add("GatherND", b.get(x), b.cast(b.get(places), np.int64))
    return View(result, plain(b.rank(operator.outputs[0])))


def _lift_slice(b: Builder, operator: Operator) -> View:
    """Lift SLICE, which takes starts and lengths. A length of -1 means to the end of the axis."""
    x, first, count = operands(operator)
    starts, lengths, dims = b.sizes.constant(first), b.sizes.constant(count), b.dims(x)
    if starts is None or lengths is None:
        order, start, length = b.order(x, range(len(dims))), b.integers(first), b.integers(count)
        ends = b.add("Where", b.add("Less", length, 0), END, b.add("Add", start, length))
        axes = [order.index(axis) for axis in range(len(dims))]
        return View(b.add("Slice", b.get(x, order), start, ends, axes), order)
    cut = [i for i, size in enumerate(dims) if starts[i] or lengths[i] not in (-1, size)]
    order = b.order(x, cut)
    value = b.get(x, order)
    if cut:
        stops = [END if lengths[i] < 0 else starts[i] + lengths[i] for i in cut]
        value = b.add("Slice", value, [starts[i] for i in cut], stops, [*map(order.index, cut)])
    return View(value, order)


def _lift_strided_slice(b: Builder, operator: Operator) -> View:
    x, first, last, _ = operands(operator)
    if operator.options.get("offset"):
        raise UnreadError("counts its ends from its starts")
    steps, dims = b.sizes.setting(operator, 3), b.dims(x)
    cuts, axes = cuts_of(operator, len(steps), len(dims))
    starts, ends = b.sizes.entries(first), b.sizes.entries(last)

    def changes(cut: Cut) -> bool:
        from_start = not cut.has_start or (starts and starts[cut.entry] == 0)
        to_end = not cut.has_end or (ends and ends[cut.entry] == dims[cut.axis])
        return not (from_start and to_end and steps[cut.entry] == 1)

    dropped = [cut for cut in cuts if cut.is_dropped and dims[cut.axis] != 1]
    sliced = [cut for cut in cuts if not cut.is_dropped and changes(cut)]
    order = b.order(x, [cut.axis for cut in dropped + sliced])
    value = b.get(x, order)
    if sliced:
        strides = [steps[cut.entry] for cut in sliced]
        begin = [(x.entry, x.has_start, 0 if steps[x.entry] > 0 else -1) for x in sliced]
        end = [(x.entry, x.has_end, END if steps[x.entry] > 0 else -END) for x in sliced]
        bounds = _bounds(b, first, begin), _bounds(b, last, end)
        value = b.add("Slice", value, *bounds, [order.index(x.axis) for x in sliced], strides)
    for cut in dropped:
        start = starts[cut.entry] if starts else None
        place = start if isinstance(start, int) else b.add("Gather", b.integers(first), cut.entry)
        value, order = _take(b, value, order, cut.axis, place if cut.has_start else 0)
    return View(value, renumbered(order, axes))


def _bounds(b: Builder, given: Tensor, wanted: list[tuple[int, bool, int]]) -> ir.Value | list[int]:
    """A Slice's starts or ends, from (index into `given`, whether it is used, default) each."""
    entries, counts, defaults = map(list, zip(*wanted, strict=True))
    known = b.sizes.entries(given)
    sizes = [(known[at] if known else None) if used else other for at, used, other in wanted]
    if len(numbers := [size for size in sizes if isinstance(size, int)]) == len(sizes):
        return numbers
    value = b.integers(given, entries)
    return value if all(counts) else b.add("Where", np.array(counts), value, defaults)


def _take(
    b: Builder, value: ir.Value, order: Order, axis: int, place: ir.Value | int
) -> tuple[ir.Value, Order]:
    at = order.index(axis)
    return b.add("Gather", value, place, axis=at), order[:at] + order[at + 1 :]


def _lift_unpack(b: Builder, operator: Operator) -> list[View]:
    x = operand(operator)
    axis = axis_in(operator.options.get("axis", 0), b.rank(x))
    order = b.order(x, [axis])
    value = b.get(x, order)
    parts = (_take(b, value, order, axis, place) for place in range(len(operator.outputs)))
    left = [each for each in range(b.rank(x)) if each != axis]
    return [View(part, renumbered(rest, left)) for part, rest in parts]


def _lift_reverse(b: Builder, operator: Operator) -> View:
    x = operand(operator)
    axes = [axis_in(axis, b.rank(x)) for axis in b.sizes.setting(operator, 1)]
    order, back = b.order(x, axes), [-1] * len(axes)
    places = [order.index(axis) for axis in axes]
    return View(b.add("Slice", b.get(x, order), back, [-END] * len(axes), places, back), order)


def _lift_where_as_nonzero(b: Builder, operator: Operator) -> View:
    return View(b.add("NonZero", b.get(operand(operator))), (1, 0))


LIFTS: dict[str, Lift] = {
    **dict.fromkeys(("EMBEDDING_LOOKUP", "GATHER"), _lift_gather),
    "GATHER_ND": _lift_gather_nd,
    "REVERSE_V2": _lift_reverse,
    "SLICE": _lift_slice,
    "STRIDED_SLICE": _lift_strided_slice,
    "UNPACK": _lift_unpack,
    "WHERE": _lift_where_as_nonzero,
}
