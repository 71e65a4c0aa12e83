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
_ENDLESS = 1 << 62  # ONNX writes "to the end" as the largest int64, or nearly.
_MOST_MICRO_AXES = 5  # Of a TRANSPOSE in tflite-micro.


class Unsupported(Exception):
    """Why the node that is being lowered has no form in LiteRT."""


@dataclass(frozen=True)
class Free:
    """A size that only run time knows: `factor` times the unknowns that are numbered `symbols`."""

    symbols: tuple[int, ...]
    factor: int = 1


Size = int | Free
Order = tuple[int, ...]


def product(sizes: Iterable[Size]) -> Size:
    parts = [size if isinstance(size, Free) else Free((), int(size)) for size in sizes]
    symbols, factor = (
        sorted(n for x in parts for n in x.symbols),
        math.prod(x.factor for x in parts),
    )
    return Free(tuple(symbols), factor) if symbols and factor else factor


def quotient(whole: Size, part: Size) -> Size | None:
    """`None` unless `part` plainly divides `whole`."""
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
        """The order in memory, which axes of one element do not affect."""
        return [axis for axis in self.order if self.sizes[axis] != 1]

    def transposed(self, perm: Sequence[int]) -> View:
        order = tuple(list(perm).index(axis) for axis in self.order)
        return View(self.tensor, order, tuple(self.sizes[axis] for axis in perm))

    def axis(self, axis: int) -> int:
        """Where one of ONNX's axes lies in the tensor."""
        return self.order.index(axis % self.rank)

    def by_axis(self, items: Sequence[Any]) -> list[Any]:
        """One item for each of ONNX's axes, in the tensor's order."""
        return [items[axis] for axis in self.order]


Lowering = Callable[..., View | Sequence[View]]
"""From a builder, a node and the views of its inputs, to those of its outputs."""
LOWERINGS: dict[str, Lowering] = {}


def lowers(operators: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(operators.split(), lowering))
        return lowering

    return register


def setting(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


class Builder:
    """`layer` names what is added. Types are float until `kernels` chooses the integer ones."""

    def __init__(self, micro: bool = False) -> None:
        self.micro = micro
        self.operators: list[Operator] = []
        self.layer = ""
        self._symbols = itertools.count()
        self._sources: dict[int, View | tuple[Tensor, int]] = {}
        self._arranged: dict[tuple[Tensor, Order], Tensor] = {}

    def fresh(self, value: View | None = None) -> Free:
        """A new size: `value`'s one element, or else that of the first tensor to have it."""
        symbol = next(self._symbols)
        self._sources.update({symbol: value} if value else {})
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
        """LiteRT's kernels compute in float32 and int32."""
        array = np.asarray(array)
        if array.dtype == np.int64:
            if ((abs(array.astype(float)) > 1 << 31) & (abs(array.astype(float)) < _ENDLESS)).any():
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
        """The sizes as int32, computed at run time if need be."""
        if not any(isinstance(size, Free) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        parts = [self._element(size) for size in sizes]
        whole = self.emit("CONCATENATION", parts, [len(parts)], axis=0) if parts[1:] else parts[0]
        return replace(whole, known=np.array(sizes, object))

    def _element(self, size: Size) -> View:
        if not isinstance(size, Free):
            return self.constant(np.array([size], np.int64))
        result, *others = map(self._value_of, size.symbols)
        for other in (*others, *([self._element(size.factor)] if size.factor != 1 else [])):
            result = self.emit("MUL", [result, other], fusedActivationFunction="NONE")
        return result

    def _value_of(self, symbol: int) -> View:
        if not isinstance(source := self._sources[symbol], View):
            tensor, axis = source
            whole = View(tensor, tuple(range(len(tensor.shape))), ())
            shape = self.emit(
                "SHAPE", [whole], [len(tensor.shape)], dtype=INT32, outType=INT32_TYPE
            )
            source = self._sources[symbol] = self.emit("GATHER", [shape, [axis]], [1], axis=0)
        return source

    def arranged(self, view: View, order: Sequence[int] | None = None) -> View:
        """The same value, in a tensor whose axes lie in `order`: by default, in ONNX's own."""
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
                moved = self._resized(view, view.sizes, order)
            elif self.micro and view.rank > _MOST_MICRO_AXES:
                moved = self._resized(self._without_ones(view, order), view.sizes, order)
            else:
                moved = self.emit("TRANSPOSE", [view, np.array(perm)], view.sizes, order)
            self._arranged[tensor, perm] = moved.tensor
        return View(self._arranged[tensor, perm], order, view.sizes)

    def _without_ones(self, view: View, order: Order) -> View:
        """The axes that are longer than one, as they lie in `order`."""
        if len(axes := view.long_axes) > _MOST_MICRO_AXES:
            raise Unsupported(f"microcontrollers transpose at most {_MOST_MICRO_AXES} axes")
        short = self._resized(view, [view.sizes[x] for x in axes], tuple(range(len(axes))))
        return self.arranged(short, [axes.index(axis) for axis in order if axis in axes])

    def reshaped(self, view: View, sizes: Sequence[Size]) -> View:
        """ONNX's Reshape, which leaves the elements where they are if it can."""
        if tuple(sizes) == view.sizes:
            return view
        if (order := None if view.is_constant else _order_after(view, sizes)) is None:
            view, order = self.arranged(view), tuple(range(len(sizes)))
        if (data := view.tensor.data) is None:
            return self._resized(view, sizes, order)
        fixed = [size if isinstance(size, int) else -1 for size in sizes]
        if (codes := view.tensor.quantization) is None or codes.scale.size == 1:
            return self.constant(data.reshape(fixed), codes)
        before = math.prod(data.shape[: codes.axis]), codes.scale.size
        for axis, size in enumerate(fixed):
            if (math.prod(fixed[:axis]), size) == before:
                return self.constant(data.reshape(fixed), replace(codes, axis=axis))
        return self.constant(view.array.reshape(fixed))

    def _resized(self, view: View, sizes: Sequence[Size], order: Order) -> View:
        """XNNPACK takes a RESHAPE only with a constant shape, which may hold one -1."""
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
        """The operands of a broadcasting operator in one order; its result's sizes; that order."""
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


def _order_after(view: View, sizes: Sequence[Size]) -> Order | None:
    """A Reshape splits and merges runs of axes. It moves nothing if each run lies together."""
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
    # An axis of one element that starts no run goes last.
    places += [run for run, _ in runs[1] if run not in places]
    return tuple(axis for _, axis in sorted(runs[1], key=lambda x: (places.index(x[0]), x[1])))
