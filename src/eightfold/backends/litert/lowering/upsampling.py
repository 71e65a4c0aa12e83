"""Lowers Resize, DepthToSpace, SpaceToDepth and ConvTranspose."""

import math
from collections.abc import Sequence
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
from eightfold.backends.litert.lowering.elementwise import is_dynamic
from eightfold.backends.litert.lowering.shapes import joined, padded, sliced
from eightfold.backends.litert.lowering.sizes import combined, sizes_in
from eightfold.backends.litert.lowering.spatial import NHWC, Window, as_image, in_rank_of
from eightfold.backends.litert.model import DYNAMIC_RANGE, Quantization

_HALF_PIXEL = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
# LiteRT's resize options for each of ONNX's (coordinate transformation, rounding) modes.
_RESIZINGS: dict[tuple[str, str], dict[str, bool]] = {
    **{("asymmetric", rounding): {} for rounding in ("linear", "floor")},
    **{("align_corners", x): {"alignCorners": True} for x in ("linear", "round_prefer_ceil")},
    **{
        (mapping, rounding): {"halfPixelCenters": True}
        for mapping in _HALF_PIXEL
        for rounding in ("linear", "round_prefer_ceil")
    },
    ("tf_half_pixel_for_nn", "floor"): {"halfPixelCenters": True},
}


@lowers("Resize")
def _resize(b: Builder, node: ir.Node, x: View, *given: View | None) -> View:
    _, scales, wanted = (*given, None, None, None)[:3]
    sizes = list(x.sizes)
    for at, axis in enumerate(setting(node, "axes", range(x.rank))):
        sizes[axis] = _scaled(b, sizes[axis], scales, at) if not wanted else sizes_in(b, wanted)[at]
    changed = [axis for axis in range(x.rank) if sizes[axis] != x.sizes[axis] and axis]
    if not changed:
        return x
    mode = setting(node, "mode", "nearest")
    mapping = setting(node, "coordinate_transformation_mode", "half_pixel")
    rounding = setting(node, "nearest_mode", "round_prefer_floor") if mode == "nearest" else mode
    factors = {quotient(sizes[axis], x.sizes[axis]) for axis in changed}
    if mapping in _HALF_PIXEL and rounding.startswith("round") and set(map(type, factors)) == {int}:
        mapping, rounding = "asymmetric", "floor"  # At integer factors, both modes repeat pixels.
    is_to_one_pixel = any(sizes[axis] == 1 for axis in changed)
    if mapping == "pytorch_half_pixel" and mode == "linear" and is_to_one_pixel:
        rounding = "linear, to one pixel"
    policy = setting(node, "keep_aspect_ratio_policy", "stretch")
    is_plain = not setting(node, "antialias") and policy == "stretch"
    options = _RESIZINGS.get((mapping, rounding))
    if options is None or not is_plain or x.rank not in (3, 4) or {1, x.rank - 1} <= {*changed}:
        raise Unsupported(f"LiteRT cannot resize these axes with {mapping!r} and {rounding!r}")
    if 1 in changed:  # Axis 1 is resized, so the ONNX tensor is already channels-last.
        first = (0, x.rank - 1, *range(1, x.rank - 1))
        x, sizes = x.transposed(first), [sizes[axis] for axis in first]
    image, lengths = as_image(b, x), [1, *sizes[2:]][-2:]
    if (rounding, options, factors, len(changed)) == ("floor", {}, {2}, 2) and not b.micro:
        # XNNPACK has no nearest resize, but it has these two. For the Ethos-U it is the other way.
        result = to_space(b, joined(b, [image] * 4, 1), 2)
    else:
        kind = "RESIZE_BILINEAR" if mode == "linear" else "RESIZE_NEAREST_NEIGHBOR"
        options = {"alignCorners": False} | options
        result = b.emit(kind, [image, b.vector(lengths)], [*x.sizes[:2], *lengths], NHWC, **options)
    result = in_rank_of(b, result, x)
    return result.transposed((0, *range(2, x.rank), 1)) if 1 in changed else result


def _scaled(b: Builder, size: Size, scales: View | None, at: int) -> Size:
    assert scales is not None
    top, bottom = float(scales.array[at]).as_integer_ratio()
    if (exact := quotient(product([size, top]), bottom)) is not None:
        return exact
    scaled = size * top / bottom if isinstance(size, int) else math.nan
    if not 0 <= scaled % 1 < 1e-4:
        raise Unsupported("its scale does not give a whole size, so LiteRT would sample elsewhere")
    return int(scaled)


def to_space(b: Builder, x: View, block: int) -> View:
    batch, channels, *lengths = x.sizes
    depth = quotient(channels, block**2) or b.fresh()
    sizes = [batch, depth, *(product([n, block]) for n in lengths)]
    return b.emit("DEPTH_TO_SPACE", [as_image(b, x)], sizes, NHWC, blockSize=block)


@lowers("DepthToSpace")
def _depth_to_space(b: Builder, node: ir.Node, x: View) -> View:
    block, (batch, channels, *lengths) = setting(node, "blocksize"), x.sizes
    if setting(node, "mode") == "CRD":  # LiteRT has only the DCR channel order, so reorder.
        depth = quotient(channels, block**2) or b.fresh()
        x = b.reshaped(x, [batch, depth, block**2, *lengths]).transposed((0, 2, 1, 3, 4))
        x = b.reshaped(b.arranged(x, (0, 3, 4, 1, 2)), [batch, channels, *lengths])
    return to_space(b, x, block)


@lowers("SpaceToDepth")
def _space_to_depth(b: Builder, node: ir.Node, x: View) -> View:
    if setting(node, "mode", "DCR") != "DCR":
        raise Unsupported("LiteRT puts the place in the block before the channel")
    block, (batch, channels, *lengths) = setting(node, "blocksize"), x.sizes
    depth = product([channels, block**2])
    sizes = [batch, depth, *(quotient(n, block) or b.fresh() for n in lengths)]
    return b.emit("SPACE_TO_DEPTH", [as_image(b, x)], sizes, NHWC, blockSize=block)


@lowers("ConvTranspose")
def _conv_transpose(
    b: Builder, node: ir.Node, x: View, weights: View, bias: View | None = None
) -> View:
    image, windows = as_image(b, x), Window.of(node, weights.sizes[2:])
    if setting(node, "output_shape") or any(w.dilation > 1 for w in windows):
        raise Unsupported("LiteRT's TRANSPOSE_CONV has no dilation, and no output_shape")
    if (groups := setting(node, "group", 1)) > 1:  # LiteRT has no groups here: go block-diagonal.
        blocks = weights.array.reshape(groups, -1, 1, *weights.array.shape[1:])
        dense = blocks * np.eye(groups).reshape(groups, 1, groups, *[1] * (weights.rank - 1))
        weights = b.constant(dense.reshape(len(weights.array), -1, *weights.array.shape[2:]))
    kernel = as_image(b, weights, (1, 2, 3, 0))
    bias = bias or b.constant(np.zeros(kernel.tensor.shape[0] or 0, FLOAT))
    # The crop at each end of the full output. SAME leaves an output of input size * stride.
    crops, sames = [], []
    for w, extra in zip(windows, [0, 0, *setting(node, "output_padding", ())][-2:], strict=True):
        start = max(w.span - w.stride, 0) // 2
        same = start, w.span - w.stride - start
        sames.append(same)
        given = {"SAME_UPPER": same, "SAME_LOWER": same[::-1]}.get(setting(node, "auto_pad"))
        crops.append(given or (w.pads[0], w.pads[1] - extra))
    pairs = list(zip(windows, crops, strict=True))
    whole = [product([n, w.stride]) for n, w in zip(image.sizes[2:], windows, strict=True)]
    beyond = [w.span - w.stride - crop[1] for w, crop in pairs]
    dynamic = is_dynamic(node.inputs[0])
    is_square = len({w.stride for w in windows[4 - x.rank :]}) == 1
    is_stored = kernel.is_constant and bias.is_constant
    if is_square and is_stored and (dynamic or isinstance(product(image.sizes), Free)):
        result = _emit_sub_pixel_conv(b, image, kernel, bias, windows, beyond, dynamic)
    else:
        more = [0 if crops == sames else w.span - w.stride - min(crop[1], 0) for w, crop in pairs]
        lengths = [combined(b, "ADD", *each) for each in zip(whole, more, strict=True)]
        sizes = [x.sizes[0], kernel.sizes[1], *lengths]
        result = b.emit(
            "TRANSPOSE_CONV",
            [b.vector([sizes[axis] for axis in NHWC]), kernel, image, bias],
            sizes,
            NHWC,
            FLOAT,
            padding="SAME" if crops == sames else "VALID",
            strideH=windows[0].stride,
            strideW=windows[1].stride,
            fusedActivationFunction="NONE",
        )
        if crops == sames:
            return in_rank_of(b, result, x)
    cuts = {2 + i: (crops[i][0], combined(b, "ADD", whole[i], beyond[i]), 1) for i in (0, 1)}
    return in_rank_of(b, sliced(b, result, cuts), x)


def _emit_sub_pixel_conv(
    b: Builder,
    image: View,
    kernel: View,
    bias: View,
    windows: Sequence[Window],
    beyond: Sequence[int],
    dynamic: bool,
) -> View:
    """Lower a transposed convolution to a sub-pixel one: a CONV_2D, then a pixel shuffle.

    XNNPACK takes TRANSPOSE_CONV only at a fixed size. The result reaches at least `beyond` past the
    input times the stride.
    """
    weights, codes, sums = kernel.tensor.data, kernel.tensor.quantization, bias.tensor.quantization
    assert weights is not None and bias.tensor.data is not None
    (rows, columns), (outputs, *_, inputs) = (w.stride for w in windows), weights.shape
    weights = np.pad(weights, [(0, 0), *((0, -w.taps % w.stride) for w in windows), (0, 0)])
    taps = weights.shape[1] // rows, weights.shape[2] // columns
    phases = weights.reshape(outputs, taps[0], rows, taps[1], columns, inputs)[:, ::-1, :, ::-1]
    phases = phases.transpose(2, 4, 0, 1, 3, 5).reshape(-1, *taps, inputs)

    def repeated(array: Any, own: Quantization | None) -> View:
        times = rows * columns if own and own.scale.size > 1 else 1
        return b.constant(array, own and Quantization.of(np.tile(own.scale, times)))

    after = [max(-(-n // w.stride), 0) for n, w in zip(beyond, windows, strict=True)]
    pads = [(0, 0), (0, 0), *((n - 1, end) for n, end in zip(taps, after, strict=True))]
    lengths = [combined(b, "ADD", *pair) for pair in zip(image.sizes[2:], after, strict=True)]
    options: dict[str, Any] = {"padding": "VALID", "strideH": 1, "strideW": 1}
    options |= {"fusedActivationFunction": "NONE"} | ({DYNAMIC_RANGE: True} if dynamic else {})
    operands = repeated(phases, codes), repeated(np.tile(bias.tensor.data, rows * columns), sums)
    sizes = [image.sizes[0], len(phases), *lengths]
    result = b.emit("CONV_2D", [padded(b, image, pads), *operands], sizes, NHWC, **options)
    if rows == columns:
        return result if rows == 1 else to_space(b, result, rows)
    row = [sizes[0], lengths[0], product([lengths[1], columns]), outputs]
    return b.reshaped(result.transposed(NHWC), row).transposed((0, 3, 1, 2))
