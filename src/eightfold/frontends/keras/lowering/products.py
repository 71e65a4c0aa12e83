"""Lowers matrix products to MatMul, the only form that runtimes have integer kernels for."""

import math
import string
from typing import Any

import numpy as np
from keras import ops

from eightfold.frontends.keras.calls import attend
from eightfold.frontends.keras.lowering.elementwise import builder_for, cast
from eightfold.frontends.keras.lowering.shapes import reshape
from eightfold.frontends.keras.lowering.spectra import float_product, is_filter_bank
from eightfold.frontends.keras.registry import lowers
from eightfold.frontends.keras.tensor import Tensor, Untraceable, as_array, builder_of
from eightfold.graph.plain_forms import spelled_out


@lowers("matmul")
def matmul(x1: Any, x2: Any) -> Tensor:
    if is_filter_bank(x1, x2):
        return float_product(x1, x2)
    builder = builder_for(x1, x2)
    left, right = (cast(builder.tensor(x), "float32") for x in (x1, x2))
    product = left.onnx("MatMul", right)
    if not builder_of(x2):
        builder.kernels[builder.nodes[-1]] = x2, (1,)
    return product


@lowers("dot")
def dot(x1: Any, x2: Any) -> Tensor:
    return matmul(x1, x2) if len(x2.shape) < 3 else tensordot(x1, x2, ([-1], [-2]))


@lowers("outer")
def outer(x1: Any, x2: Any) -> Any:
    return ops.multiply(ops.reshape(x1, (-1, 1)), ops.reshape(x2, (1, -1)))


@lowers("tensordot")
def tensordot(x1: Any, x2: Any, axes: Any = 2) -> Tensor:
    if isinstance(axes, int):
        axes = range(-axes, 0), range(axes)
    left, right = list(string.ascii_lowercase[: x1.ndim]), list(string.ascii_uppercase[: x2.ndim])
    for ours, theirs in zip(*map(np.atleast_1d, axes), strict=True):
        right[theirs] = left[ours]
    result = [letter for letter in left + right if (letter in left) != (letter in right)]
    return einsum(f"{''.join(left)},{''.join(right)}->{''.join(result)}", x1, x2)


@lowers("einsum")
def einsum(subscripts: str, *operands: Any, **_: Any) -> Tensor:
    builder = builder_for(operands)
    terms, result = spelled_out(subscripts, [len(x.shape) for x in operands])
    if len(terms) == 2 and result is not None:
        # Keras's attention with dropout multiplies keys by queries, and transposes the result. With
        # the queries first, it is found as attention. Saved statistics know the other order.
        is_turned = len(result) > 2 and result[-1] not in terms[1] and result[-2] not in terms[0]
        is_attention = builder.trains and is_turned and builder_of(operands[1])
        if is_attention or not builder_of(operands[0]):
            terms, operands = terms[::-1], operands[::-1]
        letters = "".join(terms) + result
        if all(len(set(t)) == len(t) for t in terms) and all(letters.count(c) > 1 for c in letters):
            return _einsum_as_matmul(operands[0], operands[1], terms[0], terms[1], result)
    return builder.node("Einsum", *operands, equation=subscripts)[0]


def _einsum_as_matmul(x: Tensor, y: Any, left: str, right: str, result: str) -> Tensor:
    shared = [c for c in result if c in left and c in right]
    summed = [c for c in right if c not in result]
    rows = [c for c in left if c not in right]
    columns = [c for c in right if c not in left]
    sizes = dict(zip(right, y.shape, strict=True)) | dict(zip(left, x.shape, strict=True))

    def arranged(operand: Any, term: str, *groups: list[str]) -> Any:
        axes = [term.index(letter) for group in groups for letter in group]
        own = dict(zip(term, operand.shape, strict=True))
        shape = [math.prod(own[letter] for letter in group) for group in groups]
        if not isinstance(operand, Tensor):
            return np.ascontiguousarray(as_array(operand).transpose(axes).reshape(shape))
        moved = operand.transposed(axes)
        return moved if all(len(group) == 1 for group in groups) else reshape(moved, shape)

    batch = [[letter] for letter in shared]
    row_groups = [rows] if shared or not rows else [[letter] for letter in rows]
    product = matmul(
        arranged(x, left, *batch, *row_groups, summed), arranged(y, right, *batch, summed, columns)
    )
    if not builder_of(y) and not shared:
        x.builder.kernels[x.builder.nodes[-1]] = y, tuple(map(right.index, columns))
    if len(columns) != 1 or any(len(group) != 1 for group in row_groups):
        kept = len(shared) if shared or not rows else len(rows)
        rest = [sizes[letter] for letter in (shared + rows + columns)[kept:]]
        product = reshape(product, [*product.shape[:kept], *rest])
    return product.transposed([(shared + rows + columns).index(letter) for letter in result])


@lowers("dot_product_attention")
def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: Any = None,
    attn_logits_soft_cap: Any = None,
) -> Any:
    if attn_logits_soft_cap is not None:
        raise Untraceable("there is no lowering for attention with a soft cap")
    key, value = (ops.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    return attend(scaled, key, value, mask=mask, bias=bias, causal=is_causal)
