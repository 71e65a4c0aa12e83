"""The inputs that each dot product of a weighted layer reads."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from eightfold.arithmetic import Array
from eightfold.graph.weights import Weights


def windows(conv: Weights, x: Array) -> Array:
    """A view of a convolution's input, with the axes (batch, *positions, *taps, channels)."""
    kernel = np.array(conv.shape[2:])
    attributes, rank = conv.node.attributes, len(kernel)
    strides = np.array(attributes.get_ints("strides", [1] * rank))
    dilations = np.array(attributes.get_ints("dilations", [1] * rank))
    spans = (kernel - 1) * dilations + 1
    before, after = np.reshape(attributes.get_ints("pads", [0] * 2 * rank), (2, rank))
    if (mode := attributes.get_string("auto_pad", "NOTSET")).startswith("SAME"):
        sizes = np.array(x.shape[2:])
        total = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        after = total - before
    padded = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *zip(before, after, strict=True), (0, 0)])
    view = sliding_window_view(padded, tuple(spans), axis=tuple(range(1, rank + 1)))  # type: ignore[call-overload]
    steps = [slice(None, None, step) for step in (1, *strides, 1, *dilations)]
    return np.moveaxis(view[tuple(steps)], rank + 1, -1)


def matrix_rows(product: Weights, x: Array) -> Array:
    """A MatMul's or Gemm's input, with the axes (positions, channels)."""
    return x.T if product.node.attributes.get_int("transA", 0) else x.reshape(-1, x.shape[-1])
