"""The table of lowerings, and the builder that they write nodes with."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array

POSITION = "position"  # A key of `node.meta`: the index of the node's source Paddle operator.
INT64, BOOL = ir.DataType.INT64, ir.DataType.BOOL

Attributes = Mapping[str, Any]
Integers = ir.Value | list[ir.Value]
"""Paddle gives a list of integers as one vector, or as a tensor for each."""
Lowering = Callable[..., Any]
"""A function from the builder, attributes and operands to an operator's result or results.

A list stands for one operand or result that is a list of tensors.
"""

LOWERINGS: dict[str, Lowering] = {}


class Unsupported(Exception):
    """Why an operator cannot be lowered, and what the user can do."""

    def __init__(self, reason: str, remedy: str = "Write that step with other operations") -> None:
        super().__init__(f"{reason}. {remedy}.")
        self.reason = reason


def lowers(names: str | Iterable[str]) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        for name in names.split() if isinstance(names, str) else names:
            LOWERINGS[name] = function
        return function

    return register


def kind_of(op: Any) -> str:
    return str(op.name()).removeprefix("pd_op.")


def onnx_type(dtype: Any) -> ir.DataType:
    name = {"FLOAT32": "FLOAT", "FLOAT64": "DOUBLE"}.get(dtype.name, dtype.name)
    if name not in ir.DataType.__members__ or name.startswith("COMPLEX"):
        raise Unsupported(f"it has values of the type {name.lower()}", "Use float32")
    return ir.DataType[name]


def type_of(x: ir.Value) -> ir.DataType:
    assert x.dtype is not None
    return x.dtype


def lengths(x: ir.Value) -> list[Any]:
    """The shape of an operand, with `None` for each dynamic axis."""
    assert x.shape is not None
    return [length if isinstance(length, int) else None for length in x.shape]


def rank(x: ir.Value) -> int:
    return len(lengths(x))


def known(x: Integers) -> Array | None:
    if isinstance(x, list):
        parts = [known(each) for each in x]
        found = [part.ravel() for part in parts if part is not None]
        return np.concatenate(found) if len(found) == len(parts) else None
    return None if x.const_value is None else x.const_value.numpy()


def numbers(x: Integers) -> list[Any]:
    """The values of a constant operand that ONNX takes as an attribute."""
    if (array := known(x)) is None:
        raise Unsupported("one of its settings is a tensor", "Pass a plain number")
    return list(array.ravel().tolist())


def made_by(x: ir.Value, op_type: str) -> ir.Node | None:
    node = x.producer()
    return node if node is not None and node.op_type == op_type else None


def inserted_axes(x: ir.Value) -> list[int]:
    """The axes that were inserted into `x`, if an Unsqueeze produces it."""
    node = made_by(x, "Unsqueeze")
    return list(node.meta.get("axes", ())) if node else []


class Builder:
    """Collects the nodes of a program. `op` is the operator that is being lowered."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.nodes: list[ir.Node] = []
        self.op: Any = None
        self.position = 0
        self.values: dict[int, Any] = {}
        self.absorbed: set[int] = set()
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    @property
    def kind(self) -> str:
        return kind_of(self.op)

    @property
    def result_type(self) -> ir.DataType:
        return onnx_type(self.op.result(0).dtype)

    def name(self, stem: str) -> str:
        while (name := f"{stem}_{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        self._taken.add(name)
        return name

    def constant(self, value: Any, dtype: ir.DataType = INT64) -> ir.Value:
        return stored(self.name("constant"), np.asarray(value).astype(dtype.numpy()))

    def several(self, count: int, op_type: str, *inputs: Any, **attributes: Any) -> list[ir.Value]:
        """Add a node with `count` outputs. Lists become int64 constants, numbers typed ones."""
        like = [x.dtype for x in inputs if isinstance(x, ir.Value) and x.dtype]
        dtype = like[-1 if op_type == "Where" else 0] if like else None

        def operand(x: Any) -> ir.Value | None:
            if x is None or isinstance(x, ir.Value):
                return x
            return self.constant(x, INT64 if isinstance(x, list) or dtype is None else dtype)

        name = self.name(op_type)
        node = ir.node(op_type, [*map(operand, inputs)], attributes, num_outputs=count, name=name)
        node.meta[POSITION] = self.position
        for output in node.outputs:
            output.name = self.name(f"{name}_output")
            if dtype:
                output.dtype = _RESULT_TYPES.get(op_type, dtype)
        if op_type == "TopK":
            node.outputs[1].dtype = INT64
        self.nodes.append(node)
        return list(node.outputs)

    def emit(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def loop(self, count: ir.Value, step: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Stack the vectors that `step` makes from each index below `count`."""
        index, going = ir.val(self.name("index"), INT64, []), ir.val(self.name("going"), BOOL, [])
        outer, self.nodes = self.nodes, []
        outputs = [self.emit("Identity", going), step(index)]
        outputs[0].shape, outputs[1].shape = ir.Shape([]), ir.Shape([None])
        body = ir.Graph([index, going], outputs, nodes=self.nodes, name=self.name("body"))
        self.nodes = outer
        result = self.emit("Loop", count, self.constant(True, BOOL), body=body)
        result.dtype = type_of(outputs[1])
        return result

    def length(self, x: ir.Value, axis: int) -> ir.Value:
        return self.emit("Gather", self.emit("Shape", x), axis)

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        if x.dtype == dtype:
            return x
        if (array := known(x)) is not None and array.size <= 8:
            return self.constant(array, dtype)
        result = self.emit("Cast", x, to=int(dtype))
        result.dtype, result.shape = dtype, x.shape
        return result

    def scalar(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (array := known(x)) is not None:
            return self.constant(array.reshape(()), dtype)
        return self.cast(self.emit("Reshape", x, []) if rank(x) else x, dtype)

    def vector(self, x: Integers) -> ir.Value:
        if (array := known(x)) is not None:
            return self.constant(array.ravel())
        if isinstance(x, list):
            return self.emit("Concat", *map(self.vector, x), axis=0)
        return self.cast(x if rank(x) else self.emit("Unsqueeze", x, [0]), INT64)

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        """Add a Transpose, merged with a preceding one so that layout changes cancel out."""
        if (node := made_by(x, "Transpose")) and (source := node.inputs[0]):
            x, order = source, [node.attributes["perm"].as_ints()[axis] for axis in order]
        if list(order) == sorted(order):
            return x
        return self.emit("Transpose", x, perm=list(order))

    def channels_first(self, x: ir.Value, layout: str) -> ir.Value:
        order = [0, len(layout) - 1, *range(1, len(layout) - 1)]
        return self.transpose(x, order) if is_last(layout) else x

    def channels_back(self, x: ir.Value, layout: str) -> ir.Value:
        return self.transpose(x, [0, *range(2, len(layout)), 1]) if is_last(layout) else x

    def unsqueeze(self, x: ir.Value, axes: list[int]) -> ir.Value:
        """Insert size-1 axes at `axes`, which are sorted positions in the result."""
        if not axes:
            return x
        result = self.emit("Unsqueeze", x, axes)
        self.nodes[-1].meta["axes"] = axes
        return result

    def squeeze(self, x: ir.Value, axes: list[int]) -> ir.Value:
        if axes and axes == inserted_axes(x) and (node := x.producer()) and node.inputs[0]:
            return node.inputs[0]
        return self.emit("Squeeze", x, axes) if axes else x

    def overwrite(self, operand: int, x: ir.Value) -> ir.Value:
        """Rebind an operand to `x`, so that later operators see an in-place update."""
        self.values[self.op.operand_source(operand).hash()] = x
        return x


_RESULT_TYPES = {
    **dict.fromkeys("Equal Greater GreaterOrEqual Less LessOrEqual IsNaN IsInf".split(), BOOL),
    **dict.fromkeys("Shape Size ArgMax ArgMin NonMaxSuppression NonZero".split(), INT64),
}


def is_last(layout: str) -> bool:
    """Whether a `data_format` has the channels at the end."""
    return len(layout) > 2 and layout.endswith("C")


def stored(name: str, array: Array) -> ir.Value:
    tensor = ir.tensor(array, name=name)
    return ir.val(name, tensor.dtype, array.shape, const_value=tensor)
