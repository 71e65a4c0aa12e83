"""Rewrites the exporters' many forms of a layer to the canonical one that has integer kernels."""

import math
import string

import numpy as np
import onnx_ir as ir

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
    recast,
    reduced_axes,
)
from eightfold.graph.folding import SMALLEST_SENTINEL
from eightfold.graph.weights import BIAS, Weights

# A position table is worth quantizing from this many bytes, and this fraction of the model.
_SMALLEST_TABLE, _TABLE_SHARE = 64 << 10, 0.01
# A stack with fewer weights, or with narrower matrices, would save less than its lookup takes.
_SMALLEST_STACK, _NARROWEST_MATRIX = 4096, 8


def make_plain(node: ir.Node, editor: Editor) -> None:
    if rewrite := _CANONICALIZERS.get(operator_of(node)):
        rewrite(node, editor)


def spelled_out(subscripts: str, ranks: list[int]) -> tuple[list[str], str | None]:
    """An einsum's input terms and output term, with digits for the axes that `...` stands for."""
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    terms, widest = [], ""
    for term, rank in zip(inputs.split(","), ranks, strict=True):
        hidden = string.digits[: rank - len(term) + 3][::-1] if "..." in term else ""
        terms.append(term.replace("...", hidden))
        widest = max(widest, hidden, key=len)
    return terms, result.replace("...", widest) if arrow else None


def _make_einsum_a_matmul(node: ir.Node, editor: Editor) -> None:
    """Rewrite an Einsum as a MatMul, if it contracts an input's last axes with constant weights."""
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    given, arrow, result = equation.partition("->")
    if not arrow or sorted(map(is_constant, node.inputs)) != [False, True]:
        return
    data, weights = (1, 0) if is_constant(node.inputs[0]) else (0, 1)
    x, kernel, terms = operand(node, data), constant_of(node.inputs[weights]), given.split(",")
    left, right = terms[data], terms[weights]
    if "..." in left and (rank := rank_of(x)) is not None:
        (left,), expanded = spelled_out(f"{left}->{result}", [rank])
        result = expanded or ""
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
        return  # A contracted axis is broadcast, which MatMul cannot do.
    rows, columns = math.prod(kernel.shape[: len(summed)]), kernel.shape[len(summed) :]

    def reshaped(value: ir.Value, sizes: tuple[int, ...]) -> ir.Value:
        target = np.array([0] * len(kept) + [*sizes], np.int64)
        shape = editor.constant(f"{node.name}/shape", target)
        output = editor.add("Reshape", [value, shape], f"{node.name}/Reshape")
        output.dtype, output.shape = ir.DataType.FLOAT, ir.Shape([None] * len(kept) + [*sizes])
        return output

    matrix = editor.constant(f"{node.name}/weight", np.ascontiguousarray(kernel.reshape(rows, -1)))
    recast(node, "MatMul", [x if len(summed) == 1 else reshaped(x, (rows,)), matrix])
    product = node.outputs[0]
    operand(node).dtype = product.dtype = ir.DataType.FLOAT
    if len(made) > 1:
        readers = list(product.uses())
        editor.reroute(product, reshaped(product, columns), readers)
        product.shape = ir.Shape([None] * len(kept) + [math.prod(columns)])


def look_up_position_tables(editor: Editor, model_bytes: int) -> None:
    """Turn constant-folded position embeddings back into Gathers, so they can be quantized."""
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


def look_up_stacked_matrices(editor: Editor) -> None:
    """Store each stack of matrices that a MatMul reads, such as experts, as an embedding table.

    The table has a row for each matrix and output channel, so each of those gets its own scale.
    """
    for node in [node for node in editor.graph if operator_of(node) == "MatMul"]:
        for index in (0, 1):
            value = operand(node, index)
            has_inputs_last, maker = index == 0, value.producer()
            if maker and _swaps_last_axes(maker):
                value, has_inputs_last = operand(maker), not has_inputs_last
                maker = value.producer()
            if _is_stack(value) and not is_constant(node.inputs[1 - index]):
                _look_up_whole_stack(node, index, editor)
            elif maker and _picks_matrices(maker):
                _look_up_rows_of_matrices(maker, has_inputs_last, editor)


def _picks_matrices(node: ir.Node) -> bool:
    is_gather = operator_of(node) == "Gather" and node.attributes.get_int("axis", 0) in (0, -3)
    if operator_of(node) == "GatherND":  # PyTorch writes `stack[picks]` so, with an axis of 1.
        shape = operand(node, 1).shape
        is_gather = bool(shape and shape[-1] == 1 and not node.attributes.get_int("batch_dims", 0))
    return is_gather and _is_stack(operand(node))


def _swaps_last_axes(node: ir.Node) -> bool:
    order = list(node.attributes.get_ints("perm", [])) if operator_of(node) == "Transpose" else []
    return order == _last_axes_swapped(len(order))


def _last_axes_swapped(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _is_stack(value: ir.Value) -> bool:
    stack = value.const_value if is_float(value) else None
    if stack is None or len(stack.shape) != 3 or stack.size < _SMALLEST_STACK:
        return False
    return min(stack.shape.numpy()[1:]) >= _NARROWEST_MATRIX


def _look_up_whole_stack(product: ir.Node, index: int, editor: Editor) -> None:
    stack, name = operand(product, index), f"{product.name}/stack"
    every = editor.constant(f"{name}/every", np.arange(len(np.asarray(constant_of(stack)))))
    gather = editor.node("Gather", [stack, every], name)
    gather.metadata_props.update(product.metadata_props)  # The rules for its module still apply.
    gather.outputs[0].type, gather.outputs[0].shape = stack.type, stack.shape
    product.replace_input_with(index, gather.outputs[0])
    _look_up_rows_of_matrices(gather, index == 0, editor)


def _look_up_rows_of_matrices(gather: ir.Node, has_inputs_last: bool, editor: Editor) -> None:
    """Have a Gather of matrices pick each matrix's rows out of one table of all their rows."""
    stack, picks = np.asarray(constant_of(gather.inputs[0])), operand(gather, 1)
    name, matrices, rank = gather.name, gather.outputs[0], rank_of(picks)
    if picks.dtype is None or (rank is None and not has_inputs_last):
        return
    stack = stack if has_inputs_last else stack.swapaxes(1, 2)
    channels = np.arange(stack.shape[1], dtype=picks.dtype.numpy())
    steps = [("Mul", np.array(len(channels), channels.dtype)), ("Add", channels)]
    if gather.op_type == "Gather":
        steps.insert(0, ("Unsqueeze", np.array([-1], np.int64)))
    elif rank:
        rank -= 1
    for operator, constant in steps:
        inputs = [picks, editor.constant(f"{name}/{operator}/by", constant)]
        picks = editor.add(operator, inputs, f"{name}/{operator}")
        picks.dtype = ir.DataType.from_numpy(channels.dtype)
    editor.set_constant(gather, 0, stack.reshape(-1, stack.shape[2]), "table")
    recast(gather, "Gather", [operand(gather), picks])
    if rank is not None and not has_inputs_last:
        readers, order = list(matrices.uses()), _last_axes_swapped(rank + 2)
        result = editor.add("Transpose", [matrices], f"{name}/Transpose", perm=order)
        editor.reroute(matrices, result, readers)
        result.dtype, result.shape, matrices.shape = ir.DataType.FLOAT, matrices.shape, None


def _fold_constant_transpose(node: ir.Node, editor: Editor) -> None:
    """Fold a Transpose of a constant. The Q/DQ writer stores tied weights only once anyway."""
    array, result = constant_of(node.inputs[0]), node.outputs[0]
    if array is not None and is_float(node.inputs[0]) and not result.is_graph_output():
        transposed = array.transpose(node.attributes.get_ints("perm"))
        result.replace_all_uses_with(editor.constant(f"{result.name}/folded", transposed))


def _canonicalize_matmul(node: ir.Node, editor: Editor) -> None:
    """Give a MatMul its weights as one matrix on the right, as integer kernels need."""
    for index, array in enumerate(map(constant_of, node.inputs)):
        if array is None or set(array.shape[:-2]) != {1}:
            continue
        if array.ndim <= (rank_of(node.inputs[1 - index]) or 0):
            editor.set_constant(node, index, array.reshape(array.shape[-2:]), "weight")
    if _has_weights_on_left(node) and (rank := rank_of(node.inputs[1])):
        _move_weights_to_right(node, editor, [*range(rank - 2), rank - 1, rank - 2][:rank])


def _has_weights_on_left(node: ir.Node) -> bool:
    left, right = node.inputs[:2]
    return is_constant(left) and is_float(left) and rank_of(left) == 2 and not is_constant(right)


def _move_weights_to_right(node: ir.Node, editor: Editor, order: list[int]) -> None:
    """Move weights to the right by W @ x = (x' @ W')', where ' swaps the last two axes."""

    def transposed(value: ir.Value) -> ir.Value:
        result = editor.add("Transpose", [value], f"{node.name}/Transpose", perm=order)
        result.dtype = value.dtype = ir.DataType.FLOAT
        result.shape = value.shape and ir.Shape([value.shape[axis] for axis in order])
        return result

    (weights, x), product = (operand(node), operand(node, 1)), node.outputs[0]
    readers = list(product.uses())
    node.replace_input_with(0, transposed(x))
    node.replace_input_with(1, weights)
    editor.set_constant(node, 1, np.asarray(constant_of(weights)).T, "weight")
    result, shape = transposed(product), product.shape
    editor.reroute(product, result, readers)
    product.shape, result.shape = shape and ir.Shape([shape[axis] for axis in order]), shape


def _canonicalize_gemm(node: ir.Node, editor: Editor) -> None:
    """Give a Gemm alpha and beta of 1 and a per-channel bias, as integer kernels need."""
    bias = constant_of(input_of(node, BIAS))
    if _has_weights_on_left(node) and (bias is not None or not input_of(node, BIAS)):
        _move_weights_to_right(node, editor, [1, 0])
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
        node.attributes.pop("beta", None)  # Beta would scale a bias that is folded in later.
    elif bias is not None and (bias.ndim < 2 or len(bias) == 1):
        beta = np.float32(node.attributes.get_float("beta", 1.0))
        editor.set_constant(node, BIAS, np.resize(bias, channels) * beta, "bias")
        node.attributes.pop("beta", None)


def _make_mean_a_pooling(node: ir.Node, editor: Editor) -> None:
    """Rewrite a mean over height and width as GlobalAveragePool, which has integer kernels."""
    if rank_of(node.inputs[0]) != 4 or sorted(axis % 4 for axis in reduced_axes(node)) != [2, 3]:
        return
    if not is_float(mean := node.outputs[0]):
        return
    keeps_axes = node.attributes.get_int("keepdims", 1)
    recast(node, "GlobalAveragePool", [operand(node)])
    if not keeps_axes:
        readers = list(mean.uses())
        flat = editor.add("Flatten", [mean], f"{node.name}/Flatten")
        flat.type, flat.shape = mean.type, mean.shape
        editor.reroute(mean, flat, readers)
        mean.shape = ir.Shape([*(flat.shape or [None, None]), 1, 1])


def _drop_noop_pool_attributes(node: ir.Node, _: Editor) -> None:
    """Drop pooling attributes that have no effect, but that the integer kernel mishandles."""
    attributes = node.attributes
    if set(attributes.get_ints("dilations", [1])) == {1}:
        attributes.pop("dilations", None)
    if not is_padded(node):
        attributes.pop("count_include_pad", None)


_CANONICALIZERS = {
    "AveragePool": _drop_noop_pool_attributes,
    "Einsum": _make_einsum_a_matmul,
    "Gemm": _canonicalize_gemm,
    "MatMul": _canonicalize_matmul,
    "ReduceMean": _make_mean_a_pooling,
    "Transpose": _fold_constant_transpose,
}
