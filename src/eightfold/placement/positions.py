"""Finds the products that compute positions, as for rotary angles. These must stay float.

Their values grow with the input's length, so a range that was calibrated on one length would clip a
longer one. And an angle of many turns needs far more than 8 bits.
"""

import onnx_ir as ir

from eightfold.graph.editing import is_constant, is_float, operand, operator_of
from eightfold.graph.input_uses import REARRANGING, SHAPE_READERS, readers_beyond

_COUNTERS = SHAPE_READERS | {"Range", "CumSum"}
_ARITHMETIC = frozenset({"Add", "Div", "Mod", "Mul", "Neg", "Sub"})
_PRODUCTS = ("Gemm", "MatMul")
_MOST_COORDINATES = 4  # A product with more input features is a learned layer, not a position.


def position_products(graph: ir.Graph) -> set[ir.Node]:
    products = (node for node in graph if operator_of(node) in _PRODUCTS)
    counts = _find_position_tensors(graph)
    return {node for node in products if node.outputs[0] in counts or _makes_angles(node)}


def _find_position_tensors(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that come, by arithmetic alone, from lengths and counters."""
    found: set[ir.Value] = set()
    for node in graph:
        operator = operator_of(node)
        if operator in _COUNTERS:
            is_count = operator != "CumSum" or not is_float(operand(node))
        elif node.op_type in REARRANGING and operator != "Concat":
            is_count = operand(node) in found or (operator == "Expand" and _is_row(operand(node)))
        else:
            varying = [value for value in node.inputs if value and not is_constant(value)]
            is_linear = operator in (*_ARITHMETIC, *_PRODUCTS, "Concat")
            is_count = is_linear and bool(varying) and found.issuperset(varying)
        if is_count:
            found.update(node.outputs)
    return found


def _is_row(value: ir.Value) -> bool:
    """Whether the value is a constant vector, such as a table of positions or frequencies."""
    shape = value.shape if is_constant(value) else None
    return shape is not None and sum(size != 1 for size in shape) == 1


def _makes_angles(product: ir.Node) -> bool:
    """Whether the product multiplies a few coordinates by frequencies, for only Sin and Cos."""
    shape = operand(product).shape
    terms = shape[-1] if shape and not product.attributes.get_int("transA", 0) else None
    if isinstance(terms, int) and terms > _MOST_COORDINATES:
        return False
    through = REARRANGING | _ARITHMETIC
    readers = {node.op_type for node, _ in readers_beyond(product.outputs[0], through)}
    return bool(readers - SHAPE_READERS) and readers <= {"Cos", "Sin", *SHAPE_READERS}
