"""Lowers a detector's anchors, the decoding of its boxes, and the layers that sample an image."""

from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.frontends.paddle.lowering.builder import (
    INT64,
    Attributes,
    Builder,
    Unsupported,
    lengths,
    lowers,
    type_of,
)


def _width_and_height(b: Builder, x: ir.Value) -> ir.Value:
    if None not in (size := lengths(x)[:1:-1]):
        return b.constant(size, b.result_type)
    return b.cast(b.emit("Gather", b.emit("Shape", x), [3, 2]), b.result_type)


def _cells(b: Builder, x: ir.Value) -> ir.Value:
    """The column and row of each position of a feature map, with the axes (height, width, 2)."""
    rows, columns = (b.emit("Range", 0, b.length(x, axis), 1) for axis in (2, 3))
    size = b.emit("Concat", b.emit("Shape", x, start=2), [1], axis=0)
    parts = b.unsqueeze(columns, [0, 2]), b.unsqueeze(rows, [1, 2])
    cells = b.emit("Concat", *(b.emit("Expand", part, size) for part in parts), axis=2)
    return b.cast(cells, b.result_type)


def _corners(b: Builder, centre: ir.Value, size: ir.Value) -> tuple[ir.Value, ir.Value]:
    half = b.emit("Mul", size, 0.5)
    return b.emit("Sub", centre, half), b.emit("Add", centre, half)


@lowers("yolo_box")
def _yolo_box(b: Builder, a: Attributes, x: ir.Value, image: ir.Value) -> tuple[ir.Value, ...]:
    """Decode YOLOv3's head. A box below the threshold is all zeros, and so are its scores."""
    anchors = np.reshape(a["anchors"], (-1, 1, 2)) / a["downsample_ratio"]
    count, classes, stretch = len(anchors), a["class_num"], a["scale_x_y"]

    def by_anchor(first: int, fields: int) -> ir.Value:
        """Some of the channels, with the axes (batch, anchor, cell, field)."""
        part = b.emit("Slice", x, [first], [first + count * fields], [1])
        return b.transpose(b.emit("Reshape", part, [0, count, fields, -1]), [0, 1, 3, 2])

    fields = by_anchor(count if a["iou_aware"] else 0, 5 + classes)
    shift, size, confidence, scores = b.several(4, "Split", fields, [2, 2, 1, classes], axis=3)
    confidence = b.emit("Sigmoid", confidence)
    if a["iou_aware"]:
        iou = b.emit("Pow", b.emit("Sigmoid", by_anchor(0, 1)), a["iou_aware_factor"])
        confidence = b.emit("Mul", b.emit("Pow", confidence, 1 - a["iou_aware_factor"]), iou)
    scores = b.emit("Mul", b.emit("Sigmoid", scores), confidence)

    cells = b.emit("Sub", b.emit("Reshape", _cells(b, x), [-1, 2]), (stretch - 1) / 2)
    centre = b.emit("Add", b.emit("Mul", b.emit("Sigmoid", shift), stretch), cells)
    size = b.emit("Mul", b.emit("Exp", size), anchors)
    image = b.unsqueeze(b.cast(b.emit("Gather", image, [1, 0], axis=1), type_of(x)), [1, 2])
    cell = b.emit("Div", image, _width_and_height(b, x))
    low, high = (b.emit("Mul", corner, cell) for corner in _corners(b, centre, size))
    if a["clip_bbox"]:  # Unlike Max and Min, this also clips a NaN, as Paddle does.
        last = b.emit("Sub", image, 1)
        low = b.emit("Where", b.emit("Greater", low, 0), low, 0)
        high = b.emit("Where", b.emit("Less", high, last), high, last)
    boxes = b.emit("Concat", low, high, axis=3)
    is_weak = b.emit("Less", confidence, a["conf_thresh"])
    return tuple(
        b.emit("Reshape", b.emit("Where", is_weak, 0, result), [0, -1, columns])
        for result, columns in ((boxes, 4), (scores, classes))
    )


def _prior_sizes(a: Attributes) -> list[tuple[float, float]]:
    """The width and height of each of a cell's priors in pixels, in Paddle's order."""
    ratios = [1.0]
    for ratio in a["aspect_ratios"]:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if a["flip"] else [ratio]
    sizes: list[tuple[float, float]] = []
    for at, side in enumerate(a["min_sizes"]):
        own = [(side * ratio**0.5, side / ratio**0.5) for ratio in ratios]
        if a["max_sizes"]:
            larger = (side * a["max_sizes"][at]) ** 0.5
            own.insert(1 if a["min_max_aspect_ratios_order"] else len(own), (larger, larger))
        sizes += own
    return sizes


@lowers("prior_box")
def _prior_box(b: Builder, a: Attributes, x: ir.Value, image: ir.Value) -> tuple[ir.Value, ...]:
    extent, step = (
        _width_and_height(b, image),
        b.constant([a["step_w"], a["step_h"]], b.result_type),
    )
    if not (a["step_w"] and a["step_h"]):
        step = b.emit("Div", extent, _width_and_height(b, x))
    centres = b.unsqueeze(b.emit("Mul", b.emit("Add", _cells(b, x), a["offset"]), step), [2])
    corners = _corners(b, centres, b.constant(_prior_sizes(a), b.result_type))
    boxes = b.emit("Concat", *(b.emit("Div", corner, extent) for corner in corners), axis=3)
    variances = b.emit("Expand", b.constant(a["variances"], b.result_type), b.emit("Shape", boxes))
    return b.emit("Clip", boxes, 0, 1) if a["clip"] else boxes, variances


@lowers("box_coder")
def _box_coder(b: Builder, a: Attributes, priors: ir.Value, spread: Any, x: ir.Value) -> ir.Value:
    """Code boxes as offsets from priors, or decode them. Boxes in pixels include their last one."""
    pixel, encodes = int(not a["box_normalized"]), a["code_type"] == "encode_center_size"
    if a["axis"] and not encodes:
        priors, spread = b.unsqueeze(priors, [1]), spread and b.unsqueeze(spread, [1])
    spread = spread or b.constant(a["variance"] or 1, b.result_type)

    def halves(boxes: ir.Value) -> list[ir.Value]:
        return b.several(2, "Split", boxes, [2, 2], axis=-1)

    low, high = halves(priors)
    size = b.emit("Add", b.emit("Sub", high, low), pixel)
    centre = b.emit("Add", low, b.emit("Mul", size, 0.5))
    if encodes:
        low, high = halves(b.unsqueeze(x, [1]))
        shift = b.emit("Sub", b.emit("Mul", b.emit("Add", low, high), 0.5), centre)
        ratio = b.emit("Div", b.emit("Add", b.emit("Sub", high, low), pixel), size)
        parts = b.emit("Div", shift, size), b.emit("Log", b.emit("Abs", ratio))
        return b.emit("Div", b.emit("Concat", *parts, axis=-1), spread)
    shift, growth = halves(b.emit("Mul", x, spread))
    centre = b.emit("Add", b.emit("Mul", shift, size), centre)
    low, high = _corners(b, centre, b.emit("Mul", b.emit("Exp", growth), size))
    return b.emit("Concat", low, b.emit("Sub", high, pixel), axis=-1)


def image_of_each_region(b: Builder, regions: ir.Value, counts: ir.Value | None) -> ir.Value:
    """The index in the batch of each region's image, from each image's count of regions."""
    if counts is None:
        raise Unsupported("it is not told how many regions each image has", "Pass their number")
    ends = b.emit("CumSum", b.cast(counts, INT64), 0)
    rows = b.unsqueeze(b.emit("Range", 0, b.length(regions, 0), 1), [1])
    return b.emit("ReduceSum", b.cast(b.emit("GreaterOrEqual", rows, ends), INT64), [1], keepdims=0)


@lowers("roi_align")
def _roi_align(b: Builder, a: Attributes, x: ir.Value, boxes: ir.Value, counts: Any) -> ir.Value:
    return b.emit(
        "RoiAlign",
        *(x, boxes, image_of_each_region(b, boxes, counts)),
        coordinate_transformation_mode="half_pixel" if a["aligned"] else "output_half_pixel",
        output_height=a["pooled_height"],
        output_width=a["pooled_width"],
        sampling_ratio=max(a["sampling_ratio"], 0),
        spatial_scale=a["spatial_scale"],
    )


@lowers("deformable_conv")
def _deformable_conv(b: Builder, a: Attributes, x: ir.Value, *operands: Any) -> ir.Value:
    """Sample each tap into channels of its own, for a 1x1 Conv that then runs in integers.

    ONNX's DeformConv has no integer kernel in any runtime.
    """
    offsets, weight, mask = operands
    (outputs, inputs, *kernel), groups = lengths(weight), a["deformable_groups"]
    taps, channels = kernel[0] * kernel[1], inputs * a["groups"]
    size = b.emit("Shape", offsets, start=2)

    def reshaped(tensor: ir.Value, *leading: int, size: ir.Value = size) -> ir.Value:
        return b.emit("Reshape", tensor, b.emit("Concat", [-1, *leading], size, axis=0))

    # Paddle's pairs are (row, column), and GridSample's are (column, row).
    window = np.indices(kernel).reshape(2, -1).T * a["dilations"] - a["paddings"]
    starts = b.emit("Mul", b.emit("Reshape", _cells(b, offsets), [-1, 2]), np.flip(a["strides"]))
    places = b.emit("Add", starts, window[:, None, ::-1] + 0.5)
    moves = b.emit("Gather", reshaped(offsets, taps, 2), [1, 0], axis=2)
    moves = b.transpose(b.emit("Reshape", moves, [0, 0, 0, -1]), [0, 1, 3, 2])
    half = b.emit("Mul", _width_and_height(b, x), 0.5)
    grid = b.emit("Sub", b.emit("Div", b.emit("Add", moves, places), half), 1)
    grouped = reshaped(x, channels // groups, size=b.emit("Shape", x, start=2))
    samples = b.emit("GridSample", grouped, grid)
    if mask is not None:
        weights = b.emit("Reshape", reshaped(mask, 1, taps), [0, 0, 0, -1])
        samples = b.emit("Mul", samples, weights)
    weight = b.emit("Reshape", weight, [outputs, inputs * taps, 1, 1])
    samples = reshaped(samples, channels * taps)
    return b.emit("Conv", samples, weight, group=a["groups"], kernel_shape=[1, 1])
