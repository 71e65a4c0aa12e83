"""Normalizes an ONNX graph for quantizer placement, without changing what it computes."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, version_converter

from eightfold.errors import ModelError
from eightfold.graph.computed_weights import evaluated, fold_computed_weights
from eightfold.graph.control_flow import flatten, nested
from eightfold.graph.editing import (
    Editor,
    constant_of,
    input_of,
    name_of,
    operand,
    operator_of,
    recast,
)
from eightfold.graph.interface import is_shield
from eightfold.graph.logs import log_level
from eightfold.graph.opset import PER_CHANNEL_OPSET
from eightfold.graph.plain_forms import (
    look_up_position_tables,
    look_up_stacked_matrices,
    make_plain,
)
from eightfold.graph.precision import retype
from eightfold.graph.qdq.reader import quantized_node
from eightfold.graph.session import Session
from eightfold.graph.storage import name_everything, origin_of, weight_bytes
from eightfold.graph.unfusing import unfuse
from eightfold.graph.weights import PRODUCTS, Weights

_SAFE_OPSET = 23  # Every ONNX Runtime version that we support has Q and DQ kernels for this opset.
_PROBE = "g (float x, float s) => (float y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }"

# These operators are constant-folded at any size, since the result may be a layer's weights.
_WEIGHT_PREPARATION = {
    *("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Identity", "Cast", "Slice", "Split"),
    *("Concat", "Mul", "Div", "Add", "Sub", "Sqrt", "Pow", "ReduceL2", "ReduceSum"),
}


def normalized(model: ir.Model) -> ir.Model:
    """A copy with functions inlined, opset 13 and float32, constants folded, and shapes."""
    if found := quantized_node(model):
        raise ModelError(
            f"The model is already quantized: node {found.name!r} is a {found.op_type}. Pass the "
            "float model, or use `verify` to measure this one."
        )
    model = model.clone()
    declared_shapes = [value.shape and value.shape.copy() for value in model.graph.outputs]
    with _quiet_onnx_pass_errors(model):
        passes.InlinePass()(model)
        name_everything(model)
        require_opset(model, PER_CHANNEL_OPSET)
        _lower_opset(model)
        _constants_to_initializers(model)
        passes.ShapeInferencePass(strict_mode=False)(model)
        for other in _float_types_to_convert(model):
            retype(model, other, ir.DataType.FLOAT)
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
        if _fold_constant_resizes(model) | _fold_constant_splits(model.graph):
            optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
        _fix_splits(model)
        if fold_computed_weights(model):
            passes.RemoveUnusedNodesPass()(model)
        _constants_to_initializers(model)
        passes.IdentityEliminationPass()(model)
        passes.RemoveUnusedNodesPass()(model)
        passes.RemoveUnusedOpsetsPass()(model)
        name_everything(model)
    for value, shape in zip(model.graph.outputs, declared_shapes, strict=True):
        value.shape = value.shape if shape is None else shape
    flatten(model)
    editor = Editor(model.graph)
    for value in model.graph.outputs:  # Passes rescale weights, so copy one that is also an output.
        if (array := constant_of(value)) is not None:
            for node, index in list(value.uses()):
                node.replace_input_with(index, editor.constant(f"{value.name}/copy", array))
    unfuse(editor)
    for node in model.graph:
        _mark_layer_io_float32(node)
        make_plain(node, editor)
    look_up_stacked_matrices(editor)
    look_up_position_tables(editor, weight_bytes(model))
    editor.finish()
    for node in model.graph:
        _mark_layer_io_float32(node)
    return nested(model)


def require_opset(model: ir.Model, version: int) -> None:
    current = model.opset_imports.get("", version)
    if current < version:
        _convert_opset(model, version)
        if model.opset_imports[""] < version:
            raise ModelError(
                f"The model{origin_of(model)} uses opset {current}, and ONNX cannot upgrade it to "
                f"{version}, which this quantization needs. Export it again with opset {version} "
                "or later."
            )
    opset = onnx.helper.make_opsetid("", max(current, version))
    oldest_format = onnx.helper.find_min_ir_version_for([opset], ignore_unknown=True)
    model.ir_version = max(model.ir_version, oldest_format)


def _convert_opset(model: ir.Model, version: int) -> None:
    norms = (x for x in model.graph.all_nodes() if x.op_type == "GroupNormalization")
    epsilons = {x.outputs[0].name: x.attributes.get("epsilon") for x in norms}
    meta = dict(model.graph.meta)
    with _quiet_onnx_pass_errors(model):
        version_converter.convert_version(model, version, fallback=True)
        model.graph.meta.update(meta)  # The converter's fallback builds a new graph.
        name_everything(model)
    for node in model.graph.all_nodes():  # onnxscript drops GroupNormalization's epsilon.
        if node.op_type == "GroupNormalization" and (own := epsilons.get(node.outputs[0].name)):
            node.attributes["epsilon"] = own


def _lower_opset(model: ir.Model) -> None:
    """Lower the opset to the newest for which ONNX Runtime has Q and DQ kernels."""
    found = model.opset_imports[""]
    usable = next((x for x in range(found, _SAFE_OPSET, -1) if _has_quantizers(x)), _SAFE_OPSET)
    if usable < found:
        with suppress(ModelError):
            _convert_opset(model, usable)
        if model.opset_imports[""] > usable:
            raise ModelError(
                f"The model uses opset {found}, but this ONNX Runtime quantizes up to {usable}, "
                f"and ONNX cannot lower it. Export it with opset {usable}, or upgrade onnxruntime."
            )


@cache
def _has_quantizers(opset: int) -> bool:
    try:
        Session(ir.from_onnx_text(f'<ir_version: 10, opset_import: ["": {opset}]>{_PROBE}'))
    except ModelError:
        return False
    return True


def _float_types_to_convert(model: ir.Model) -> list[ir.DataType]:
    """The float types to convert to float32. Float64 counts only if layers compute in it."""
    stored = {value.dtype for graph in model.graphs() for value in graph.initializers.values()}
    in_layers = {x.outputs[0].dtype for x in model.graph.all_nodes() if x.op_type in PRODUCTS}
    halves = [kind for kind in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) if kind in stored]
    doubles = [ir.DataType.DOUBLE] if ir.DataType.DOUBLE in in_layers else []
    return [*halves, *doubles]


def _fold_constant_resizes(model: ir.Model) -> bool:
    """Fold Resizes of constants, such as ViT position tables: onnxscript would take minutes."""
    resizing = (node for node in model.graph if operator_of(node) == "Resize")
    found = [x for x in resizing if all(v is None or v.const_value is not None for v in x.inputs)]
    for node in found:
        recast(node, "Constant", [], value=evaluated(model, [node], node.outputs[0]))
    return bool(found)


def _fold_constant_splits(graph: ir.Graph) -> bool:
    """Fold Splits of constants, such as packed attention projections, which onnxscript skips."""
    found = False
    for node in [x for x in graph if operator_of(x) == "Split"]:
        whole, axis = operand(node), node.attributes.get_int("axis", 0)
        shapes = [x.shape.numpy() for x in node.outputs if x.shape and x.shape.is_static()]
        is_inner = not any(x.is_graph_output() for x in node.outputs)
        if whole.const_value is None or len(shapes) < len(node.outputs) or not is_inner:
            continue
        ends = np.cumsum([shape[axis] for shape in shapes])
        parts = np.split(whole.const_value.numpy(), ends, axis)
        for output, part in zip(node.outputs, parts, strict=False):
            name = f"{name_of(whole)}.{name_of(output)}"
            value = ir.val(name, output.dtype, output.shape, const_value=ir.tensor(part.copy()))
            graph.register_initializer(value)
            output.replace_all_uses_with(value)
        graph.remove(node, safe=True)
        found = True
    return found


def _fix_splits(model: ir.Model) -> None:
    """Drop Split's `num_outputs` before opset 18, where onnxscript wrongly writes it too."""
    for node in model.graph.all_nodes():
        if node.op_type == "Split" and model.opset_imports[""] < 18:
            node.attributes.pop("num_outputs", None)


def _constants_to_initializers(model: ir.Model) -> None:
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def _should_fold(node: ir.Node) -> bool | None:
    shape = node.outputs[0].shape
    if is_shield(node.name):
        return False
    if node.op_type == "ConstantOfShape":  # Fold only short ones, such as a Pad's amounts.
        return shape is not None and shape.is_static() and math.prod(shape.numpy()) <= 64
    return True if node.op_type in _WEIGHT_PREPARATION else None


def _mark_layer_io_float32(node: ir.Node) -> None:
    """Mark a weighted layer's input and output as float32, where type inference left gaps."""
    source = input_of(node, 0)
    if source is None or not node.outputs:
        return
    if Weights.all_of(node) and node.op_type != "Gather":
        source.dtype = node.outputs[0].dtype = ir.DataType.FLOAT
    elif node.outputs[0].dtype is None and source.dtype and operator_of(node) in ("Relu", "Clip"):
        node.outputs[0].dtype = source.dtype


@contextmanager
def _quiet_onnx_pass_errors(model: ir.Model) -> Iterator[None]:
    """Silence the ONNX libraries' routine warnings, and turn their failures into ModelErrors."""
    try:
        with log_level(logging.ERROR, "onnx_ir", "onnxscript"):
            yield
    except (RuntimeError, onnx.checker.ValidationError) as cause:
        raise ModelError(
            f"The graph of the model{origin_of(model)} is not valid ONNX: "
            f"{cause.__cause__ or cause}. Check it with onnx.checker, and export it again."
        ) from cause
