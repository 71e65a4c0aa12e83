"""Finds the channel axes of a tapped Keras tensor, across transposes and reshapes."""

import math

import onnx_ir as ir

from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.tensor import Tensor
from eightfold.graph.editing import operand

Axes = tuple[int, ...]


def channel_shape(lowered: Lowered, tap: Tensor, value: ir.Value, axis: int) -> Axes | None:
    """The shape that broadcasts one number per channel of `value`'s `axis` over `tap`."""
    if not value.shape or not isinstance(value.shape[axis], int):
        return None
    axes: Axes | None = (axis % len(value.shape),)
    if (after := _layout_nodes_between(lowered, tap.value, value)) is not None:
        for node in reversed(after):
            axes = axes and _map_axes_through(node, axes, forward=False)
    elif (before := _layout_nodes_between(lowered, value, tap.value)) is not None:
        for node in before:
            axes = axes and _map_axes_through(node, axes, forward=True)
    else:
        return None
    logical = [tap.order[stored] for stored in axes or ()]
    if not logical or logical != sorted(logical):
        return None
    shape = [int(size) if at in logical else 1 for at, size in enumerate(tap.shape)]
    return tuple(shape[logical[0] :]) if math.prod(shape) == value.shape[axis] else None


def _layout_nodes_between(lowered: Lowered, start: ir.Value, end: ir.Value) -> list[ir.Node] | None:
    nodes: list[ir.Node] = []
    while end is not start:
        if not ((node := end.producer()) and lowered.is_inner_layout(node)):
            return None
        nodes, end = [node, *nodes], operand(node)
    return nodes


def _map_axes_through(node: ir.Node, axes: Axes, forward: bool) -> Axes | None:
    if node.op_type == "Transpose":
        order = list(node.attributes["perm"].as_ints())
        return tuple(map(order.index if forward else order.__getitem__, axes))
    if node.op_type in ("Identity", "Pad"):
        return axes
    shapes = [list(value.shape or ()) for value in (operand(node), node.outputs[0])]
    old, new = shapes if forward else shapes[::-1]
    if axes == (1,) and old[1:2] == new[1:2] and {*old[2:], *new[2:]} <= {1}:
        return axes  # Flattening a globally pooled image keeps its channel axis.
    if axes == tuple(range(axes[0], len(old))):  # A reshape keeps the last axes together.
        for first in reversed(range(len(new))):
            if _static_element_count(new[first:]) == _static_element_count(old[axes[0] :]) != 0:
                return tuple(range(first, len(new)))
    return None


def _static_element_count(sizes: list[int | ir.SymbolicDim]) -> int:
    return math.prod(size if isinstance(size, int) else 0 for size in sizes)
