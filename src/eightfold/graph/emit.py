"""The one emitter: writes a calibrated plan into a copy of the float graph, as Q/DQ."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold import __version__, arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.graph.editing import (
    Editor,
    clamp_bounds,
    constant_of,
    input_of,
    name_of,
    operand,
    operator_of,
    sole_consumer,
    values_by_name,
)
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.precision import retype
from eightfold.graph.simplify import require_opset
from eightfold.graph.weights import BIAS, Weights
from eightfold.plan import METADATA_KEY, Plan, Site

_INT4_OPSET = 21
_FLOAT16_SCALE_OPSET = 19
_FUSED_AT_LOAD = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# ONNX Runtime looks through these when it searches a float layer's input for a DQ.
_SEEN_THROUGH = {
    *("Clip", "Flatten", "Identity", "MaxPool", "Mul", "Pad", "Relu", "Reshape", "Slice"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}


@dataclass(frozen=True)
class Encoding:
    """How a runtime wants things written.

    Attributes:
        integer_bias: Biases as int32 behind a DQ, rather than as floats.
        clip_codes: Narrow activations as a Clip between Q and DQ, rather than before Q.
        pack_int4: Weights of up to 4 bits as INT4 behind a Cast, rather than as int8.
        guard_float: A one-input Sum before float layers, so that the runtime leaves them float.
    """

    integer_bias: bool = False
    clip_codes: bool = False
    pack_int4: bool = False
    guard_float: bool = False


def emit(
    graph: FloatGraph, plan: Plan, encoding: Encoding, integer_io: bool = False, half: bool = False
) -> ir.Model:
    model = graph.model.clone()
    if any(_is_packed(site, encoding) or site.format.bits > 8 for site in plan.sites):
        require_opset(model, _INT4_OPSET)
    if half:
        require_opset(model, _FLOAT16_SCALE_OPSET)
    emitter = _Emitter(model.graph, plan, encoding)
    emitter.run(integer_io)
    if half:
        retype(model, ir.DataType.FLOAT, ir.DataType.FLOAT16)
    _drop_annotations(model.graph)
    model.producer_name, model.producer_version = "eightfold", __version__
    model.metadata_props[METADATA_KEY] = plan.to_json(emitter.stored_as)
    return model


def weight_grid(site: Site, weights: Weights) -> tuple[Array, Array]:
    """A weight site's scale and zero point, shaped to broadcast over the weights."""
    scale, zero_point = site.parameters
    if size := site.format.block_size:
        spread = np.repeat(scale, size, 1 - weights.axis)[tuple(map(slice, weights.shape))]
        return spread, np.zeros((), np.float32)
    return weights.per_channel(scale), weights.per_channel(zero_point.astype(np.float32))


def _is_packed(site: Site, encoding: Encoding) -> bool:
    is_small = site.kind == "weight" and site.format.bits <= 4
    return is_small and bool(encoding.pack_int4 or site.format.block_size)


class _Emitter:
    def __init__(self, graph: ir.Graph, plan: Plan, encoding: Encoding) -> None:
        self.plan, self.encoding, self.editor = plan, encoding, Editor(graph)
        self.nodes = {name_of(node): node for node in graph}
        self.values = values_by_name(graph)
        self.layers = {layer.name: layer for layer in plan.layers}
        self.stored_as: dict[str, tuple[str, str]] = {}
        self._shared: dict[bytes, ir.Value] = {}

    def run(self, integer_io: bool) -> None:
        inputs = {
            name: self.plan.site_for((name, 0), operand(node).name)
            for name, node in self.nodes.items()
            if self.plan.weight_site(name)
        }
        for site in self.plan.sites:
            if site.kind == "output":
                self._output(site)
        for site in self.plan.sites:
            if site.kind == "input" and not site.format.dynamic:
                self._input(site)
        for site in self.plan.sites:
            if site.kind == "weight":
                self._weighted(site, inputs[site.edges[0][0]])
        if self.encoding.guard_float:
            self._guard_float_layers()
        if integer_io:
            self._expose_codes()
        self.editor.finish()

    def _output(self, site: Site) -> None:
        value = self.values[site.tensor]
        clamp = value.producer()
        if clamp and self._is_folded(clamp) and (host := operand(clamp).producer()):
            if _rounding_clamps_alike(site, clamp):
                self.editor.absorb(host, clamp)
                value = host.outputs[0]
            else:
                # The layer still needs its own Q to be fused, and one scale rounds only once.
                clamp.replace_input_with(0, self._round(operand(clamp), site))
        readers = list(value.uses())
        self.editor.reroute(value, self._round(value, site), readers)

    def _input(self, site: Site) -> None:
        edges = [(self.nodes[name], index) for name, index in site.edges]
        rounded = self._round(operand(*edges[0]), site)
        for node, index in edges:
            node.replace_input_with(index, rounded)

    def _is_folded(self, node: ir.Node) -> bool:
        layer = self.layers.get(name_of(node))
        return layer is not None and layer.status == "folded"

    def _round(self, value: ir.Value, site: Site) -> ir.Value:
        """`value` through Q and DQ."""
        name, format, add = name_of(value), site.format, self.editor.add
        grid = self._parameters(site)
        if (constant := constant_of(value)) is not None:
            codes = self._constant(f"{name}/codes", _codes(constant, *site.parameters, format))
            return add("DequantizeLinear", [codes, *grid], f"{name}/dq")
        limits = np.array([format.lowest, format.highest])
        is_narrow = format.bits not in (8, 16)
        if is_narrow and not self.encoding.clip_codes:
            scale, zero_point = site.parameters
            reals = (limits - zero_point).astype(np.float32) * scale
            value = add(
                "Clip", [value, *(self._constant("limit", x) for x in reals)], f"{name}/clip"
            )
        codes = add("QuantizeLinear", [value, *grid], f"{name}/q")
        if is_narrow and self.encoding.clip_codes:
            bounds = [self._constant("limit", x) for x in limits.astype(format.storage)]
            codes = add("Clip", [codes, *bounds], f"{name}/clip")
        return add("DequantizeLinear", [codes, *grid], f"{name}/dq")

    def _parameters(self, site: Site) -> tuple[ir.Value, ir.Value]:
        scale, zero_point = site.parameters
        owner = site.group or site.tensor
        # The runtime's exact x86 mode rewrites a weight's zero point, and fails on a shared one.
        private = site.tensor if site.kind == "weight" else ""
        values = (
            self._constant(f"{owner}/scale", scale),
            self._constant(f"{private}/zero".lstrip("/"), zero_point, private_to=private),
        )
        self.stored_as[site.name] = name_of(values[0]), name_of(values[1])
        return values

    def _constant(
        self, name: str, array: Any, dtype: ir.DataType | None = None, private_to: str = ""
    ) -> ir.Value:
        """Equal constants are stored once, which also keeps shared weights tied."""
        array = np.asarray(array, order="C")
        digest = hashlib.sha256(f"{array.dtype}{array.shape}{dtype}{private_to}".encode())
        digest.update(array.tobytes())
        if (key := digest.digest()) not in self._shared:
            stored = array.astype(dtype.numpy()) if dtype else array
            self._shared[key] = self.editor.constant(name, stored)
        return self._shared[key]

    def _weighted(self, site: Site, source: Site | None) -> None:
        node = self.nodes[site.edges[0][0]]
        weights = Weights.of(node)
        assert weights is not None
        codes = self._weight_codes(site, weights)
        if node.op_type == "Gather":
            self._look_up(node, codes, site)
            return
        if source and source.format.dynamic:
            self._dynamic(weights, codes, site)
            return
        name, bias = f"{node.name}/weight", weights.bias
        if size := site.format.block_size:
            scale = self._constant(f"{name}/scale", site.parameters[0])
            self.stored_as[site.name] = name_of(scale), ""
            grid, options = [scale], {"axis": 1 - weights.axis, "block_size": size}
        else:
            grid = list(self._parameters(site))
            options = {"axis": weights.axis} if site.format.per_channel else {}
        rounded = self.editor.add("DequantizeLinear", [codes, *grid], f"{name}/dq", **options)
        node.replace_input_with(weights.index, rounded)
        is_integer = self.layers[name_of(node)].status == "integer"
        if source and bias is not None and is_integer and self.encoding.integer_bias:
            self._bias(node, bias, source.parameters[0] * site.parameters[0])

    def _weight_codes(self, site: Site, weights: Weights) -> ir.Value:
        name = f"{site.tensor}/codes"
        codes = _codes(weights.array, *weight_grid(site, weights), site.format)
        if not _is_packed(site, self.encoding):
            return self._constant(name, codes)
        packed = self._constant(
            name, codes, ir.DataType[f"{'' if site.format.signed else 'U'}INT4"]
        )
        if site.format.block_size:
            return packed
        whole_bytes = ir.DataType.from_numpy(codes.dtype)
        return self.editor.add("Cast", [packed], f"{name}/cast", to=whole_bytes)

    def _bias(self, node: ir.Node, bias: Array, scale: Array) -> None:
        name = f"{node.name}/bias"
        codes = _codes(bias.astype(float), scale, 0, Format(32, signed=True), np.int32)
        inputs = [self._constant(f"{name}/codes", codes), self._constant(f"{name}/scale", scale)]
        options = {"axis": 0} if scale.ndim else {}
        rounded = self.editor.add("DequantizeLinear", inputs, f"{name}/dq", **options)
        node.replace_input_with(BIAS, rounded)

    def _look_up(self, node: ir.Node, codes: ir.Value, site: Site) -> None:
        """Gather first and scale after, so that only the rows in use become floats."""
        add, name, rows = self.editor.add, name_of(node), node.outputs[0]
        readers = list(rows.uses())
        scale, zero_point = self._parameters(site)
        node.replace_input_with(0, codes)
        if site.format.per_channel:
            self.stored_as[site.name] = name_of(scale), ""
            column = add("Unsqueeze", [scale, self._constant("axis", [1])], f"{name}/scales")
            scales = add("Gather", [column, node.inputs[1]], f"{name}/row_scales")
            floats = add("Cast", [rows], f"{name}/cast", to=ir.DataType.FLOAT)
            result = add("Mul", [floats, scales], f"{name}/dq")
        else:
            result = add("DequantizeLinear", [rows, scale, zero_point], f"{name}/dq")
        self.editor.reroute(rows, result, readers)
        rows.type = None

    def _dynamic(self, weights: Weights, codes: ir.Value, site: Site) -> None:
        """The integer operators that ONNX Runtime fuses around DynamicQuantizeLinear."""
        node, add = weights.node, self.editor.add
        name, product, bias = name_of(node), node.outputs[0], input_of(node, BIAS)
        readers = list(product.uses())
        source = operand(node)
        if node.op_type != "Conv":
            if node.attributes.get_int("transA", 0):
                source = add("Transpose", [source], f"{name}/transposed")
            if weights.axis == 0:
                codes = add("Transpose", [codes], f"{name}/weight/transposed")
            node.attributes.clear()
        found = self.editor.node("DynamicQuantizeLinear", [source], f"{name}/q", 3).outputs
        scale, zero_point = self._parameters(site)
        if node.op_type == "Conv":
            column = self._constant("axes", np.arange(1, len(weights.shape) - 1))
            scale = (
                add("Unsqueeze", [scale, column], f"{name}/scales")
                if site.format.per_channel
                else scale
            )
            bias = bias and add("Unsqueeze", [bias, column], f"{name}/bias")
            zero_point = self._constant("zero", site.parameters[1].flat[0])
            self.stored_as[site.name] = self.stored_as[site.name][0], name_of(zero_point)
        node.op_type = "ConvInteger" if node.op_type == "Conv" else "MatMulInteger"
        node.resize_inputs(4)
        for index, value in enumerate([found[0], codes, found[2], zero_point]):
            node.replace_input_with(index, value)
        floats = add("Cast", [product], f"{name}/cast", to=ir.DataType.FLOAT)
        result = add("Mul", [floats, add("Mul", [found[1], scale], f"{name}/scale")], f"{name}/dq")
        self.editor.reroute(
            product, add("Add", [result, bias], f"{name}/add") if bias else result, readers
        )
        product.type = None

    def _guard_float_layers(self) -> None:
        for name, node in self.nodes.items():
            layer = self.layers.get(name)
            if layer is None or layer.status not in ("float", "partial"):
                continue
            if (layer.pinned or node.op_type in _FUSED_AT_LOAD) and _reads_codes(input_of(node, 0)):
                node.replace_input_with(0, self.editor.add("Sum", node.inputs[:1], f"{name}/float"))

    def _expose_codes(self) -> None:
        """Drop the Q after each input and the DQ before each output."""
        graph = self.editor.graph
        for value in graph.inputs:
            if (node := sole_consumer(value)) and node.op_type == "Clip":
                node = sole_consumer(node.outputs[0])
            if node and node.op_type == "QuantizeLinear":
                node.outputs[0].replace_all_uses_with(value)
                value.type = operand(node, 2).type
        for value in list(graph.outputs):
            if (node := value.producer()) and node.op_type == "DequantizeLinear":
                codes = operand(node)
                codes.type = operand(node, 2).type
                self.editor.reroute(value, codes, ())


def _codes(array: Array, scale: Any, zero_point: Any, format: Format, dtype: Any = None) -> Array:
    return np.asarray(
        arithmetic.quantize(array, scale, zero_point, format), dtype or format.storage
    )


def _rounding_clamps_alike(site: Site, clamp: ir.Node) -> bool:
    codes = arithmetic.quantize(np.array(clamp_bounds(clamp)), *site.parameters, site.format)
    return list(codes) == [site.format.lowest, site.format.highest]


def _reads_codes(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    while node and operator_of(node) in _SEEN_THROUGH:
        node = operand(node).producer()
    return operator_of(node) == "DequantizeLinear"


def _drop_annotations(graph: ir.Graph) -> None:
    """Inferred shapes and exporters' stack traces only cost bytes."""
    for node in graph:
        node.metadata_props.clear()
        node.doc_string = None
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
