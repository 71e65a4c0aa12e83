"""Rewrites of an image model's first layers, which compute the same on faster kernels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import (
    constant_of,
    is_constant,
    name_of,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.float_graph import Edit
from eightfold.graph.weights import geometry
from eightfold.rewrites.base import Rewrite, Rewriter

_CHANNELS_FIRST = [0, 3, 1, 2]


@dataclass(frozen=True, eq=False)
class MultiplyPatches(Rewrite):
    """Turns a convolution whose windows do not overlap into a MatMul over the image's patches."""

    name = "multiply_patches"
    conv: str

    def apply(self, rewriter: Rewriter) -> None:
        conv, weights = self.conv, rewriter.weights(self.conv)
        node, size, bias = weights.node, weights.shape[2], weights.bias
        matrix = np.ascontiguousarray(weights.rows().T)
        helper = Edit("helper", f"lets {conv} run as a MatMul, whose result needs no rounding")

        def add(op_type: str, role: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
            output = rewriter.add(op_type, inputs, f"{conv}/{role}", **attributes)
            output.dtype = ir.DataType.FLOAT
            rewriter.mark(output, helper)
            return output

        cropped = image = operand(node)
        if image.shape is None or any(not isinstance(n, int) or n % size for n in image.shape[2:]):
            cropped = add("Slice", "cropped", image, *_whole_patches(rewriter, image, size, conv))
        patches = add("SpaceToDepth", "patches", cropped, blocksize=size)
        node.replace_input_with(0, add("Transpose", "by_patch", patches, perm=[0, 2, 3, 1]))
        rewriter.statistics.alias(name_of(image), name_of(operand(node)))
        rewriter.set_constant(node, weights.index, matrix, "weight")
        node.op_type = "MatMul"
        node.attributes.clear()
        node.resize_inputs(2)
        rewriter.mark(node, Edit("recast"))
        result, readers = node.outputs[0], list(node.outputs[0].uses())
        bias = np.zeros(matrix.shape[1], np.float32) if bias is None else bias
        biased = add("Add", "biased", result, rewriter.constant(f"{conv}/bias", bias))
        by_channel = add("Transpose", "by_channel", biased, perm=_CHANNELS_FIRST)
        rewriter.reroute(result, by_channel, readers)
        result.shape = None


def _whole_patches(rewriter: Rewriter, image: ir.Value, size: int, conv: str) -> list[ir.Value]:
    """The starts and the ends of a Slice that drops the pixels that no window reaches."""
    sizes = rewriter.add("Shape", [image], f"{conv}/sizes")
    steps = rewriter.constant(f"{conv}/steps", np.array([1, 1, size, size], np.int64))
    spare = rewriter.add("Mod", [sizes, steps], f"{conv}/spare")
    starts = rewriter.constant(f"{conv}/starts", np.zeros(4, np.int64))
    return [starts, rewriter.add("Sub", [sizes, spare], f"{conv}/ends")]


@dataclass(frozen=True, eq=False)
class TransposeEarly(Rewrite):
    """Moves a Transpose to channels-first above the constant arithmetic before it."""

    name = "transpose_early"
    transpose: str

    def apply(self, rewriter: Rewriter) -> None:
        node = rewriter.nodes[self.transpose]
        arithmetic = arithmetic_before(node)
        moved, last = node.outputs[0], arithmetic[0].outputs[0]
        moved.replace_all_uses_with(last, replace_graph_outputs=True)
        moved.name, last.name = last.name, moved.name
        node.replace_input_with(0, arithmetic[-1].inputs[0])
        arithmetic[-1].replace_input_with(0, moved)
        for each in arithmetic:
            each.outputs[0].shape = moved.shape
            by_colour = np.asarray(constant_of(each.inputs[1])).reshape(-1, 1, 1)
            rewriter.set_constant(each, 1, by_colour, "by")


def arithmetic_before(transpose: ir.Node) -> list[ir.Node]:
    """The constant arithmetic that leads to a Transpose, from the nearest node back."""
    found, reader = [], transpose
    if list(transpose.attributes.get_ints("perm", [])) != _CHANNELS_FIRST:
        return []
    while (node := operand(reader).producer()) and sole_consumer(operand(reader)) is reader:
        if operator_of(node) not in ("Add", "Div", "Mul", "Sub") or is_constant(node.inputs[0]):
            break
        constant, shape = constant_of(node.inputs[1]), operand(node).shape
        if constant is None or shape is None or len(shape) != len(_CHANNELS_FIRST):
            break
        if constant.size > 1 and not constant.size == constant.shape[-1] == shape[-1]:
            break
        found.append(reader := node)
    return found


@dataclass(frozen=True, eq=False)
class UnrollRows(Rewrite):
    """Moves a convolution's kernel rows into its input channels, so that the kernel is 1 high.

    Each of the `slots` is a new channel, and is `channel * kernel height + row`, or -1 for zeros.
    """

    name = "unroll_rows"
    conv: str
    slots: list[int]

    def apply(self, rewriter: Rewriter) -> None:
        weights = rewriter.weights(self.conv)
        node, (outputs, channels, kernel_height, kernel_width) = weights.node, weights.shape
        height, width = image_size(node)
        strides, dilations, before, after = geometry(weights, (height, width))
        padded = height + before[0] + after[0]
        starts = np.arange(0, padded - (kernel_height - 1) * dilations[0], strides[0])
        channel, row = np.divmod(np.maximum(self.slots, 0), kernel_height)
        rows = np.add.outer(channel * padded + row * dilations[0], starts)
        value = operand(node)
        for op_type, role, setting, attributes in (
            ("Pad", "padded", [0, 0, before[0], 0, 0, 0, after[0], 0], {}),
            ("Reshape", "rows", [0, channels * padded, width], {}),
            ("Gather", "unrolled", rows, {"axis": 1}),
        ):
            constant = rewriter.constant(f"{self.conv}/{role}/by", np.array(setting, np.int64))
            value = rewriter.add(op_type, [value, constant], f"{self.conv}/{role}", **attributes)
            value.dtype = ir.DataType.FLOAT
            rewriter.mark(value, Edit("mover"))
        node.replace_input_with(0, value)
        kernel = _in_slots(weights.array.reshape(outputs, -1, 1, kernel_width), self.slots)
        rewriter.set_constant(node, weights.index, kernel, "weight")
        node.attributes.pop("auto_pad", None)
        for name, values in {
            "kernel_shape": (1, kernel_width),
            "strides": (1, strides[1]),
            "dilations": (1, dilations[1]),
            "pads": (0, before[1], 0, after[1]),
        }.items():
            node.attributes[name] = ir.AttrInt64s(name, [int(x) for x in values])


def image_size(conv: ir.Node) -> tuple[int, int]:
    """The height and width of a convolution's input, or zeros if they are dynamic."""
    shape = operand(conv).shape
    height, width = shape[2:] if shape is not None and len(shape) == 4 else (None, None)
    return (height, width) if isinstance(height, int) and isinstance(width, int) else (0, 0)


def _in_slots(kernel: Array, slots: list[int]) -> Array:
    with_zeros = np.concatenate([kernel, np.zeros_like(kernel[:, :1])], axis=1)
    return np.ascontiguousarray(with_zeros[:, slots])
