"""Puts Q and DQ on the activations."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.graph.editing import (
    clamp_bounds,
    constant_of,
    name_of,
    operand,
    operator_of,
    swap_with_reader,
)
from eightfold.graph.qdq.writer import Writer
from eightfold.plan import Site

_HARD_SIGMOID = (0.2, 0.5)
_HARD_SWISH = (1 / 6, 0.5)


def quantize_activations(writer: Writer, sources: Mapping[str, Site | None]) -> None:
    """`sources` holds the site that each node's first input is rounded by."""
    for site in writer.plan.sites:
        if site.kind == "output":
            _quantize_output(writer, site)
    for site in writer.plan.sites:
        if site.kind == "input" and not site.format.dynamic:
            edges = [(writer.nodes[name], index) for name, index in site.edges]
            rounded = _fake_quantized(writer, operand(*edges[0]), site)
            for node, index in edges:
                node.replace_input_with(index, rounded)
    for name, node in writer.nodes.items():
        is_gate = operator_of(node) in ("HardSigmoid", "HardSwish")
        if is_gate and writer.status(node) == "integer" and (source := sources[name]):
            _gate_in_integers(writer, node, source)


def _quantize_output(writer: Writer, site: Site) -> None:
    value = writer.values[site.tensor]
    clamp = value.producer()
    if clamp and writer.status(clamp) == "folded" and (host := operand(clamp).producer()):
        if _quantizer_clamps_alike(site, clamp_bounds(clamp)):
            writer.absorb(host, clamp)
            value = host.outputs[0]
        else:
            # The layer still needs its own Q to be fused, and one scale rounds only once.
            clamp.replace_input_with(0, _fake_quantized(writer, operand(clamp), site))
    readers = list(value.uses())
    writer.reroute(value, _fake_quantized(writer, value, site), readers)
    if (pad := value.producer()) and pad.op_type == "Pad" and writer.status(pad) == "integer":
        _pad_codes(pad)


def _pad_codes(pad: ir.Node) -> None:
    """Move a zero Pad behind its Q, where it copies a quarter of the bytes."""
    (quantize,) = pad.outputs[0].consumers()
    swap_with_reader(pad, quantize)
    pad.resize_inputs(3)
    pad.replace_input_with(2, quantize.inputs[2])


def _fake_quantized(writer: Writer, value: ir.Value, site: Site) -> ir.Value:
    """`value` through Q and DQ."""
    name, format, add = name_of(value), site.format, writer.add
    qparams = writer.qparams(site)
    if (constant := constant_of(value)) is not None:
        stored = np.asarray(arithmetic.quantize(constant, *site.qparams, format), format.storage)
        return add(
            "DequantizeLinear", [writer.store(f"{name}/codes", stored), *qparams], f"{name}/dq"
        )
    limits = np.array([format.lowest, format.highest])
    is_narrow = format.bits not in (8, 16)
    if is_narrow and not writer.encoding.clip_codes:
        scale, zero_point = site.qparams
        reals = (limits - zero_point).astype(np.float32) * scale
        value = add("Clip", [value, *(writer.store("limit", x) for x in reals)], f"{name}/clip")
    codes = add("QuantizeLinear", [value, *qparams], f"{name}/q")
    if is_narrow and writer.encoding.clip_codes:
        bounds = [writer.store("limit", x) for x in limits.astype(format.storage)]
        codes = add("Clip", [codes, *bounds], f"{name}/clip")
    return add("DequantizeLinear", [codes, *qparams], f"{name}/dq")


def _quantizer_clamps_alike(site: Site, bounds: tuple[float, float] | None) -> bool:
    codes = arithmetic.quantize(np.array(bounds), *site.qparams, site.format)
    return list(codes) == [site.format.lowest, site.format.highest]


def _gate_in_integers(writer: Writer, node: ir.Node, source: Site) -> None:
    """HardSigmoid as one integer Add: its slope goes into a DQ's scale, and its clip into the Q.

    HardSwish is its input times that.
    """
    name, x, store = name_of(node), operand(node), writer.store
    is_swish, quantize = node.op_type == "HardSwish", x.producer()
    slope, offset = _HARD_SWISH if is_swish else _HARD_SIGMOID
    slope = node.attributes.get_float("alpha", slope)
    offset = node.attributes.get_float("beta", offset)
    result = writer.plan.output_site(node.outputs[0].name)
    fits = is_swish or (result and _quantizer_clamps_alike(result, (0, 1)))
    if quantize is None or not fits or slope <= 0 or offset <= 0:
        return
    zero = store("zero", np.uint8(0))
    sloped = store(f"{name}/slope", source.qparams[0] * np.float32(slope))
    terms = [
        writer.add("DequantizeLinear", inputs, f"{name}/dq")
        for inputs in (
            [operand(quantize), sloped, operand(quantize, 2)],
            [store("one", np.uint8(1)), store("offset", np.float32(offset)), zero],
        )
    ]
    if is_swish:
        unit = store("unit", np.float32(1 / 255))
        gate = writer.add("Add", terms, f"{name}/gate")
        codes = writer.add("QuantizeLinear", [gate, unit, zero], f"{name}/gate/q")
        terms = [x, writer.add("DequantizeLinear", [codes, unit, zero], f"{name}/gate/dq")]
    node.op_type = "Mul" if is_swish else "Add"
    node.attributes.clear()
    node.resize_inputs(2)
    for index, term in enumerate(terms):
        node.replace_input_with(index, term)
