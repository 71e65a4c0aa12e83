"""Lowers products, embeddings, normalization and recurrent layers."""

from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.frontends.paddle.lowering.builder import (
    Attributes,
    Builder,
    Unsupported,
    is_last,
    known,
    lengths,
    lowers,
    made_by,
    rank,
    type_of,
)
from eightfold.frontends.paddle.lowering.elementwise import TRAINING

# For each RNN mode: the ONNX operator, Paddle's index of each ONNX gate, and the attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
    "RNN_RELU": ("RNN", [0], {"activations": ["Relu"]}),
    "RNN_TANH": ("RNN", [0], {}),
}


@lowers("matmul bmm mv")
def _matmul(b: Builder, a: Attributes, x: ir.Value, y: ir.Value) -> ir.Value:
    def transposed(operand: ir.Value, name: str) -> ir.Value:
        if not a.get(name) or (n := rank(operand)) < 2:
            return operand
        return b.transpose(operand, [*range(n - 2), n - 1, n - 2])

    return b.emit("MatMul", transposed(x, "transpose_x"), transposed(y, "transpose_y"))


@lowers("einsum")
def _einsum(b: Builder, a: Attributes, operands: list[ir.Value]) -> tuple[Any, ...]:
    return b.emit("Einsum", *operands, equation=a["equation"]), [], []  # No gradient caches.


@lowers("embedding")
def _embedding(b: Builder, a: Attributes, ids: ir.Value, table: ir.Value) -> ir.Value:
    """Lower an embedding. Paddle gives zeros for `padding_idx`, whatever that row holds."""
    result, padding = b.emit("Gather", table, ids), a["padding_idx"]
    while (marker := made_by(table, "Elu")) and marker.inputs[0]:  # Elu keeps a zero row zero.
        table = marker.inputs[0]
    if padding < 0 or ((rows := known(table)) is not None and not rows[padding].any()):
        return result
    is_real = b.cast(b.emit("Not", b.emit("Equal", ids, padding)), type_of(table))
    return b.emit("Mul", result, b.unsqueeze(is_real, [rank(ids)]))


def _layout_string(a: Attributes, x: ir.Value) -> str:
    """The layout string for `x`, since Paddle's `data_format` may not match the tensor's rank."""
    return ("N{}C" if is_last(a["data_format"]) else "NC{}").format("S" * (rank(x) - 2))


def _affine(b: Builder, shape: Any, scale: Any, bias: Any) -> list[ir.Value]:
    pairs = ((scale, 1), (bias, 0))
    return [x or b.constant(np.full(shape, fill), b.result_type) for x, fill in pairs]


@lowers("batch_norm batch_norm_ sync_batch_norm_")
def _batch_norm(b: Builder, a: Attributes, x: ir.Value, *vectors: Any) -> ir.Value:
    if not a["use_global_stats"] and (a["trainable_statistics"] or not a["is_test"]):
        raise Unsupported("it uses the statistics of each batch", TRAINING)
    (mean, variance, scale, bias), layout = vectors, _layout_string(a, x)
    operands = [b.channels_first(x, layout), *_affine(b, lengths(mean), scale, bias)]
    result = b.emit("BatchNormalization", *operands, mean, variance, epsilon=a["epsilon"])
    return b.channels_back(result, layout)


@lowers("layer_norm")
def _layer_norm(b: Builder, a: Attributes, x: ir.Value, scale: Any, bias: Any) -> ir.Value:
    shape = lengths(x)[a["begin_norm_axis"] :]
    if None in shape:  # Paddle's inference may lose a length, which the weights' size still gives.
        weights = scale or bias
        if weights is None or shape.count(None) > 1:
            raise Unsupported("the axes that it normalizes have no fixed length", "Fix theirs")
        shape[shape.index(None)] = lengths(weights)[0] // int(np.prod([n or 1 for n in shape]))
    if len(shape) > 1:  # Paddle stores the scale and the bias flattened.
        scale, bias = (each and b.emit("Reshape", each, shape) for each in (scale, bias))
    operands = _affine(b, shape, scale, bias)
    return b.emit("LayerNormalization", x, *operands, axis=-len(shape), epsilon=a["epsilon"])


@lowers("instance_norm")
def _instance_norm(b: Builder, a: Attributes, x: ir.Value, scale: Any, bias: Any) -> ir.Value:
    operands = _affine(b, lengths(x)[1], scale, bias)
    return b.emit("InstanceNormalization", x, *operands, epsilon=a["epsilon"])


@lowers("group_norm")
def _group_norm(b: Builder, a: Attributes, x: ir.Value, scale: Any, bias: Any) -> ir.Value:
    """Lower group norm through InstanceNormalization: ONNX deprecates its own before opset 21."""
    layout = _layout_string(a, x)
    x = b.channels_first(x, layout)
    operands = [b.emit("Reshape", x, [0, a["groups"], -1]), *_affine(b, a["groups"], None, None)]
    result = b.emit("InstanceNormalization", *operands, epsilon=a["epsilon"])
    result = b.emit("Reshape", result, b.emit("Shape", x))
    for op_type, vector in (("Mul", scale), ("Add", bias)):
        if vector is not None:
            shaped = b.emit("Reshape", vector, [-1] + [1] * (len(layout) - 2))
            result = b.emit(op_type, result, shaped)
    return b.channels_back(result, layout)


@lowers("maxout")
def _maxout(b: Builder, a: Attributes, x: ir.Value) -> ir.Value:
    axis, step = a["axis"] % rank(x), a["groups"]
    parts = [b.emit("Slice", x, [i], [lengths(x)[axis]], [axis], [step]) for i in range(step)]
    return b.emit("Max", *parts)


@lowers("rnn rnn_")
def _recurrent(b: Builder, a: Attributes, x: ir.Value, *operands: Any) -> tuple[Any, ...]:
    """Lower an RNN. Its weights are two matrices per layer and direction, then the bias pairs."""
    states, weights, steps, _ = operands
    if a["dropout_prob"] and not a["is_test"]:
        raise Unsupported("it drops values at random", TRAINING)
    op_type, gates, options = _CELLS[a["mode"]]
    sides, size, half = 1 + a["is_bidirec"], a["hidden_size"], len(weights) // 2
    if half != 2 * sides * a["num_layers"] or lengths(weights[1])[1] != size:
        raise Unsupported("it has a projection, or lacks a bias", "Use the plain layer")
    options = {
        name: value * sides if name == "activations" else value for name, value in options.items()
    }
    options.update(hidden_size=size, direction="bidirectional" if sides == 2 else "forward")

    def joined(layer: int, *offsets: int) -> ir.Value:
        rows = []
        for side in range(layer * sides, (layer + 1) * sides):
            parts = [
                b.emit("Slice", weights[2 * side + offset], [gate * size], [(gate + 1) * size])
                for offset in offsets
                for gate in gates
            ]
            rows.append(b.unsqueeze(b.emit("Concat", *parts, axis=0), [0]))
        return b.emit("Concat", *rows, axis=0)

    steps, finals = steps and b.cast(steps, ir.DataType.INT32), []
    for layer in range(a["num_layers"]):
        stored = [joined(layer, 0), joined(layer, 1), joined(layer, half, half + 1)]
        starts = [b.emit("Slice", s, [layer * sides], [(layer + 1) * sides]) for s in states]
        x, *ends = b.several(1 + len(states), op_type, x, *stored, steps, *starts, **options)
        x = b.emit("Reshape", b.transpose(x, [0, 2, 1, 3]), [0, 0, sides * size])
        finals.append(ends)
    return x, None, [b.emit("Concat", *ends, axis=0) for ends in zip(*finals, strict=True)]
