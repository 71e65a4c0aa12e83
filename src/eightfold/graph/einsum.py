"""Reads Einsum equations, and rewrites a dense layer's as a MatMul, which has integer kernels."""

from __future__ import annotations

import math
import string

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import Editor, constant_of, is_constant, is_float, operand, rank_of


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
