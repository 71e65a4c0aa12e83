"""Writes a Q/DQ graph in float16 where that is safe, and runs such a file as it is written."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from eightfold.graph.editing import Editor, constant_of, operator_of
from eightfold.graph.interface import is_shield
from eightfold.graph.precision import retype
from eightfold.graph.weights import PRODUCTS

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
LARGEST_VALUE = float(np.finfo(np.float16).max) / 4
"""A calibrated range must leave this much room for other inputs."""

_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
# None of these squares, exponentiates or adds up many values, except in a wider accumulator.
_SAFE = frozenset(
    """Abs Add AveragePool BatchNormalization Clip Concat DepthToSpace Div Elu Erf Expand Flatten
    Gather Gelu GlobalAveragePool HardSigmoid HardSwish Identity LayerNormalization LeakyRelu Max
    MaxPool Min Mul Neg Pad PRelu Relu Reshape Resize Sigmoid Slice Softmax SpaceToDepth Split
    Squeeze Sub Sum Tanh Tile Transpose Unsqueeze Where""".split()
)


def halve(model: ir.Model, too_large: Collection[str]) -> None:
    """The ends keep their types. `too_large` names the tensors that calibration saw overflow."""
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    graph, editor = model.graph, Editor(model.graph)
    halved = _halved_nodes(graph, too_large)
    singles = [*graph.inputs, *graph.initializers.values(), *(x for n in graph for x in n.outputs)]
    for value in dict.fromkeys(x for x in singles if x.dtype == SINGLE):
        # A Resize's scales are float32 whatever its data.
        uses = [
            x for x in value.uses() if x.node in halved and not (_is(x.node, "Resize") and x.idx)
        ]
        others = [use for use in value.uses() if use not in uses]
        if value.producer() in halved:
            value.type = ir.TensorType(HALF)
            others = [use for use in others if not _is(use.node, "Shape")]
            if others or value.is_graph_output():
                editor.reroute(value, _cast(editor, value, SINGLE), others)
        elif uses and (array := constant_of(value)) is not None and not value.is_graph_input():
            if others or value.is_graph_output():
                value = editor.constant(f"{value.name}/half", array)
            value.const_value, value.type = ir.tensor(array.astype(np.float16)), ir.TensorType(HALF)
            for node, index in uses:
                node.replace_input_with(index, value)
        elif uses:
            cast = _cast(editor, value, HALF)
            for node, index in uses:
                node.replace_input_with(index, cast)
    editor.finish()


def _is(node: ir.Node | None, operator: str) -> bool:
    return operator_of(node) == operator


def _cast(editor: Editor, value: ir.Value, to: ir.DataType) -> ir.Value:
    cast = editor.add("Cast", [value], f"{value.name}/cast", to=to)
    cast.type, cast.shape = ir.TensorType(to), value.shape
    return cast


def _halved_nodes(graph: ir.Graph, too_large: Collection[str]) -> set[ir.Node]:
    """What follows a float32 node stays float32 up to the next layer, as in a normalization."""
    halved, delicate = set[ir.Node](), set[ir.Value | None]()
    for node in graph:
        values = [x for x in (*node.inputs, *node.outputs) if x]
        is_layer = operator_of(node) in PRODUCTS
        fits = not any(x.name in too_large or x.dtype is None for x in values)
        if _is(node, "DequantizeLinear") or _is(node, "QuantizeLinear"):
            continue
        if fits and (is_layer or (delicate.isdisjoint(node.inputs) and _is_safe(node))):
            halved.update([node] if all(map(_can_be_halved, node.inputs)) or is_layer else [])
        is_widening = _is(node, "Cast") and values[0].dtype in (HALF, ir.DataType.BOOL)
        if node not in halved and not is_widening:
            delicate.update(x for x in node.outputs if x.dtype == SINGLE)
    # A quantizer's scale has the type of the floats beside it.
    for node in reversed(graph):
        source = node.inputs[0] if node.inputs else None
        readers = node.successors()
        if _is(node, "DequantizeLinear") and readers and halved.issuperset(readers):
            halved.add(node)
        elif _is(node, "QuantizeLinear") and source and source.name not in too_large:
            halved.update([node] if source not in delicate else [])
    return halved


def _is_safe(node: ir.Node) -> bool:
    """A square overflows early, and a divisor that is computed may underflow."""
    if operator_of(node) not in _SAFE or is_shield(node.name):
        return False
    is_square = _is(node, "Mul") and node.inputs[0] is node.inputs[1]
    return not is_square and not (_is(node, "Div") and constant_of(node.inputs[1]) is None)


def _can_be_halved(value: ir.Value | None) -> bool:
    """Not an epsilon, which would become zero, nor a mask's fill, which would become infinite."""
    array = constant_of(value)
    if array is None or array.dtype != np.float32:
        return True
    peak = np.abs(array[np.isfinite(array)]).max(initial=0)
    return bool(peak == 0 or _SMALLEST_NORMAL <= peak <= LARGEST_VALUE)


def as_written(model: ir.Model) -> ir.Model:
    """In float32, with each float16 tensor rounded. A CPU runtime would skip that rounding."""
    if not any(value.dtype == HALF for value in model.graph.initializers.values()):
        return model
    model = model.clone()
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    halves = [x for node in model.graph for x in node.outputs if x.dtype == HALF]
    retype(model, HALF, SINGLE)
    editor = Editor(model.graph)
    for value in (x for x in halves if x.graph is not None and x.dtype == SINGLE):
        readers = list(value.uses())
        editor.reroute(value, _cast(editor, _cast(editor, value, HALF), SINGLE), readers)
    editor.finish()
    return model
