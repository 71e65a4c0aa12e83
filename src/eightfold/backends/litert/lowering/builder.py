"""Builds LiteRT's operators from views of tensors, which make ONNX's Transposes lazy."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.backends.litert.model import INT32_TYPE, Operator, Quantization, Tensor

FLOAT, INT32, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(bool)
_INT32 = np.iinfo(np.int32)
_SLICE_TO_END = 1 << 62  # ONNX writes "to the end" as the largest int64, or nearly.
_MICRO_MAX_RANK = 5  # The highest rank that tflite-micro's TRANSPOSE supports.


class Unsupported(Exception):
    """The ONNX node that is being lowered has no LiteRT equivalent. The message says why."""


@dataclass(frozen=True)
class Free:
    """A dynamic size: `factor` times the product of the unknowns that `symbols` numbers."""

    symbols: tuple[int, ...]
    factor: int = 1


Size = int | Free
Order = tuple[int, ...]


def product(sizes: Iterable[Size]) -> Size:
    parts = [size if isinstance(size, Free) else Free((), int(size)) for size in sizes]
    symbols = sorted(n for x in parts for n in x.symbols)
    factor = math.prod(x.factor for x in parts)
    return Free(tuple(symbols), factor) if symbols and factor else factor


def quotient(whole: Size, part: Size) -> Size | None:
    """`whole / part` for symbolic sizes, or `None` unless the division is provably exact."""
    a, b = (size if isinstance(size, Free) else Free((), size) for size in (whole, part))
    if Counter(b.symbols) - Counter(a.symbols) or not b.factor or a.factor % b.factor:
        return None
    rest = Counter(a.symbols) - Counter(b.symbols)
    return product([Free(tuple(rest.elements()), a.factor // b.factor)])


@dataclass(frozen=True, eq=False)
class View:
    """An ONNX value of shape `sizes`, whose axis `order[i]` is the axis `i` of `tensor`.

    A quantized tensor stands for its real numbers. `known` holds the sizes in a short vector.
    """

    tensor: Tensor
    order: Order
    sizes: tuple[Size, ...]
    known: Array | None = None

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return FLOAT if self.tensor.quantization else self.tensor.dtype

    @property
    def is_constant(self) -> bool:
        return self.tensor.data is not None

    @property
    def array(self) -> Array:
        data, quantization = self.tensor.data, self.tensor.quantization
        if data is None:
            raise Unsupported("one of its settings is computed, where LiteRT needs a constant")
        data = quantization.dequantize(data) if quantization else data
        return data.transpose(np.argsort(self.order).astype(int))

    @property
    def long_axes(self) -> list[int]:
        """The axes of size other than 1, in memory order. Only these determine the layout."""
        return [axis for axis in self.order if self.sizes[axis] != 1]

    def transposed(self, perm: Sequence[int]) -> View:
        order = tuple(list(perm).index(axis) for axis in self.order)
        return View(self.tensor, order, tuple(self.sizes[axis] for axis in perm))

    def axis(self, axis: int) -> int:
        """The position of an ONNX axis in the LiteRT tensor."""
        return self.order.index(axis % self.rank)

    def by_axis(self, items: Sequence[Any]) -> list[Any]:
        """Permute a list with one item per ONNX axis into the LiteRT tensor's axis order."""
        return [items[axis] for axis in self.order]


Lowering = Callable[..., View | Sequence[View]]
"""A function from a builder, an ONNX node and its inputs' views to its outputs' views."""
LOWERINGS: dict[str, Lowering] = {}


def lowers(operators: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(operators.split(), lowering))
        return lowering

    return register


def setting(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


class Builder:
    """Collects LiteRT operators, named after `layer`. They are float until `kernels` runs."""

    def __init__(self, micro: bool = False) -> None:
        self.micro = micro
        self.operators: list[Operator] = []
        self.layer = ""
        self._symbols = itertools.count()
        self._sources: dict[int, View | tuple[Tensor, int]] = {}
        self._arranged: dict[tuple[Tensor, Order], Tensor] = {}

    def fresh(self, value: View | None = None) -> Free:
        """A new dynamic size, read at run time from `value` or the first tensor with that size."""
        symbol = next(self._symbols)
        if value:
            self._sources[symbol] = value
        return Free((symbol,))

    def view(self, sizes: Sequence[Size], dtype: Any, order: Order | None = None) -> View:
        order = tuple(range(len(sizes))) if order is None else order
        stored = [sizes[axis] for axis in order]
        shape = tuple(None if isinstance(size, Free) else int(size) for size in stored)
        tensor = Tensor(self.layer, np.dtype(dtype), shape)
        for axis, size in enumerate(stored):
            if isinstance(size, Free) and size == Free(size.symbols[:1]):
                self._sources.setdefault(size.symbols[0], (tensor, axis))
        return View(tensor, order, tuple(x if isinstance(x, Free) else int(x) for x in sizes))

    def constant(self, array: Any, quantization: Quantization | None = None) -> View:
        """A view of a constant. Floats become float32 and int64 int32, as LiteRT's kernels need."""
        array = np.asarray(array)
        if array.dtype == np.int64:
            magnitudes = abs(array.astype(float))
            if ((magnitudes > 1 << 31) & (magnitudes < _SLICE_TO_END)).any():
                raise Unsupported("it needs integers of more than 32 bits")
            array = np.asarray(array.clip(_INT32.min, _INT32.max), INT32)
        elif array.dtype.kind == "f":
            array = array.astype(FLOAT, copy=False)
        elif array.dtype.kind not in "biu":
            raise Unsupported(f"it has a constant of the type {array.dtype}")
        view = self.view(array.shape, array.dtype)
        view.tensor.data, view.tensor.quantization = array, quantization
        return view

    def emit(
        self,
        kind: str,
        inputs: Sequence[Any],
        sizes: Sequence[Size] | None = None,
        order: Order | None = None,
        dtype: Any = None,
        **options: Any,
    ) -> View:
        """Add an operator. Without `sizes`, its result is laid out as its first input is."""
        views = [x if isinstance(x, View | None) else self.constant(x) for x in inputs]
        assert views[0] is not None
        if sizes is None:
            sizes, order = views[0].sizes, views[0].order
        result = self.view(sizes, dtype or views[0].dtype, order)
        tensors = [view.tensor if view else None for view in views]
        self.operators.append(Operator(kind, tensors, [result.tensor], options, self.layer))
        return result

    def vector(self, sizes: Sequence[Size]) -> View:
        """The sizes as an int32 vector, computed at run time if any is dynamic."""
        if not any(isinstance(size, Free) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        parts = [self._element(size) for size in sizes]
        whole = self.emit("CONCATENATION", parts, [len(parts)], axis=0) if parts[1:] else parts[0]
        return replace(whole, known=np.array(sizes, object))

    def _element(self, size: Size) -> View:
        if not isinstance(size, Free):
            return self.constant(np.array([size], np.int64))
        result, *others = map(self._emit_symbol_lookup, size.symbols)
        for other in (*others, *([self._element(size.factor)] if size.factor != 1 else [])):
            result = self.emit("MUL", [result, other], fusedActivationFunction="NONE")
        return result

    def _emit_symbol_lookup(self, symbol: int) -> View:
        if not isinstance(source := self._sources[symbol], View):
            tensor, axis = source
            rank = len(tensor.shape)
            whole = View(tensor, tuple(range(rank)), ())
            shape = self.emit("SHAPE", [whole], [rank], dtype=INT32, outType=INT32_TYPE)
            source = self._sources[symbol] = self.emit("GATHER", [shape, [axis]], [1], axis=0)
        return source

    def arranged(self, view: View, order: Sequence[int] | None = None) -> View:
        """Transpose the view's tensor so that its axes are in `order`, by default ONNX's."""
        order = tuple(range(view.rank) if order is None else order)
        if order == view.order:
            return view
        perm, tensor = tuple(map(view.axis, order)), view.tensor
        if (tensor, perm) not in self._arranged:
            if tensor.data is not None:
                codes = tensor.quantization
                codes = codes and Quantization.of(
                    codes.scale, codes.zero_point, perm.index(codes.axis)
                )
                moved = self.constant(tensor.data.transpose(perm), codes)
                moved.tensor.name = tensor.name
            elif view.long_axes == [axis for axis in order if view.sizes[axis] != 1]:
                moved = self._emit_reshape(view, view.sizes, order)
            elif self.micro and view.rank > _MICRO_MAX_RANK:
                moved = self._emit_reshape(self._without_ones(view, order), view.sizes, order)
            else:
                moved = self.emit("TRANSPOSE", [view, np.array(perm)], view.sizes, order)
            self._arranged[tensor, perm] = moved.tensor
        return View(self._arranged[tensor, perm], order, view.sizes)

    def _without_ones(self, view: View, order: Order) -> View:
        """Drop the axes of size 1, and transpose the others to `order`."""
        if len(axes := view.long_axes) > _MICRO_MAX_RANK:
            raise Unsupported(f"microcontrollers transpose at most {_MICRO_MAX_RANK} axes")
        short = self._emit_reshape(view, [view.sizes[x] for x in axes], tuple(range(len(axes))))
        return self.arranged(short, [axes.index(axis) for axis in order if axis in axes])

    def reshaped(self, view: View, sizes: Sequence[Size]) -> View:
        """Reshape as ONNX does, without a TRANSPOSE if the current layout allows."""
        if tuple(sizes) == view.sizes:
            return view
        if (order := None if view.is_constant else _axis_order_after_reshape(view, sizes)) is None:
            view, order = self.arranged(view), tuple(range(len(sizes)))
        if (data := view.tensor.data) is None:
            return self._emit_reshape(view, sizes, order)
        fixed = [size if isinstance(size, int) else -1 for size in sizes]
        if (codes := view.tensor.quantization) is None or codes.scale.size == 1:
            return self.constant(data.reshape(fixed), codes)
        before = math.prod(data.shape[: codes.axis]), codes.scale.size
        for axis, size in enumerate(fixed):
            if (math.prod(fixed[:axis]), size) == before:
                return self.constant(data.reshape(fixed), replace(codes, axis=axis))
        return self.constant(view.array.reshape(fixed))

    def _emit_reshape(self, view: View, sizes: Sequence[Size], order: Order) -> View:
        """Emit a reshape, if possible with a constant shape (at most one -1), as XNNPACK needs."""
        old, new = view.by_axis(view.sizes), [sizes[axis] for axis in order]
        if old == new:
            return View(view.tensor, order, tuple(sizes))
        if sum(isinstance(size, Free) for size in new) < 2:
            shape = self.vector([-1 if isinstance(size, Free) else size for size in new])
            return self.emit("RESHAPE", [view, shape], sizes, order)
        for axis in range(max(len(old), len(new))):
            if new == [*old[:axis], 1, *old[axis:]]:
                return self.emit("EXPAND_DIMS", [view, axis], sizes, order)
            if old == [*new[:axis], 1, *new[axis:]]:
                return self.emit("SQUEEZE", [view], sizes, order, squeezeDims=[axis])
        is_known = [not isinstance(x, Free) or self._sources.keys() >= {*x.symbols} for x in new]
        shape = self.vector([x if known else -1 for x, known in zip(new, is_known, strict=True)])
        return self.emit("RESHAPE", [view, shape], sizes, order)

    def aligned(self, views: Sequence[View]) -> tuple[list[View], tuple[Size, ...], Order]:
        """Bring broadcast operands to one axis order. Return them, the output shape, the order."""
        rank = max(view.rank for view in views)
        leader = max(
            views,
            key=lambda x: (x.rank == rank, not x.is_constant, x.long_axes != sorted(x.long_axes)),
        )
        order, padded = leader.order, [(1,) * (rank - x.rank) + x.sizes for x in views]
        operands = [
            view
            if not view.rank
            else self.arranged(view)
            if order == tuple(range(rank))
            else self.arranged(self.reshaped(view, sizes), order)
            for view, sizes in zip(views, padded, strict=True)
        ]
        return operands, tuple(map(self.broadcast, zip(*padded, strict=True))), order

    def broadcast(self, sizes: Sequence[Size]) -> Size:
        others = [size for size in dict.fromkeys(sizes) if size != 1] or [1]
        fixed = [size for size in others if isinstance(size, int)]
        return fixed[0] if fixed else others[0] if len(others) == 1 else self.fresh()


def _axis_order_after_reshape(view: View, sizes: Sequence[Size]) -> Order | None:
    """The axis order after a Reshape that moves no data, or `None` if it needs a transpose."""
    if view.long_axes == sorted(view.long_axes):
        return tuple(range(len(sizes)))
    ends = [[product(each[: i + 1]) for i in range(len(each))] for each in (view.sizes, sizes)]
    runs: list[list[tuple[int, int]]] = []
    for own in ends:
        cuts = [end in ends[0] and end in ends[1] for end in own]
        starts = [len({*itertools.compress(own[:i], cuts)} - {1}) for i in range(len(own))]
        runs.append(list(zip(starts, range(len(own)), strict=True)))
    in_memory = [runs[0][axis] for axis in view.long_axes]
    places = list(dict.fromkeys(run for run, _ in in_memory))
    if in_memory != sorted(in_memory, key=lambda each: (places.index(each[0]), each[1])):
        return None
    # An output axis of size 1 that belongs to no group of input axes goes last.
    places += [run for run, _ in runs[1] if run not in places]
    return tuple(axis for _, axis in sorted(runs[1], key=lambda x: (places.index(x[0]), x[1])))
