"""Folds the arithmetic on shapes ahead of time, so that most Reshapes get a constant shape."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.backends.litert.lowering.builder import (
    BOOL,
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
from eightfold.backends.litert.lowering.elementwise import apply

_MAX_ELEMENTS = 32  # The longest shape-like vector that is folded. Pad's amounts are the longest.
_STATIC_OPS: dict[str, Callable[[int, int], int]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "DIV": lambda a, b: int(a / b),
    "MAXIMUM": max,
    "MINIMUM": min,
}


def combined(b: Builder, kind: str, first: Size, second: Size) -> Size:
    """Apply ADD, SUB, DIV, MAXIMUM or MINIMUM to two sizes, at run time if either is dynamic."""
    if not (isinstance(first, Free) or isinstance(second, Free)):
        return _STATIC_OPS[kind](first, second)
    if kind == "DIV" and (exact := quotient(first, second)) is not None:
        return exact
    if (kind in ("ADD", "SUB") and second == 0) or (kind.endswith("IMUM") and first == second):
        return first
    if kind == "ADD" and first == 0:
        return second
    return b.fresh(apply(b, kind, b.vector([first]), b.vector([second])))


def sizes_in(b: Builder, view: View) -> list[Size]:
    """The elements of an integer scalar or short vector, as static or dynamic sizes."""
    if (known := _known_elements(view)) is not None:
        return list(known.flat)
    if not isinstance(length := product(view.sizes), int):
        raise Unsupported("the rank of its result is known only at run time")
    flat = b.reshaped(view, [length])
    return [b.fresh(b.emit("GATHER", [flat, [at]], [1], axis=0)) for at in range(length)]


@lowers("Shape")
def _shape(b: Builder, node: ir.Node, x: View) -> View:
    return b.vector(x.sizes[setting(node, "start", 0) : setting(node, "end")])


@lowers("Size")
def _size(b: Builder, node: ir.Node, x: View) -> View:
    return _view_of_sizes(b, np.array(product(x.sizes), object))


def _are_sizes_equal(first: Size, second: Size) -> bool:
    """Compare two sizes. Raises if only run time can tell; a dynamic size never equals -1."""
    if first != second and Free in (type(first), type(second)) and -1 not in (first, second):
        raise ValueError
    return first == second


def _fold_slice(x: Array, starts: Array, ends: Array, axes: Any = (0,), steps: Any = (1,)) -> Array:
    cuts = [slice(None)] * x.ndim
    for at, axis in enumerate(axes):
        cuts[axis] = slice(starts[at], ends[at], steps[min(at, len(steps) - 1)])
    return x[tuple(cuts)]


def _rules(b: Builder, node: ir.Node) -> dict[str, Callable[..., Any]]:
    kinds = {"Add": "ADD", "Sub": "SUB", "Div": "DIV", "Max": "MAXIMUM", "Min": "MINIMUM"}
    is_to_integer = setting(node, "to") in (ir.DataType.INT32, ir.DataType.INT64)
    return {
        **{name: np.frompyfunc(partial(combined, b, kind), 2, 1) for name, kind in kinds.items()},
        **({"Cast": lambda x: x * 1 if x.dtype == BOOL else x} if is_to_integer else {}),
        "Concat": lambda *parts: np.concatenate(parts, setting(node, "axis")),
        "Equal": lambda *pair: np.asarray(np.frompyfunc(_are_sizes_equal, 2, 1)(*pair), bool),
        "Gather": lambda x, at: np.take(x, at.astype(int), setting(node, "axis", 0)),
        "Identity": lambda x: x,
        "Mul": np.frompyfunc(lambda *pair: product(pair), 2, 1),
        "Reshape": lambda x, shape: x.reshape(shape.astype(int)),
        "Slice": _fold_slice,
        "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
        "Transpose": lambda x: x.transpose(setting(node, "perm")),
        "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.flat)),
        "Where": np.where,
    }


def folded(b: Builder, node: ir.Node, inputs: Sequence[View | None]) -> View | None:
    """The node's folded result if it only rearranges or combines sizes, and otherwise `None`."""
    arrays = [view and _known_elements(view) for view in inputs]
    if any(x is None for x in arrays) or not (rule := _rules(b, node).get(node.op_type)):
        return None
    try:
        result = np.asarray(rule(*arrays))
    except (ArithmeticError, IndexError, TypeError, ValueError):  # The result needs a dynamic size.
        return None
    return b.constant(result) if result.dtype == BOOL else _view_of_sizes(b, result.astype(object))


def _view_of_sizes(b: Builder, sizes: Array) -> View:
    return replace(b.reshaped(b.vector(list(sizes.flat)), sizes.shape), known=sizes)


def _known_elements(view: View) -> Array | None:
    data = view.tensor.data
    if data is None or view.dtype not in (INT32, BOOL) or data.size > _MAX_ELEMENTS:
        return view.known
    return view.array if view.dtype == BOOL else view.array.astype(object)
