"""Speeds up upsampling, for which ONNX Runtime has no integer kernel or a slow one."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import (
    clamped_output,
    constant_of,
    input_of,
    name_of,
    operand,
    operator_of,
)
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Choices, Draft, Pass
from eightfold.placement.operators import has_phases
from eightfold.rewrites.windows import MultiplyPhases, RepeatPixels

# With fewer columns, the integer product is no faster than the float ConvTranspose.
_FEWEST_COLUMNS = 16
_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (x, f"round_prefer_{y}")
        for x in ("half_pixel", "pytorch_half_pixel")
        for y in ("floor", "ceil")
    ),
}
"""The coordinate transformations and roundings with which a whole factor repeats each pixel."""


def pays_as_product(node: ir.Node) -> bool:
    weights = Weights.of(node)
    return bool(
        weights and has_phases(node) and weights.shape[1] * _phases(node) >= _FEWEST_COLUMNS
    )


@dataclass(frozen=True)
class TransposedToProduct(Pass):
    """Runs each integer ConvTranspose as a matrix product, on the same codes."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        plan = draft.plan
        for weights, site, source in list(weighted_layers(draft.graph, plan)):
            node = weights.node
            if source and node.op_type == "ConvTranspose" and site.layer in plan.integer_layers:
                results = (node.outputs[0], clamped_output(node))
                is_rounded = any(plan.output_site(value.name) for value in results)
                if site.format.per_channel:
                    yield site.with_qparams(*(np.tile(x, _phases(node)) for x in site.qparams))
                yield MultiplyPhases(site.layer, not source.format.dynamic, is_rounded)


@dataclass(frozen=True)
class ResizeByCopies(Pass):
    """Rewrites each integer Resize that only repeats pixels, since its kernel goes byte by byte."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        integer = draft.plan.integer_layers
        for node in [x for x in draft.graph.graph if operator_of(x) == "Resize"]:
            is_on_codes = node.name in integer and draft.plan.output_site(operand(node).name)
            if is_on_codes and (factors := _whole_factors(node)):
                yield RepeatPixels(name_of(node), factors)


def _phases(node: ir.Node) -> int:
    return math.prod(node.attributes.get_ints("strides", [1]))


def _whole_factors(resize: ir.Node) -> list[int] | None:
    """How often an image's Resize repeats each row and each column, if that is all it does.

    Only a Resize to the nearest pixel and without `axes` runs in integers, and so gets here.
    """
    attributes, shape = resize.attributes, operand(resize).shape
    coordinates = attributes.get_string("coordinate_transformation_mode", "half_pixel")
    if (coordinates, attributes.get_string("nearest_mode", "round_prefer_floor")) not in _REPEATING:
        return None
    scales, sizes = (constant_of(input_of(resize, index)) for index in (2, 3))
    is_stretched = attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    if sizes is not None and shape is not None and shape.is_static() and is_stretched:
        scales = sizes / shape.numpy()
    if scales is None or scales.size != 4 or (scales[:2] != 1).any() or (scales % 1).any():
        return None
    return [int(x) for x in scales[2:]]
