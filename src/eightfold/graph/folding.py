"""Folds padding, BatchNormalization and constant arithmetic into the weighted layer beside them.

The stock rewrite rules rename the nodes that they touch and cannot be vetoed for single layers.
These keep every name, ask the config first, and record each fold for the plan and for training.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.config.resolution import Resolver
from eightfold.graph.editing import (
    Editor,
    constant_of,
    input_of,
    name_of,
    operand,
    operator_of,
    rank_of,
    sole_consumer,
)
from eightfold.graph.float_graph import FloatGraph, Fold
from eightfold.graph.weights import BIAS, Weights
from eightfold.plan import Origin

Affine = tuple[Array, Array]
"""A per-channel affine function, as a factor and a shift."""

SMALLEST_SENTINEL = 1e3
"""A constant of this magnitude or more is taken for the fill of a mask."""

_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)
_ARITHMETIC: dict[str, Callable[[Array], Affine]] = {
    "Add": lambda constant: (_ONE, constant),
    "Sub": lambda constant: (_ONE, -constant),
    "Mul": lambda constant: (constant, _ZERO),
    "Div": lambda constant: (1 / constant, _ZERO),
}


def fold(graph: FloatGraph, may_merge: Callable[[ir.Node, ir.Node], bool]) -> None:
    """Fold padding and affine nodes into weighted layers, where `may_merge(host, guest)` allows."""
    editor = Editor(graph.graph)
    for host in graph.graph:
        if not Weights.of(host):
            continue
        if host.op_type == "MatMul" and rank_of(host.inputs[0]) == 2:
            host.op_type = "Gemm"  # Gemm computes the same product, and can take a bias.
        reader = _transpose_before(host) or host
        pad = operand(reader).producer()
        if pad and may_merge(host, pad) and _fold_padding(host, reader, pad):
            graph.folds[name_of(pad)] = Fold(name_of(host), pad.op_type)
        while (follower := sole_consumer(host.outputs[0])) and may_merge(host, follower):
            factor = _fold_affine(host, follower, editor)
            if factor is None:
                break
            graph.folds[name_of(follower)] = Fold(name_of(host), follower.op_type, factor)
    editor.finish()


def rules_allow_merge(resolver: Resolver, host: ir.Node, guest: ir.Node) -> bool:
    """Whether rules allow folding `guest` into `host`. A fold must not void the guest's rule."""
    hosts, guests = resolver(name_of(host)), resolver(name_of(guest))
    if guests.forced or guests.singled_out:
        return guests.layer == hosts.layer
    return guests.origin is Origin.GLOBAL or guests.setting == hosts.setting


def _transpose_before(node: ir.Node) -> ir.Node | None:
    """The Transpose that feeds only this node. A channels-last model pads before it."""
    before = operand(node).producer()
    is_private = operator_of(before) == "Transpose" and sole_consumer(operand(node)) is node
    return before if before and is_private and "perm" in before.attributes else None


def _fold_padding(conv: ir.Node, reader: ir.Node, pad: ir.Node) -> bool:
    if (conv.op_type, operator_of(pad)) != ("Conv", "Pad") or input_of(pad, 3):
        return False
    amounts = constant_of(pad.inputs[1])
    fill = constant_of(pad.inputs[2]) if input_of(pad, 2) else _ZERO
    if amounts is None or fill is None or fill.any() or amounts.min() < 0:
        return False
    order = list(range(len(amounts) // 2))
    if reader is not conv:
        order = list(reader.attributes["perm"].as_ints())
    before, after = amounts.reshape(2, -1)[:, order]
    is_plain = pad.attributes.get_string("mode", "constant") == "constant"
    is_explicit = conv.attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if before[:2].any() or after[:2].any() or not (is_plain and is_explicit):
        return False
    existing = np.array(conv.attributes.get_ints("pads", [0]))
    total = np.concatenate([before[2:], after[2:]]) + existing
    conv.attributes["pads"] = ir.AttrInt64s("pads", total.tolist())
    conv.attributes.pop("auto_pad", None)
    reader.replace_input_with(0, pad.inputs[0])
    if reader is not conv:
        sizes = operand(pad).shape
        reader.outputs[0].shape = sizes and ir.Shape([sizes[axis] for axis in order])
    return True


def _fold_affine(host: ir.Node, follower: ir.Node, editor: Editor) -> Array | None:
    """Fold `follower` into `host` if it is a per-channel affine, and return the fold factor."""
    weights = Weights.of(host)
    if weights is None or not weights.takes_bias:
        return None
    channels = weights.shape[weights.axis] * (weights.groups if weights.axis else 1)
    with np.errstate(all="ignore"):
        affine = _as_affine(follower, host.outputs[0], len(weights.shape), channels)
    if affine is None or not all(np.isfinite(part).all() for part in affine):
        return None
    if any(part.size not in (1, channels) for part in affine):
        return None  # The model is damaged, and the runtime will say where.
    if affine[1].max() == 0 and affine[1].min() <= -SMALLEST_SENTINEL:
        return None  # Folded into the bias, an attention mask would blow up the output's range.
    factor, shift = (np.broadcast_to(part, channels).astype(np.float32) for part in affine)
    if (factor != 1).any():
        editor.set_constant(host, weights.index, _scale_weight_channels(weights, factor), "weight")
    bias = weights.bias
    editor.set_constant(host, BIAS, shift if bias is None else bias * factor + shift, "bias")
    editor.absorb(host, follower)
    return factor


def _scale_weight_channels(weights: Weights, factor: Array) -> Array:
    if weights.axis == 0 or weights.groups == 1:
        return np.asarray(weights.array * weights.per_channel(factor))
    # A grouped ConvTranspose spreads its output channels over its first two axes.
    taps = np.prod(weights.shape[2:])
    grouped = weights.array.reshape(weights.groups, -1, weights.shape[1], taps)
    return np.reshape(grouped * factor.reshape(weights.groups, 1, -1, 1), weights.shape)


def affine_of(normalization: ir.Node) -> Affine | None:
    """A BatchNormalization's per-channel factor and shift, if its statistics are constant."""
    constants = [x for x in map(constant_of, normalization.inputs[1:]) if x is not None]
    attributes = normalization.attributes
    is_training = attributes.get_int("training_mode", 0)
    if len(constants) != 4 or is_training:
        return None
    gamma, beta, mean, variance = constants
    factor = gamma / np.sqrt(variance + np.float32(attributes.get_float("epsilon", 1e-5)))
    return factor, beta - mean * factor


def is_depthwise_affine(normalization: ir.Node) -> bool:
    """Whether a BatchNormalization can be written as a 1x1 depthwise convolution."""
    return (rank_of(operand(normalization)) or 0) > 2 and bool(affine_of(normalization))


def _as_affine(node: ir.Node, source: ir.Value, rank: int, channels: int) -> Affine | None:
    operator = operator_of(node)
    others = [constant_of(value) for value in node.inputs if value is not source]
    constants = [constant for constant in others if constant is not None]
    is_reversed = node.inputs[0] is not source and operator not in ("Add", "Mul")
    if len(constants) < len(others) or is_reversed:
        return None
    if operator == "BatchNormalization":
        return affine_of(node)
    if operator not in _ARITHMETIC or constants[0].ndim > rank:
        return None
    shape = (1,) * (rank - constants[0].ndim) + constants[0].shape
    is_per_channel = constants[0].size == shape[1] and shape[1] in (1, channels)
    return _ARITHMETIC[operator](constants[0].ravel()) if is_per_channel else None
