"""Lowers convolutions and pooling, which LiteRT does on channels-last images alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.backends.litert.lowering.builder import (
    FLOAT,
    Builder,
    Free,
    Size,
    Unsupported,
    View,
    lowers,
    product,
    quotient,
    setting,
)
from eightfold.backends.litert.lowering.elementwise import apply, is_dynamic
from eightfold.backends.litert.lowering.reductions import reduced
from eightfold.backends.litert.lowering.shapes import padded
from eightfold.backends.litert.model import DYNAMIC_RANGE
from eightfold.graph.editing import operand, operator_of

NHWC = (0, 2, 3, 1)
_LOWEST = float(np.finfo(FLOAT).min)


def as_image(b: Builder, x: View, order: Sequence[int] = NHWC) -> View:
    """`x` as a 4-D tensor in `order`. A 1-D sequence becomes an image of height 1."""
    if x.rank not in (3, 4):
        raise Unsupported("LiteRT's integer kernels work on one or two spatial axes")
    return b.arranged(b.reshaped(x, [*x.sizes[:2], *[1] * (4 - x.rank), *x.sizes[2:]]), order)


def in_rank_of(b: Builder, image: View, x: View) -> View:
    return b.reshaped(image, [*image.sizes[:2], *image.sizes[6 - x.rank :]])


@dataclass(frozen=True)
class Window:
    """A kernel's size (`taps`), stride, dilation and padding along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    pads: tuple[int, int]

    @classmethod
    def of(cls, node: ir.Node, taps: Sequence[Any]) -> list["Window"]:
        rank = len(taps)
        strides, dilations = (setting(node, name, [1] * rank) for name in ("strides", "dilations"))
        pads = setting(node, "pads", [0] * 2 * rank)
        each = zip(taps, strides, dilations, zip(pads, pads[rank:], strict=False), strict=True)
        return [cls(1, 1, 1, (0, 0))] * (2 - rank) + [cls(*parts) for parts in each]

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def same(self, size: Size) -> tuple[int, int] | None:
        """LiteRT's SAME padding as (before, after), or `None` if it depends on a dynamic size."""
        if isinstance(size, Free) and self.stride > 1 and self.span > 1:
            return None
        remainder = size % self.stride if isinstance(size, int) else 0
        total = max(self.span - (remainder or self.stride), 0)
        return total // 2, total - total // 2

    def steps(self, b: Builder, size: Size) -> Size:
        if isinstance(size, int):
            return (size + sum(self.pads) - self.span) // self.stride + 1
        return size if (self.stride, sum(self.pads)) == (1, self.span - 1) else b.fresh()

    def fitted(self, node: ir.Node, size: Size) -> "Window":
        """The window with explicit pads in place of the node's `auto_pad` or `ceil_mode`."""
        mode, is_ceiled = setting(node, "auto_pad", ""), setting(node, "ceil_mode")
        if mode.startswith("SAME") and (same := self.same(size)):
            return replace(self, pads=same if mode == "SAME_UPPER" else same[::-1])
        if isinstance(size, Free):
            if mode == "SAME_LOWER" or (is_ceiled and self.stride > 1):
                raise Unsupported("its padding depends on a size that is not fixed")
            return self
        # The last window may overhang, but must start inside the input or its front padding.
        rest = (self.span - size - sum(self.pads)) % self.stride if is_ceiled else 0
        is_inside = self.pads[1] + rest < self.span
        return replace(self, pads=(self.pads[0], self.pads[1] + rest * is_inside))


def _sliding_window(
    b: Builder, node: ir.Node, x: View, taps: Sequence[Any], fill: float | None, same: bool = True
) -> tuple[View, list[Size], dict[str, Any], list[Window]]:
    """The NHWC input (padded with `fill` unless SAME fits), output size, options and windows."""
    image = as_image(b, x)
    sizes = image.sizes[2:]
    windows = [w.fitted(node, n) for w, n in zip(Window.of(node, taps), sizes, strict=True)]
    pairs = list(zip(windows, sizes, strict=True))
    is_same = any(w.pads != (0, 0) for w in windows) and all(w.pads == w.same(n) for w, n in pairs)
    is_same = same and (is_same or setting(node, "auto_pad") == "SAME_UPPER")
    if not is_same:
        if setting(node, "auto_pad") == "SAME_UPPER" and not all(w.same(n) for w, n in pairs):
            raise Unsupported("its padding depends on a size that is not fixed")
        image = padded(b, image, [(0, 0), (0, 0), *(w.pads for w in windows)], fill or 0)
    options = {"padding": "SAME" if is_same else "VALID", "fusedActivationFunction": "NONE"}
    strides = {f"stride{axis}": w.stride for axis, w in zip("HW", windows, strict=True)}
    return image, [w.steps(b, size) for w, size in pairs], options | strides, windows


@lowers("Conv")
def _convolve(b: Builder, node: ir.Node, x: View, weights: View, bias: View | None = None) -> View:
    outputs, inputs, *taps = weights.sizes
    groups = setting(node, "group", 1)
    if isinstance(outputs, Free) or isinstance(product(weights.sizes), Free):
        raise Unsupported("the size of its kernel is not fixed")
    x = replace(x, sizes=(x.sizes[0], product([inputs, groups]), *x.sizes[2:]))
    image, sizes, options, windows = _sliding_window(b, node, x, taps, 0)
    options |= {f"dilation{axis}Factor": w.dilation for axis, w in zip("HW", windows, strict=True)}
    options |= {DYNAMIC_RANGE: True} if is_dynamic(node.inputs[0]) else {}
    kind, order = "CONV_2D", NHWC
    if inputs == 1 and (groups > 1 or outputs == 1):
        kind, order = "DEPTHWISE_CONV_2D", (1, 2, 3, 0)
        options["depthMultiplier"] = quotient(outputs, groups)
    operands = [image, as_image(b, weights, order), bias or np.zeros(outputs, FLOAT)]
    return in_rank_of(b, b.emit(kind, operands, [x.sizes[0], outputs, *sizes], NHWC, **options), x)


@lowers("AveragePool MaxPool")
def _pool(b: Builder, node: ir.Node, x: View) -> View:
    is_max, counts_pads = node.op_type == "MaxPool", setting(node, "count_include_pad")
    if b.micro and not is_max and _is_global_pooling(b, node, x):
        # AVERAGE_POOL_2D rounds at its input's coarse scale, and MEAN only at its output's.
        return reduced(b, "MEAN", x, range(2, x.rank))
    # XNNPACK pads only with zeros, which suit a max pooling only if its input is non-negative.
    is_signed = operator_of(operand(node).producer()) != "Relu"
    taps, fill = setting(node, "kernel_shape"), _LOWEST if is_max and is_signed else 0
    image, sizes, options, windows = _sliding_window(b, node, x, taps, fill, same=not counts_pads)
    if any(w.dilation > 1 for w in windows):
        raise Unsupported("LiteRT's pooling has no dilation")
    options |= {"filterHeight": windows[0].taps, "filterWidth": windows[1].taps}
    kind = "MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D"
    result = b.emit(kind, [image], [*x.sizes[:2], *sizes], NHWC, **options)
    if not is_max and options["padding"] == "VALID":  # The pool averaged our padding too.
        lengths, declared = as_image(b, x).sizes[2:], Window.of(node, taps)
        factors = []
        for axis, (w, own, size) in enumerate(zip(windows, declared, lengths, strict=True)):
            counted = (
                (w.pads if "auto_pad" in node.attributes else own.pads) if counts_pads else (0, 0)
            )
            if counted != w.pads:
                factors.append(_padding_factors(w, size, counted).reshape(-1, *[1] * (1 - axis)))
        if b.micro and len(factors) == 2:  # In integers, each MUL would round again.
            factors = [factors[0] * factors[1]]
        for factor in factors:
            result = apply(b, "MUL", result, b.constant(factor))
    return in_rank_of(b, result, x)


def _is_global_pooling(b: Builder, node: ir.Node, x: View) -> bool:
    """Whether the pooling is global: one window covers every pixel, and no padding is counted."""
    windows = Window.of(node, setting(node, "kernel_shape"))[2 - x.rank :]
    for declared, size in zip(windows, x.sizes[2:], strict=True):
        if isinstance(size, Free):
            return False
        window = declared.fitted(node, size)
        is_whole = window.steps(b, size) == 1 and window.taps >= window.pads[0] + size
        counted = window.pads if "auto_pad" in node.attributes else declared.pads
        is_diluted = setting(node, "count_include_pad") and any(counted)
        if not is_whole or is_diluted or window.dilation > 1:
            return False
    return True


def _padding_factors(window: Window, size: Size, counted: tuple[int, int]) -> Any:
    """The factor at each output position that corrects a mean: window size / counted pixels."""
    if isinstance(size, Free):
        raise Unsupported("it leaves its padding out of the average, on a size that is not fixed")
    starts = np.arange(-window.pads[0], size + window.pads[1] - window.taps + 1, window.stride)
    ends = np.minimum(starts + window.taps, size + counted[1])
    return window.taps / (ends - np.maximum(starts, -counted[0]))
