"""PyTorch's fused attention, step by step as it is exported, so that training can round it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional as F


def attention(
    *args: Any, products: Mapping[str, Callable[..., Any]] | None = None, **kwargs: Any
) -> Any:
    """`scaled_dot_product_attention`, with the simulated `products` in place of its own."""
    if not products:
        return F.scaled_dot_product_attention(*args, **kwargs)

    def multiply(role: str, left: Any, right: Any) -> Any:
        return products[role](torch.matmul, left, right) if role in products else left @ right

    return _in_steps(multiply, *args, **kwargs)


def _in_steps(
    multiply: Callable[[str, Any, Any], Any],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        repeats = query.shape[-3] // key.shape[-3]
        key, value = (x.repeat_interleave(repeats, -3) for x in (key, value))
    root = math.sqrt(query.shape[-1] ** -0.5 if scale is None else scale)
    scores = multiply("scores", query * root, key.transpose(-2, -1) * root)
    if is_causal:
        attn_mask = torch.ones_like(scores[(0,) * (scores.ndim - 2)], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    probabilities = F.dropout(scores.masked_fill(sees_nothing, 0).softmax(-1), dropout_p)
    return multiply("probabilities", probabilities.to(value.dtype), value).masked_fill(
        sees_nothing, 0
    )
