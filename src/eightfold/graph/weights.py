"""A layer's weights: their layout by input and output channel, and their integer codes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.graph.editing import (
    Use,
    constant_of,
    input_of,
    is_constant,
    is_float,
    name_of,
    operand,
    operator_of,
    rank_of,
    sole_consumer,
)
from eightfold.graph.float_graph import FloatGraph
from eightfold.plan import Plan, Site

BIAS = 2
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
WEIGHT_INPUTS = {**dict.fromkeys(PRODUCTS, 1), "Gather": 0}
"""The operators that can have weights, each with the index of that input."""

RECURRENT = ("GRU", "LSTM", "RNN")
"""The recurrent operators, whose inputs 1 and 2 are weights: (directions, channels, inputs)."""

WITHOUT_KERNEL = (*RECURRENT, "DeformConv")
"""The operators with weights that ONNX gives no integer form. Their weights are stored as codes."""

ROTATION = "eightfold/hadamard"
"""How the name of a rotation's constant starts. It is no layer's weights."""

_NARROWEST_TABLE = 8  # For narrower embeddings, per-row scales would cost as much as int8 saves.
_SLAB_ELEMENTS = 1 << 20


def channel_axis(node: ir.Node) -> int:
    """The axis of a layer's weights that runs along its output channels, or a table's rows."""
    is_first = node.op_type in ("Conv", "Gather") or node.attributes.get_int("transB")
    return 0 if is_first else 1


@dataclass(frozen=True)
class Weights:
    """A node's constant weights: its input at `index`, with output channels along `axis`."""

    node: ir.Node
    index: int
    axis: int

    @staticmethod
    def of(node: ir.Node) -> Weights | None:
        index = WEIGHT_INPUTS.get(operator_of(node))
        value = None if index is None else node.inputs[index]
        if index is None or not (value and value.const_value and is_float(value)):
            return None
        weights, is_table = Weights(node, index, channel_axis(node)), node.op_type == "Gather"
        if node.op_type in ("Gather", "MatMul") and rank_of(value) != 2:
            return None
        if is_table and (node.attributes.get_int("axis") or weights.shape[1] < _NARROWEST_TABLE):
            return None
        return weights if value.const_value.size else None

    @staticmethod
    def all_of(node: ir.Node) -> list[Weights]:
        """All of a node's constant weights, including those of the operators `WITHOUT_KERNEL`."""
        if operator_of(node) not in WITHOUT_KERNEL:
            return [weights] if (weights := Weights.of(node)) else []
        indices, axis = ((1, 2), 1) if node.op_type in RECURRENT else ((1,), 0)
        are_stored = all(is_float(node.inputs[i]) and is_constant(node.inputs[i]) for i in indices)
        return [Weights(node, index, axis) for index in indices] if are_stored else []

    @property
    def value(self) -> ir.Value:
        return operand(self.node, self.index)

    @property
    def array(self) -> Array:
        assert self.value.const_value is not None
        return self.value.const_value.numpy()

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.value.const_value is not None
        return tuple(self.value.const_value.shape.numpy())

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def input_channels(self) -> int:
        """The number of input channels that each output channel reads."""
        return self.shape[self._axis_order_for_rows[-1]]

    @property
    def has_blocks_first(self) -> bool:
        """Whether blockwise qparams are (blocks, channels). A table's are, to match its head's."""
        return self.axis == 1 or self.node.op_type == "Gather"

    @property
    def takes_bias(self) -> bool:
        """Whether the node adds, or can be given, one constant for each channel."""
        if self.node.op_type not in ("Conv", "ConvTranspose", "Gemm"):
            return False
        bias = input_of(self.node, BIAS)
        return bias is None or (bias.const_value is not None and rank_of(bias) == 1)

    @property
    def bias(self) -> Array | None:
        return constant_of(input_of(self.node, BIAS)) if self.takes_bias else None

    def rows(self) -> Array:
        """The weights as a matrix with one row per output channel, input channels innermost."""
        return self.array.transpose(self._axis_order_for_rows).reshape(self.shape[self.axis], -1)

    def from_rows(self, rows: Array) -> Array:
        ordered = rows.reshape([self.shape[axis] for axis in self._axis_order_for_rows])
        return np.ascontiguousarray(ordered.transpose(np.argsort(self._axis_order_for_rows)))

    def per_channel(self, vector: Array) -> Array:
        """Reshape a per-output-channel vector to broadcast over the weights."""
        return vector.reshape([-1 if axis == self.axis else 1 for axis in range(len(self.shape))])

    def per_input(self, vector: Array) -> Array:
        """Reshape a per-input-channel vector to broadcast over the weights."""
        if self.axis == 1:
            return vector.reshape(-1, *[1] * (len(self.shape) - 1))
        by_group = vector.reshape(self.groups, -1, *[1] * (len(self.shape) - 2))
        if self.groups == 1:
            return by_group
        return np.repeat(by_group, self.shape[0] // self.groups, axis=0)

    @property
    def _axis_order_for_rows(self) -> list[int]:
        if self.node.op_type in RECURRENT:
            return [1, 0, 2]
        return [self.axis, *range(2, len(self.shape)), 1 - self.axis]


def weighted_layers(graph: FloatGraph, plan: Plan) -> Iterator[tuple[Weights, Site, Site | None]]:
    """Each layer that has a weight site: its weights, that site, and its input's site."""
    for node in graph.graph:
        if (site := plan.weight_site(name_of(node))) and (weights := Weights.of(node)):
            source = plan.site_for((name_of(node), 0), operand(node).name)
            yield weights, site, None if source is site else source


def weight_sites(graph: ir.Graph, plan: Plan) -> Iterator[tuple[Weights, Site]]:
    """Yield each quantized weight tensor with its site, including those of recurrent layers."""
    for node in graph:
        for weights in Weights.all_of(node):
            if site := plan.site_for((name_of(node), weights.index), None):
                yield weights, site


def slabs(rows: Array) -> Iterator[slice]:
    """Yield slices of the first axis that each cover a bounded number of elements."""
    step = max(1, _SLAB_ELEMENTS * len(rows) // rows.size)
    return (slice(start, start + step) for start in range(0, len(rows), step))


def row_qparams(site: Site, weights: Weights, part: slice = slice(None)) -> tuple[Array, Array]:
    """A weight site's scale and zero point, shaped to broadcast over `weights.rows()[part]`."""
    scale, zero_point = site.qparams
    if size := site.format.block_size:
        blocks = ((x.T if weights.has_blocks_first else x)[part] for x in site.qparams)
        scale, zero_point = (np.repeat(x, size, 1)[:, : weights.input_channels] for x in blocks)
        return scale, zero_point.astype(np.float32)
    shape = (weights.shape[weights.axis], 1)
    scale, zero_point = (np.broadcast_to(x.reshape(-1, 1), shape)[part] for x in site.qparams)
    return scale, zero_point.astype(np.float32)


def code_rows(site: Site, weights: Weights) -> Array:
    """The quantized weights, laid out as `weights.rows()`."""
    rows = weights.rows()
    codes = np.empty_like(rows, site.format.storage)
    for part in slabs(rows):
        scale, zero_point = row_qparams(site, weights, part)
        codes[part] = arithmetic.quantize(rows[part], scale, zero_point, site.format)
    return codes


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


def bias_slot(weights: Weights) -> Use | None:
    """The node input that holds, or can take, the layer's bias. A MatMul's is in the next Add."""
    if weights.node.op_type != "MatMul":
        return (weights.node, BIAS) if weights.takes_bias else None
    add = sole_consumer(weights.node.outputs[0])
    splits_heads = operator_of(add) == "Reshape"
    if add and splits_heads:
        add = sole_consumer(add.outputs[0])
    if add is None or operator_of(add) != "Add":
        return None
    channels = weights.shape[1]
    for index, bias in enumerate(map(constant_of, add.inputs)):
        if bias is not None and bias.size == channels:
            trailing = np.squeeze(bias).shape if splits_heads else (channels,)
            if bias.shape[-len(trailing) :] == trailing:
                return add, index
    return None
