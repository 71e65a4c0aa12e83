"""Brings any tool's quantized file to a canonical form: float32 I/O, and Q/DQ throughout."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from eightfold.errors import ModelError
from eightfold.graph.control_flow import flatten
from eightfold.graph.editing import (
    Editor,
    constant_of,
    input_of,
    is_constant,
    name_of,
    operand,
    rank_of,
    sole_consumer,
    swap_with_reader,
)
from eightfold.graph.precision import retype
from eightfold.graph.qdq.reader import IntegerIO, QdqNode, QParams, quantized_kind, stored_source
from eightfold.graph.qdq.tiles import untile_attention
from eightfold.graph.simplify import require_opset
from eightfold.graph.weights import BIAS, channel_axis
from eightfold.plan import METADATA_KEY

_DYNAMIC = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
_GATES = ("HardSigmoid", "HardSwish")
_HARD_SWISH_OPSET = 14


def canonical(quantized: ir.Model, reference: ir.Graph) -> ir.Model:
    """An equivalent copy in canonical Q/DQ form, which keeps every layer's name."""
    model = quantized.clone()
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    if any(value.dtype == ir.DataType.FLOAT16 for value in model.graph.initializers.values()):
        retype(model, ir.DataType.FLOAT16, ir.DataType.FLOAT)
    if any(node.op_type == "HardSwish" for node in reference):
        require_opset(model, _HARD_SWISH_OPSET)  # The file's opset may predate HardSwish.
    untile_attention(model.graph)
    flatten(model)
    editor = Editor(model.graph)
    _make_io_float(model, editor)
    gates = {node.name: node for node in reference if node.op_type in _GATES}
    norms = {node.name: node for node in reference if node.op_type == "BatchNormalization"}
    products = {node.name for node in reference if node.op_type == "MatMul"}
    is_eightfold_file = METADATA_KEY in model.metadata_props
    for node in list(model.graph):
        if node.op_type == "DynamicQuantizeLSTM":
            _restore_lstm(node, editor)
        if node.op_type == "Transpose" and is_eightfold_file:
            _fold_transposed_codes(node, editor)
        if node.op_type == "Mul":
            _restore_dequantize(node)
        if node.op_type == "Mul" and is_eightfold_file:
            _restore_table(node, editor)
        if node.name in products and node.op_type == "Gemm" and is_eightfold_file:
            _restore_matmul(node)
        if node.name in norms and node.op_type == "Conv" and is_eightfold_file:
            _restore_batch_norm(node, norms[node.name], editor)
        if node.name in gates and node.op_type in ("Add", "Mul", "Relu"):
            _restore_hard_activation(node, gates[node.name])
        if node.op_type in _DYNAMIC:
            _dynamic_layer_to_qdq(node, editor)
        if node.op_type == "Pad":
            _move_pad_before_quantize(node)
        if node.op_type == "Unsqueeze":
            _fold_bias_unsqueeze(node, editor)
        if quantized_kind(node) in ("integer", "weights"):
            raise ModelError(
                f"The node {node.name!r} is a {node.op_type}, which has no float form to compare "
                "with. Quantize the model in the Q/DQ format, or measure this file with `verify`."
            )
    editor.finish()
    return model


def _make_io_float(model: ir.Model, editor: Editor) -> None:
    def constants(qparams: QParams) -> list[ir.Value]:
        parts = np.float32(qparams.scale), np.array(qparams.zero_point, qparams.dtype)
        return [editor.constant("qparams", part) for part in parts]

    ends = IntegerIO(model)
    for value in model.graph.inputs:
        if qparams := ends.inputs.get(name_of(value)):
            readers = list(value.uses())
            codes = editor.add("QuantizeLinear", [value, *constants(qparams)], f"{value.name}/q")
            editor.reroute(value, codes, readers)
            value.type = ir.TensorType(ir.DataType.FLOAT)
    for value, qparams in zip(list(model.graph.outputs), ends.outputs, strict=True):
        if qparams:
            real = editor.add("DequantizeLinear", [value, *constants(qparams)], f"{value.name}/dq")
            real.type = ir.TensorType(ir.DataType.FLOAT)
            editor.reroute(value, real, ())


def _move_pad_before_quantize(pad: ir.Node) -> None:
    """Move a Pad before its Q: padding codes with the zero point equals padding floats with 0."""
    quantize = operand(pad).producer()
    if quantize is None or quantize.op_type != "QuantizeLinear":
        return
    if sole_consumer(operand(pad)) and input_of(pad, 2) is input_of(quantize, 2):
        swap_with_reader(quantize, pad)
        pad.resize_inputs(2)


def _fold_bias_unsqueeze(node: ir.Node, editor: Editor) -> None:
    """Fold the Unsqueeze of a dynamic convolution's bias, so it can be matched to the float one."""
    bias, axes = constant_of(node.inputs[0]), constant_of(input_of(node, 1))
    reader = sole_consumer(node.outputs[0])
    if bias is not None and axes is not None and reader and reader.op_type == "Add":
        shaped = editor.constant(name_of(node), np.expand_dims(bias, tuple(axes.flat)))
        node.outputs[0].replace_all_uses_with(shaped)


def _fold_transposed_codes(node: ir.Node, editor: Editor) -> None:
    """Fold the Transpose through which a layer reads shared weight codes or scales."""
    stored = constant_of(node.inputs[0])
    if (cast := operand(node).producer()) and cast.op_type == "Cast":
        stored = constant_of(cast.inputs[0])
        kind = ir.DataType(cast.attributes.get_int("to", 0)).numpy()
        stored = None if stored is None else stored.astype(kind)
    if stored is not None and stored.ndim < 3 and not node.outputs[0].is_graph_output():
        transposed = stored.transpose(node.attributes.get_ints("perm"))
        node.outputs[0].replace_all_uses_with(editor.constant(name_of(node), transposed))


def _restore_dequantize(mul: ir.Node) -> None:
    """Turn the Cast and Mul that dequantize a float layer's weights back into a DQ."""
    cast, reshape = operand(mul).producer(), operand(mul, 1).producer()
    codes = stored_source(mul.inputs[0])
    if not (cast and cast.op_type == "Cast" and codes and codes.dtype.name in ("INT4", "INT8")):
        return
    shape = constant_of(reshape.inputs[1]) if reshape and reshape.op_type == "Reshape" else None
    scale = operand(reshape) if reshape and shape is not None else operand(mul, 1)
    if is_constant(scale) and (shape is not None or rank_of(scale) == 0):
        mul.op_type = "DequantizeLinear"
        mul.attributes["axis"] = ir.AttrInt64("axis", 0 if shape is None else int(shape.argmax()))
        mul.replace_input_with(0, cast.inputs[0])
        mul.replace_input_with(1, scale)


def _restore_table(mul: ir.Node, editor: Editor) -> None:
    """Take the Q/DQ pairs out of an NPU's embedding, which multiplies codes by their scales."""

    def before_pairs(value: ir.Value) -> ir.Value:
        while (node := value.producer()) and node.op_type.endswith("uantizeLinear"):
            value = operand(node)
        return value

    rows, scales = (before_pairs(operand(mul, index)) for index in (0, 1))
    gather, result = rows.producer(), mul.outputs[0]
    if not (gather and gather.op_type == "Gather" and QdqNode.feeding(gather.inputs[0])):
        return
    if mul.name != f"{gather.name}/rows":
        return
    for lookup in filter(None, (gather, scales.producer())):
        lookup.replace_input_with(0, before_pairs(operand(lookup)))
    floats = editor.add("Cast", [rows], f"{gather.name}/cast", to=ir.DataType.FLOAT)
    mul.replace_input_with(0, floats)
    mul.replace_input_with(1, scales)
    for dequantize in result.consumers()[0].successors():
        editor.reroute(dequantize.outputs[0], result, list(dequantize.outputs[0].uses()))


def _restore_lstm(node: ir.Node, editor: Editor) -> None:
    """Turn a DynamicQuantizeLSTM into an LSTM with DQ weights. Its activation error is lost."""
    for index in (1, 2):
        steps = [operand(node, at).producer() for at in (index, 6 + 2 * index, 7 + 2 * index)]
        if [step and step.op_type for step in steps] != ["Transpose", "Expand", "Expand"]:
            return
        stored = [operand(step) for step in steps if step]
        weights = editor.add("DequantizeLinear", stored, f"{node.name}/w", axis=1)
        node.replace_input_with(index, weights)
    node.domain, node.op_type = "", "LSTM"
    node.resize_inputs(8)


def _restore_matmul(gemm: ir.Node) -> None:
    """Turn a Gemm between two Reshapes back into the MatMul and Add that it was written for."""
    dequantize, add = operand(gemm).producer(), sole_consumer(gemm.outputs[0])
    if not (dequantize and add and add.op_type == "Reshape" and input_of(gemm, BIAS)):
        return
    if (flatten := operand(dequantize).producer()) and flatten.op_type == "Reshape":
        dequantize.replace_input_with(0, flatten.inputs[0])
    gemm.op_type, add.op_type = "MatMul", "Add"
    add.replace_input_with(1, gemm.inputs[BIAS])
    gemm.resize_inputs(BIAS)


def _restore_hard_activation(node: ir.Node, original: ir.Node) -> None:
    """Turn an integer Add or Mul back into the HardSigmoid or HardSwish that it was written for."""
    if node.op_type == "Relu":  # The Add is one node earlier.
        node.replace_input_with(0, operand(node.predecessors()[0]))
    decoder = operand(node).producer()
    encoder = decoder and operand(decoder).producer()
    while encoder and encoder.op_type == "Clip":
        encoder = operand(encoder).producer()
    if decoder and encoder:
        decoder.replace_input_with(1, encoder.inputs[1])
        node.op_type = original.op_type
        node.attributes.update(original.attributes)
        node.resize_inputs(1)


def _restore_batch_norm(node: ir.Node, original: ir.Node, editor: Editor) -> None:
    """Turn a depthwise convolution back into the BatchNormalization that it exactly encodes."""
    node.op_type = original.op_type
    node.attributes.clear()
    # Copy only epsilon: the other attributes have no effect, and may need a newer opset.
    node.attributes.add(ir.AttrFloat32("epsilon", original.attributes.get_float("epsilon", 1e-5)))
    for index, value in enumerate(original.inputs[1:], 1):
        editor.set_constant(node, index, np.array(constant_of(value)), "statistics")


def _dynamic_layer_to_qdq(node: ir.Node, editor: Editor) -> None:
    """Turn an integer product, its Cast and its Mul by both scales into a product of two DQs."""
    finder, cast = operand(node).producer(), sole_consumer(node.outputs[0])
    rescale = cast and sole_consumer(cast.outputs[0])
    scales = rescale and operand(rescale, 1).producer()
    if not (finder and rescale and scales and finder.op_type == "DynamicQuantizeLinear"):
        return
    scale = next(value for value in scales.inputs if value not in finder.outputs)
    if scale and (reshaping := scale.producer()):
        scale = operand(reshaping)
    stored, is_transposed = operand(node, 1), False
    while (step := stored.producer()) and step.op_type in ("Cast", "Transpose"):
        stored, is_transposed = operand(step), is_transposed ^ (step.op_type == "Transpose")
    codes = constant_of(stored)
    steps, zero_point = constant_of(scale), constant_of(node.inputs[3])
    if codes is None or steps is None or zero_point is None:
        return
    if zero_point.shape != steps.shape:
        zero_point = zero_point.repeat(steps.size)
    codes = (codes.T if is_transposed else codes).astype(zero_point.dtype)
    qparams = steps, zero_point
    parts = [editor.constant(f"{operand(node, 1).name}/codes", part) for part in (codes, *qparams)]
    node.op_type = _DYNAMIC[node.op_type]
    axis = channel_axis(node)
    node.resize_inputs(2)
    node.replace_input_with(0, editor.add("DequantizeLinear", finder.outputs, f"{node.name}/dq"))
    node.replace_input_with(1, editor.add("DequantizeLinear", parts, f"{node.name}/w", axis=axis))
    node.outputs[0].type = None
    editor.reroute(rescale.outputs[0], node.outputs[0], list(rescale.outputs[0].uses()))
