"""Keeps ONNX Runtime's own optimizers from undoing a plan."""

import math

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import LARGEST_BIAS_CODE
from eightfold.graph.control_flow import bodies_of
from eightfold.graph.editing import (
    Use,
    constant_of,
    input_of,
    is_constant,
    operand,
    operator_of,
    rank_of,
    sole_consumer,
)
from eightfold.graph.qdq.layers import store_bias
from eightfold.graph.qdq.writer import Writer
from eightfold.graph.weights import BIAS

_FUSED_AT_LOAD = ("AveragePool", "Conv", "ConvTranspose", "Gemm", "MatMul")
# ONNX Runtime looks through these ops when it searches a float layer's input for a DQ.
_SEEN_THROUGH = {
    *("Clip", "Flatten", "Identity", "MaxPool", "Mul", "Pad", "Relu", "Reshape", "Slice"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}
_WITH_AXES = ("CenterCropPad", "Pad", "Resize")  # CenterCropPad becomes a Pad at load time.


def guard_float_layers(writer: Writer) -> None:
    """Hide each DQ from the float layer after it, which the runtime would otherwise quantize."""
    for name, node in writer.nodes.items():
        if writer.status(node) not in ("float", "partial"):
            continue
        is_at_risk = writer.layers[name].pinned or node.op_type in _FUSED_AT_LOAD
        if is_at_risk and _comes_from_dq(input_of(node, 0)):
            node.replace_input_with(0, writer.add("Sum", node.inputs[:1], f"{name}/float"))


def guard_float_pools(writer: Writer) -> None:
    """Keep a Q behind a float MaxPool. The runtime would move it up, and pool bytes very slowly."""
    for name, node in writer.nodes.items():
        is_at_risk = operator_of(node) == "MaxPool" and writer.status(node) == "float"
        if is_at_risk and operator_of(reader := sole_consumer(node.outputs[0])) == "QuantizeLinear":
            assert reader is not None
            reader.replace_input_with(0, writer.add("Sum", node.outputs[:1], f"{name}/pooled"))


def guard_shared_weights(writer: Writer) -> None:
    """Give a weight-only layer in a subgraph its own copy of constants that may be shared.

    The runtime cannot make a MatMulNBits of outer-graph constants, but folds a Transpose to a copy.
    """
    writer.graph.sort()
    for node, body in bodies_of(writer.graph).items():
        is_at_risk = (
            body and node.op_type in ("Gemm", "MatMul") and writer.status(node) == "partial"
        )
        dequantize = operand(node, 1).producer() if is_at_risk else None
        if dequantize is None or dequantize.op_type != "DequantizeLinear":
            continue
        cast = operand(dequantize, 1).producer()  # Of scales that are stored as float16.
        for reader in filter(None, (dequantize, cast)):
            for index, value in enumerate(reader.inputs):
                if value and is_constant(value):
                    same = list(range(rank_of(value) or 0)) or None
                    view = writer.add("Transpose", [value], f"{value.name}/own", perm=same)
                    reader.replace_input_with(index, view)


def guard_layouts(writer: Writer) -> None:
    """Protect the nodes that ONNX Runtime breaks when it moves Transposes past integer kernels.

    Its optimizer ignores `axes`, and it has no channels-last kernel for a bicubic downscale. No
    Transpose is pushed through a Flatten, and a Reshape undoes that without a copy.
    """
    waiting = [node for node in writer.nodes.values() if writer.status(node) == "integer"]
    downstream = set(waiting)
    while waiting:
        later = {*waiting.pop().successors()} - downstream
        downstream |= later
        waiting += later
    for node in filter(downstream.__contains__, writer.nodes.values()):
        operator, attributes = operator_of(node), node.attributes
        is_cubic = operator == "Resize" and attributes.get_string("mode") == "cubic"
        has_axes = input_of(node, 3) if operator == "Pad" else "axes" in attributes
        if is_cubic or (operator in _WITH_AXES and has_axes):
            shape = writer.add("Shape", node.inputs[:1], f"{node.name}/shape")
            flat = writer.add("Flatten", node.inputs[:1], f"{node.name}/flat")
            node.replace_input_with(0, writer.add("Reshape", [flat, shape], f"{node.name}/whole"))


def measure_codes(writer: Writer) -> None:
    """Have each Shape read codes, since the runtime would dequantize a copy for it alone."""
    for node in writer.graph:
        decoder = operand(node).producer() if operator_of(node) == "Shape" else None
        if decoder and decoder.op_type == "DequantizeLinear":
            node.replace_input_with(0, decoder.inputs[0])


def _comes_from_dq(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    while node and operator_of(node) in _SEEN_THROUGH:
        node = operand(node).producer()
    return operator_of(node) == "DequantizeLinear"


def guard_fixed_shapes(writer: Writer) -> None:
    """Prevent two harmful fusions that ONNX Runtime makes when shapes are static.

    One makes a float Gemm of a MatMul and its bias, before it looks for Q/DQ. The other makes a
    SkipLayerNormalization, which takes twice the time of the Add and the normalization apart.
    """
    are_inputs_fixed = all(map(_fixed_shape, writer.graph.inputs))
    is_trained, rows = writer.plan.is_trained, dict[ir.Value, ir.Value]()
    for name, node in writer.nodes.items():
        if operator_of(node) == "Add" and writer.status(node) == "float" and _is_residual(node):
            node.op_type = "Sum"
        site = writer.plan.weight_site(name) if operator_of(node) == "MatMul" else None
        if not (site and (slot := _bias_add_after_matmul(node))):
            continue
        shape, bias = _fixed_shape(node.outputs[0]), np.asarray(constant_of(operand(*slot)))
        source = writer.sources[name] if writer.status(node) == "integer" else None
        # Training did not round this bias, so a trained file leaves it in float.
        scale = source.qparams[0] * site.qparams[0] if source and not is_trained else 0
        if shape and shape[-1:] == bias.shape and (abs(bias) < LARGEST_BIAS_CODE * scale).all():
            _matmul_to_gemm(writer, node, slot[0], shape, rows)
            store_bias(writer, node, bias, np.asarray(scale))
        elif shape or are_inputs_fixed:  # The Gemm fusion needs a 1-D bias, so a 2-D one blocks it.
            writer.set_constant(*slot, bias[None], "bias")


def _matmul_to_gemm(
    writer: Writer,
    node: ir.Node,
    add: ir.Node,
    shape: tuple[int, ...],
    rows: dict[ir.Value, ir.Value],
) -> None:
    """Turn a MatMul into a 2-D Gemm, and its bias Add into the Reshape back. `rows` is a cache."""
    dequantize = operand(node).producer()
    assert dequantize is not None
    if (codes := operand(dequantize)) not in rows:
        matrix = writer.store("shape", [math.prod(shape[:-1]), -1])
        flat = writer.add("Reshape", [codes, matrix], f"{codes.name}/rows")
        rows[codes] = writer.add(
            "DequantizeLinear", [flat, *dequantize.inputs[1:]], f"{flat.name}/dq"
        )
    node.op_type, add.op_type = "Gemm", "Reshape"
    node.resize_inputs(BIAS + 1)
    node.replace_input_with(0, rows[codes])
    add.replace_input_with(0, node.outputs[0])
    add.replace_input_with(1, writer.store("shape", shape))


def _fixed_shape(value: ir.Value) -> tuple[int, ...] | None:
    return tuple(value.shape.numpy()) if value.shape and value.shape.is_static() else None


def _is_residual(add: ir.Node) -> bool:
    """Whether `add` sums two tensors of the same known shape and feeds a layer normalization."""
    first, second = operand(add), operand(add, 1)
    is_known = first.shape and all(isinstance(n, int) or n.value for n in first.shape)
    readers = {operator_of(node) for node in add.outputs[0].consumers()}
    is_normalized = "LayerNormalization" in readers or readers >= {"ReduceMean", "Sub"}
    return bool(is_normalized and is_known and first.shape == second.shape)


def _bias_add_after_matmul(product: ir.Node) -> Use | None:
    add = sole_consumer(product.outputs[0])
    if add is None or operator_of(add) != "Add" or rank_of(product.outputs[0]) == 1:
        return None
    vectors = (
        i for i, value in enumerate(add.inputs) if is_constant(value) and rank_of(value) == 1
    )
    return next(((add, index) for index in vectors), None)
