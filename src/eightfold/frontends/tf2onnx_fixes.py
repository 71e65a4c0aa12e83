"""Conversions for the TensorFlow operations that tf2onnx lacks, or gets wrong.

Each changes one node of tf2onnx's graph in place.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx


def handlers() -> dict[str, Any]:
    """The value of tf2onnx's `custom_op_handlers`."""
    return {name: (_make_op_handler(convert), []) for name, convert in _CONVERSIONS.items()}


def _make_op_handler(convert: Callable[["_NodeRewriter"], None]) -> Callable[..., None]:
    return lambda graph, node, *_: convert(_NodeRewriter(graph, node))


class _NodeRewriter:
    """A tf2onnx node that is being converted, with helpers to rewrite it."""

    def __init__(self, graph: Any, node: Any) -> None:
        self.graph, self.node, self.inputs = graph, node, list(node.input)
        self.dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.input[0]))

    def constant(self, value: Any) -> str:
        from tf2onnx.utils import make_name

        name = make_name(self.node.name)
        return str(self.graph.make_const(name, np.array(value, self.dtype)).output[0])

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        node = self.graph.make_node(op_type, [*inputs], attributes, op_name_scope=self.node.name)
        return str(node.output[0])

    def become(self, op_type: str, *inputs: str, **attributes: Any) -> None:
        self.node.type = op_type
        self.graph.replace_inputs(self.node, [*inputs])
        for name, value in attributes.items():
            self.node.set_attr(name, value)


def _convert_erfc(site: _NodeRewriter) -> None:
    site.become("Sub", site.constant(1), site.add("Erf", *site.inputs))


def _convert_expm1(site: _NodeRewriter) -> None:
    site.become("Sub", site.add("Exp", *site.inputs), site.constant(1))


def _convert_log1p(site: _NodeRewriter) -> None:
    site.become("Log", site.add("Add", *site.inputs, site.constant(1)))


def _convert_floor_div(site: _NodeRewriter) -> None:
    """Convert FloorDiv. ONNX's integer Div truncates, so subtract the remainder first."""
    x, y = site.inputs
    if site.dtype.kind in "iu":
        site.become("Div", site.add("Sub", x, site.add("Mod", x, y)), y)
    else:
        site.become("Floor", site.add("Div", x, y))


def _convert_floor_mod(site: _NodeRewriter) -> None:
    x, y = site.inputs
    if site.dtype.kind in "iu":
        site.become("Mod", x, y)
    else:
        site.become("Sub", x, site.add("Mul", site.add("Floor", site.add("Div", x, y)), y))


def _convert_truncate_div(site: _NodeRewriter) -> None:
    if site.dtype.kind in "iu":
        site.become("Div", *site.inputs)
    else:
        ratio = site.add("Div", *site.inputs)
        site.become("Mul", site.add("Sign", ratio), site.add("Floor", site.add("Abs", ratio)))


def _convert_truncate_mod(site: _NodeRewriter) -> None:
    site.become("Mod", *site.inputs, fmod=1)


def _convert_one_hot(site: _NodeRewriter) -> None:
    """Convert OneHot. A negative index gives zeros in TensorFlow, but wraps around in ONNX."""
    from tf2onnx.onnx_opset.tensor import OneHot

    indices, depth = site.inputs[:2]
    is_float = site.graph.get_dtype(site.inputs[2]) == onnx.TensorProto.FLOAT
    if is_float and site.dtype.kind == "i":  # For other types, tf2onnx uses a lookup table.
        beyond = site.add("Cast", depth, to=site.graph.get_dtype(indices))
        kept = site.add("Where", site.add("Less", indices, site.constant(0)), beyond, indices)
        site.graph.copy_shape(indices, kept)
        site.graph.replace_input(site.node, indices, kept, 0)
    OneHot.version_13(site.graph, site.node)


def _convert_select(site: _NodeRewriter) -> None:
    """Convert Select to Where: tf2onnx's default, a product, leaks NaN from the other branch."""
    from tf2onnx.onnx_opset.controlflow import Select

    if site.graph.get_dtype(site.inputs[1]) in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
        site.node.set_attr("handles_nan", True)
    Select.version_9(site.graph, site.node)


def _convert_scatter_nd(site: _NodeRewriter) -> None:
    """Convert ScatterNd, which in TensorFlow sums the updates that share an index."""
    from tf2onnx.onnx_opset.tensor import ScatterND

    site.node.type = "ScatterND"
    ScatterND.version_11(site.graph, site.node)
    site.node.set_attr("reduction", "add")


def _convert_resize_bicubic(site: _NodeRewriter) -> None:
    """Convert ResizeBicubic. Without `half_pixel_centers`, TensorFlow repeats the edge pixels."""
    from tf2onnx.onnx_opset.nn import Resize

    before = set(site.graph.get_nodes())
    is_older = not site.node.get_attr_value("half_pixel_centers")
    Resize.version_11(site.graph, site.node)
    for node in set(site.graph.get_nodes()) - before:
        if is_older and node.type == "Resize":
            node.set_attr("cubic_coeff_a", -0.75)
            node.set_attr("exclude_outside", 0)


_CONVERSIONS = {
    "Erfc": _convert_erfc,
    "Expm1": _convert_expm1,
    "FloorDiv": _convert_floor_div,
    "FloorMod": _convert_floor_mod,
    "Log1p": _convert_log1p,
    "Mod": _convert_truncate_mod,
    "OneHot": _convert_one_hot,
    "ResizeBicubic": _convert_resize_bicubic,
    "ScatterNd": _convert_scatter_nd,
    "Select": _convert_select,
    "SelectV2": _convert_select,
    "TruncateDiv": _convert_truncate_div,
    "TruncateMod": _convert_truncate_mod,
}
