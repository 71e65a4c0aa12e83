"""Writes what the NPU needs behind a DQ besides weights: constant operands, and tables."""

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.graph.editing import (
    constant_of,
    input_of,
    name_of,
    operand,
    recast,
    sole_consumer,
)
from eightfold.graph.input_uses import dims_of
from eightfold.graph.qdq.layers import store_bias
from eightfold.graph.qdq.reader import QdqNode
from eightfold.graph.qdq.writer import Writer
from eightfold.graph.weights import BIAS, code_rows, weight_sites
from eightfold.placement.operators import NORMALIZATIONS, data_inputs

_NORMALIZATIONS = (*NORMALIZATIONS, "InstanceNormalization")
_WIDE = Format(16)
_Qparams = tuple[Array, Array]


def quantize_constants(writer: Writer) -> None:
    """Store each float constant that an operator reads as codes, as wide as its other operands."""
    for name, node in writer.nodes.items():
        # A Where that picks one of two constants has no float input, and so no status of its own.
        if node.graph is None or not (writer.status(node) == "integer" or node.op_type == "Where"):
            continue
        has_parameters = node.op_type in (*_NORMALIZATIONS, "PRelu")
        for index in (1,) if has_parameters else data_inputs(node):
            constant = constant_of(node.inputs[index])
            if constant is None or not (bits := _width_around(node)):
                continue
            # Beside an int32 bias, a normalization takes a 16-bit scale only if that is symmetric.
            format = Format(bits, symmetric=node.op_type in _NORMALIZATIONS and bits > 8)
            qparams = _qparams(constant if constant.any() else np.ones(1, np.float32), format)
            codes = arithmetic.quantize(constant, *qparams, format).astype(format.storage)
            stored = writer.store(f"{name}/codes", codes)
            node.replace_input_with(index, _dequantized(writer, stored, qparams))
            if has_parameters and (bias := constant_of(input_of(node, BIAS))) is not None:
                source = writer.sources[name]
                assert source is not None
                least = abs(bias).max() / arithmetic.LARGEST_BIAS_CODE
                store_bias(writer, node, bias, np.maximum(source.qparams[0] * qparams[0], least))


def _width_around(node: ir.Node) -> int:
    """The bits of the activations that a node reads, or else of those it writes. 0 for floats."""
    read = [x for x in map(QdqNode.feeding, node.inputs) if x and x.source is None]
    written = [x for x in map(QdqNode.of, node.successors()) if x]
    return max((x.code_type.bitwidth for x in read or written if x.code_type), default=0)


def look_up_codes(writer: Writer) -> None:
    """Write each embedding as a lookup of its 8-bit codes, times a lookup of its rows' scales.

    The NPU's Gather takes one scale for a whole table, which would ruin the quiet rows.
    """
    for weights, site in list(weight_sites(writer.graph, writer.plan)):
        node, name = weights.node, name_of(weights.node)
        if node.op_type != "Gather":
            continue
        rows, readers = node.outputs[0], list(node.outputs[0].uses())
        whole = np.ones((), np.float32), np.zeros((), np.int8)
        codes = writer.store(f"{site.tensor}/codes", weights.from_rows(code_rows(site, weights)))
        node.replace_input_with(0, _dequantized(writer, codes, whole))
        widened = whole[0] / 256, np.array(1 << 15, np.uint16)
        result = _rounded(writer, _rounded(writer, rows, whole), widened)
        scales, (stored, _) = site.qparams[0], writer.qparams(site)
        writer.stored_as[site.name], qparams = (name_of(stored), ""), _qparams(scales, _WIDE)
        if site.format.per_channel:
            column = writer.add("Unsqueeze", [stored, writer.store("axis", [1])], f"{name}/scales")
            table = _rounded(writer, column, qparams)
            stored = writer.add("Gather", [table, operand(node, 1)], f"{name}/row_scales")
        result = writer.add("Mul", [result, _rounded(writer, stored, qparams)], f"{name}/rows")
        peaks = 128 * scales.max() * np.array([-1, 1], np.float32)
        writer.reroute(rows, _rounded(writer, result, _qparams(peaks, _WIDE)), readers)


def round_before_reshape(writer: Writer) -> None:
    """Move the bias and the Q of a trained projection ahead of the Reshape that splits its heads.

    The NPU takes weights with a scale for each channel only where the layer's result has a Q.
    """
    for weights, _ in list(weight_sites(writer.graph, writer.plan)):
        chain = [weights.node]
        while len(chain) < 4 and (reader := sole_consumer(chain[-1].outputs[0])):
            chain.append(reader)
        if [x.op_type for x in chain] != ["MatMul", "Reshape", "Add", "QuantizeLinear"]:
            continue
        product, reshape, add, quantize = chain
        bias, sizes = constant_of(add.inputs[1]), dims_of(reshape.outputs[0]) or ()
        is_by_channel = bias is not None and bias.size == weights.shape[weights.axis]
        if bias is None or not is_by_channel or sizes[-bias.ndim :] != bias.shape:
            continue
        name, qparams = f"{product.name}/biased", quantize.inputs[1:]
        result = writer.add("Add", [product.outputs[0], writer.store(name, bias.ravel())], name)
        result = writer.add("QuantizeLinear", [result, *qparams], f"{name}/q")
        reshape.replace_input_with(
            0, writer.add("DequantizeLinear", [result, *qparams], f"{name}/dq")
        )
        recast(add, "Identity", reshape.outputs)


def separate_codes(writer: Writer) -> None:
    """Give each DQ of a constant its own copy, unless it is read just as by the first.

    The provider knows a constant by its name alone, and would give all the first one's scale.
    """

    def manner(node: ir.Node) -> tuple[object, ...]:
        kinds = {reader.op_type for reader in node.successors()}
        return *node.inputs[1:], node.attributes.get_int("axis"), kinds

    for stored in list(writer.graph.initializers.values()):
        readers = [x for x, index in stored.uses() if x.op_type == "DequantizeLinear" and not index]
        for node in readers[1:]:
            if manner(node) != manner(readers[0]):
                node.replace_input_with(0, writer.constant(name_of(stored), stored.const_value))


def _qparams(constant: Array, format: Format) -> _Qparams:
    scale, zero_point = arithmetic.qparams(constant.min(), constant.max(), format)
    return np.asarray(scale, np.float32), np.asarray(zero_point, format.storage)


def _stored(writer: Writer, like: ir.Value, qparams: _Qparams) -> list[ir.Value]:
    return [writer.store(f"{like.name}/scale", qparams[0]), writer.store("zero", qparams[1])]


def _dequantized(writer: Writer, codes: ir.Value, qparams: _Qparams) -> ir.Value:
    inputs = [codes, *_stored(writer, codes, qparams)]
    return writer.add("DequantizeLinear", inputs, f"{codes.name}/dq")


def _rounded(writer: Writer, value: ir.Value, qparams: _Qparams) -> ir.Value:
    inputs = [value, *_stored(writer, value, qparams)]
    return _dequantized(writer, writer.add("QuantizeLinear", inputs, f"{value.name}/q"), qparams)
