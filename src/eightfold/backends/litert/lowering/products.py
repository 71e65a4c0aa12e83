"""Lowers MatMul, Gemm and Einsum, with constant weights or with two activations."""

from dataclasses import replace

import onnx_ir as ir

from eightfold.backends.litert.lowering.builder import (
    Builder,
    Unsupported,
    View,
    lowers,
    product,
    setting,
)
from eightfold.backends.litert.lowering.elementwise import apply, is_dynamic
from eightfold.backends.litert.lowering.reductions import reduced
from eightfold.backends.litert.lowering.shapes import squeezed
from eightfold.backends.litert.model import DYNAMIC_RANGE
from eightfold.graph.plain_forms import spelled_out

_MAX_RANK = 6  # XNNPACK accepts a matrix product of higher rank, and then fails to load it.


def emit_matmul(
    b: Builder, x: View, y: View, dynamic: bool = False, bias: View | None = None
) -> View:
    if x.rank == 1:
        result = emit_matmul(b, b.reshaped(x, [1, *x.sizes]), y, dynamic, bias)
        return squeezed(b, result, [max(result.rank - 2, 0)])
    if y.rank == 1:
        result = emit_matmul(b, x, b.reshaped(y, [*y.sizes, 1]), dynamic, bias)
        return squeezed(b, result, [result.rank - 1])
    if y.rank == 2 and x.rank > _MAX_RANK:
        rows = b.reshaped(x, [product(x.sizes[:-1]), x.sizes[-1]])
        return b.reshaped(emit_matmul(b, rows, y, dynamic, bias), [*x.sizes[:-1], y.sizes[1]])
    if y.is_constant and y.rank == 2:
        x = replace(x, sizes=(*x.sizes[:-1], y.sizes[0]))
        x = b.arranged(x, sorted(x.order, key=(x.rank - 1).__eq__))
        options = {"keepNumDims": x.rank > 2, "fusedActivationFunction": "NONE"}
        options |= {DYNAMIC_RANGE: True} if dynamic else {}
        operands, sizes = [x, b.arranged(y, (1, 0)), bias], [*x.sizes[:-1], y.sizes[1]]
        return b.emit("FULLY_CONNECTED", operands, sizes, x.order, **options)
    rank = max(x.rank, y.rank)
    batches = zip(*((1,) * (rank - each.rank) + each.sizes[:-2] for each in (x, y)), strict=True)
    sizes = [*map(b.broadcast, batches), x.sizes[-2], y.sizes[-1]]
    # BATCH_MATMUL can read its second operand transposed, which saves attention a TRANSPOSE.
    adj_y = y.axis(-1) < y.axis(-2)
    order = (*range(y.rank - 2), y.rank - 1, y.rank - 2) if adj_y else None
    result = b.emit("BATCH_MATMUL", [b.arranged(x), b.arranged(y, order)], sizes, adjY=adj_y)
    return apply(b, "ADD", result, bias) if bias else result


@lowers("MatMul")
def _matmul(b: Builder, node: ir.Node, x: View, y: View) -> View:
    return emit_matmul(b, x, y, is_dynamic(node.inputs[0]))


@lowers("Gemm")
def _gemm(b: Builder, node: ir.Node, x: View, y: View, bias: View | None = None) -> View:
    if (x.rank, y.rank) != (2, 2):
        raise Unsupported("its operands are not matrices")
    x = x.transposed((1, 0)) if setting(node, "transA") else x
    y = y.transposed((1, 0)) if setting(node, "transB") else y
    alpha, beta = setting(node, "alpha", 1.0), setting(node, "beta", 1.0)
    dynamic = is_dynamic(node.inputs[0])
    if bias and bias.is_constant and bias.sizes == y.sizes[1:] and alpha == beta == 1:
        return emit_matmul(b, x, y, dynamic, bias)
    result = emit_matmul(b, x, y, dynamic)
    result = result if alpha == 1 else apply(b, "MUL", result, alpha)
    bias = bias if beta == 1 else bias and apply(b, "MUL", bias, beta)
    return apply(b, "ADD", result, bias) if bias else result


@lowers("Einsum")
def _einsum(b: Builder, node: ir.Node, *operands: View) -> View:
    terms, result = spelled_out(setting(node, "equation"), [x.rank for x in operands])
    if result is None or len(terms) > 2 or any(len(set(term)) < len(term) for term in terms):
        raise Unsupported("only sums of one or two operands, with a stated result, are lowered")
    views = list(operands)
    for at, term in enumerate(terms):
        others = result + "".join(terms[:at] + terms[at + 1 :])
        if alone := [axis for axis, letter in enumerate(term) if letter not in others]:
            views[at] = squeezed(b, reduced(b, "SUM", views[at], alone), alone)
            terms[at] = "".join(letter for letter in term if letter in others)
    whole, letters = (
        (views[0], terms[0]) if len(views) == 1 else _contracted(b, views, terms, result)
    )
    return whole.transposed([letters.index(letter) for letter in result])


def _contracted(b: Builder, views: list[View], terms: list[str], result: str) -> tuple[View, str]:
    """Lower a two-operand Einsum to a batched MatMul. Return the result and its subscripts."""
    shared, rows, columns = (
        "".join(letter for letter in result if (letter in terms[0], letter in terms[1]) == has)
        for has in ((True, True), (True, False), (False, True))
    )
    summed = "".join(letter for letter in terms[0] if letter not in result)
    matrices, kept = [], []
    for view, term, groups in zip(views, terms, ((rows, summed), (summed, columns)), strict=True):
        size = dict(zip(term, view.sizes, strict=True)).__getitem__
        view = view.transposed([term.index(letter) for letter in shared + "".join(groups)])
        merged = [product(map(size, group)) for group in groups]
        matrices.append(b.reshaped(view, [*map(size, shared), *merged]))
        kept += [size(letter) for letter in rows + columns if letter in term]
    whole = emit_matmul(b, matrices[0], matrices[1])
    return b.reshaped(whole, [*whole.sizes[:-2], *kept]), shared + rows + columns
