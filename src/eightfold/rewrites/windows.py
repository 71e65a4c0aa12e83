"""Rewrites that work channels-last on windows: convolutions as products, and upsampling."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import name_of, operand, recast
from eightfold.graph.float_graph import Edit
from eightfold.graph.weights import BIAS, geometry
from eightfold.rewrites.base import Rewrite, Rewriter

_END = np.iinfo(np.int64).max
_MOVER = Edit("mover")


@dataclass(frozen=True, eq=False)
class MultiplyFrames(Rewrite):
    """Turns a 1-D convolution into a product with a row for each frame, which is one window."""

    name = "multiply_frames"
    conv: str

    def apply(self, rewriter: Rewriter) -> None:
        weights = rewriter.weights(self.conv)
        edit = Edit("helper", f"lets {self.conv} run as a product over its frames")
        chain = _Chain(rewriter, weights.node, len(weights.shape) - 2, edit)
        taps, outputs = np.array(weights.shape[2:]), weights.shape[0]
        chain.cut_windows(weights.input_channels, taps, *geometry(weights, taps.tolist()))
        positions = chain.multiply(weights.rows().T, weights.bias)
        chain.add("Reshape", chain.sizes("Concat", positions, [outputs], axis=0))
        chain.end()
        # Without moments the layer gets no bias correction, which would drown its quiet frames.
        rewriter.statistics.moments.pop(self.conv, None)


@dataclass(frozen=True, eq=False)
class MultiplyPhases(Rewrite):
    """Turns a transposed convolution into a product that gives a stride's outputs side by side.

    Each of those phases is a plain convolution with every stride-th tap, backwards (Shi et al.,
    2016). The two flags say whether the nodes before and after the product move codes.
    """

    name = "multiply_phases"
    conv: str
    reads_codes: bool
    writes_codes: bool

    def apply(self, rewriter: Rewriter) -> None:
        weights = rewriter.weights(self.conv)
        (inputs, outputs, *kernel), bias = weights.shape, weights.bias
        strides, ones, before, after = geometry(weights, kernel)
        after = after - weights.node.attributes.get_ints("output_padding", [0])
        taps, rank = np.array(kernel) // strides, len(kernel)
        split = weights.array.reshape(inputs, outputs, *np.stack([taps, strides], 1).ravel())
        tap_axes, phase_axes = range(2, split.ndim, 2), range(3, split.ndim, 2)
        ordered = np.flip(split, tuple(tap_axes)).transpose(*tap_axes, 0, *phase_axes, 1)

        helper = Edit("helper", f"lets {self.conv} run as a matrix product")
        chain = _Chain(rewriter, weights.node, rank, _MOVER if self.reads_codes else helper)
        chain.cut_windows(inputs, taps, ones, ones, taps - 1, taps - 1)
        bias = None if bias is None else np.tile(bias, strides.prod())
        positions = chain.multiply(ordered.reshape(taps.prod() * inputs, -1), bias)
        chain.edit = _MOVER if self.writes_codes else helper
        if rank == 2:  # The rows of a stride go between the rows of the image.
            by_row = [strides[0], strides[1] * outputs]
            chain.add("Reshape", chain.sizes("Concat", positions, by_row, axis=0))
            chain.add("Transpose", perm=[0, 1, 3, 2, 4])
        upsampled = chain.sizes("Mul", positions, [1, *strides])
        chain.add("Reshape", chain.sizes("Concat", upsampled, [outputs], axis=0))
        if before.any() or after.any():
            ends = [-x or _END for x in after.tolist()]
            chain.add("Slice", before.tolist(), ends, [*range(1, rank + 1)])
        chain.end()


@dataclass(frozen=True, eq=False)
class RepeatPixels(Rewrite):
    """Has a nearest-neighbour Resize by whole `factors` copy each pixel's channels in one piece."""

    name = "repeat_pixels"
    resize: str
    factors: list[int]

    def apply(self, rewriter: Rewriter) -> None:
        node = rewriter.nodes[self.resize]
        chain = _Chain(rewriter, node, len(self.factors), _MOVER)
        chain.add("Transpose", perm=chain.to_channels_last)
        for axis, factor in reversed(list(enumerate(self.factors))):
            positions = chain.range(chain.sizes("Mul", chain.length(axis), [factor]))
            chain.add("Gather", chain.sizes("Div", positions, [factor]), axis=axis + 1)
        recast(node, "Transpose", [chain.value], perm=chain.to_channels_first)


class _Chain:
    """Adds nodes one after another, from the input of a node with `rank` spatial axes.

    Among a new node's inputs, a list is a constant of whole numbers.

    Attributes:
        value: The last node's result.
        edit: The role of the next nodes.
    """

    def __init__(self, rewriter: Rewriter, node: ir.Node, rank: int, edit: Edit) -> None:
        self._rewriter, self._node, self._name = rewriter, node, name_of(node)
        self._input, self._readers = operand(node), list(node.outputs[0].uses())
        self.value, self.edit, self.sizes = self._input, edit, rewriter.add_sizes
        self.to_channels_last = [0, *range(2, rank + 2), 1]
        self.to_channels_first = [0, rank + 1, *range(1, rank + 1)]

    def add(self, op_type: str, *more: ir.Value | list[Any], **attributes: Any) -> None:
        inputs = [
            self.value,
            *(self._rewriter.sizes(*x) if isinstance(x, list) else x for x in more),
        ]
        name = f"{self._name}/{op_type}"
        self.value = self._rewriter.add_float(self.edit, op_type, inputs, name, **attributes)

    def length(self, axis: int) -> ir.Value:
        return self.sizes("Gather", self.sizes("Shape", self._input), [axis + 2])

    def range(self, end: ir.Value, step: int = 1) -> ir.Value:
        first, by = (self._rewriter.sizes(x, is_scalar=True) for x in (0, step))
        return self.sizes("Range", first, self.sizes("Squeeze", end), by)

    def cut_windows(
        self,
        channels: int,
        taps: Array,
        strides: Array,
        dilations: Array,
        before: Array,
        after: Array,
    ) -> None:
        """Go on to (batch, *positions, *taps, channels), where the last axes may be joined."""
        self.add("Transpose", perm=self.to_channels_last)
        if before.any() or after.any():
            self.add("Pad", [0, *before, 0, 0, *after, 0])
        if (taps * strides).prod() == 1:
            return
        for axis in reversed(range(len(taps))):
            length = self.sizes("Add", self.length(axis), [before[axis] + after[axis]])
            # Gather is slow for single values, so the samples of a sound go in blocks.
            block = (
                math.gcd(taps[0], strides[0]) if len(taps) == channels == dilations[0] == 1 else 1
            )
            if block > 1:
                length = self.sizes("Div", length, [block])
                self.add("Slice", [0], self.sizes("Mul", length, [block]), [1])
                self.add("Reshape", self.sizes("Concat", [0], length, [block], axis=0))
            offsets = np.arange(taps[axis] // block) * dilations[axis]
            starts = self.range(self.sizes("Sub", length, [offsets[-1]]), strides[axis] // block)
            indices = self.sizes("Add", self.sizes("Unsqueeze", starts, [1]), offsets.tolist())
            self.add("Gather", indices, axis=axis + 1)
        if len(taps) == 2:
            self.add("Transpose", perm=[0, 1, 3, 2, 4, 5])

    def multiply(self, matrix: Array, bias: Array | None) -> ir.Value:
        """Go on through the node, as a Gemm. Returns the sizes of the batch and the positions."""
        node, rewriter = self._node, self._rewriter
        axes = [*range(len(self.to_channels_last) - 1)]
        positions = self.sizes("Gather", self.sizes("Shape", self.value), axes)
        self.add("Reshape", [-1, len(matrix)])
        self.value.shape = ir.Shape([None, len(matrix)])
        rewriter.statistics.alias(name_of(self._input), name_of(self.value))
        rewriter.set_constant(node, 1, np.ascontiguousarray(matrix), "weight")
        if bias is not None:
            rewriter.set_constant(node, BIAS, bias, "bias")
        recast(node, "Gemm", [self.value, *filter(None, node.inputs[1:])])
        rewriter.mark(node, Edit("recast"))
        self.value = node.outputs[0]
        return positions

    def end(self) -> None:
        """Turn channels-first, and take over the node's readers and the name of its result."""
        self.add("Transpose", perm=self.to_channels_first)
        product, result = self._node.outputs[0], self.value
        is_output, result.shape = product.is_graph_output(), product.shape
        self._rewriter.reroute(product, result, self._readers)
        product.shape = None
        if not is_output:  # A site on the result knows it by its name.
            result.name, product.name = product.name, result.name
