"""Lowers the data-movement operators: reshape, slice, gather, concat, pad and the like."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from eightfold.backends.litert.lowering.builder import (
    FLOAT,
    INT32,
    Builder,
    Free,
    Size,
    Unsupported,
    View,
    lowers,
    product,
    quotient,
    setting,
)
from eightfold.backends.litert.lowering.elementwise import apply, cast, inner_type, real_number
from eightfold.backends.litert.lowering.sizes import combined, sizes_in

_END = np.iinfo(np.int32).max
_LIMIT = _END // 2  # Slice bounds nearer to the limits of int32 overflow in LiteRT's kernel.
Cut = tuple[Size, Size, int]
"""The (start, end, step) of a slice along one axis."""


def axes_in(view: View | None, rank: int) -> list[int]:
    return [int(axis) % rank for axis in view.array.flat] if view else []


@lowers("Transpose")
def _transpose(b: Builder, node: ir.Node, x: View) -> View:
    return x.transposed([axis % x.rank for axis in setting(node, "perm", range(x.rank)[::-1])])


@lowers("Reshape")
def _reshape(b: Builder, node: ir.Node, x: View, shape: View) -> View:
    sizes = sizes_in(b, shape)
    if not setting(node, "allowzero"):
        sizes = [x.sizes[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    rest = quotient(product(x.sizes), product(size for size in sizes if size != -1))
    return b.reshaped(x, [(rest or b.fresh()) if size == -1 else size for size in sizes])


@lowers("Flatten")
def _flatten(b: Builder, node: ir.Node, x: View) -> View:
    axis = setting(node, "axis", 1)
    return b.reshaped(x, [product(x.sizes[:axis]), product(x.sizes[axis:])])


def squeezed(b: Builder, x: View, axes: Sequence[int]) -> View:
    x = replace(x, sizes=tuple(1 if axis in axes else n for axis, n in enumerate(x.sizes)))
    return b.reshaped(x, [size for axis, size in enumerate(x.sizes) if axis not in axes])


@lowers("Squeeze")
def _squeeze(b: Builder, node: ir.Node, x: View, axes: View | None = None) -> View:
    return squeezed(b, x, axes_in(axes, x.rank) or [i for i, n in enumerate(x.sizes) if n == 1])


@lowers("Unsqueeze")
def _unsqueeze(b: Builder, node: ir.Node, x: View, axes: View) -> View:
    sizes = list(x.sizes)
    for axis in sorted(axes_in(axes, x.rank + axes.array.size)):
        sizes.insert(axis, 1)
    return b.reshaped(x, sizes)


def joined(b: Builder, parts: Sequence[View], axis: int) -> View:
    parts = [part for part in parts if part.sizes[axis] != 0] or parts[:1]
    first = max(parts, key=lambda x: (not x.is_constant, x.long_axes != sorted(x.long_axes)))
    sizes = [min(each, key=_is_dynamic) for each in zip(*(x.sizes for x in parts), strict=True)]
    lengths = [part.sizes[axis] for part in parts]
    sizes[axis] = b.fresh() if any(map(_is_dynamic, lengths)) else _sum_sizes(b, lengths)
    operands = [b.arranged(part, first.order) for part in parts]
    if len(parts) == 1:
        return first
    return b.emit("CONCATENATION", operands, sizes, first.order, axis=first.axis(axis))


def _is_dynamic(size: Size) -> bool:
    return isinstance(size, Free)


def _sum_sizes(b: Builder, sizes: Sequence[Size]) -> Size:
    return reduce(partial(combined, b, "ADD"), sizes)


@lowers("Concat")
def _concat(b: Builder, node: ir.Node, *parts: View) -> View:
    return joined(b, parts, setting(node, "axis"))


def sliced(b: Builder, x: View, cuts: Mapping[int, Cut]) -> View:
    """Slice `x`: by a SLICE with constant bounds, which XNNPACK takes, or else a STRIDED_SLICE."""
    whole = [cuts.get(axis, (0, _END, 1)) for axis in range(x.rank)]
    sizes, starts, is_plain = list(x.sizes), [0] * x.rank, True
    for axis, (start, end, step) in enumerate(whole):
        if (start, step) == (0, 1) and end in (_END, x.sizes[axis]):
            continue
        if isinstance(start, Free) or isinstance(end, Free):
            sizes[axis], is_plain = b.fresh(), False
        elif isinstance(size := x.sizes[axis], int):
            kept = range(size)[start:end:step]
            sizes[axis], starts[axis], is_plain = len(kept), kept.start, is_plain and step == 1
        else:
            is_one = (start, end) in ((0, 1), (-1, _END)) and step == 1
            sizes[axis] = 1 if is_one else b.fresh()
            is_plain = is_plain and is_one and start == 0
    if is_plain and tuple(sizes) == x.sizes:
        return x
    if is_plain:
        lengths = [-1 if isinstance(size, Free) else size for size in sizes]
        return b.emit("SLICE", [x, x.by_axis(starts), x.by_axis(lengths)], sizes, x.order)
    near = [[n if isinstance(n, Free) else max(-_LIMIT, min(n, _LIMIT)) for n in c] for c in whole]
    bounds = [b.vector(x.by_axis(each)) for each in zip(*near, strict=True)]
    return b.emit("STRIDED_SLICE", [x, *bounds], sizes, x.order, beginMask=0)


@lowers("Slice")
def _slice(b: Builder, node: ir.Node, x: View, starts: View, ends: View, *rest: View) -> View:
    (axes, steps), first = (*rest, None, None)[:2], sizes_in(b, starts)
    strides = steps.array.tolist() if steps else [1] * len(first)
    cuts = zip(first, sizes_in(b, ends), strides, strict=True)
    return sliced(b, x, dict(zip(axes_in(axes, x.rank) or range(x.rank), cuts, strict=False)))


@lowers("Split")
def _split(b: Builder, node: ir.Node, x: View, split: View | None = None) -> list[View]:
    axis, count = setting(node, "axis", 0) % x.rank, len(node.outputs)
    even = combined(b, "DIV", combined(b, "ADD", x.sizes[axis], count - 1), count)
    start: Size = 0
    parts = []
    for length in sizes_in(b, split) if split else [even] * count:
        end = combined(b, "ADD", start, length)
        parts.append(sliced(b, x, {axis: (start, end, 1)}))
        start = end
    return parts


def _non_negative(b: Builder, indices: View, size: Size) -> View:
    """Wrap negative constant indices, which LiteRT rejects. Computed indices are left alone."""
    if indices.is_constant and indices.array.min(initial=0) < 0:
        return apply(b, "FLOOR_MOD", indices, b.reshaped(b.vector([size]), []))
    return indices


def gathered(b: Builder, x: View, indices: View, axis: int) -> View:
    if indices.is_constant and not indices.rank:
        at = int(indices.array)
        return squeezed(b, sliced(b, x, {axis: (at, at + 1 or _END, 1)}), [axis])
    indices = _non_negative(b, indices, x.sizes[axis])
    x, indices = x if indices.rank == 1 else b.arranged(x), b.arranged(indices)
    sizes = [*x.sizes[:axis], *indices.sizes, *x.sizes[axis + 1 :]]
    order = x.order if indices.rank == 1 else None
    return b.emit("GATHER", [x, indices], sizes, order, axis=x.axis(axis))


@lowers("Gather")
def _gather(b: Builder, node: ir.Node, x: View, indices: View) -> View:
    return gathered(b, x, indices, setting(node, "axis", 0) % x.rank)


@lowers("GatherND")
def _gather_nd(b: Builder, node: ir.Node, x: View, indices: View) -> View:
    if setting(node, "batch_dims") or not isinstance(depth := indices.sizes[-1], int):
        raise Unsupported("LiteRT's GATHER_ND has no batch axes")
    sizes = [*indices.sizes[:-1], *x.sizes[depth:]]
    return b.emit("GATHER_ND", [b.arranged(x), b.arranged(indices)], sizes)


@lowers("GatherElements")
def _gather_elements(b: Builder, node: ir.Node, x: View, indices: View) -> View:
    """Lower GatherElements to a GATHER along the last axis, with all the others as batch axes."""
    axis = setting(node, "axis", 0) % x.rank
    order = (*(other for other in range(x.rank) if other != axis), axis)
    x = sliced(b, x, {other: (0, indices.sizes[other], 1) for other in order[:-1]})
    operands = [b.arranged(each, order) for each in (x, _non_negative(b, indices, x.sizes[axis]))]
    return b.emit("GATHER", operands, indices.sizes, order, axis=x.rank - 1, batchDims=x.rank - 1)


def padded(b: Builder, x: View, amounts: Sequence[Sequence[Size]], fill: float | str = 0) -> View:
    """Pad `x` by a (before, after) pair per axis. `fill` is a number, or a mirror mode's name."""
    if all(amount == 0 for pair in amounts for amount in pair):
        return x
    sizes = [
        size if tuple(pair) == (0, 0) else _sum_sizes(b, (size, *pair))
        for size, pair in zip(x.sizes, amounts, strict=True)
    ]
    flat = b.vector([amount for pair in x.by_axis(amounts) for amount in pair])
    operands = [x, b.reshaped(flat, [x.rank, 2])]
    if isinstance(fill, str):
        return b.emit("MIRROR_PAD", operands, sizes, x.order, mode=int(fill == "symmetric"))
    if fill:
        return b.emit("PADV2", [*operands, np.asarray(fill, x.dtype)], sizes, x.order)
    return b.emit("PAD", operands, sizes, x.order)


@lowers("Pad")
def _pad(b: Builder, node: ir.Node, x: View, pads: View, *rest: View) -> View:
    (fill, axes), given, mode = (*rest, None, None)[:2], sizes_in(b, pads), setting(node, "mode")
    pairs = zip(given, given[len(given) // 2 :], strict=False)
    by_axis = dict(zip(axes_in(axes, x.rank) or range(x.rank), pairs, strict=True))
    crops: dict[int, Cut] = {}
    amounts = []
    for axis in range(x.rank):
        pair = by_axis.get(axis, (0, 0))
        start, end = (n if isinstance(n, int) and n < 0 else 0 for n in pair)
        crops[axis] = (-start, end or _END, 1)
        amounts.append([n if isinstance(n, Free) else max(n, 0) for n in pair])
    if mode in (None, "constant"):  # Pad first: a negative pad may crop the opposite padding.
        return sliced(b, padded(b, x, amounts, real_number(x, fill) if fill else 0), crops)
    x = sliced(b, x, crops)
    if mode == "reflect" or (mode == "edge" and set(given) <= {0, 1}):
        return padded(b, x, amounts, "reflect" if mode == "reflect" else "symmetric")
    raise Unsupported(f"LiteRT cannot pad in the mode {mode!r}")


def expanded(b: Builder, x: View, wanted: Sequence[Size]) -> View:
    rank = max(x.rank, len(wanted))
    own, wanted = ((1,) * (rank - len(each)) + tuple(each) for each in (x.sizes, wanted))
    sizes = [
        combined(b, "MAXIMUM", *pair) if all(map(_is_dynamic, pair)) else b.broadcast(pair)
        for pair in zip(own, wanted, strict=True)
    ]
    if tuple(sizes) == (x := b.reshaped(x, own)).sizes:
        return x
    fixed = [size for size in sizes if isinstance(size, int)]
    if x.is_constant and len(fixed) == rank and x.dtype != FLOAT:
        return b.constant(np.broadcast_to(x.array, fixed))
    return b.emit("BROADCAST_TO", [x, b.vector(x.by_axis(sizes))], sizes, x.order)


@lowers("Expand")
def _expand(b: Builder, node: ir.Node, x: View, shape: View) -> View:
    return expanded(b, x, sizes_in(b, shape))


@lowers("ConstantOfShape")
def _fill(b: Builder, node: ir.Node, shape: View) -> View:
    value = setting(node, "value", ir.tensor(np.zeros(1, FLOAT)))
    fill = cast(b, b.constant(value.numpy().reshape(())), inner_type(value.dtype))
    return expanded(b, fill, sizes_in(b, shape))


@lowers("Tile")
def _tile(b: Builder, node: ir.Node, x: View, repeats: View) -> View:
    counts = sizes_in(b, repeats)
    sizes = [product(pair) for pair in zip(x.sizes, counts, strict=True)]
    return b.emit("TILE", [x, b.vector(x.by_axis(counts))], sizes, x.order)


@lowers("Range")
def _range(b: Builder, node: ir.Node, *bounds: View) -> View:
    return _emit_range(b, *bounds)


def _emit_range(b: Builder, *bounds: View) -> View:
    if all(each.is_constant for each in bounds):
        first, limit, delta = (each.array.item() for each in bounds)
        return b.constant(np.arange(first, limit, delta).astype(bounds[0].dtype))
    start, end, step = (sizes_in(b, x)[0] if x.dtype == INT32 else None for x in bounds)
    length = end if end is not None and (start, step) == (0, 1) else b.fresh()
    return b.emit("RANGE", [b.reshaped(each, []) for each in bounds], [length])


@lowers("Trilu")
def _triangle(b: Builder, node: ir.Node, x: View, diagonal: View | None = None) -> View:
    zero, one = b.constant(0), b.constant(1)
    rows, columns = (_emit_range(b, zero, b.vector([size]), one) for size in x.sizes[-2:])
    offsets = apply(b, "SUB", columns, b.reshaped(rows, [*rows.sizes, 1]))
    test = "GREATER_EQUAL" if setting(node, "upper", 1) else "LESS_EQUAL"
    return apply(b, "SELECT_V2", apply(b, test, offsets, diagonal or zero), x, 0)
