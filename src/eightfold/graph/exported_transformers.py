"""Removes work that PyTorch's exporter adds to a transformer's attention and normalization."""

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import Editor, operand, operator_of, rank_of, recast, sole_consumer

_TO_COLUMNS = (0, 1, 3, 2)


def share_grouped_heads(editor: Editor) -> None:
    """Have the query heads of a group read one copy of their keys and values.

    Grouped-query attention is exported with a copy of the whole cache for each query head. Stacking
    a group's queries as the rows of one matrix gives the same products with no copy.
    """
    for product in [node for node in editor.graph if operator_of(node) == "MatMul"]:
        right = operand(product, 1)
        turn = right.producer() if operator_of(right.producer()) == "Transpose" else None
        if turn and tuple(turn.attributes.get_ints("perm", ())) != _TO_COLUMNS:
            continue
        repeated = operand(turn) if turn else right
        if (cache := _before_repeat(repeated)) is None or rank_of(operand(product)) != 4:
            continue
        assert cache.shape is not None and repeated.shape is not None
        name, groups, readers = product.name, cache.shape[1], list(product.outputs[0].uses())
        if turn:
            cache = editor.add("Transpose", [cache], f"{name}/keys", perm=_TO_COLUMNS)
            cache.type = right.type
        product.replace_input_with(0, _with_heads(editor, operand(product), groups, f"{name}/in"))
        product.replace_input_with(1, cache)
        result = _with_heads(editor, product.outputs[0], repeated.shape[1], f"{name}/out")
        result.shape, product.outputs[0].shape = product.outputs[0].shape, ir.Shape([None] * 4)
        editor.reroute(product.outputs[0], result, readers)


def _before_repeat(value: ir.Value) -> ir.Value | None:
    """The (batch, groups, tokens, channels) tensor that `value` repeats for each query head."""
    chain = [value]
    for operator in ("Reshape", "Expand", "Unsqueeze"):
        node = chain[-1].producer()
        if node is None or operator_of(node) != operator:
            return None
        chain.append(operand(node))
    heads, expanded, single, cache = ([*(x.shape or ())] for x in chain)
    if [*map(len, (heads, expanded, single, cache))] != [4, 5, 5, 4] or single[2] != 1:
        return None
    groups, repeats = cache[1], expanded[2]
    if not (isinstance(groups, int) and isinstance(repeats, int) and expanded[1] == groups):
        return None
    return chain[-1] if (heads[1], heads[3]) == (groups * repeats, cache[3]) else None


def _with_heads(editor: Editor, value: ir.Value, heads: object, name: str) -> ir.Value:
    """Reshape (batch, any heads, rows, columns) to that many heads, by changing the rows."""
    shape = editor.constant(f"{name}/shape", np.array([0, heads, -1, 0], np.int64))
    result = editor.add("Reshape", [value, shape], name)
    result.type, result.shape = value.type, ir.Shape([None] * 4)
    return result


def divide_by_roots(editor: Editor) -> None:
    """Write x * (1 / sqrt(v)) as x / sqrt(v), the form of RMSNorm that runtimes fuse."""
    for inverse in [node for node in editor.graph if operator_of(node) == "Reciprocal"]:
        root, product = operand(inverse), sole_consumer(inverse.outputs[0])
        if product and (operator_of(root.producer()), operator_of(product)) == ("Sqrt", "Mul"):
            other = operand(product, 1 - product.inputs.index(inverse.outputs[0]))
            recast(product, "Div", [other, root])
