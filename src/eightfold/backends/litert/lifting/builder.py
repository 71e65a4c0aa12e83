"""Builds the ONNX graph, and maps each .tflite tensor to the ONNX value that stands for it.

Every value here is dequantized: a quantized tensor maps to the output of its Q/DQ pair.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from eightfold.arithmetic import Array
from eightfold.backends.litert.lifting.layouts import Order, View, completed, held, plain, steps
from eightfold.backends.litert.lifting.operands import UnreadError, is_coded
from eightfold.backends.litert.lifting.sizes import Dims, Size, Sizes
from eightfold.backends.litert.model import Operator, Quantization, Tensor

_Coding = tuple[np.dtype[Any], Quantization | None]


class Builder:
    """Collects the ONNX nodes. Names are provisional until `assemble` makes them unique.

    Attributes:
        scope: What the names of new nodes start with.
        stored: The tensors that only dequantize or widen a constant, each with that constant.
        unmade: The tensors whose operator has left no node, each with that operator's name.
        named: The nodes and values that carry one of the file's own names.
        axis_names: The names of the dynamic lengths of the inputs.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.scope = sizes, ""
        self.nodes: list[ir.Node] = []
        self.views: dict[Tensor, View] = {}
        self.stored: dict[Tensor, Tensor] = {}
        self.unmade: dict[Tensor, str] = {}
        self.named: set[ir.Node | ir.Value] = set()
        self.axis_names: dict[Size, str] = {}
        self._codings: dict[ir.Value, _Coding] = {}
        self._cache: dict[object, ir.Value] = {}

    def node(self, kind: str, *inputs: Any, count: int = 1, **attributes: Any) -> ir.Node:
        """Add a node. Arrays and lists of integers among its inputs become constants."""
        name = f"{self.scope}/{kind}"
        values = [
            x if x is None or isinstance(x, ir.Value) else self.literal(x, f"{name}/{index}")
            for index, x in enumerate(inputs)
        ]
        node = ir.node(kind, values, attributes, num_outputs=count, name=name)
        self.nodes.append(node)
        for value in node.outputs:
            value.name = name
        return node

    def add(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(kind, *inputs, **attributes).outputs[0]

    def cast(self, value: ir.Value, dtype: DTypeLike) -> ir.Value:
        return self.add("Cast", value, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def literal(self, given: Any, name: str) -> ir.Value:
        array = np.array(given, np.int64) if isinstance(given, list | int) else np.asarray(given)
        tensor = ir.tensor(array)
        value = ir.Value(name=name, const_value=tensor)
        value.dtype, value.shape = tensor.dtype, ir.Shape(array.shape)
        return value

    def name(self, item: ir.Node | ir.Value, name: str) -> None:
        if item not in self.named:
            item.name = name
            self.named.add(item)

    def declare(self, value: ir.Value, dtype: DTypeLike, dims: Dims) -> None:
        value.dtype = ir.DataType.from_numpy(np.dtype(dtype))
        value.shape = ir.Shape([n if isinstance(n, int) else self.axis_names.get(n) for n in dims])

    def dims(self, tensor: Tensor) -> Dims:
        return self.sizes.of(tensor)

    def rank(self, tensor: Tensor) -> int:
        return len(self.dims(tensor))

    def constant(self, tensor: Tensor) -> Tensor | None:
        return self.stored.get(tensor, None if tensor.data is None else tensor)

    def view(self, tensor: Tensor) -> View:
        """The tensor's current view, maybe not yet quantized: only to forward or read its shape."""
        return self.views.get(tensor) or View(self.get(tensor), plain(self.rank(tensor)))

    def order(self, tensor: Tensor, needed: Iterable[int] = ()) -> Order:
        """The axis order that includes the `needed` axes and takes the least data movement."""
        rank = self.rank(tensor)
        if tensor not in self.views:
            return plain(rank)
        return completed(self.views[tensor].order, rank, needed)

    def is_at_hand(self, tensor: Tensor, order: Order) -> bool:
        """Whether `get` can give the tensor in `order` without adding a Transpose."""
        if (view := self.views.get(tensor)) is None:
            return True
        picks = _picks(view.order, order)
        moves = [kind for kind, _, _ in steps(held(self.dims(tensor), view.order), picks)]
        return "Transpose" not in moves or (view.value, picks, _coding(tensor)) in self._cache

    def get(self, tensor: Tensor, order: Order | None = None) -> ir.Value:
        """The tensor's ONNX value with its axes in `order`, by default the .tflite file's."""
        order = plain(self.rank(tensor)) if order is None else order
        if constant := self.constant(tensor):
            return self._cached((constant, order), lambda: self._lift_constant(constant, order))
        view = self.views[tensor]
        key = view.value, _picks(view.order, order), _coding(tensor)
        return self._cached(key, lambda: self._reorder_axes(tensor, view, order))

    def integers(self, tensor: Tensor, picks: Sequence[int] | None = None) -> ir.Value:
        """A tensor of sizes or indices as an int64 vector: the entries at `picks`, or all."""
        entries = self.sizes.entries(tensor)
        wanted = entries if picks is None or entries is None else [entries[at] for at in picks]
        if wanted is not None and all(isinstance(size, int) for size in wanted):
            return self.literal(list(wanted), f"{self.scope}/integers")
        value = self.get(tensor)
        value = value if tensor.dtype == np.int64 else self.cast(value, np.int64)
        value = value if self.rank(tensor) == 1 else self.add("Reshape", value, [-1])
        is_whole = picks is None or self.dims(tensor) == (len(picks),) == (len(set(picks)),)
        is_whole = is_whole and list(picks or ()) == sorted(picks or ())
        return value if is_whole else self.add("Gather", value, list(picks or ()))

    def rounded(self, value: ir.Value, tensor: Tensor) -> ir.Value:
        """`value` after a Q/DQ pair with the tensor's scale, if the tensor is quantized."""
        if not is_coded(tensor) or self._codings.get(value) == _coding(tensor):
            return value
        result = self.decoded(self.encoded(value, tensor), tensor)
        result.shape = value.shape
        return result

    def encoded(self, value: ir.Value, tensor: Tensor) -> ir.Value:
        return self._convert("QuantizeLinear", value, tensor, tensor.dtype, "q")

    def decoded(self, codes: ir.Value, tensor: Tensor) -> ir.Value:
        result = self._convert("DequantizeLinear", codes, tensor, np.dtype(np.float32), "dq")
        self._codings[result] = _coding(tensor)
        return result

    def _convert(
        self, kind: str, value: ir.Value, tensor: Tensor, dtype: np.dtype[Any], role: str
    ) -> ir.Value:
        if tensor.quantization is None or tensor.quantization.scale.size > 1:
            raise UnreadError(f"gives the activation {tensor.name!r} a scale for each channel")
        node = self.node(kind, value, *self._qparams(tensor, tensor.dtype))
        node.name = node.outputs[0].name = f"{tensor.name}/{role}"
        node.outputs[0].dtype, node.outputs[0].shape = ir.DataType.from_numpy(dtype), value.shape
        return node.outputs[0]

    def _qparams(self, tensor: Tensor, dtype: np.dtype[Any]) -> list[ir.Value]:
        assert tensor.quantization is not None
        scale, zero = tensor.quantization.scale, tensor.quantization.zero_point.astype(dtype)
        shape = () if scale.size == 1 else (-1,)
        parts = {"scale": scale.reshape(shape), "zero": zero.reshape(shape)}
        return [self.literal(part, f"{tensor.name}/{role}") for role, part in parts.items()]

    def _cached(self, key: object, make: Callable[[], ir.Value]) -> ir.Value:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def _reorder_axes(self, tensor: Tensor, view: View, order: Order) -> ir.Value:
        value, dims = view.value, self.dims(tensor)
        for kind, setting, attributes in steps(held(dims, view.order), _picks(view.order, order)):
            inputs = [value] if setting is None else [value, setting]
            node = self.node(kind, *inputs, **attributes)
            value = node.outputs[0]
            node.name = value.name = f"{tensor.name}/{kind}"
        if value is not view.value:
            self.declare(value, real_type(tensor), held(dims, order))
            if tensor in self.unmade and order == plain(len(dims)):
                self.name(self.nodes[-1], self.unmade[tensor])
                self.name(value, tensor.name)
        return self.rounded(value, tensor)

    def _lift_constant(self, tensor: Tensor, order: Order) -> ir.Value:
        assert tensor.data is not None
        data, coding = tensor.data, tensor.quantization
        axes = [axis for axis in order if axis is not None]
        data = data.transpose(*axes, *(axis for axis in range(data.ndim) if axis not in axes))
        data = np.array(data.reshape([1 if x is None else tensor.data.shape[x] for x in order]))
        if coding is None or not is_coded(tensor):
            return self.literal(np.asarray(data, order="C"), tensor.name)
        axis = order.index(coding.axis) if coding.scale.size > 1 else 0
        if data.dtype == np.int64:  # A 16-bit layer's bias is int64, which ONNX's DQ cannot read.
            if not _fits_int32(data):
                return self.literal(replace(coding, axis=axis).dequantize(data), tensor.name)
            data = data.astype(np.int32)
        codes = self.literal(np.asarray(data, order="C"), tensor.name)
        node = self.node("DequantizeLinear", codes, *self._qparams(tensor, data.dtype), axis=axis)
        node.name = node.outputs[0].name = f"{tensor.name}/dq"
        self.declare(node.outputs[0], np.float32, data.shape)
        return node.outputs[0]


Lift = Callable[[Builder, Operator], View | Sequence[View]]
"""A function that adds an operator's ONNX nodes, without its fused activation and its Q/DQ."""


def real_type(tensor: Tensor) -> np.dtype[Any]:
    return np.dtype(np.float32) if is_coded(tensor) else tensor.dtype


def _coding(tensor: Tensor) -> _Coding:
    return tensor.dtype, tensor.quantization


def _picks(source: Order, target: Order) -> Order:
    return tuple(source.index(x) if x is not None and x in source else None for x in target)


def _fits_int32(codes: Array) -> bool:
    return np.array_equal(codes, codes.astype(np.int32))
