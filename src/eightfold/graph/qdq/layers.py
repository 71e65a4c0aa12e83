"""Writes the layers that have weights: static, dynamic, weight-only, tables and recurrent."""

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.graph.editing import input_of, name_of, operand, operator_of, recast, sole_consumer
from eightfold.graph.folding import affine_of
from eightfold.graph.qdq.writer import Writer
from eightfold.graph.weights import (
    BIAS,
    RECURRENT,
    WITHOUT_KERNEL,
    Weights,
    code_rows,
    weight_sites,
)
from eightfold.plan import Site

_INT32 = Format(32, signed=True)
_FACTORS = Format(signed=True, symmetric=True, narrow=True)
_LSTM_INPUTS = 8


def store_weights(writer: Writer) -> None:
    layers = list(weight_sites(writer.graph, writer.plan))
    tables = {weights.shape for weights, _ in layers if weights.node.op_type == "Gather"}
    # Tables go first, since a tied head can read their codes through a Transpose.
    for weights, site in sorted(layers, key=lambda layer: layer[0].node.op_type != "Gather"):
        node, source = weights.node, writer.sources[site.layer]
        codes = _codes(writer, weights, site, may_be_tied=weights.shape[::-1] in tables)
        if node.op_type == "Gather" and site.format.block_size:
            _write_blockwise_embedding(writer, node, codes, site)
        elif node.op_type == "Gather":
            _write_quantized_embedding(writer, node, codes, site)
        elif any(form(writer, weights, codes, site) for form in writer.encoding.weight_forms):
            continue
        elif source and source.format.dynamic and not source.format.block_size:
            (_dynamic if Weights.of(node) else _write_dynamic_lstm)(writer, weights, codes, site)
        elif node.op_type in WITHOUT_KERNEL and _is_symmetric_unblocked(site.format):
            _dequantize_by_cast_mul(writer, weights, codes, site)
        else:
            _add_weight_dequantize(writer, weights, codes, site)


def with_integer_bias(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> bool:
    """Write a statically quantized layer's weights, and its bias as int32 behind a DQ."""
    node, source, bias = weights.node, writer.sources[site.layer], weights.bias
    if not source or source.format.dynamic or bias is None or writer.status(node) != "integer":
        return False
    _add_weight_dequantize(writer, weights, codes, site)
    store_bias(writer, node, bias, source.qparams[0] * site.qparams[0])
    return True


def with_rounded_bias(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> bool:
    """Write a trained layer's bias as floats, at the values that it would have as int32."""
    node, source, bias = weights.node, writer.sources[site.layer], weights.bias
    if not source or bias is None or writer.status(node) != "integer" or not writer.plan.is_trained:
        return False
    _add_weight_dequantize(writer, weights, codes, site)
    step = source.qparams[0] * site.qparams[0]
    rounded = (np.round(bias / step) * step).astype(np.float32)
    node.replace_input_with(BIAS, writer.store(f"{node.name}/bias", rounded))
    return True


def with_folded_weights(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> bool:
    """Write a float layer's weights so that they turn into floats when the file is loaded."""
    reader = sole_consumer(weights.node.outputs[0])
    while reader and reader.op_type in ("Add", "Clip", "Relu"):  # These fuse into the layer.
        reader = sole_consumer(reader.outputs[0])
    is_between_codes = writer.sources[site.layer] and operator_of(reader) == "QuantizeLinear"
    is_integer = is_between_codes or writer.status(weights.node) == "integer"
    if is_integer or not _is_symmetric_unblocked(site.format):
        return False
    _dequantize_by_cast_mul(writer, weights, codes, site)
    return True


def with_dynamic_qdq(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> bool:
    """Write a dynamically quantized layer with a Q/DQ pair, in place of integer operators."""
    node, source = weights.node, writer.sources[site.layer]
    if not (source and source.format.dynamic) or source.format.block_size:
        return False
    found = writer.node("DynamicQuantizeLinear", node.inputs[:1], f"{node.name}/q", 3)
    node.replace_input_with(0, writer.add("DequantizeLinear", found.outputs, f"{node.name}/dq"))
    _add_weight_dequantize(writer, weights, codes, site)
    return True


def with_recurrent_qdq(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> bool:
    """Write a recurrent layer's two weights behind DQs, and a dynamic input's Q/DQ once."""
    if weights.node.op_type not in RECURRENT:
        return False
    if weights.index > 1 or not with_dynamic_qdq(writer, weights, codes, site):
        _add_weight_dequantize(writer, weights, codes, site)
    return True


def folded_at_load(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> bool:
    """Write a float layer's integer weights so that they are dequantized once, at load time.

    A MatMul has a kernel for integer weights. A weight-only file keeps them small in memory too.
    """
    source = writer.sources[site.layer]
    # A float layer may read the codes that the layer before it had to write.
    only_follows = source and source.kind == "output" and source.format.bits <= 8
    is_float = (only_follows or not source) and writer.status(weights.node) != "integer"
    is_float = is_float and writer.config.activation is not None
    if not (is_float and weights.node.op_type != "MatMul" and _is_symmetric_unblocked(site.format)):
        return False
    _dequantize_by_cast_mul(writer, weights, codes, site)
    return True


def state_kernel_shapes(writer: Writer) -> None:
    """Set each convolution's optional `kernel_shape`, for a runtime that requires it."""
    for weights in filter(None, map(Weights.of, writer.graph)):
        if taps := weights.shape[2:]:
            weights.node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", taps)


def normalize_by_conv(writer: Writer) -> None:
    """Write each integer BatchNormalization as a 1x1 depthwise convolution.

    A kernel of one weight, with a scale of its own, holds each channel's factor exactly.
    """
    for name, node in writer.nodes.items():
        if node.op_type != "BatchNormalization" or writer.status(node) != "integer":
            continue
        affine, source = affine_of(node), writer.sources[name]
        assert affine is not None and source is not None
        (factor, shift), step = affine, source.qparams[0]
        best = _codes_for_min_bias_error(factor * step, shift)
        scale = np.maximum(np.abs(factor) / best, arithmetic.SMALLEST_SCALE)
        scale = np.maximum(scale, arithmetic.bias_safe_scale(shift, step)).astype(np.float32)
        codes = arithmetic.quantize(factor, scale, 0, _FACTORS).astype(np.int8)
        stored = [
            writer.store(f"{name}/codes", codes.reshape(-1, *[1] * (writer.ranks[name] - 1))),
            writer.store(f"{name}/scale", scale),
            writer.store(f"{name}/zero", np.zeros_like(codes), private_to=name),
        ]
        kernel = writer.add("DequantizeLinear", stored, f"{name}/dq", axis=0)
        recast(node, "Conv", [operand(node), kernel, operand(node, BIAS)], group=len(factor))
        store_bias(writer, node, shift, step * scale)


def _codes_for_min_bias_error(unit: Array, shift: Array) -> Array:
    """For each channel, the weight code whose scale rounds the bias with the least error.

    Any code holds the channel's factor exactly. This one leaves the shift as good as unrounded, as
    it is in training. `unit` is the factor times the input's scale.
    """
    codes = np.arange(_FACTORS.highest, 0, -1, dtype=np.float32)
    steps = shift / np.maximum(np.abs(unit), arithmetic.SMALLEST_SCALE).astype(float)
    biases = steps[:, None] * codes
    return np.asarray(codes[np.argmin(np.abs(biases - np.round(biases)) / codes, axis=1)])


def _codes(writer: Writer, weights: Weights, site: Site, may_be_tied: bool) -> ir.Value:
    name, codes = f"{site.tensor}/codes", weights.from_rows(code_rows(site, weights))
    packed = ir.DataType[site.format.type.upper()] if site.format.is_packed else None
    if site.format.block_size:
        # A table's blocks are laid out as those of a head, so that tied ones are stored once.
        return writer.store(name, codes.T if weights.node.op_type == "Gather" else codes, packed)
    table = writer.stored(codes.T, packed) if may_be_tied and weights.axis else None
    stored = table or writer.store(name, codes, packed)
    if packed:
        stored = _unpacked(writer, stored, site)
    return writer.add("Transpose", [stored], name) if table else stored


def _unpacked(writer: Writer, packed: ir.Value, site: Site) -> ir.Value:
    kind = ir.DataType.from_numpy(site.format.storage)
    return writer.add("Cast", [packed], f"{packed.name}/cast", to=kind)


def _block_qparams(writer: Writer, site: Site) -> list[ir.Value]:
    """The scales of a site's blocks, and their packed zero points unless they are symmetric."""
    name, (scale, zero_point) = f"{site.layer}/weight", site.qparams
    halves = np.minimum(scale, np.finfo(np.float16).max).astype(np.float16)
    is_halved = writer.encoding.half_scales and np.array_equal(halves, scale)
    qparams = [writer.store(f"{name}/scale", halves if is_halved else scale)]
    if not site.format.symmetric:
        qparams.append(writer.store(f"{name}/zero", zero_point, ir.DataType.UINT4))
    writer.stored_as[site.name] = name_of(qparams[0]), "".join(map(name_of, qparams[1:]))
    if is_halved:
        qparams[0] = writer.add("Cast", qparams[:1], f"{name}/scales", to=ir.DataType.FLOAT)
    return qparams


def _add_weight_dequantize(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> None:
    node = weights.node
    if size := site.format.block_size:
        qparams = _block_qparams(writer, site)
        options = {"axis": 1 - weights.axis, "block_size": size}
    else:
        qparams = list(writer.qparams(site))
        options = {"axis": weights.axis} if site.format.per_channel else {}
    inputs, name = [codes, *qparams], f"{node.name}/weight/dq"
    node.replace_input_with(weights.index, writer.add("DequantizeLinear", inputs, name, **options))


def _is_symmetric_unblocked(format: Format) -> bool:
    return format.symmetric and not format.block_size


def _dequantize_by_cast_mul(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> None:
    """Dequantize weights by Cast and Mul, which runtimes fold at load time, unlike a DQ."""
    name = f"{weights.node.name}/weight"
    scale = writer.store(f"{site.tensor}/scale", site.qparams[0])
    writer.stored_as[site.name] = name_of(scale), ""
    if site.format.per_channel:
        shape = writer.store("shape", weights.per_channel(site.qparams[0]).shape)
        scale = writer.add("Reshape", [scale, shape], f"{name}/scales")
    floats = writer.add("Cast", [codes], f"{name}/cast", to=ir.DataType.FLOAT)
    weights.node.replace_input_with(weights.index, writer.add("Mul", [floats, scale], f"{name}/dq"))


def _write_dynamic_lstm(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> None:
    """Write one of the two weight tensors of ONNX Runtime's DynamicQuantizeLSTM."""
    node, name = weights.node, f"{weights.node.name}/weight"
    shape = writer.store("shape", weights.shape[: 1 + site.format.per_channel])
    qparams = [writer.add("Expand", [x, shape], f"{name}/qparams") for x in writer.qparams(site)]
    node.resize_inputs(_LSTM_INPUTS + 4)
    node.replace_input_with(weights.index, writer.add("Transpose", [codes], name, perm=[0, 2, 1]))
    for index, value in enumerate(qparams, _LSTM_INPUTS + 2 * (weights.index - 1)):
        node.replace_input_with(index, value)
    if weights.index == 2:
        node.domain, node.op_type = "com.microsoft", "DynamicQuantizeLSTM"
        node.attributes.pop("layout", None)
        writer.graph.opset_imports[node.domain] = 1


def store_bias(writer: Writer, node: ir.Node, bias: Array, scale: Array) -> None:
    name = f"{node.name}/bias"
    codes = arithmetic.quantize(bias.astype(float), scale, 0, _INT32).astype(np.int32)
    inputs = [writer.store(f"{name}/codes", codes), writer.store(f"{name}/scale", scale)]
    options = {"axis": 0} if scale.ndim else {}
    node.replace_input_with(BIAS, writer.add("DequantizeLinear", inputs, f"{name}/dq", **options))


def _write_quantized_embedding(writer: Writer, node: ir.Node, codes: ir.Value, site: Site) -> None:
    """Write a quantized embedding: Gather first, so that only the rows in use are dequantized."""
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


def _write_blockwise_embedding(writer: Writer, node: ir.Node, codes: ir.Value, site: Site) -> None:
    """Look up rows of codes, scales and zero points, and dequantize only those.

    The Casts and Transposes read constants, so the runtime computes them once, at load time.
    """
    name, rows = name_of(node), node.outputs[0]
    readers, (scale, *zero_points) = list(rows.uses()), _block_qparams(writer, site)
    stored = [_unpacked(writer, codes, site), scale]
    stored += [_unpacked(writer, each, site) for each in zero_points]
    table, *columns = (writer.add("Transpose", [each], f"{name}/by_row") for each in stored)
    node.replace_input_with(0, table)
    qparams = [writer.add("Gather", [each, node.inputs[1]], f"{name}/qparams") for each in columns]
    options = {"axis": -1, "block_size": site.format.block_size}
    result = writer.add("DequantizeLinear", [rows, *qparams], f"{name}/dq", **options)
    writer.reroute(rows, result, readers)
    rows.type = None


def _dynamic(writer: Writer, weights: Weights, codes: ir.Value, site: Site) -> None:
    """Write a layer as DynamicQuantizeLinear and integer operators, which ONNX Runtime fuses."""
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
