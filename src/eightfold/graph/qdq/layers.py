"""Stores each layer's weights and bias as integers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.graph.editing import input_of, name_of, operand
from eightfold.graph.folding import affine_of
from eightfold.graph.qdq.writer import Writer
from eightfold.graph.weights import BIAS, Weights, code_rows
from eightfold.plan import Site

_INT32 = Format(32, signed=True)
_GAINS = Format(signed=True, symmetric=True, narrow=True)


def store_weights(writer: Writer, sources: Mapping[str, Site | None]) -> None:
    """`sources` holds the site that each node's first input is rounded by."""
    for site in writer.plan.sites:
        if site.kind != "weight":
            continue
        name = site.edges[0][0]
        weights, source = Weights.of(writer.nodes[name]), sources[name]
        assert weights is not None
        codes = _codes(writer, weights, site)
        if weights.node.op_type == "Gather":
            _look_up(writer, weights.node, codes, site)
        elif source and source.format.dynamic:
            _dynamic(writer, weights, codes, site)
        else:
            _static(writer, weights, codes, site, source)


def normalize_by_conv(
    writer: Writer, sources: Mapping[str, Site | None], ranks: Mapping[str, int]
) -> None:
    """A kernel of one weight, with a scale of its own, holds each channel's gain exactly."""
    for name, node in writer.nodes.items():
        if node.op_type != "BatchNormalization" or writer.status(node) != "integer":
            continue
        affine, source = affine_of(node), sources[name]
        assert affine is not None and source is not None
        (gain, shift), step = affine, source.qparams[0]
        scale, _ = arithmetic.qparams(gain, gain, _GAINS)
        scale = np.maximum(scale, arithmetic.bias_safe_scale(shift, step)).astype(np.float32)
        codes = arithmetic.quantize(gain, scale, 0, _GAINS).astype(np.int8)
        stored = [
            writer.store(f"{name}/codes", codes.reshape(-1, *[1] * (ranks[name] - 1))),
            writer.store(f"{name}/scale", scale),
            writer.store(f"{name}/zero", np.zeros_like(codes), private_to=name),
        ]
        node.op_type = "Conv"
        node.attributes.clear()
        node.attributes["group"] = ir.AttrInt64("group", len(gain))
        node.resize_inputs(3)
        node.replace_input_with(1, writer.add("DequantizeLinear", stored, f"{name}/dq", axis=0))
        _bias(writer, node, shift, step * scale)


def _codes(writer: Writer, weights: Weights, site: Site) -> ir.Value:
    name, codes = f"{site.tensor}/codes", weights.from_rows(code_rows(site, weights))
    if not site.format.is_packed:
        return writer.store(name, codes)
    packed = writer.store(name, codes, ir.DataType[site.format.type.upper()])
    if site.format.block_size:
        return packed
    return writer.add("Cast", [packed], f"{name}/cast", to=ir.DataType.from_numpy(codes.dtype))


def _static(
    writer: Writer, weights: Weights, codes: ir.Value, site: Site, source: Site | None
) -> None:
    node, bias = weights.node, weights.bias
    name = f"{node.name}/weight"
    if size := site.format.block_size:
        scale = writer.store(f"{name}/scale", site.qparams[0])
        writer.stored_as[site.name] = name_of(scale), ""
        qparams, options = [scale], {"axis": 1 - weights.axis, "block_size": size}
    else:
        qparams = list(writer.qparams(site))
        options = {"axis": weights.axis} if site.format.per_channel else {}
    rounded = writer.add("DequantizeLinear", [codes, *qparams], f"{name}/dq", **options)
    node.replace_input_with(weights.index, rounded)
    is_integer = writer.status(node) == "integer"
    if source and bias is not None and is_integer and writer.encoding.integer_bias:
        _bias(writer, node, bias, source.qparams[0] * site.qparams[0])


def _bias(writer: Writer, node: ir.Node, bias: Array, scale: Array) -> None:
    name = f"{node.name}/bias"
    codes = arithmetic.quantize(bias.astype(float), scale, 0, _INT32).astype(np.int32)
    inputs = [writer.store(f"{name}/codes", codes), writer.store(f"{name}/scale", scale)]
    options = {"axis": 0} if scale.ndim else {}
    node.replace_input_with(BIAS, writer.add("DequantizeLinear", inputs, f"{name}/dq", **options))


def _look_up(writer: Writer, node: ir.Node, codes: ir.Value, site: Site) -> None:
    """Gather first and scale after, so that only the rows in use become floats."""
    add, name, rows = writer.add, name_of(node), node.outputs[0]
    readers = list(rows.uses())
    scale, zero_point = writer.qparams(site)
    node.replace_input_with(0, codes)
    if site.format.per_channel:
        writer.stored_as[site.name] = name_of(scale), ""
        column = add("Unsqueeze", [scale, writer.store("axis", [1])], f"{name}/scales")
        scales = add("Gather", [column, node.inputs[1]], f"{name}/row_scales")
        floats = add("Cast", [rows], f"{name}/cast", to=ir.DataType.FLOAT)
        result = add("Mul", [floats, scales], f"{name}/dq")
    else:
        result = add("DequantizeLinear", [rows, scale, zero_point], f"{name}/dq")
    writer.reroute(rows, result, readers)
    rows.type = None


def _dynamic(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> None:
    """The integer operators that ONNX Runtime fuses around DynamicQuantizeLinear."""
    node, add = weights.node, writer.add
    name, product, bias = name_of(node), node.outputs[0], input_of(node, BIAS)
    readers = list(product.uses())
    source = operand(node)
    if node.op_type != "Conv":
        if node.attributes.get_int("transA", 0):
            source = add("Transpose", [source], f"{name}/transposed")
        if weights.axis == 0:
            codes = add("Transpose", [codes], f"{name}/weight/transposed")
        node.attributes.clear()
    found = writer.node("DynamicQuantizeLinear", [source], f"{name}/q", 3).outputs
    scale, zero_point = writer.qparams(site)
    if node.op_type == "Conv":
        column = writer.store("axes", np.arange(1, len(weights.shape) - 1))
        if site.format.per_channel:
            scale = add("Unsqueeze", [scale, column], f"{name}/scales")
        bias = bias and add("Unsqueeze", [bias, column], f"{name}/bias")
        zero_point = writer.store("zero", site.qparams[1].flat[0])
        writer.stored_as[site.name] = writer.stored_as[site.name][0], name_of(zero_point)
    node.op_type = "ConvInteger" if node.op_type == "Conv" else "MatMulInteger"
    node.resize_inputs(4)
    for index, value in enumerate([found[0], codes, found[2], zero_point]):
        node.replace_input_with(index, value)
    floats = add("Cast", [product], f"{name}/cast", to=ir.DataType.FLOAT)
    result = add("Mul", [floats, add("Mul", [found[1], scale], f"{name}/scale")], f"{name}/dq")
    writer.reroute(product, add("Add", [result, bias], f"{name}/add") if bias else result, readers)
    product.type = None
