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
"""The largest calibrated value allowed in float16, leaving 4x headroom for other inputs."""

_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
# Operators that are safe in float16: any squares, exponentials or long sums use a wider type.
_SAFE = frozenset(
    """Abs Add AveragePool BatchNormalization Clip Concat DepthToSpace Div Elu Erf Expand Flatten
    Gather Gelu GlobalAveragePool HardSigmoid HardSwish Identity LayerNormalization LeakyRelu Max
    MaxPool Min Mul Neg Pad PRelu Relu Reshape Resize Sigmoid Slice Softmax SpaceToDepth Split
    Squeeze Sub Sum Tanh Tile Transpose Unsqueeze Where""".split()
)


def halve(model: ir.Model, too_large: Collection[str]) -> None:
    """Convert safe nodes to float16, keeping I/O types. `too_large` tensors stay float32."""
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    graph, editor = model.graph, Editor(model.graph)
    halved = _select_float16_nodes(graph, too_large)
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
                editor.reroute(value, _add_cast(editor, value, SINGLE), others)
        elif uses and (array := constant_of(value)) is not None and not value.is_graph_input():
            if others or value.is_graph_output():
                value = editor.constant(f"{value.name}/half", array)
            value.const_value, value.type = ir.tensor(array.astype(np.float16)), ir.TensorType(HALF)
            for node, index in uses:
                node.replace_input_with(index, value)
        elif uses:
            cast = _add_cast(editor, value, HALF)
            for node, index in uses:
                node.replace_input_with(index, cast)
    editor.finish()


def _is(node: ir.Node | None, operator: str) -> bool:
    return operator_of(node) == operator


def _add_cast(editor: Editor, value: ir.Value, to: ir.DataType) -> ir.Value:
    cast = editor.add("Cast", [value], f"{value.name}/cast", to=to)
    cast.type, cast.shape = ir.TensorType(to), value.shape
    return cast


def _select_float16_nodes(graph: ir.Graph, too_large: Collection[str]) -> set[ir.Node]:
    """The nodes to run in float16. After a float32 node, float32 lasts until the next layer."""
    halved, kept_float32 = set[ir.Node](), set[ir.Value | None]()
    for node in graph:
        values = [x for x in (*node.inputs, *node.outputs) if x]
        is_layer = operator_of(node) in PRODUCTS
        fits = not any(x.name in too_large or x.dtype is None for x in values)
        if _is(node, "DequantizeLinear") or _is(node, "QuantizeLinear"):
            continue
        if fits and (is_layer or (kept_float32.isdisjoint(node.inputs) and _is_safe(node))):
            halved.update([node] if all(map(_fits_float16, node.inputs)) or is_layer else [])
        is_widening = _is(node, "Cast") and values[0].dtype in (HALF, ir.DataType.BOOL)
        if node not in halved and not is_widening:
            kept_float32.update(x for x in node.outputs if x.dtype == SINGLE)
    # A Q or a DQ goes to float16 with its neighbours, since its scale must have their type.
    for node in reversed(graph):
        source = node.inputs[0] if node.inputs else None
        readers = node.successors()
        if _is(node, "DequantizeLinear") and readers and halved.issuperset(readers):
            halved.add(node)
        elif _is(node, "QuantizeLinear") and source and source.name not in too_large:
            halved.update([node] if source not in kept_float32 else [])
    return halved


def _is_safe(node: ir.Node) -> bool:
    """Whether a node is safe in float16. Squares overflow, and computed divisors may underflow."""
    if operator_of(node) not in _SAFE or is_shield(node.name):
        return False
    is_square = _is(node, "Mul") and node.inputs[0] is node.inputs[1]
    return not is_square and not (_is(node, "Div") and constant_of(node.inputs[1]) is None)


def _fits_float16(value: ir.Value | None) -> bool:
    """Whether a constant fits float16, unlike a tiny epsilon or a mask's huge fill value."""
    array = constant_of(value)
    if array is None or array.dtype != np.float32:
        return True
    peak = np.abs(array[np.isfinite(array)]).max(initial=0)
    return bool(peak == 0 or _SMALLEST_NORMAL <= peak <= LARGEST_VALUE)


def as_written(model: ir.Model) -> ir.Model:
    """A float32 copy that rounds each float16 tensor explicitly, which a CPU runtime would skip."""
    if not any(value.dtype == HALF for value in model.graph.initializers.values()):
        return model
    model = model.clone()
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    halves = [x for node in model.graph for x in node.outputs if x.dtype == HALF]
    retype(model, HALF, SINGLE)
    editor = Editor(model.graph)
    for value in (x for x in halves if x.graph is not None and x.dtype == SINGLE):
        readers = list(value.uses())
        editor.reroute(value, _add_cast(editor, _add_cast(editor, value, HALF), SINGLE), readers)
    editor.finish()
    return model
