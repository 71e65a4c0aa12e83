"""Barriers at the places where OpenVINO's optimizer changes what a Q/DQ graph computes.

OpenVINO runs a layer on codes, and moves the layer's scales, one for each output channel, down
the graph as far as it can. It treats any other product with a constant alike. Several of those
moves, and of the fusions after them, go wrong when the scales lie along an unexpected axis.

A barrier is `Max(x, -inf)`. It changes no value, no scale is moved through it, no layer or
reduction absorbs it, and it merges with the elementwise work after it. Each hazard was found by
comparing OpenVINO with ONNX Runtime on random graphs, and has a small graph in the tests.
"""

import math
from collections.abc import Callable, Collection, Iterator
from itertools import dropwhile

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import (
    constant_of,
    input_of,
    is_constant,
    is_float,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.input_uses import SHAPE_READERS, readers_through
from eightfold.graph.qdq.writer import Writer
from eightfold.graph.weights import BIAS, PRODUCTS

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_UNKNOWN_LENGTH = -1
_MATRIX_PRODUCTS = {"Gemm", "MatMul"}
# OpenVINO may spell these out, as several readers of the input and a product at the end.
_NORMALIZATIONS = {
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"),
    *("MeanVarianceNormalization", "RMSNormalization"),
}
_SCALING = {"BatchNormalization", "Div", "Mul"}
_AFFINE = {*_SCALING, "Add", "PRelu", "Sub"}
_ELEMENTWISE = {*_AFFINE, "Clip", "LeakyRelu", "Neg", "Relu"}
_POOLS = {"AveragePool", "MaxPool"}
_EXTREMES = {"GlobalMaxPool", "ReduceMax", "ReduceMin"}
_REDUCTIONS = {*_EXTREMES, "GlobalAveragePool", "ReduceL2", "ReduceMean", "ReduceSum"}
_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_MOVERS = {
    *_RESHAPES,
    *("Concat", "DepthToSpace", "Expand", "Gather", "Pad", "Resize", "Slice", "Split", "Transpose"),
}
_PASSING_SCALES = _ELEMENTWISE | _MOVERS | _POOLS | _REDUCTIONS


def add_barriers(writer: Writer) -> None:
    """Go down the graph, so that a barrier also ends the hazards below it."""
    writer.graph.sort()
    for node in list(writer.graph):
        for index, value in _activations(node).items():
            if any(hazard(node, value) for hazard in _INPUT_HAZARDS):
                node.replace_input_with(index, _barrier(writer, value, f"{node.name}/input"))
        if _activations(node) and any(hazard(node) for hazard in _RESULT_HAZARDS):
            result = node.outputs[0]
            readers = list(result.uses())
            writer.reroute(result, _barrier(writer, result, f"{node.name}/result"), readers)


def _barrier(writer: Writer, value: ir.Value, name: str) -> ir.Value:
    same = writer.add(
        "Max", [value, writer.store("lowest", np.float32(-np.inf))], f"{name}/barrier"
    )
    same.dtype, same.shape = ir.DataType.FLOAT, _shape(value)
    return same


def _meets_scales_of_another_axis(node: ir.Node, value: ir.Value) -> bool:
    """Scales are combined wrongly with a constant that lies along another axis.

    A factor merges with them into a matrix, which a MatMul's kernel or a Q then misreads. A shift
    is divided by them item by item if the two are equally long.
    """
    own = _constant_shape(node) if operator_of(node) in _AFFINE else ()
    if not own:
        return False
    steps = list(_behind(value, _PASSING_SCALES))
    scales = set(filter(None, map(_scale_shape, steps)))
    return bool(scales if _moves_axes(steps) else scales - {own})


def _scales_a_shared_product(node: ir.Node, value: ir.Value) -> bool:
    """A factor for each column is lost after a product of activations that others read too."""
    is_scaling = operator_of(node) in _SCALING and bool(_constant_shape(node))
    return is_scaling and operator_of(value.producer()) == "MatMul" and not sole_consumer(value)


def _pools_scaled_columns(node: ir.Node, value: ir.Value) -> bool:
    """Scales are moved past a pooling or a Resize, though it mixes the positions they lie along."""
    return operator_of(node) in (*_POOLS, "Resize") and _has_scales_off_axis_1(value)


def _reduces_scaled_sequence(node: ir.Node, value: ir.Value) -> bool:
    """Scales that are moved past the reduction of a sequence are fused along another axis."""
    return _reduces_sequence(node) and any(map(_scale_shape, _behind(value, _PASSING_SCALES)))


def _gathers_from_scales(node: ir.Node, value: ir.Value) -> bool:
    """Scales that are moved past a Gather keep the axis that a single index drops."""
    return operator_of(node) == "Gather" and any(map(_scale_shape, _behind(value, _PASSING_SCALES)))


def _reshapes_scales(node: ir.Node, value: ir.Value) -> bool:
    """Scales that are moved past a reshape are laid along its axis 1, wherever they were."""
    if operator_of(node) not in _RESHAPES or _splits_last_axis(node):
        return False
    return _has_scales_off_axis_1(value)


def _rounds_an_average(node: ir.Node, value: ir.Value) -> bool:
    """An average of codes is rounded to their scale, unless only quantizers read it."""
    if operator_of(node) != "AveragePool" or operator_of(value.producer()) != _DQ:
        return False
    return not _readers_ahead(node.outputs[0], _RESHAPES) <= {_Q, *SHAPE_READERS}


def _absorbs_channel_constants(node: ir.Node, value: ir.Value) -> bool:
    """A Q that takes in a constant for each channel loses negative factors, and some shifts.

    A MatMul's bias goes into the MatMul instead.
    """
    if operator_of(node) != _Q:
        return False
    steps = _behind(value, _ELEMENTWISE | _MOVERS)
    return any(operator_of(x) in _AFFINE and _constant_shape(x) and not _is_bias(x) for x in steps)


def _requantizes_columns_in_an_mlp(node: ir.Node, value: ir.Value) -> bool:
    """Small Gemms in a row become one kernel, which fails on a Q that has absorbed their scales."""
    if operator_of(node) != _Q or _rank(value) != 2:
        return False
    steps = list(_behind(value, _PASSING_SCALES))
    return any(operator_of(x) in _MATRIX_PRODUCTS for x in steps) and any(map(_scale_shape, steps))


def _casts_an_extreme_early(node: ir.Node) -> bool:
    """With a Q fused into it, a float maximum or minimum is cast to 8 bits before it is scaled.

    The Q may come after any activation, and the result is small, so each of them gets a barrier.
    """
    return operator_of(node) in _EXTREMES


def _fuses_channels_into_a_reduction(node: ir.Node) -> bool:
    """A constant for each channel, fused into a sequence's reduction, goes along another axis."""
    return _reduces_sequence(node) and _has_channel_constants_ahead(node.outputs[0])


def _splits_a_quantizer_over_a_concat(node: ir.Node) -> bool:
    """A Q is moved up through a Concat, with the constants for each channel that it has absorbed.

    At fixed shapes, as in a dense block, that crashes the process while the model compiles.
    """
    if operator_of(node) != "Concat":
        return False
    readers = readers_through(node.outputs[0], {_Q, _DQ})
    rounded = [reader.outputs[0] for reader, _ in readers if reader.op_type == _DQ]
    return any(map(_has_channel_constants_ahead, [node.outputs[0], *rounded]))


def _repeats_a_single_step(node: ir.Node) -> bool:
    """A 1-D transposed convolution's result of length 1 is broadcast in the wrong layout."""
    shape = _shape(node.outputs[0]) if operator_of(node) == "ConvTranspose" else None
    return shape is not None and len(shape) == 3 and shape[2] == 1


def _scales_a_convolution_twice(node: ir.Node) -> bool:
    """With no bias, the kernel takes in scales that were copied for each of several readers."""
    if operator_of(node) not in ("Conv", "ConvTranspose") or not _scale_shape(node):
        return False
    result = node.outputs[0]
    is_forked = len(result.uses()) + result.is_graph_output() > 1
    return is_forked or bool(_readers_ahead(result, _ELEMENTWISE) & _NORMALIZATIONS)


def _joins_zero_points_for_a_matmul(node: ir.Node) -> bool:
    """Joined zero points lie along the Concat's axis, and a MatMul fails to load with those."""
    if operator_of(node) != "Concat" or _rank(node.outputs[0]) == 2:
        return False
    return "MatMul" in _readers_ahead(node.outputs[0], {*_PASSING_SCALES, _Q, _DQ} - {"Concat"})


_INPUT_HAZARDS: tuple[Callable[[ir.Node, ir.Value], bool], ...] = (
    _meets_scales_of_another_axis,
    _scales_a_shared_product,
    _pools_scaled_columns,
    _reduces_scaled_sequence,
    _gathers_from_scales,
    _reshapes_scales,
    _rounds_an_average,
    _absorbs_channel_constants,
    _requantizes_columns_in_an_mlp,
)
_RESULT_HAZARDS: tuple[Callable[[ir.Node], bool], ...] = (
    _casts_an_extreme_early,
    _fuses_channels_into_a_reduction,
    _splits_a_quantizer_over_a_concat,
    _repeats_a_single_step,
    _scales_a_convolution_twice,
    _joins_zero_points_for_a_matmul,
)


def _activations(node: ir.Node) -> dict[int, ir.Value]:
    """The node's inputs that hold real numbers computed from the model's inputs, by index."""
    found = {}
    for index, value in enumerate(node.inputs):
        if value is None or is_constant(value):
            continue
        source = value.producer()
        is_dequantized = source and source.op_type == _DQ and not is_constant(source.inputs[0])
        if is_float(value) or is_dequantized:
            found[index] = value
    return found


def _shape(value: ir.Value) -> ir.Shape | None:
    """The writer gives no shape to the results of a quantizer's own nodes."""
    while value.shape is None and (node := value.producer()) and node.op_type in (_Q, _DQ, "Clip"):
        value = operand(node)
    return value.shape


def _rank(value: ir.Value) -> int | None:
    shape = _shape(value)
    return None if shape is None else len(shape)


def _behind(value: ir.Value, passing: Collection[str]) -> Iterator[ir.Node]:
    """The `passing` nodes that lead to `value`, and the first other node on each path."""
    waiting, seen = [value], set()
    while waiting:
        node = waiting.pop().producer()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if operator_of(node) in passing:
                waiting += _activations(node).values()


def _readers_ahead(value: ir.Value, passing: Collection[str]) -> set[str]:
    """The first operators beyond the `passing` ones, with "" for an output of the model."""
    readers = [node for node, _ in readers_through(value, passing)]
    passed = [value, *(node.outputs[0] for node in readers if node.op_type in passing)]
    operators = {node.op_type for node in readers if node.op_type not in passing}
    return operators | {""} if any(x.is_graph_output() for x in passed) else operators


def _has_channel_constants_ahead(value: ir.Value) -> bool:
    """Whether arithmetic with more than one constant follows, before any fork, join or layer."""
    while (reader := sole_consumer(value)) and operator_of(reader) not in (*PRODUCTS, _Q):
        if len(_activations(reader)) != 1:
            return False
        if operator_of(reader) in _AFFINE and _constant_shape(reader):
            return True
        value = reader.outputs[0]
    return False


def _is_bias(node: ir.Node) -> bool:
    sources = [operator_of(value.producer()) for value in _activations(node).values()]
    return node.op_type == "Add" and sources == ["MatMul"] and len(_constant_shape(node)) == 1


def _moves_axes(steps: Collection[ir.Node]) -> bool:
    return any(operator_of(node) in {*_RESHAPES, *_REDUCTIONS, "Transpose"} for node in steps)


def _along_axis_1(channels: int, result: ir.Value) -> tuple[int, ...]:
    return (channels, *[1] * ((_rank(result) or 3) - 2))


def _constant_shape(node: ir.Node) -> tuple[int, ...]:
    """The shape in which its constant broadcasts, without leading ones. Empty for one number."""
    constants = [x for x in map(constant_of, node.inputs) if x is not None]
    shape = constants[0].shape if constants else ()
    if node.op_type in ("BatchNormalization", "GroupNormalization", "InstanceNormalization"):
        shape = _along_axis_1(math.prod(shape), node.outputs[0])
    return tuple(dropwhile(lambda size: size == 1, shape))


def _scale_shape(node: ir.Node) -> tuple[int, ...]:
    """As `_constant_shape`, of the scales that may be moved down from this node.

    A layer keeps its scales to itself if it has a bias, unless that is all zeros. Even one scale
    for all its weights is repeated for each channel.
    """
    if operator_of(node) in _SCALING | _NORMALIZATIONS:
        return _constant_shape(node)
    if operator_of(node) not in PRODUCTS or operator_of(operand(node, 1).producer()) != _DQ:
        return ()
    bias, result = constant_of(input_of(node, BIAS)), node.outputs[0]
    if bias is not None and bias.any():
        return ()
    is_matrix_product = node.op_type in _MATRIX_PRODUCTS
    channels = result.shape[-1 if is_matrix_product else 1] if result.shape else None
    count = channels if isinstance(channels, int) else _UNKNOWN_LENGTH
    return (count,) if is_matrix_product else _along_axis_1(count, result)


def _has_scales_off_axis_1(value: ir.Value) -> bool:
    """Only a convolution's or a normalization's scales are known to be safe, where they began."""
    if _rank(value) == 2:
        return False
    steps = list(_behind(value, _PASSING_SCALES))
    scaling = {operator_of(node) for node in steps if _scale_shape(node)}
    return bool(scaling if _moves_axes(steps) else scaling - {"BatchNormalization", "Conv"})


def _reduces_sequence(node: ir.Node) -> bool:
    """The mean in a layer normalization that is spelled out does not count: that fuses whole."""
    if operator_of(node) not in _REDUCTIONS or _rank(operand(node)) not in (3, None):
        return False
    reader = sole_consumer(node.outputs[0])
    is_centring = reader is not None and reader.op_type == "Sub" and operand(node) in reader.inputs
    return not (node.op_type == "ReduceMean" and is_centring)


def _splits_last_axis(reshape: ir.Node) -> bool:
    """Scales stay above such a reshape, which spares attention's heads a barrier."""
    before, after = _shape(operand(reshape)), _shape(reshape.outputs[0])
    if before is None or after is None or not 2 < len(before) < len(after):
        return False
    whole, part = before[-1], after[len(before) - 1]
    return isinstance(whole, int) and isinstance(part, int) and whole != part
