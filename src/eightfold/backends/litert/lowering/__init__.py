"""From an ONNX graph, float or with Q/DQ, to a channels-last `Model` for LiteRT or a SavedModel.

Each node goes through its entry in `LOWERINGS`. `kernels` then chooses what runs in integers.
"""

import json
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from eightfold.backends.litert.lowering import products, recurrent, reductions, upsampling  # noqa: F401
from eightfold.backends.litert.lowering.builder import FLOAT, LOWERINGS, Builder, Unsupported, View
from eightfold.backends.litert.lowering.elementwise import cast, inner_type
from eightfold.backends.litert.lowering.gelu import join_gelus
from eightfold.backends.litert.lowering.kernels import choose_kernels
from eightfold.backends.litert.lowering.micro import within_limits, without_wide_shuffles
from eightfold.backends.litert.lowering.sizes import folded
from eightfold.backends.litert.metadata import CHANNELS_LAST
from eightfold.backends.litert.model import Model, Quantization
from eightfold.errors import ModelError
from eightfold.graph.editing import Names, name_of, operator_of
from eightfold.graph.input_uses import dims_of
from eightfold.graph.qdq.reader import IntegerIO, stored_array

_READS_CHANNELS_FIRST = ("AveragePool", "Conv", "ConvTranspose", "MaxPool", "SpaceToDepth")
_LOSES_AXES = ("Einsum", "Flatten", "Gemm", "MatMul", "Reshape", "Shape", "Squeeze", "Transpose")


def lower(
    source: ir.Model,
    *,
    channels_last: bool = False,
    micro: bool = False,
    pinned: Collection[str] = (),
) -> Model:
    """Lower ONNX to a LiteRT `Model`. `micro` fixes the batch at 1. `pinned` nodes stay float."""
    graph = source.clone().graph
    join_gelus(graph)
    b, views, ends = Builder(micro), dict[ir.Value, View](), IntegerIO(source)
    model, nhwc_io = Model({}, {}, b.operators), {"inputs": list[str](), "outputs": list[str]()}

    def view_of(value: ir.Value) -> View:
        if value not in views:
            array = stored_array(value)
            assert array is not None
            is_int4 = array.dtype.name == "int4"
            views[value] = b.constant(array.astype(np.int8) if is_int4 else array)
            views[value].tensor.name = name_of(value)
        return views[value]

    location = ""
    try:
        for value in graph.inputs:
            b.layer, location = name_of(value), f"the input {value.name!r}"
            is_nhwc = channels_last and _is_channels_first_input(value)
            nhwc_io["inputs"] += [b.layer] * is_nhwc
            view = _lower_graph_input(b, value, is_nhwc, micro)
            model.inputs[b.layer] = view.tensor
            if codes := ends.inputs.get(b.layer):
                shift, bits = 128 * (codes.dtype == np.uint8), 8 * np.dtype(codes.dtype).itemsize
                found = Quantization.of(codes.scale, codes.zero_point - shift, bits=bits)
                view.tensor.dtype, view.tensor.quantization = found.format.storage, found
            views[value] = view if codes else cast(b, view, inner_type(_type_of(value)))
        for node in graph:
            b.layer, location = name_of(node), f"the layer {node.name!r} ({operator_of(node)})"
            if node.op_type != "Constant":
                views.update(_lower_node(b, node, [view_of(x) if x else None for x in node.inputs]))
        for value, codes in zip(graph.outputs, ends.outputs, strict=True):
            b.layer, location = name_of(value), f"the output {value.name!r}"
            view = view_of(value)
            last = (0, *range(2, view.rank), 1)
            is_nhwc = channels_last and view.rank > 2 and view.order == last
            nhwc_io["outputs"] += [b.layer] * is_nhwc
            view = b.arranged(view, last if is_nhwc else None)
            if not codes:
                view = b.emit("DEQUANTIZE", [view]) if view.dtype == FLOAT else view
                view = (
                    b.emit("CAST", [view], dtype=_type_of(value).numpy())
                    if _needs_output_cast(value)
                    else view
                )
            model.outputs[b.layer] = view.tensor
    except Unsupported as why:
        raise ModelError(
            f"LiteRT cannot run {location}: {why}. Export the model without it, or choose a target "
            "that writes ONNX, such as 'onnxruntime'."
        ) from None
    if any(nhwc_io.values()):
        model.metadata[CHANNELS_LAST] = json.dumps(nhwc_io).encode()
    model = without_wide_shuffles(choose_kernels(model, micro, pinned))
    return _assign_tensor_names(within_limits(model) if micro else model)


def _lower_graph_input(b: Builder, value: ir.Value, is_nhwc: bool, micro: bool) -> View:
    if value.shape is None:
        raise Unsupported("it declares no shape")
    sizes = [size if isinstance(size, int) else b.fresh() for size in dims_of(value) or ()]
    if micro and sizes and not isinstance(sizes[0], int):
        sizes[0] = 1
    order = (0, *range(2, len(sizes)), 1) if is_nhwc else None
    inner_type(_type_of(value))
    return b.view(sizes, _type_of(value).numpy(), order)


def _type_of(value: ir.Value) -> ir.DataType:
    if not isinstance(value.type, ir.TensorType):
        raise Unsupported("it is not a tensor")
    return value.type.dtype


def _needs_output_cast(value: ir.Value) -> bool:
    return value.type is not None and inner_type(_type_of(value)) != _type_of(value).numpy()


def _lower_node(b: Builder, node: ir.Node, inputs: list[View | None]) -> dict[ir.Value, View]:
    if (lowering := LOWERINGS.get(operator_of(node))) is None:
        raise Unsupported("Eightfold has no LiteRT form of this operator")
    first = len(b.operators)
    result = folded(b, node, inputs) or lowering(b, node, *inputs)
    results = dict(
        zip(node.outputs, [result] if isinstance(result, View) else result, strict=False)
    )
    if any(x.uses() or x.is_graph_output() for x in node.outputs if x not in results):
        raise Unsupported("LiteRT gives only its first output")
    new = {tensor: each for each in b.operators[first:] for tensor in each.outputs}
    for tensor, each in new.items():
        tensor.name = f"{node.name}/{each.kind.lower()}"
    for value, view in results.items():
        if view.tensor in new:
            view.tensor.name = name_of(value)
    return results


def _is_channels_first_input(value: ir.Value) -> bool:
    """Whether a convolution reads this input with its axes as they are."""
    reached = [value] if value.shape is not None and len(value.shape) > 2 else []
    for each in reached:
        for node, index in each.uses():
            if node.op_type in _READS_CHANNELS_FIRST and index == 0:
                return True
            if node.op_type not in _LOSES_AXES and node.op_type != "Unsqueeze":
                reached += [output for output in node.outputs if output not in reached]
    return False


def _assign_tensor_names(model: Model) -> Model:
    """Name the input and output tensors as the signature does, and make all names unique."""
    ends = {tensor: name for name, tensor in (*model.outputs.items(), *model.inputs.items())}
    names = Names(ends.values())
    for tensor in (x for part in model.with_subgraphs() for x in part.tensors()):
        tensor.name = ends.get(tensor) or names.fresh(tensor.name)
    return model
