"""A gain and a shift for each channel: as one node, and folded into the convolution after it.

W * (a x + b) = (W a) * x + W * b, unless the convolution pads: its zeros would get no b.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.graph.curves import layout_of
from eightfold.graph.editing import is_padded, name_of, operand, operator_of, sole_consumer
from eightfold.graph.folding import affine_of
from eightfold.graph.weights import BIAS, Weights
from eightfold.passes import Draft, Rewriter
from eightfold.plan import Origin, Plan, Site
from eightfold.quanters import Auto

# Gains further apart than this would cost the weights more than two bits.
_WIDEST_SPREAD = 4


def absorb_affines(draft: Draft, calibration: Calibration) -> Draft:
    """Fold each integer BatchNormalization into the one convolution that reads it."""
    rewriter, plan, statistics = Rewriter(draft.graph), draft.plan, draft.statistics.copy()
    integer = {layer.name for layer in plan.layers if layer.status == "integer"}
    for node in list(draft.graph.graph):
        conv = _convolution_after(node) if node.name in integer else None
        if conv is None or conv.node.name not in integer:
            continue
        name, layer = name_of(node), name_of(conv.node)
        source = plan.site_for((name, 0), operand(node).name)
        result = plan.output_site(node.outputs[0].name)
        if not (
            source and result and all(map(_is_ours, (source, result, plan.weight_site(layer))))
        ):
            continue
        gain, shift = fold_forward(rewriter, name)
        if layer in statistics.moments:
            statistics.moments[layer] = statistics.moments[layer].mapped(1 / gain, -shift / gain)
        plan = _without(plan, name, layer, source, result)
    rewriter.finish()
    return replace(draft, plan=plan, statistics=statistics)


def fold_forward(rewriter: Rewriter, norm: str) -> tuple[Array, Array]:
    """Remove a BatchNormalization before a convolution. Returns its gain and its shift."""
    rewriter.note("fold_forward", norm=norm)
    node = rewriter.nodes[norm]
    conv, affine = _convolution_after(node), affine_of(node)
    assert conv is not None and affine is not None
    gain, shift = affine
    added = (conv.array * per_input(conv, shift)).reshape(conv.shape[0], -1).sum(axis=1)
    rewriter.set_constant(conv.node, BIAS, added + (0 if conv.bias is None else conv.bias), "bias")
    rewriter.set_constant(conv.node, conv.index, conv.array * per_input(conv, gain), "weight")
    conv.node.replace_input_with(0, node.inputs[0])
    rewriter.graph.remove(node, safe=True)
    return affine


def per_input(weights: Weights, vector: Array) -> Array:
    """A value for each input channel, shaped to multiply the weights."""
    if weights.axis == 1:
        return vector.reshape(-1, *[1] * (len(weights.shape) - 1))
    by_group = vector.reshape(weights.groups, -1, *[1] * (len(weights.shape) - 2))
    if weights.groups == 1:
        return by_group
    return np.repeat(by_group, weights.shape[0] // weights.groups, axis=0)


def recast(node: ir.Node, op_type: str, inputs: Sequence[ir.Value], **attributes: Any) -> None:
    """Make `node` another operator, with the same name and result."""
    node.op_type = op_type
    node.attributes.clear()
    node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(attributes)})
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def make_affine(rewriter: Rewriter, node: ir.Node, x: ir.Value, gain: Any, shift: Any) -> None:
    """Have `node` give `gain * x + shift`, as a BatchNormalization."""
    layout = layout_of(x)
    assert layout is not None
    parts = {"gain": gain, "shift": shift, "mean": 0, "variance": 1}
    constants = [
        rewriter.constant(f"{node.name}/{role}", np.full(layout[1], part, np.float32))
        for role, part in parts.items()
    ]
    recast(node, "BatchNormalization", [x, *constants], epsilon=0.0)
    for value in (x, node.outputs[0]):  # The writer needs the rank.
        value.dtype = ir.DataType.FLOAT
        if value.shape is None:
            value.shape = ir.Shape([None, layout[1], *[None] * (layout[0] - 2)])


def new_affine(rewriter: Rewriter, x: ir.Value, name: str, gain: Any, shift: Any = 0) -> ir.Value:
    node = rewriter.node("Identity", [x], name)
    make_affine(rewriter, node, x, gain, shift)
    return node.outputs[0]


def _convolution_after(node: ir.Node) -> Weights | None:
    affine = affine_of(node) if operator_of(node) == "BatchNormalization" else None
    reader = affine and sole_consumer(node.outputs[0])
    conv = Weights.of(reader) if reader and reader.op_type == "Conv" else None
    if not (affine and conv and conv.takes_bias and sole_consumer(conv.value)):
        return None
    sizes = np.abs(affine[0])
    is_even = 0 < sizes.max() <= _WIDEST_SPREAD * sizes.min()
    return conv if is_even and not (is_padded(conv.node) and affine[1].any()) else None


def _is_ours(site: Site | None) -> bool:
    return bool(site and site.origin is Origin.GLOBAL and isinstance(site.quanter, Auto | None))


def _without(plan: Plan, norm: str, conv: str, source: Site, result: Site) -> Plan:
    """The plan in which `conv` reads the codes that `norm` did."""
    edges = tuple((conv, 0) if edge == (norm, 0) else edge for edge in source.edges)
    sites = (replace(s, edges=edges) if s is source else s for s in plan.sites if s is not result)
    layers = (
        replace(x, status="folded", reason=f"folded into {conv}") if x.name == norm else x
        for x in plan.layers
    )
    return replace(plan, sites=tuple(sites), layers=tuple(layers))
