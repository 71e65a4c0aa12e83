"""The inputs that each dot product of a weighted layer reads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from eightfold.arithmetic import Array
from eightfold.graph.weights import Weights


def geometry(conv: Weights, sizes: Sequence[int]) -> tuple[Array, Array, Array, Array]:
    """A convolution's strides, dilations, and padding before and after, for each spatial axis."""
    attributes, rank = conv.node.attributes, len(sizes)
    strides = np.array(attributes.get_ints("strides", [1] * rank))
    dilations = np.array(attributes.get_ints("dilations", [1] * rank))
    before, after = np.reshape(attributes.get_ints("pads", [0] * 2 * rank), (2, rank))
    if (mode := attributes.get_string("auto_pad", "NOTSET")).startswith("SAME"):
        spans, size = (np.array(conv.shape[2:]) - 1) * dilations + 1, np.array(sizes)
        total = np.maximum((-(-size // strides) - 1) * strides + spans - size, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        after = total - before
    return strides, dilations, before, after


def windows(conv: Weights, x: Array) -> Array:
    """A view of a convolution's input, with the axes (batch, *positions, *taps, channels)."""
    strides, dilations, before, after = geometry(conv, x.shape[2:])
    spans, rank = (np.array(conv.shape[2:]) - 1) * dilations + 1, len(strides)
    padded = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *zip(before, after, strict=True), (0, 0)])
    view = sliding_window_view(padded, tuple(spans), axis=tuple(range(1, rank + 1)))
    steps = [slice(None, None, step) for step in (1, *strides, 1, *dilations)]
    return np.moveaxis(view[tuple(steps)], rank + 1, -1)


def matrix_rows(product: Weights, x: Array) -> Array:
    """A MatMul's or Gemm's input, with the axes (positions, channels)."""
    return x.T if product.node.attributes.get_int("transA", 0) else x.reshape(-1, x.shape[-1])
