"""Brings a model to the plain form that placement expects, without changing what it computes."""

import logging
import math
import string
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, version_converter

from eightfold.errors import ModelError
from eightfold.graph.control_flow import flatten, nested
from eightfold.graph.editing import (
    Editor,
    constant_of,
    input_of,
    is_constant,
    is_float,
    is_padded,
    operand,
    operator_of,
    rank_of,
    reduced_axes,
)
from eightfold.graph.folding import SMALLEST_SENTINEL
from eightfold.graph.precision import retype
from eightfold.graph.qdq.reader import quantized_node
from eightfold.graph.storage import name_everything, weight_bytes
from eightfold.graph.unfusing import unfuse
from eightfold.graph.weights import BIAS, PRODUCTS, Weights

PER_CHANNEL_OPSET = 13

# A constant that is added to tokens is worth quantizing from this size, and this share of a model.
_SMALLEST_TABLE, _TABLE_SHARE = 64 << 10, 0.01

# Worth folding at any size, since the result may be a layer's weights.
_WEIGHT_PREPARATION = {
    *("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Identity", "Cast", "Slice", "Split"),
    *("Concat", "Mul", "Div", "Add", "Sub", "Sqrt", "Pow", "ReduceL2", "ReduceSum"),
}


def spelled_out(subscripts: str, ranks: list[int]) -> tuple[list[str], str | None]:
    """The terms and the result, with digits for the axes that `...` stands for."""
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    terms, widest = [], ""
    for term, rank in zip(inputs.split(","), ranks, strict=True):
        hidden = string.digits[: rank - len(term) + 3][::-1] if "..." in term else ""
        terms.append(term.replace("...", hidden))
        widest = max(widest, hidden, key=len)
    return terms, result.replace("...", widest) if arrow else None


def make_einsum_a_matmul(node: ir.Node, editor: Editor) -> None:
    """If constant weights replace the last axes of one input by axes of their own."""
    given, arrow, result = (
        node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    )
    if not arrow or sorted(map(is_constant, node.inputs)) != [False, True]:
        return
    data, weights = (1, 0) if is_constant(node.inputs[0]) else (0, 1)
    x, kernel, terms = operand(node, data), constant_of(node.inputs[weights]), given.split(",")
    left, right = terms[data], terms[weights]
    if "..." in left and (rank := rank_of(x)) is not None:
        (left,), spelled = spelled_out(f"{left}->{result}", [rank])
        result = spelled or ""
    kept = "".join(letter for letter in left if letter not in right)
    summed, made = left[len(kept) :], result[len(kept) :]
    is_dense = (left, result) == (kept + summed, kept + made) and kept and summed and made
    is_plain = sorted(right) == sorted(summed + made) and (kept + right).isalnum()
    if kernel is None or not (is_dense and is_plain and is_float(node.inputs[weights])):
        return
    if len(set(kept + right)) < len(kept + right):
        return
    kernel = kernel.transpose([right.index(letter) for letter in summed + made])
    sizes = [None] * len(summed) if x.shape is None else x.shape[len(kept) :]
    if any(a != b and 1 in (a, b) for a, b in zip(sizes, kernel.shape, strict=False)):
        return  # The sum broadcasts one side.
    rows, columns = math.prod(kernel.shape[: len(summed)]), kernel.shape[len(summed) :]

    def reshaped(value: ir.Value, sizes: tuple[int, ...]) -> ir.Value:
        shape = editor.constant(
            f"{node.name}/shape", np.array([0] * len(kept) + [*sizes], np.int64)
        )
        output = editor.add("Reshape", [value, shape], f"{node.name}/Reshape")
        output.dtype, output.shape = ir.DataType.FLOAT, ir.Shape([None] * len(kept) + [*sizes])
        return output

    matrix = editor.constant(f"{node.name}/weight", np.ascontiguousarray(kernel.reshape(rows, -1)))
    node.op_type = "MatMul"
    node.attributes.clear()
    node.replace_input_with(0, x if len(summed) == 1 else reshaped(x, (rows,)))
    node.replace_input_with(1, matrix)
    product = node.outputs[0]
    operand(node).dtype = product.dtype = ir.DataType.FLOAT
    if len(made) > 1:
        readers = list(product.uses())
        editor.reroute(product, reshaped(product, columns), readers)
        product.shape = ir.Shape([None] * len(kept) + [math.prod(columns)])


def normalized(model: ir.Model) -> ir.Model:
    """A copy with functions inlined, opset 13 and float32, constants folded, and shapes."""
    if found := quantized_node(model):
        raise ModelError(
            f"The model is already quantized: node {found.name!r} is a {found.op_type}. Pass the "
            "float model, or use `verify` to measure this one."
        )
    model = model.clone()
    declared_shapes = [value.shape and value.shape.copy() for value in model.graph.outputs]
    with _library_passes():
        passes.InlinePass()(model)
        require_opset(model, PER_CHANNEL_OPSET)
        _lift_constants(model)
        passes.ShapeInferencePass(strict_mode=False)(model)
        for other in _other_float_types(model):
            retype(model, other, ir.DataType.FLOAT)
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
        _lift_constants(model)
        passes.IdentityEliminationPass()(model)
        passes.RemoveUnusedNodesPass()(model)
        passes.RemoveUnusedOpsetsPass()(model)
        name_everything(model)
    for value, shape in zip(model.graph.outputs, declared_shapes, strict=True):
        value.shape = value.shape if shape is None else shape
    flatten(model)
    editor = Editor(model.graph)
    unfuse(editor)
    for node in model.graph:
        _assume_float_around_weights(node)
        if make_plain := _PLAINER.get(operator_of(node)):
            make_plain(node, editor)
    _look_up_position_tables(editor, weight_bytes(model))
    editor.finish()
    for node in model.graph:
        _assume_float_around_weights(node)
    return nested(model)


def require_opset(model: ir.Model, version: int) -> None:
    current = model.opset_imports.get("", version)
    if current < version:
        with _library_passes():
            version_converter.convert_version(model, version, fallback=True)
            name_everything(model)
        if model.opset_imports[""] < version:
            raise ModelError(
                f"The model uses opset {current}, and ONNX cannot upgrade it to {version}, which "
                f"this quantization needs. Export it again with opset {version} or later."
            )
    opset = onnx.helper.make_opsetid("", max(current, version))
    oldest_format = onnx.helper.find_min_ir_version_for([opset], ignore_unknown=True)
    model.ir_version = max(model.ir_version, oldest_format)


def _other_float_types(model: ir.Model) -> list[ir.DataType]:
    """A few float64 constants may be there for their precision, so only its layers count."""
    stored = {value.dtype for graph in model.graphs() for value in graph.initializers.values()}
    in_layers = {x.outputs[0].dtype for x in model.graph.all_nodes() if x.op_type in PRODUCTS}
    halves = [kind for kind in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) if kind in stored]
    return halves + [ir.DataType.DOUBLE] * (ir.DataType.DOUBLE in in_layers)


def _lift_constants(model: ir.Model) -> None:
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def _should_fold(node: ir.Node) -> bool | None:
    shape = node.outputs[0].shape
    if node.op_type == "ConstantOfShape":  # Exporters build the amounts of a Pad from short ones.
        return shape is not None and shape.is_static() and math.prod(shape.numpy()) <= 64
    return True if node.op_type in _WEIGHT_PREPARATION else None


def _assume_float_around_weights(node: ir.Node) -> None:
    """Inference stops at unknown operators, but float weights fix the types around them."""
    source = input_of(node, 0)
    if source is None or not node.outputs:
        return
    if Weights.all_of(node) and node.op_type != "Gather":
        source.dtype = node.outputs[0].dtype = ir.DataType.FLOAT
    elif node.outputs[0].dtype is None and source.dtype and operator_of(node) in ("Relu", "Clip"):
        node.outputs[0].dtype = source.dtype


def _look_up_position_tables(editor: Editor, model_bytes: int) -> None:
    """With fixed shapes, exporters fold an embedding of positions into a constant. Undo that."""
    for add in [node for node in editor.graph if operator_of(node) == "Add"]:
        for index, value in enumerate(add.inputs):
            if not (value and value.const_value and is_float(value)):
                continue
            if value.const_value.nbytes < max(_SMALLEST_TABLE, _TABLE_SHARE * model_bytes):
                continue
            table = value.const_value.numpy()
            if table.size > math.prod(table.shape[-2:]) or not abs(table).max() < SMALLEST_SENTINEL:
                continue
            rows = np.arange(math.prod(table.shape[:-1]), dtype=np.int32).reshape(table.shape[:-1])
            name = f"{add.name}/positions"
            stored = editor.constant(f"{name}/table", table.reshape(rows.size, -1))
            result = editor.add("Gather", [stored, editor.constant(f"{name}/rows", rows)], name)
            result.type, result.shape = value.type, value.shape
            add.replace_input_with(index, result)


def _fold_transpose(node: ir.Node, editor: Editor) -> None:
    """The library leaves this to keep tied weights stored once, which the writer sees to."""
    array, result = constant_of(node.inputs[0]), node.outputs[0]
    if array is not None and is_float(node.inputs[0]) and not result.is_graph_output():
        turned = array.transpose(node.attributes.get_ints("perm"))
        result.replace_all_uses_with(editor.constant(f"{result.name}/folded", turned))


def make_matmul_plain(node: ir.Node, editor: Editor) -> None:
    """Integer kernels need their weights on the right, as one matrix."""
    for index, array in enumerate(map(constant_of, node.inputs)):
        has_spare_axes = array is not None and array.ndim > 2 and set(array.shape[:-2]) == {1}
        if (
            array is not None
            and has_spare_axes
            and array.ndim <= (rank_of(node.inputs[1 - index]) or 0)
        ):
            editor.set_constant(node, index, array.reshape(array.shape[-2:]), "weight")
    if _has_weights_on_left(node) and (rank := rank_of(node.inputs[1]) or 0) > 1:
        _swap_operands(node, editor, [*range(rank - 2), rank - 1, rank - 2])


def _has_weights_on_left(node: ir.Node) -> bool:
    left, right = node.inputs[:2]
    return is_constant(left) and is_float(left) and rank_of(left) == 2 and not is_constant(right)


def _swap_operands(node: ir.Node, editor: Editor, turn: list[int]) -> None:
    """W @ x = (x' @ W')', where ' swaps the last two axes."""

    def turned(value: ir.Value) -> ir.Value:
        result = editor.add("Transpose", [value], f"{node.name}/Transpose", perm=turn)
        result.dtype = value.dtype = ir.DataType.FLOAT
        result.shape = value.shape and ir.Shape([value.shape[axis] for axis in turn])
        return result

    (weights, x), product = (operand(node), operand(node, 1)), node.outputs[0]
    readers = list(product.uses())
    node.replace_input_with(0, turned(x))
    node.replace_input_with(1, weights)
    editor.set_constant(node, 1, np.asarray(constant_of(weights)).T, "weight")
    result, shape = turned(product), product.shape
    editor.reroute(product, result, readers)
    product.shape, result.shape = shape and ir.Shape([shape[axis] for axis in turn]), shape


def _make_gemm_plain(node: ir.Node, editor: Editor) -> None:
    """Integer kernels need alpha and beta of one, and a bias with one value for each channel."""
    bias = constant_of(input_of(node, BIAS))
    if _has_weights_on_left(node) and (bias is not None or not input_of(node, BIAS)):
        _swap_operands(node, editor, [1, 0])
        flags = {"transA": "transB", "transB": "transA"}
        old = {name: node.attributes.get_int(other, 0) for name, other in flags.items()}
        node.attributes.update({name: ir.AttrInt64(name, flag) for name, flag in old.items()})
        if bias is not None:
            editor.set_constant(node, BIAS, np.atleast_2d(bias).T, "bias")
    if not (weights := Weights.of(node)):
        return
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        editor.set_constant(node, weights.index, weights.array * np.float32(alpha), "weight")
        del node.attributes["alpha"]
    bias, channels = constant_of(input_of(node, BIAS)), weights.shape[weights.axis]
    if input_of(node, BIAS) is None:
        node.attributes.pop("beta", None)  # It would scale a bias that is folded in later.
    elif bias is not None and (bias.ndim < 2 or len(bias) == 1):
        beta = np.float32(node.attributes.get_float("beta", 1.0))
        editor.set_constant(node, BIAS, np.resize(bias, channels) * beta, "bias")
        node.attributes.pop("beta", None)


def _make_mean_a_pooling(node: ir.Node, editor: Editor) -> None:
    """A mean over an image's height and width has integer kernels only as GlobalAveragePool."""
    if rank_of(node.inputs[0]) != 4 or sorted(axis % 4 for axis in reduced_axes(node)) != [2, 3]:
        return
    if not is_float(mean := node.outputs[0]):
        return
    keeps_axes = node.attributes.get_int("keepdims", 1)
    node.op_type = "GlobalAveragePool"
    node.attributes.clear()
    node.resize_inputs(1)
    if not keeps_axes:
        readers = list(mean.uses())
        flat = editor.add("Flatten", [mean], f"{node.name}/Flatten")
        flat.type, flat.shape = mean.type, mean.shape
        editor.reroute(mean, flat, readers)
        mean.shape = ir.Shape([*(flat.shape or [None, None]), 1, 1])


def _make_pooling_plain(node: ir.Node, _: Editor) -> None:
    """Drop the settings that change nothing, but that the integer kernel gets wrong or refuses."""
    attributes = node.attributes
    if set(attributes.get_ints("dilations", [1])) == {1}:
        attributes.pop("dilations", None)
    if not is_padded(node):
        attributes.pop("count_include_pad", None)


_PLAINER = {
    "AveragePool": _make_pooling_plain,
    "Einsum": make_einsum_a_matmul,
    "Gemm": _make_gemm_plain,
    "MatMul": make_matmul_plain,
    "ReduceMean": _make_mean_a_pooling,
    "Transpose": _fold_transpose,
}


@contextmanager
def _library_passes() -> Iterator[None]:
    """Keep the libraries' routine warnings out of the user's log, and word their failures."""
    loggers = [logging.getLogger(name) for name in ("onnx_ir", "onnxscript")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    except (RuntimeError, onnx.checker.ValidationError) as cause:
        raise ModelError(
            f"The model's graph is not valid ONNX: {cause.__cause__ or cause}. Check it with "
            "onnx.checker, and export it again."
        ) from cause
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
