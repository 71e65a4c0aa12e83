"""The rewrite behind SmoothQuant and equalization: channel gains that their consumers undo."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from eightfold.algorithms.affines import per_input
from eightfold.arithmetic import Array
from eightfold.graph.editing import (
    Use,
    clamp_bounds,
    constant_of,
    input_of,
    is_constant,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.weights import BIAS, Weights
from eightfold.passes import Rewriter, derive
from eightfold.placement.operators import NORMALIZATIONS

# f(gain * x) = gain * f(x) for these, and none of them mixes channels.
_HOMOGENEOUS = ("LeakyRelu", "MaxPool", "Relu")


@dataclass
class Upstream:
    """The constants before a tensor that can take its gain at no cost.

    Attributes:
        tensors: Those that the gain passes through, each with how many times lower than the last
            one it needs to reach, or `None` where that is unknown.
        vectors: The constants to multiply, with one value for each channel.
        layer: The layer whose output channels are multiplied, if any.
        ceiling: The upper limit of a Clip on the way, which no gain may push a channel into.
    """

    tensors: dict[ir.Value, float | None] = field(default_factory=dict)
    vectors: list[Use] = field(default_factory=list)
    layer: Weights | None = None
    ceiling: float = np.inf


def upstream_of(layers: Sequence[Weights]) -> Upstream | None:
    """For layers that read one tensor. There is none if anything else reads it."""
    first = layers[0]
    is_conv, channels = first.node.op_type == "Conv", first.input_channels * first.groups
    upstream, value = Upstream(), operand(first.node)
    depth: float | None = 1.0
    readers: Collection[ir.Node] = [layer.node for layer in layers]
    while _only_read_by(value, readers) and (node := value.producer()):
        upstream.tensors[value] = depth
        operator, readers = operator_of(node), [node]
        vectors = [] if is_conv else _vectors_of(node, channels)
        if weights := Weights.of(node):
            # An Add on the way may have broadcast one output over all the channels.
            if weights.shape[weights.axis] != channels or not _can_scale_outputs(weights, is_conv):
                return None
            upstream.layer = weights
            upstream.vectors += [(node, BIAS)] if weights.bias is not None else []
            return upstream
        upstream.vectors += vectors
        if vectors and operator != "Add":
            return upstream
        bounds = clamp_bounds(node)
        if bounds and bounds[0] == 0:
            upstream.ceiling = min(upstream.ceiling, bounds[1])
        elif not (vectors or operator in _HOMOGENEOUS) or len(node.outputs) > 1:
            return None
        if operator == "MaxPool" and not is_conv:
            return None
        slope = node.attributes.get_float("alpha", 0.01) if operator == "LeakyRelu" else 1
        depth = depth / slope if depth and slope > 0 and not vectors else None
        value = operand(node, 1 - vectors[0][1] if vectors else 0)
    return None


def rescale(rewriter: Rewriter, readers: list[str], gain: Array, folded: bool) -> list[ir.Node]:
    """Have the layers `readers` read their input times `gain`. Returns the nodes that this adds."""
    rewriter.note("rescale", readers=readers, gain=gain, folded=folded)
    layers = [weights for name in readers if (weights := Weights.of(rewriter.nodes[name]))]
    rewriter.note_gain("input", (layer.node for layer in layers), gain)
    added = []
    for value, siblings in by_input(layers).items():
        if folded and (upstream := upstream_of(siblings)):
            _fold(rewriter, upstream, gain)
            continue
        name = f"{siblings[0].node.name}/smoothed"
        by_channel = gain.reshape(-1, *[1] * (len(siblings[0].shape) - 2))
        constant = rewriter.constant(f"{name}/gain", by_channel)
        added.append(rewriter.node("Mul", [value, constant], name))
        product = added[-1].outputs[0]
        product.type, product.shape = value.type, value.shape
        rewriter.note_gain("tensor", [product], gain)
        for layer in siblings:
            layer.node.replace_input_with(0, product)
    for value, layer in {layer.value: layer for layer in layers}.items():
        derive(value, partial(np.multiply, per_input(layer, 1 / gain)))
    return added


def by_input(layers: Sequence[Weights]) -> dict[ir.Value, list[Weights]]:
    siblings: dict[ir.Value, list[Weights]] = {}
    for layer in layers:
        siblings.setdefault(operand(layer.node), []).append(layer)
    return siblings


def _fold(rewriter: Rewriter, upstream: Upstream, gain: Array) -> None:
    rewriter.note_gain("tensor", upstream.tensors, gain)
    if upstream.ceiling < np.inf:
        rewriter.note_gain("ceiling", upstream.tensors, np.array([upstream.ceiling], np.float32))
    for node, index in upstream.vectors:
        rewriter.set_constant(node, index, gain * constant_of(node.inputs[index]), "scaled")
    if upstream.layer:
        rewriter.note_gain("output", [upstream.layer.node], gain)
        derive(upstream.layer.value, partial(np.multiply, upstream.layer.per_channel(gain)))


def _only_read_by(value: ir.Value, readers: Collection[ir.Node]) -> bool:
    others = (node for node, _ in value.uses() if operator_of(node) != "Shape")
    return not value.is_graph_output() and all(node in readers for node in others)


def _vectors_of(node: ir.Node, channels: int) -> list[Use]:
    """The constants of a node that scales or shifts the last axis, a value for each channel."""
    operator = operator_of(node)
    if operator in NORMALIZATIONS and node.attributes.get_int("axis", -1) == -1:
        indices = [index for index in (1, 2) if input_of(node, index)]
    elif operator in ("Add", "Mul"):
        indices = [index for index in (0, 1) if is_constant(node.inputs[index])][:1]
    else:
        return []
    constants = (constant_of(node.inputs[index]) for index in indices)
    fit = all(c is not None and c.shape[-1:] == (c.size,) == (channels,) for c in constants)
    return [(node, index) for index in indices] if fit else []


def _can_scale_outputs(weights: Weights, is_conv: bool) -> bool:
    node = weights.node
    is_same_layout = node.op_type in (("Conv",) if is_conv else ("Gemm", "MatMul"))
    has_plain_bias = weights.takes_bias or node.op_type == "MatMul"
    return is_same_layout and has_plain_bias and sole_consumer(weights.value) is node
