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
# OpenVINO may decompose these ops into several readers of the input and a final Mul.
_NORMALIZATIONS = {
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"),
    *("MeanVarianceNormalization", "RMSNormalization"),
}
_SCALING = {"BatchNormalization", "Div", "Mul"}
_AFFINE = {*_SCALING, "Add", "PRelu", "Sub"}
_ELEMENTWISE = {*_AFFINE, "Clip", "LeakyRelu", "Neg", "Relu"}
_POOLS = {"AveragePool", "MaxPool"}
_MIN_MAX_REDUCTIONS = {"GlobalMaxPool", "ReduceMax", "ReduceMin"}
_REDUCTIONS = {*_MIN_MAX_REDUCTIONS, "GlobalAveragePool", "ReduceL2", "ReduceMean", "ReduceSum"}
_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_DATA_MOVEMENT = {
    *_RESHAPES,
    *("Concat", "DepthToSpace", "Expand", "Gather", "Pad", "Resize", "Slice", "Split", "Transpose"),
}
_PASSING_SCALES = _ELEMENTWISE | _DATA_MOVEMENT | _POOLS | _REDUCTIONS


def add_barriers(writer: Writer) -> None:
    """Insert barriers in topological order, so that one also removes the hazards downstream."""
    writer.graph.sort()
    for node in list(writer.graph):
        for index, value in _activation_inputs(node).items():
            if any(hazard(node, value) for hazard in _INPUT_HAZARDS):
                node.replace_input_with(index, _insert_barrier(writer, value, f"{node.name}/input"))
        if _activation_inputs(node) and any(hazard(node) for hazard in _RESULT_HAZARDS):
            result = node.outputs[0]
            readers = list(result.uses())
            writer.reroute(result, _insert_barrier(writer, result, f"{node.name}/result"), readers)


def _insert_barrier(writer: Writer, value: ir.Value, name: str) -> ir.Value:
    same = writer.add(
        "Max", [value, writer.store("lowest", np.float32(-np.inf))], f"{name}/barrier"
    )
    same.dtype, same.shape = ir.DataType.FLOAT, _shape_through_qdq(value)
    return same


def _meets_scales_of_another_axis(node: ir.Node, value: ir.Value) -> bool:
    """OpenVINO miscombines per-channel scales with a constant that lies along another axis.

    A factor merges with them into a matrix, which a MatMul's kernel or a Q then misreads. A shift
    is divided by them item by item if the two are equally long.
    """
    own = _constant_shape(node) if operator_of(node) in _AFFINE else ()
    if not own:
        return False
    steps = list(_upstream(value, _PASSING_SCALES))
    scales = set(filter(None, map(_scale_shape, steps)))
    return bool(scales if _has_axis_moving_op(steps) else scales - {own})


def _scales_a_shared_product(node: ir.Node, value: ir.Value) -> bool:
    """OpenVINO drops a per-column factor after a MatMul whose output has other consumers."""
    is_scaling = operator_of(node) in _SCALING and bool(_constant_shape(node))
    return is_scaling and operator_of(value.producer()) == "MatMul" and not sole_consumer(value)


def _pools_scaled_columns(node: ir.Node, value: ir.Value) -> bool:
    """OpenVINO moves scales past a pooling or Resize, even along an axis that the op mixes."""
    return operator_of(node) in (*_POOLS, "Resize") and _has_scales_off_axis_1(value)


def _reduces_scaled_sequence(node: ir.Node, value: ir.Value) -> bool:
    """OpenVINO fuses scales on the wrong axis after moving them past a 3-D reduction."""
    return _is_3d_reduction(node) and any(map(_scale_shape, _upstream(value, _PASSING_SCALES)))


def _gathers_scaled_tensor(node: ir.Node, value: ir.Value) -> bool:
    """Scales that OpenVINO moves past a Gather keep the axis that a scalar index drops."""
    upstream = _upstream(value, _PASSING_SCALES)
    return operator_of(node) == "Gather" and any(map(_scale_shape, upstream))


def _reshapes_off_axis_scales(node: ir.Node, value: ir.Value) -> bool:
    """OpenVINO puts scales that it moves past a reshape on axis 1, wherever they were."""
    if operator_of(node) not in _RESHAPES or _splits_last_axis(node):
        return False
    return _has_scales_off_axis_1(value)


def _rounds_pool_too_early(node: ir.Node, value: ir.Value) -> bool:
    """OpenVINO rounds an AveragePool at its input's scale, unless only quantizers read it."""
    if operator_of(node) != "AveragePool" or operator_of(value.producer()) != _DQ:
        return False
    return not _downstream_ops(node.outputs[0], _RESHAPES) <= {_Q, *SHAPE_READERS}


def _absorbs_channel_constants(node: ir.Node, value: ir.Value) -> bool:
    """OpenVINO loses negative factors and some shifts when it folds channel constants into a Q.

    A MatMul's bias goes into the MatMul instead.
    """
    if operator_of(node) != _Q:
        return False
    steps = _upstream(value, _ELEMENTWISE | _DATA_MOVEMENT)
    return any(operator_of(x) in _AFFINE and _constant_shape(x) and not _is_bias(x) for x in steps)


def _requantizes_columns_in_an_mlp(node: ir.Node, value: ir.Value) -> bool:
    """OpenVINO fuses small Gemms in a row, and then fails on a Q that absorbed their scales."""
    if operator_of(node) != _Q or _rank_through_qdq(value) != 2:
        return False
    steps = list(_upstream(value, _PASSING_SCALES))
    return any(operator_of(x) in _MATRIX_PRODUCTS for x in steps) and any(map(_scale_shape, steps))


def _casts_min_max_early(node: ir.Node) -> bool:
    """OpenVINO casts a max or min reduction with a fused Q to 8 bits before it applies the scale.

    The Q may come after any activation, and the result is small, so each of them gets a barrier.
    """
    return operator_of(node) in _MIN_MAX_REDUCTIONS


def _fuses_channels_into_a_reduction(node: ir.Node) -> bool:
    """OpenVINO fuses a per-channel constant into a 3-D reduction along the wrong axis."""
    return _is_3d_reduction(node) and _has_channel_constants_ahead(node.outputs[0])


def _splits_a_quantizer_over_a_concat(node: ir.Node) -> bool:
    """OpenVINO moves a Q up through a Concat, with the per-channel constants that it absorbed.

    At fixed shapes, as in a dense block, that crashes the process while the model compiles.
    """
    if operator_of(node) != "Concat":
        return False
    readers = readers_through(node.outputs[0], {_Q, _DQ})
    rounded = [reader.outputs[0] for reader, _ in readers if reader.op_type == _DQ]
    return any(map(_has_channel_constants_ahead, [node.outputs[0], *rounded]))


def _is_length_1_conv_transpose(node: ir.Node) -> bool:
    """OpenVINO broadcasts a 1-D ConvTranspose's output of length 1 in the wrong layout."""
    shape = _shape_through_qdq(node.outputs[0]) if operator_of(node) == "ConvTranspose" else None
    return shape is not None and len(shape) == 3 and shape[2] == 1


def _scales_a_convolution_twice(node: ir.Node) -> bool:
    """OpenVINO scales a bias-free convolution twice if it copied the scales for several readers."""
    if operator_of(node) not in ("Conv", "ConvTranspose") or not _scale_shape(node):
        return False
    result = node.outputs[0]
    is_forked = len(result.uses()) + result.is_graph_output() > 1
    return is_forked or bool(_downstream_ops(result, _ELEMENTWISE) & _NORMALIZATIONS)


def _joins_zero_points_for_a_matmul(node: ir.Node) -> bool:
    """OpenVINO cannot load a MatMul whose zero points vary along the axis of an earlier Concat."""
    if operator_of(node) != "Concat" or _rank_through_qdq(node.outputs[0]) == 2:
        return False
    return "MatMul" in _downstream_ops(node.outputs[0], {*_PASSING_SCALES, _Q, _DQ} - {"Concat"})


_INPUT_HAZARDS: tuple[Callable[[ir.Node, ir.Value], bool], ...] = (
    _meets_scales_of_another_axis,
    _scales_a_shared_product,
    _pools_scaled_columns,
    _reduces_scaled_sequence,
    _gathers_scaled_tensor,
    _reshapes_off_axis_scales,
    _rounds_pool_too_early,
    _absorbs_channel_constants,
    _requantizes_columns_in_an_mlp,
)
_RESULT_HAZARDS: tuple[Callable[[ir.Node], bool], ...] = (
    _casts_min_max_early,
    _fuses_channels_into_a_reduction,
    _splits_a_quantizer_over_a_concat,
    _is_length_1_conv_transpose,
    _scales_a_convolution_twice,
    _joins_zero_points_for_a_matmul,
)


def _activation_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The node's non-constant float inputs, by index."""
    found = {}
    for index, value in enumerate(node.inputs):
        if value is None or is_constant(value):
            continue
        source = value.producer()
        is_dequantized = source and source.op_type == _DQ and not is_constant(source.inputs[0])
        if is_float(value) or is_dequantized:
            found[index] = value
    return found


def _shape_through_qdq(value: ir.Value) -> ir.Shape | None:
    """The value's shape, looked up through Q, DQ and Clip, whose outputs have none recorded."""
    while value.shape is None and (node := value.producer()) and node.op_type in (_Q, _DQ, "Clip"):
        value = operand(node)
    return value.shape


def _rank_through_qdq(value: ir.Value) -> int | None:
    shape = _shape_through_qdq(value)
    return None if shape is None else len(shape)


def _upstream(value: ir.Value, passing: Collection[str]) -> Iterator[ir.Node]:
    """Yield the `passing` nodes upstream of `value`, and the first other node on each path."""
    waiting, seen = [value], set()
    while waiting:
        node = waiting.pop().producer()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if operator_of(node) in passing:
                waiting += _activation_inputs(node).values()


def _downstream_ops(value: ir.Value, passing: Collection[str]) -> set[str]:
    """The first op types downstream of `value` that are not `passing`. "" is a model output."""
    readers = [node for node, _ in readers_through(value, passing)]
    passed = [value, *(node.outputs[0] for node in readers if node.op_type in passing)]
    operators = {node.op_type for node in readers if node.op_type not in passing}
    return operators | {""} if any(x.is_graph_output() for x in passed) else operators


def _has_channel_constants_ahead(value: ir.Value) -> bool:
    """Whether an affine op with a non-scalar constant follows, before any fork, join or layer."""
    while (reader := sole_consumer(value)) and operator_of(reader) not in (*PRODUCTS, _Q):
        if len(_activation_inputs(reader)) != 1:
            return False
        if operator_of(reader) in _AFFINE and _constant_shape(reader):
            return True
        value = reader.outputs[0]
    return False


def _is_bias(node: ir.Node) -> bool:
    sources = [operator_of(value.producer()) for value in _activation_inputs(node).values()]
    return node.op_type == "Add" and sources == ["MatMul"] and len(_constant_shape(node)) == 1


def _has_axis_moving_op(steps: Collection[ir.Node]) -> bool:
    return any(operator_of(node) in {*_RESHAPES, *_REDUCTIONS, "Transpose"} for node in steps)


def _channel_broadcast_shape(channels: int, result: ir.Value) -> tuple[int, ...]:
    return (channels, *[1] * ((_rank_through_qdq(result) or 3) - 2))


def _constant_shape(node: ir.Node) -> tuple[int, ...]:
    """The broadcast shape of the node's constant, without leading ones. Empty for a scalar."""
    constants = [x for x in map(constant_of, node.inputs) if x is not None]
    shape = constants[0].shape if constants else ()
    if node.op_type in ("BatchNormalization", "GroupNormalization", "InstanceNormalization"):
        shape = _channel_broadcast_shape(math.prod(shape), node.outputs[0])
    return tuple(dropwhile(lambda size: size == 1, shape))


def _scale_shape(node: ir.Node) -> tuple[int, ...]:
    """The broadcast shape of the scales that OpenVINO may move downstream from this node.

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
    return (count,) if is_matrix_product else _channel_broadcast_shape(count, result)


def _has_scales_off_axis_1(value: ir.Value) -> bool:
    """Whether scales may reach `value` off axis 1. Only unmoved Conv and BatchNorm ones cannot."""
    if _rank_through_qdq(value) == 2:
        return False
    steps = list(_upstream(value, _PASSING_SCALES))
    scaling = {operator_of(node) for node in steps if _scale_shape(node)}
    return bool(scaling if _has_axis_moving_op(steps) else scaling - {"BatchNormalization", "Conv"})


def _is_3d_reduction(node: ir.Node) -> bool:
    """Whether `node` reduces a 3-D tensor, other than as the mean of a layer normalization."""
    if operator_of(node) not in _REDUCTIONS or _rank_through_qdq(operand(node)) not in (3, None):
        return False
    reader = sole_consumer(node.outputs[0])
    is_centring = reader is not None and reader.op_type == "Sub" and operand(node) in reader.inputs
    return not (node.op_type == "ReduceMean" and is_centring)


def _splits_last_axis(reshape: ir.Node) -> bool:
    """Whether a reshape splits the last axis, as into attention heads. Scales never pass one."""
    before, after = _shape_through_qdq(operand(reshape)), _shape_through_qdq(reshape.outputs[0])
    if before is None or after is None or not 2 < len(before) < len(after):
        return False
    whole, part = before[-1], after[len(before) - 1]
    return isinstance(whole, int) and isinstance(part, int) and whole != part
