"""The symbolic tensors (stand-ins) that a model is traced with, and their graph builder.

Every tensor has a concrete shape at two sample sizes. An axis on which they differ is dynamic: its
length is a `Size`, which Python code can compute with, and which becomes nodes when it is used.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import onnx
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.conditions import Condition, noted
from eightfold.frontends.keras.registry import OPERATIONS

OPSET = 21

Shape = tuple[int, ...]
LARGEST_SETTING = 64  # Shape inference gets the values of constants up to this size.
_SIZE_PROPAGATION: dict[str, Callable[..., Array]] = {
    "Cast": np.asarray,
    "Concat": lambda *parts: np.concatenate(parts),
    "Unsqueeze": lambda scalar, axes: np.atleast_1d(scalar),
}
_RESIZING = ("AveragePool", "Conv", "MaxPool", "Pad", "Slice")


class Untraceable(Exception):
    """The code being traced does something that has no lowering."""


@dataclass
class Builder:
    """Collects the nodes of one trace."""

    nodes: list[ir.Node] = field(default_factory=list)
    constants: list[ir.Value] = field(default_factory=list)
    transposed: dict[tuple[ir.Value, Shape], Tensor] = field(default_factory=dict)
    # The weights of each weighted node as the layer passed them, and the axes of their channels.
    kernels: dict[ir.Node, tuple[Any, Shape]] = field(default_factory=dict)
    # The batch size is always read from the input, so inner tensors get no Shape consumers.
    batch: Size | None = None
    # Whether a dynamic axis shrank to one length at both sample sizes, and so looks static.
    lost_a_length: bool = False
    # Random tensors. No node makes them, so the file's outputs must not depend on them.
    draws: list[ir.Value] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    trains: bool = False

    def input(self, dtype: str, first: Any, second: Any) -> Tensor:
        """A tensor with no producer, given its shapes at the two sample sizes."""
        shapes = tuple(map(int, first)), tuple(map(int, second))
        value_type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
        return Tensor(self, ir.Value(type=value_type, shape=symbolic_shape(*shapes)), shapes)

    def draw(self, first: Any, second: Any) -> Tensor:
        """A placeholder for a random tensor, typed and shaped like these two samples."""
        tensor = self.input(str(as_array(first).dtype), first.shape, second.shape)
        self.draws.append(tensor.value)
        return tensor

    def constant(self, array: Any) -> Tensor:
        return self.stored(as_array(array))

    def stored(self, array: Array) -> Tensor:
        value = ir.Value(name="constant", const_value=ir.tensor(array))
        value.dtype, value.shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
        self.constants.append(value)
        known = (array, array) if array.size <= LARGEST_SETTING else None
        return Tensor(self, value, (array.shape, array.shape), known=known)

    def node(self, op_type: str, *inputs: Any, count: int = 1, **attributes: Any) -> list[Tensor]:
        """Add a node. Inputs are tensors in any layout, arrays, or `None` for a skipped one."""
        operands = [None if x is None else self.tensor(x).plain() for x in inputs]
        values = [None if x is None else x.value for x in operands]
        node = ir.node(op_type, values, attributes, num_outputs=count)
        inferred = [_infer(op_type, operands, attributes, count, sample) for sample in (0, 1)]
        results = []
        for output, (dtype, first), (_, second) in zip(node.outputs, *inferred, strict=True):
            output.dtype, output.shape = dtype, symbolic_shape(first, second)
            results.append(Tensor(self, output, (first, second)))
        self.nodes.append(node)
        if "strides" in attributes and operands[0] is not None:
            before, after = (
                sum(map(operator.ne, *x.stored_shapes)) for x in (operands[0], results[0])
            )
            self.lost_a_length |= after < before
        if operands and operands[0] is not None and op_type in _RESIZING:
            self._add_fixed_axis_conditions(op_type, operands[0], results[0])
        knowns = [x.known for x in operands if x is not None and x.known]
        if op_type in _SIZE_PROPAGATION and len(knowns) == len(operands) and results[0].ndim < 2:
            # Track the values of sizes that are packed into a tensor, which may become a shape.
            known = (_SIZE_PROPAGATION[op_type](*sample) for sample in zip(*knowns, strict=True))
            return [results[0].knowing(*(x.astype(results[0].dtype) for x in known))]
        return results

    def _add_fixed_axis_conditions(self, op_type: str, x: Tensor, y: Tensor) -> None:
        """Record a condition for each axis that only looks static, as in `x[:, -32:]`."""
        lengths = zip(*x.stored_shapes, *y.stored_shapes, strict=True)
        for axis, (a, b, first, second) in enumerate(lengths):
            if a != b and first == second and (first > 1 or op_type != "Slice"):
                read = functools.partial(y.onnx, "Shape", start=axis, end=axis + 1)
                length = Size(self, first, second, read)
                self.conditions += noted("fixed axis", "eq", length, first, True)

    def tensor(self, x: Any) -> Tensor:
        if isinstance(x, Size):
            return x.vector().onnx("Squeeze").knowing(*map(np.array, x.samples))
        return x if isinstance(x, Tensor) else self.constant(x)

    def vector(self, sizes: Sequence[Any]) -> Tensor:
        """An int64 vector of static or dynamic sizes."""
        if any(isinstance(size, Tensor) for size in sizes):
            raise Untraceable("a size or an index depends on the values of a tensor")
        if not any(isinstance(size, Size) for size in sizes):
            return self.constant(np.array([int(size) for size in sizes], np.int64))
        parts = [s.vector() if isinstance(s, Size) else self.vector([s]) for s in sizes]
        joined = parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=0)[0]
        return joined.knowing(*np.array([samples_of(size) for size in sizes], np.int64).T)


class Tensor:
    """Stands in for a backend tensor. Transposes are lazy: stored axis i is axis `order[i]`.

    That keeps a channels-last model channels-first inside, with one transpose at each end.
    """

    __array_ufunc__ = None  # Makes NumPy defer `array * tensor` to `__rmul__`.
    __array_priority__ = 1000

    def __init__(
        self,
        builder: Builder,
        value: ir.Value,
        shapes: tuple[Shape, Shape],
        order: Sequence[int] | None = None,
        known: tuple[Array, Array] | None = None,
    ) -> None:
        self.builder, self.value, self.stored_shapes, self.known = builder, value, shapes, known
        self.order = tuple(range(self.ndim) if order is None else order)

    @property
    def ndim(self) -> int:
        return len(self.stored_shapes[0])

    @property
    def dtype(self) -> str:
        assert self.value.dtype is not None
        return str(self.value.dtype.numpy())

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(self._stored_axis_length(self.order.index(axis)) for axis in range(self.ndim))

    def shape_at(self, sample: int) -> Shape:
        return tuple(self.stored_shapes[sample][self.stored_axis(a)] for a in range(self.ndim))

    @property
    def is_plain(self) -> bool:
        return self.order == tuple(range(self.ndim))

    @property
    def stored(self) -> Tensor:
        """The same value, seen with its axes as they are stored."""
        return self.viewed(None)

    def viewed(self, order: Sequence[int] | None) -> Tensor:
        return Tensor(self.builder, self.value, self.stored_shapes, order, self.known)

    def stored_axis(self, axis: int) -> int:
        return self.order.index(axis % self.ndim)

    def transposed(self, axes: Sequence[int]) -> Tensor:
        wanted = [axis % self.ndim for axis in axes]
        return self.viewed([wanted.index(axis) for axis in self.order])

    def plain(self) -> Tensor:
        """The tensor stored in its logical order, by a Transpose if need be."""
        if self.is_plain:
            return self
        key, cache = (self.value, self.order), self.builder.transposed
        if key not in cache:
            cache[key] = self.stored.onnx("Transpose", perm=np.argsort(self.order).tolist())
        return cache[key]

    def onnx(self, op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
        """The output of an ONNX operator on this tensor and `inputs`."""
        return self.builder.node(op_type, self, *inputs, **attributes)[0]

    def knowing(self, first: Array, second: Array) -> Tensor:
        return Tensor(self.builder, self.value, self.stored_shapes, self.order, (first, second))

    def _stored_axis_length(self, axis: int) -> Any:
        first, second = (shape[axis] for shape in self.stored_shapes)
        if first == second:
            return first
        batch = self.builder.batch
        if self.order[axis] == 0 and batch is not None and batch.samples == (first, second):
            return batch
        read = functools.partial(self.stored.onnx, "Shape", start=axis, end=axis + 1)
        return Size(self.builder, first, second, read, is_length=True)

    def __getitem__(self, key: Any) -> Any:
        return OPERATIONS["__getitem__"](self, key)

    def __iter__(self) -> Iterator[Tensor]:
        yield from OPERATIONS["unstack"](self)

    def __bool__(self) -> bool:
        raise Untraceable("Python control flow depends on the values of a tensor")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a traced tensor has no values to convert to a numpy array")

    def __tf_tensor__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a traced tensor was passed to TensorFlow")

    def __repr__(self) -> str:
        return f"<traced tensor {self.dtype} {self.shape_at(0)}>"

    __hash__ = object.__hash__


class Size:
    """A dynamic integer, such as an axis length. `int()` gives its value at the first sample size.

    It passes `isinstance(x, int)` but is no subclass, which `range` and NumPy would read untraced.
    """

    def __init__(
        self,
        builder: Builder,
        first: int,
        second: int,
        make: Callable[[], Tensor],
        is_length: bool = False,
    ) -> None:
        self.builder, self.samples, self.vector = builder, (first, second), functools.cache(make)
        self.is_length = is_length

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def compared(self, relation: str, other: Any) -> Any:
        if not isinstance(other, int | float | np.number):
            return NotImplemented
        holds, is_dynamic = getattr(operator, relation), isinstance(other, Size)
        other = other.item() if isinstance(other, np.number) else other
        outcome = bool(holds(self.samples[0], other.samples[0] if is_dynamic else other))
        # A length is at least 1, which settles `n > 0` and the like.
        is_settled = (
            self.is_length and not is_dynamic and other <= 1 and holds(1, other) == holds(2, other)
        )
        if other is not self and not is_settled:
            self.builder.conditions += noted("branch", relation, self, other, outcome)
        return outcome

    def __bool__(self) -> bool:
        return bool(self.compared("ne", 0))

    def __index__(self) -> int:
        self.builder.conditions += noted("number", "eq", self, self.samples[0], True)
        return self.samples[0]

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(self.samples[0])

    def __format__(self, spec: str) -> str:
        return format(self.samples[0], spec)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self.combined("floor_divide", self, other), self.combined("mod", self, other)

    def __abs__(self) -> Any:
        return self if self.is_length else self.combined("maximum", self, -self)

    def __round__(self) -> Size:
        return self

    def __deepcopy__(self, _: Any) -> Size:
        return self

    __ceil__ = __floor__ = __pos__ = __copy__ = __round__

    def combined(self, name: str, left: Any, right: Any) -> Any:
        if name not in _SIZE_OPERATORS or not all(
            isinstance(x, int | np.integer) for x in (left, right)
        ):
            return OPERATIONS[name](left, right)
        python, op_type = _SIZE_OPERATORS[name]
        first, second = map(python, samples_of(left), samples_of(right))
        # A min or max that clamps both samples makes the length look static.
        self.builder.lost_a_length |= first == second and name in ("minimum", "maximum")
        if name == "multiply" and first == second:
            return first
        if name == "floor_divide":  # Subtract the remainder, as ONNX's Div rounds toward zero.
            left = left - left % right
        vector = self.builder.vector
        return Size(
            self.builder, first, second, lambda: vector([left]).onnx(op_type, vector([right]))
        )

    def __neg__(self) -> Any:
        return self.combined("subtract", 0, self)

    __tf_tensor__ = Tensor.__tf_tensor__  # Keeps TensorFlow from treating a size as a constant.


_SIZE_OPERATORS: dict[str, tuple[Callable[[int, int], int], str]] = {
    "add": (operator.add, "Add"),
    "subtract": (operator.sub, "Sub"),
    "multiply": (operator.mul, "Mul"),
    "floor_divide": (operator.floordiv, "Div"),
    "mod": (operator.mod, "Mod"),
    "minimum": (min, "Min"),
    "maximum": (max, "Max"),
}
_ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide",
    "floordiv": "floor_divide", "mod": "mod", "pow": "power",
}  # fmt: skip
RELATIONS = {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "eq": "equal", "ne": "not_equal",
}  # fmt: skip
_TENSOR_ONLY = {
    "matmul": "matmul", "and": "logical_and", "or": "logical_or", "xor": "logical_xor",
    "neg": "negative", "abs": "abs", "invert": "logical_not",
}  # fmt: skip


def _install_python_operators() -> None:
    for symbol, name in (_ARITHMETIC | RELATIONS | _TENSOR_ONLY).items():
        setattr(Tensor, f"__{symbol}__", lambda *xs, name=name: OPERATIONS[name](*xs))
        setattr(Tensor, f"__r{symbol}__", lambda x, y, name=name: OPERATIONS[name](y, x))
    for symbol, name in _ARITHMETIC.items():
        setattr(Size, f"__{symbol}__", lambda x, y, name=name: _apply_size_operator(x, name, x, y))
        setattr(Size, f"__r{symbol}__", lambda x, y, name=name: _apply_size_operator(x, name, y, x))
    for symbol in RELATIONS:
        setattr(Size, f"__{symbol}__", lambda x, y, symbol=symbol: x.compared(symbol, y))


def _apply_size_operator(size: Size, name: str, left: Any, right: Any) -> Any:
    is_repetition = isinstance(left, list | tuple | str) or isinstance(right, list | tuple | str)
    return NotImplemented if is_repetition else size.combined(name, left, right)


_install_python_operators()
internals.accept_as_length(Size)


def samples_of(size: Any) -> tuple[int, int]:
    return size.samples if isinstance(size, Size) else (int(size), int(size))


def builder_of(*operands: Any) -> Builder | None:
    """The builder of the first traced tensor or size nested in `operands`, if any."""
    for item in operands:
        if isinstance(item, Tensor | Size):
            return item.builder
        if isinstance(item, slice):
            item = (item.start, item.stop, item.step)
        if isinstance(item, dict):
            item = list(item.values())
        if isinstance(item, list | tuple) and (found := builder_of(*item)):
            return found
    return None


def as_array(x: Any) -> Array:
    """Convert a constant to a NumPy array, with every float type as float32."""
    if builder_of(x):
        raise Untraceable("an argument that must be constant is computed from the inputs")
    is_backend_tensor = isinstance(x, keras.Variable) or keras.ops.is_tensor(x)
    array = np.asarray(keras.ops.convert_to_numpy(x) if is_backend_tensor else x)
    return array.astype(np.float32, copy=False) if array.dtype.kind in "fV" else array


def symbolic_shape(first: Shape, second: Shape) -> ir.Shape:
    return ir.Shape([a if a == b else None for a, b in zip(first, second, strict=True)])


def _infer(
    op_type: str, operands: list[Tensor | None], attributes: dict[str, Any], count: int, sample: int
) -> list[tuple[ir.DataType, Shape]]:
    """The type and shape of each output at one sample size, by ONNX's own inference."""
    given = {f"in{index}": x for index, x in enumerate(operands) if x is not None}
    inputs = ["" if x is None else f"in{index}" for index, x in enumerate(operands)]
    outputs = [f"out{index}" for index in range(count)]
    types = {
        name: onnx.helper.make_tensor_type_proto(int(x.value.dtype or 0), x.stored_shapes[sample])
        for name, x in given.items()
    }
    data = {n: onnx.numpy_helper.from_array(x.known[sample]) for n, x in given.items() if x.known}
    try:
        node = onnx.helper.make_node(op_type, inputs, outputs, **attributes)
        schema = onnx.defs.get_schema(op_type, OPSET)
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as cause:
        raise Untraceable(f"ONNX refuses the {op_type} that it needs: {cause}") from cause
    results = [inferred[name].tensor_type for name in outputs]
    if not all(
        r.HasField("shape") and all(d.HasField("dim_value") for d in r.shape.dim) for r in results
    ):
        raise Untraceable(f"the shape of its {op_type} depends on the values of a tensor")
    return [(ir.DataType(r.elem_type), tuple(d.dim_value for d in r.shape.dim)) for r in results]
