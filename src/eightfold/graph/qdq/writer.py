"""`Writer`, and the Q and DQ that it writes on activations. `layers` writes the weights."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.config.settings import Settings
from eightfold.graph.editing import (
    Editor,
    clamp_bounds,
    constant_of,
    input_of,
    name_of,
    operand,
    operator_of,
    rank_of,
    recast,
    swap_with_reader,
    values_by_name,
)
from eightfold.graph.weights import Weights
from eightfold.plan import Plan, Site, Status

_HARD_SIGMOID = (0.2, 0.5)
_HARD_SWISH = (1 / 6, 0.5)


Step = Callable[["Writer"], None]
WeightForm = Callable[["Writer", Weights, ir.Value, Site], bool]
"""Writes a layer's weights, given their codes, as one runtime wants. Returns whether it did."""


def clip_before_rounding(writer: Writer, value: ir.Value, site: Site) -> ir.Value:
    """Quantize to fewer bits than the storage type has, with a Clip before the Q."""
    name, qparams, (scale, zero_point) = name_of(value), writer.qparams(site), site.qparams
    limits = (np.array([site.format.lowest, site.format.highest]) - zero_point).astype("f") * scale
    bounds = [writer.store("limit", x) for x in limits]
    clipped = writer.add("Clip", [value, *bounds], f"{name}/clip")
    return writer.add("QuantizeLinear", [clipped, *qparams], f"{name}/q")


def clip_codes(writer: Writer, value: ir.Value, site: Site) -> ir.Value:
    """Quantize to fewer bits with a Clip after the Q, for runtimes that fuse a layer with its Q."""
    name, format = name_of(value), site.format
    codes = writer.add("QuantizeLinear", [value, *writer.qparams(site)], f"{name}/q")
    limits = np.array([format.lowest, format.highest], format.storage)
    return writer.add("Clip", [codes, *(writer.store("limit", x) for x in limits)], f"{name}/clip")


@dataclass(frozen=True)
class Encoding:
    """The functions that write Q/DQ in the form that one runtime wants.

    Attributes:
        steps: They edit the graph in this order. Among them must be `quantize_activations` and,
            later, `layers.store_weights`. The others work around the runtime's own optimizer.
        weight_forms: Tried in order, before the standard forms.
        narrow: Gives the codes of an activation that has fewer bits than its type.
        half_scales: Whether the scales of blocks are float16 behind a Cast, where that is exact.
        pads_codes: Whether an integer Pad goes behind its Q, and not between Q/DQ like a layer.
    """

    steps: tuple[Step, ...]
    weight_forms: tuple[WeightForm, ...] = ()
    narrow: Callable[[Writer, ir.Value, Site], ir.Value] = clip_before_rounding
    half_scales: bool = False
    pads_codes: bool = True


class Writer(Editor):
    """An editor that knows the plan, and the float graph as it was before any Q/DQ.

    Attributes:
        sources: The site that rounds each node's first input.
        ranks: The rank of that input, or 0 if it is unknown.
        stored_as: The names of the constants that hold each site's qparams.
    """

    def __init__(self, graph: ir.Graph, plan: Plan, encoding: Encoding, config: Settings) -> None:
        super().__init__(graph)
        self.plan, self.encoding, self.config = plan, encoding, config
        self.nodes = {name_of(node): node for node in graph}
        self.values = values_by_name(graph)
        self.layers = {layer.name: layer for layer in plan.layers}
        firsts = {name: input_of(node, 0) for name, node in self.nodes.items()}
        self.sources = {
            name: plan.site_for((name, 0), x.name if x else None) for name, x in firsts.items()
        }
        self.ranks = {name: rank_of(x) or 0 for name, x in firsts.items()}
        self.stored_as: dict[str, tuple[str, str]] = {}
        self._shared: dict[bytes, ir.Value] = {}

    def status(self, node: ir.Node) -> Status | None:
        layer = self.layers.get(name_of(node))
        return layer.status if layer else None

    def store(
        self, name: str, array: Any, dtype: ir.DataType | None = None, private_to: str = ""
    ) -> ir.Value:
        """Add a constant, or reuse an equal one, which also keeps shared weights tied."""
        array = np.asarray(array, order="C")
        if (key := _constant_hash(array, dtype, private_to)) not in self._shared:
            self._shared[key] = self.constant(name, array.astype(dtype.numpy()) if dtype else array)
        return self._shared[key]

    def stored(self, array: Array, dtype: ir.DataType | None = None) -> ir.Value | None:
        """The constant that `store` has made of an equal array, if any."""
        return self._shared.get(_constant_hash(np.asarray(array, order="C"), dtype))

    def qparams(self, site: Site) -> tuple[ir.Value, ir.Value]:
        """The constants that hold the site's scale and zero point."""
        scale, zero_point = site.qparams
        # ONNX Runtime's exact x86 mode rewrites a weight's zero point, and fails on a shared one.
        private = site.tensor if site.kind == "weight" else ""
        values = (
            self.store(f"{site.group or site.tensor}/scale", scale),
            self.store(f"{private}/zero".lstrip("/"), zero_point, private_to=private),
        )
        self.stored_as[site.name] = name_of(values[0]), name_of(values[1])
        return values


def _constant_hash(array: Array, dtype: ir.DataType | None = None, private_to: str = "") -> bytes:
    digest = hashlib.sha256(f"{array.dtype}{array.shape}{dtype}{private_to}".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.digest()


def quantize_activations(writer: Writer) -> None:
    for site in writer.plan.sites:
        if site.kind == "output":
            _quantize_output(writer, site)
    for site in writer.plan.sites:
        if site.kind == "input" and not site.format.dynamic:
            edges = [(writer.nodes[name], index) for name, index in site.edges]
            rounded = _add_qdq_pair(writer, operand(*edges[0]), site)
            for node, index in edges:
                node.replace_input_with(index, rounded)


def gates_as_adds(writer: Writer) -> None:
    """Write HardSigmoid and HardSwish with an integer Add, for runtimes without their kernels."""
    for name, node in writer.nodes.items():
        is_gate = operator_of(node) in ("HardSigmoid", "HardSwish")
        if is_gate and writer.status(node) == "integer" and (source := writer.sources[name]):
            _write_hard_sigmoid_as_add(writer, node, source)


def _quantize_output(writer: Writer, site: Site) -> None:
    value = writer.values[site.tensor]
    clamp = value.producer()
    if clamp and writer.status(clamp) == "folded" and (host := operand(clamp).producer()):
        if _is_clamp_redundant(site, clamp_bounds(clamp)):
            writer.absorb(host, clamp)
            value = host.outputs[0]
        else:
            # The layer needs its own Q to be fused. With the same scale, that adds no error.
            clamp.replace_input_with(0, _add_qdq_pair(writer, operand(clamp), site))
    readers = list(value.uses())
    writer.reroute(value, _add_qdq_pair(writer, value, site), readers)
    pad = value.producer() if writer.encoding.pads_codes else None
    if pad and pad.op_type == "Pad" and writer.status(pad) == "integer":
        _move_pad_after_quantize(pad)


def _move_pad_after_quantize(pad: ir.Node) -> None:
    """Move a zero Pad behind its Q, where it copies a quarter of the bytes."""
    (quantize,) = pad.outputs[0].consumers()
    swap_with_reader(pad, quantize)
    pad.resize_inputs(3)
    pad.replace_input_with(2, quantize.inputs[2])


def _add_qdq_pair(writer: Writer, value: ir.Value, site: Site) -> ir.Value:
    """Add a Q/DQ pair on `value`, and return the dequantized result."""
    name, format, add = name_of(value), site.format, writer.add
    qparams = writer.qparams(site)
    if (constant := constant_of(value)) is not None:
        stored = np.asarray(arithmetic.quantize(constant, *site.qparams, format), format.storage)
        codes = writer.store(f"{name}/codes", stored)
    elif format.bits in (8, 16):
        codes = add("QuantizeLinear", [value, *qparams], f"{name}/q")
    else:
        codes = writer.encoding.narrow(writer, value, site)
    return add("DequantizeLinear", [codes, *qparams], f"{name}/dq")


def _is_clamp_redundant(site: Site, bounds: tuple[float, float] | None) -> bool:
    codes = arithmetic.quantize(np.array(bounds), *site.qparams, site.format)
    return list(codes) == [site.format.lowest, site.format.highest]


def _write_hard_sigmoid_as_add(writer: Writer, node: ir.Node, source: Site) -> None:
    """Write HardSigmoid as an integer Add: its slope goes into a DQ's scale, its clip into the Q.

    HardSwish is its input times that.
    """
    name, x, store = name_of(node), operand(node), writer.store
    is_swish, quantize = node.op_type == "HardSwish", x.producer()
    slope, offset = _HARD_SWISH if is_swish else _HARD_SIGMOID
    slope = node.attributes.get_float("alpha", slope)
    offset = node.attributes.get_float("beta", offset)
    result = writer.plan.output_site(node.outputs[0].name)
    # Signed 16-bit codes are symmetric, so their Q does not clip at zero, and a Relu must.
    format = source.format if source.format.bits == 16 else Format()
    bounds = (-np.inf if format.signed else 0, 1)
    fits = is_swish or (result and _is_clamp_redundant(result, bounds))
    if quantize is None or not fits or slope <= 0 or offset <= 0:
        return
    # The offset's scale must be within 256 times the gate's.
    code = 1 if format.bits == 8 else 1 << 14
    zero, one = store("zero", format.storage.type(0)), store("one", format.storage.type(code))
    sloped = store(f"{name}/slope", source.qparams[0] * np.float32(slope))
    terms = [
        writer.add("DequantizeLinear", inputs, f"{name}/dq")
        for inputs in (
            [operand(quantize), sloped, operand(quantize, 2)],
            [one, store("offset", np.float32(offset / code)), zero],
        )
    ]
    last = "Add"
    if format.signed:
        last, terms = "Relu", [writer.add("Add", terms, f"{name}/sum")]
    if is_swish:
        unit = store("unit", np.float32(1 / format.highest))
        gate = writer.add(last, terms, f"{name}/gate")
        codes = writer.add("QuantizeLinear", [gate, unit, zero], f"{name}/gate/q")
        last, terms = (
            "Mul",
            [x, writer.add("DequantizeLinear", [codes, unit, zero], f"{name}/gate/dq")],
        )
    recast(node, last, terms)
