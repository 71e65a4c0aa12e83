"""Speeds up an image model's first layers: transpose hoisting, and stem unrolling."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import LARGEST_PAIR_SUM, Array
from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import (
    constant_of,
    is_constant,
    name_of,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.weights import Weights, code_rows, geometry, weighted_layers
from eightfold.passes import Draft, Rewriter
from eightfold.plan import Layer, Site

_MOST_COLOURS = 4
_CHANNELS_FIRST = [0, 3, 1, 2]
_LANES = 4  # The fast integer convolutions read this many channels at a time.
_FEWEST_PIXELS = 96 * 96  # On smaller images, the added operators cost what the rewrite saves.
_EMPTY = -1


def hoist_transposes(draft: Draft, calibration: Calibration) -> Draft:
    """Make an image channels-first before it is normalized, which is then many times faster."""
    graph, plan, rewriter = draft.graph, draft.plan, Rewriter(draft.graph)
    rounded = {site.tensor for site in plan.sites}
    for node in list(graph.graph):
        if operator_of(node) == "Transpose" and (steps := _arithmetic_before(node)):
            constants = [constant_of(step.inputs[1]) for step in steps]
            is_slow = any(c is not None and 1 < c.size <= _MOST_COLOURS for c in constants)
            if is_slow and rounded.isdisjoint(
                value.name for step in steps for value in (operand(step), step.outputs[0])
            ):
                transpose_early(rewriter, name_of(node))
    rewriter.finish()
    return draft


def transpose_early(rewriter: Rewriter, transpose: str) -> None:
    """Move a Transpose to channels-first above the constant arithmetic before it."""
    rewriter.note("transpose_early", transpose=transpose)
    node = rewriter.nodes[transpose]
    steps = _arithmetic_before(node)
    moved, last = node.outputs[0], steps[0].outputs[0]
    moved.replace_all_uses_with(last, replace_graph_outputs=True)
    moved.name, last.name = last.name, moved.name
    node.replace_input_with(0, steps[-1].inputs[0])
    steps[-1].replace_input_with(0, moved)
    for step in steps:
        step.outputs[0].shape = moved.shape
        by_colour = np.asarray(constant_of(step.inputs[1])).reshape(-1, 1, 1)
        rewriter.set_constant(step, 1, by_colour, "by")


def _arithmetic_before(transpose: ir.Node) -> list[ir.Node]:
    """The constant arithmetic that leads to a Transpose, from the nearest node back."""
    steps, reader = [], transpose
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
        steps.append(reader := node)
    return steps


def unroll_stems(draft: Draft, calibration: Calibration) -> Draft:
    """Unroll each first convolution, whose three channels fit no vector kernel."""
    graph, plan, rewriter = draft.graph, draft.plan, Rewriter(draft.graph)
    integer = {layer.name for layer in plan.layers if layer.status == "integer"}
    for weights, site, source in list(weighted_layers(graph, plan)):
        is_private = source and source.edges == ((site.layer, 0),) and not source.format.dynamic
        if not (source and is_private and site.layer in integer and _is_slow_stem(weights)):
            continue
        if source.format.bits == 8 and site.format.symmetric:
            pad, *movers = unroll_rows(rewriter, site.layer, _slots(weights, site))
            rounded = replace(source, kind="output", edges=(), group=name_of(pad.outputs[0]))
            sites = [replace(rounded, tensor=name_of(node.outputs[0])) for node in (pad, *movers)]
            layers = [Layer(name_of(node), node.op_type, "integer") for node in (pad, *movers)]
            kept = [new for old in plan.sites for new in (sites if old is source else [old])]
            plan = replace(plan, sites=tuple(kept), layers=(*plan.layers, *layers))
    rewriter.finish()
    return replace(draft, plan=plan)


def unroll_rows(rewriter: Rewriter, conv: str, slots: list[int]) -> list[ir.Node]:
    """Make the rows of each window into channels, so that the kernel is one row of many channels.

    Each new channel holds `channel * kernel height + row`, or nothing. Returns the new nodes.
    """
    rewriter.note("unroll_rows", conv=conv, slots=slots)
    weights = Weights.of(node := rewriter.nodes[conv])
    assert weights is not None
    outputs, channels, kernel_height, kernel_width = weights.shape
    height, width = _image_size(node)
    strides, dilations, before, after = geometry(weights, (height, width))
    padded = height + before[0] + after[0]
    starts = np.arange(0, padded - (kernel_height - 1) * dilations[0], strides[0])
    channel, row = np.divmod(np.maximum(slots, 0), kernel_height)
    value, added = operand(node), []
    for op_type, role, setting, attributes in (
        ("Pad", "padded", [0, 0, before[0], 0, 0, 0, after[0], 0], {}),
        ("Reshape", "rows", [0, channels * padded, width], {}),
        (
            "Gather",
            "unrolled",
            np.add.outer(channel * padded + row * dilations[0], starts),
            {"axis": 1},
        ),
    ):
        constant = rewriter.constant(f"{conv}/{role}/by", np.array(setting, np.int64))
        added.append(rewriter.node(op_type, [value, constant], f"{conv}/{role}", **attributes))
        value = added[-1].outputs[0]
        value.dtype = ir.DataType.FLOAT
    node.replace_input_with(0, value)
    kernel = _in_slots(weights.array.reshape(outputs, -1, 1, kernel_width), slots)
    rewriter.set_constant(node, weights.index, kernel, "weight")
    node.attributes.pop("auto_pad", None)
    for name, values in {
        "kernel_shape": (1, kernel_width),
        "strides": (1, strides[1]),
        "dilations": (1, dilations[1]),
        "pads": (0, before[1], 0, after[1]),
    }.items():
        node.attributes[name] = ir.AttrInt64s(name, [int(x) for x in values])
    return added


def _image_size(conv: ir.Node) -> tuple[int, int]:
    """Zeros unless the size is fixed."""
    shape = operand(conv).shape
    height, width = shape[2:] if shape is not None and len(shape) == 4 else (None, None)
    return (height, width) if isinstance(height, int) and isinstance(width, int) else (0, 0)


def _is_slow_stem(weights: Weights) -> bool:
    node = weights.node
    if node.op_type != "Conv" or np.prod(_image_size(node)) < _FEWEST_PIXELS:
        return False
    is_narrow = weights.groups == 1 and weights.input_channels < _LANES
    # Windows that do not overlap already run as one efficient matrix product.
    overlaps = weights.shape[2] > node.attributes.get_ints("strides", [1])[0]
    return is_narrow and overlaps and weights.shape[0] >= 16 and bool(sole_consumer(weights.value))


def _slots(weights: Weights, site: Site) -> list[int]:
    """An order of the new channels in which no pair of neighbours can saturate 16 bits."""
    codes = weights.from_rows(code_rows(site, weights)).astype(np.int16)
    planes = codes.transpose(1, 2, 0, 3).reshape(codes.shape[1] * codes.shape[2], -1)
    clashes = np.abs(planes[:, None] + planes).max(axis=2) > LARGEST_PAIR_SUM
    clashes &= site.format.pair_safe
    slots: list[int] = []
    waiting = list(range(len(planes)))
    while waiting:
        # The hardest to pair goes first, with the hardest of those that suit it.
        waiting.sort(key=dict(enumerate(-clashes[:, waiting].sum(axis=1))).__getitem__)
        first = waiting.pop(0)
        second = next((other for other in waiting if not clashes[first, other]), _EMPTY)
        waiting = [other for other in waiting if other != second]
        slots += [first, second]
    return slots + [_EMPTY] * (-len(slots) % _LANES)


def _in_slots(kernel: Array, slots: list[int]) -> Array:
    with_zeros = np.concatenate([kernel, np.zeros_like(kernel[:, :1])], axis=1)
    return np.ascontiguousarray(with_zeros[:, slots])
