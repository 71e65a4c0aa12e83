"""Shape inference for a LiteRT model: finds which dynamic sizes are equal, and folds shape ops.

A dynamic length is a tuple of random draws. The model's own arithmetic on shapes is done on all of
them at once, so two lengths are the same if their draws are, and one is fixed if its draws agree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.lifting.operands import (
    BINARY,
    CLAMPS,
    REDUCTIONS,
    UNARY,
    UnreadError,
    activation_of,
    axis_in,
    cuts_of,
    operand,
    operands,
)
from eightfold.backends.litert.model import Operator, Tensor

Size = int | tuple[int, ...]
Dims = tuple[Size, ...]

_DRAWS = 32  # With 32 draws, even `size % 2` looks constant only once in 2**31 times.
_LENGTHS = 1 << 12, 1 << 19  # A product of three such sizes still fits in int64.
_MAX_ELEMENTS = 64


def draws(*sizes: Size) -> Array:
    """A matrix with one row of random draws for each size. A static size repeats its value."""
    rows = [[x] * _DRAWS if isinstance(x, int) else x for x in sizes]
    return np.array(rows, np.int64).reshape(-1, _DRAWS)


def dims_from(rows: Array) -> Dims:
    lists = rows.reshape(-1, _DRAWS).tolist()
    return tuple(row[0] if len(set(row)) == 1 else tuple(row) for row in lists)


def fixed(dims: Sequence[Size]) -> list[int] | None:
    known = [size for size in dims if isinstance(size, int)]
    return known if len(known) == len(dims) else None


class Sizes:
    """The inferred shapes of a model's tensors. Call `follow` on each operator in order.

    Attributes:
        dims: Each tensor's shape, once `of` has been asked for it or its operator has been seen.
    """

    def __init__(self) -> None:
        self.dims: dict[Tensor, Dims] = {}
        self._values: dict[Tensor, Array] = {}
        self._random = np.random.default_rng(0)

    def of(self, tensor: Tensor) -> Dims:
        if tensor not in self.dims:
            self.dims[tensor] = tuple(self._new_size() if n is None else n for n in tensor.shape)
        return self.dims[tensor]

    def value(self, tensor: Tensor) -> Array | None:
        """The contents of a shape-like integer tensor, with the random draws on a new last axis."""
        data = tensor.data
        if data is not None and data.size <= _MAX_ELEMENTS and _is_plain_int_tensor(tensor):
            return np.repeat(data.astype(np.int64)[..., None], _DRAWS, -1)
        return self._values.get(tensor)

    def entries(self, tensor: Tensor) -> Dims | None:
        return None if (value := self.value(tensor)) is None else dims_from(value)

    def constant(self, tensor: Tensor) -> list[int] | None:
        if tensor.data is not None and _is_plain_int_tensor(tensor):
            return list(tensor.data.ravel().tolist())
        return None if (entries := self.entries(tensor)) is None else fixed(entries)

    def setting(self, operator: Operator, index: int) -> list[int]:
        """The integers of an operator's input that must be constant, such as a list of axes."""
        if (found := self.constant(operand(operator, index))) is None:
            raise UnreadError(f"computes its input {index} as it runs, where a constant is usual")
        return found

    def follow(self, operator: Operator) -> None:
        result, rule = operator.outputs[0], _SHAPES.get(operator.kind)
        if rule and (found := rule(self, operator)) is not None:
            said = result.shape if len(result.shape) == len(found) else [None] * len(found)
            merged = (n if size is None else size for size, n in zip(found, said, strict=True))
            self.dims[result] = tuple(self._new_size() if n is None else n for n in merged)
        if _is_plain_int_tensor(result) and (value := self._fold_shape_op(operator)) is not None:
            self._values[result], self.dims[result] = value, value.shape[:-1]

    def _new_size(self) -> Size:
        return tuple(self._random.integers(*_LENGTHS, _DRAWS).tolist())

    def _fold_shape_op(self, operator: Operator) -> Array | None:
        if operator.kind == "SHAPE":
            return draws(*self.of(operand(operator)))
        if operator.kind not in _VALUES or activation_of(operator) != "NONE":
            return None
        values = [value for x in operands(operator) if (value := self.value(x)) is not None]
        are_settings = operator.kind in ("CONCATENATION", "PACK", *_ARITHMETIC) or all(
            self.constant(x) is not None for x in operands(operator)[1:]
        )
        if len(values) < len(operator.inputs) or not are_settings:
            return None
        with np.errstate(all="ignore"):
            value = _VALUES[operator.kind](self, operator, values)
        return value if value is not None and value.size <= _MAX_ELEMENTS * _DRAWS else None


def _is_plain_int_tensor(tensor: Tensor) -> bool:
    return tensor.dtype in (np.int32, np.int64) and not tensor.quantization


InferredShape = Sequence[Size | None] | None
"""An inferred output shape, with `None` for each size that must be read from the file."""


def _broadcast(sizes: Sizes, operator: Operator) -> InferredShape:
    shapes = [sizes.of(x) for x in operands(operator)]
    rank, found = max(map(len, shapes)), list[Size | None]()
    for column in zip(*((1,) * (rank - len(x)) + x for x in shapes), strict=True):
        lengths = set(column) - {1} or {1}
        known = [size for size in lengths if isinstance(size, int) or len(lengths) == 1]
        found.append(known[0] if known else None)
    return found


def _reshaped(sizes: Sizes, operator: Operator) -> InferredShape:
    given = operator.input(1)
    is_vector = given is not None and len(sizes.of(given)) == 1
    wanted = sizes.entries(given) if given and is_vector else operator.options.get("newShape")
    if wanted is None or -1 not in wanted:
        return wanted
    rest = draws(*(size for size in wanted if size != -1)).prod(0)
    whole = draws(*sizes.of(operand(operator))).prod(0)
    is_exact = rest.all() and not (whole % rest).any() and whole.min() > 0
    return [x if x != -1 else dims_from(whole // rest)[0] if is_exact else None for x in wanted]


def _expanded(sizes: Sizes, operator: Operator) -> InferredShape:
    dims = sizes.of(operand(operator))
    at = axis_in(sizes.setting(operator, 1)[0], len(dims) + 1)
    return (*dims[:at], 1, *dims[at:])


def _squeezed_shape(sizes: Sizes, operator: Operator) -> InferredShape:
    dims = sizes.of(operand(operator))
    axes = {axis_in(axis, len(dims)) for axis in operator.options.get("squeezeDims") or ()}
    return [size for axis, size in enumerate(dims) if (axis not in axes if axes else size != 1)]


def _reduced_shape(sizes: Sizes, operator: Operator) -> InferredShape:
    dims, keeps = sizes.of(operand(operator)), operator.options.get("keepDims")
    axes = {axis_in(axis, len(dims)) for axis in sizes.setting(operator, 1)}
    return [1 if i in axes else size for i, size in enumerate(dims) if keeps or i not in axes]


def _windowed(sizes: Sizes, operator: Operator) -> InferredShape:
    (batch, *image, _), options = sizes.of(operand(operator)), operator.options
    keeps = [options.get("padding") == "SAME" and options.get(f"stride{x}") == 1 for x in "HW"]
    return (batch, *(size if kept else None for size, kept in zip(image, keeps, strict=True)), None)


def _fully_connected_shape(sizes: Sizes, operator: Operator) -> InferredShape:
    dims, (columns, depth) = sizes.of(operand(operator)), sizes.of(operand(operator, 1))
    if operator.options.get("keepNumDims") or dims[1:] == (depth,):
        return (*dims[:-1], columns)
    return (*dims_from(draws(*dims[:-1]).prod(0)), columns) if dims[-1] == depth else None


def _padded_shape(sizes: Sizes, operator: Operator) -> InferredShape:
    if (amounts := sizes.value(operand(operator, 1))) is None:
        return None
    return dims_from(draws(*sizes.of(operand(operator))) + amounts.sum(1))


def _tiled_shape(sizes: Sizes, operator: Operator) -> InferredShape:
    times = sizes.value(operand(operator, 1))
    return None if times is None else dims_from(draws(*sizes.of(operand(operator))) * times)


def _concat_shape(sizes: Sizes, operator: Operator) -> InferredShape:
    columns = list(zip(*map(sizes.of, operands(operator)), strict=True))
    found = [next((n for n in column if isinstance(n, int)), column[0]) for column in columns]
    axis = axis_in(operator.options.get("axis", 0), len(found))
    found[axis] = dims_from(draws(*columns[axis]).sum(0))[0]
    return found


_SAME_SHAPE = "CAST CUMSUM DEQUANTIZE GELU LEAKY_RELU LOG_SOFTMAX QUANTIZE RSQRT SOFTMAX SQUARE"
_SHAPES: dict[str, Callable[[Sizes, Operator], InferredShape]] = {
    **dict.fromkeys((*UNARY, *CLAMPS, *_SAME_SHAPE.split()), lambda s, x: s.of(operand(x))),
    **dict.fromkeys((*BINARY, "NOT_EQUAL", "PRELU", "SELECT_V2", "SQUARED_DIFFERENCE"), _broadcast),
    **dict.fromkeys(("AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"), _windowed),
    **dict.fromkeys(REDUCTIONS, _reduced_shape),
    **dict.fromkeys(("FILL", "TRANSPOSE_CONV"), lambda s, x: s.entries(operand(x))),
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), _padded_shape),
    "CONCATENATION": _concat_shape,
    "EXPAND_DIMS": _expanded,
    "FULLY_CONNECTED": _fully_connected_shape,
    "RESHAPE": _reshaped,
    "SQUEEZE": _squeezed_shape,
    "TILE": _tiled_shape,
    "TRANSPOSE": lambda s, x: [s.of(operand(x))[axis] for axis in s.setting(x, 1)],
}


def _fold_strided_slice(sizes: Sizes, operator: Operator, values: list[Array]) -> Array | None:
    starts, ends, steps = (sizes.setting(operator, index) for index in (1, 2, 3))
    cuts, axes = cuts_of(operator, len(starts), values[0].ndim - 1)
    index: list[int | slice] = [slice(None)] * (values[0].ndim - 1)
    for cut in cuts:
        start = starts[cut.entry] if cut.has_start else None
        part = slice(start, ends[cut.entry] if cut.has_end else None, steps[cut.entry])
        index[cut.axis] = (start or 0) if cut.is_dropped else part
    return None if None in axes or operator.options.get("offset") else values[0][tuple(index)]


def _fold_reduce_prod(sizes: Sizes, operator: Operator, values: list[Array]) -> Array:
    axes = tuple(axis_in(axis, values[0].ndim - 1) for axis in sizes.setting(operator, 1))
    return np.asarray(values[0].prod(axes, keepdims=bool(operator.options.get("keepDims"))))


def _fold_segment_prod(sizes: Sizes, operator: Operator, values: list[Array]) -> Array:
    segments, (count,) = values[1][..., 0], sizes.setting(operator, 2)
    return np.array([values[0][segments == i].prod(0) for i in range(count)[: _MAX_ELEMENTS + 1]])


def _fold_reshape(sizes: Sizes, operator: Operator, values: list[Array]) -> Array | None:
    shape = fixed(sizes.of(operator.outputs[0]))
    fits = shape is not None and math.prod(shape) * _DRAWS == values[0].size
    return values[0].reshape(*shape or (), _DRAWS) if fits else None


def _normalized_axis_option(operator: Operator, rank: int) -> int:
    return axis_in(operator.options.get("axis", 0), rank)


_ARITHMETIC: dict[str, Callable[[Array, Array], Array]] = {
    "ADD": np.add,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "MUL": np.multiply,
    "SUB": np.subtract,
}
_VALUES: dict[str, Callable[[Sizes, Operator, list[Array]], Array | None]] = {
    **dict.fromkeys(_ARITHMETIC, lambda _, x, v: reduce(_ARITHMETIC[x.kind], v[1:2], v[0])),
    **dict.fromkeys(("CAST", "EXPAND_DIMS", "RESHAPE", "SQUEEZE"), _fold_reshape),
    "CONCATENATION": lambda _, x, v: np.concatenate(v, _normalized_axis_option(x, v[0].ndim - 1)),
    "GATHER": lambda _, x, v: v[0].take(v[1][..., 0], 0) if v[0].ndim == 2 else None,
    "PACK": lambda _, x, v: np.stack(v, _normalized_axis_option(x, v[0].ndim)),
    "REDUCE_PROD": _fold_reduce_prod,
    "STRIDED_SLICE": _fold_strided_slice,
    "UNSORTED_SEGMENT_PROD": _fold_segment_prod,
}
