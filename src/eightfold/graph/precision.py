"""Converts a model between float types, keeping the types of its inputs and outputs."""

import copy

import numpy as np
import onnx_ir as ir

from eightfold.errors import ModelError, listing
from eightfold.graph.editing import Editor

_TYPE_ATTRIBUTES = ("to", "dtype")


def retype(model: ir.Model, old: ir.DataType, new: ir.DataType) -> None:
    """Compute in `new` wherever the model computed in `old`. Values must have their types."""
    editor = Editor(model.graph)
    inputs = [value for value in model.graph.inputs if value.dtype == old]
    outputs = [v for v in model.graph.outputs if v.dtype == old and not v.is_graph_input()]
    if others := [v.name for v in (*inputs, *outputs) if not isinstance(v.type, ir.TensorType)]:
        raise ModelError(
            f"The model cannot compute in {new.name.lower()}, since {listing(others)} is not a "
            "plain tensor. Export it with tensors at both ends."
        )
    for graph in model.graphs():
        _convert_graph_dtype(graph, old, new)
    for value in inputs:
        value.dtype, readers = old, list(value.uses())
        cast = editor.add("Cast", [value], f"{value.name}/cast", to=new)
        cast.dtype, cast.shape = new, value.shape
        editor.reroute(value, cast, readers)
    for value in outputs:
        cast = editor.add("Cast", [value], f"{value.name}/cast", to=old)
        cast.dtype = old
        editor.reroute(value, cast, ())
    editor.finish()


def _convert_graph_dtype(graph: ir.Graph, old: ir.DataType, new: ir.DataType) -> None:
    outputs = (value for node in graph for value in node.outputs)
    for value in (*graph.inputs, *graph.initializers.values(), *outputs):
        if value.dtype == old:
            value.type = copy.deepcopy(value.type)  # Clones of a model share their types.
            value.dtype = new
            if value.const_value is not None:
                value.const_value = _saturating_cast(value.const_value, new)
    for node in graph:
        for name, attribute in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and attribute.value == old:
                node.attributes[name] = ir.AttrInt64(name, new)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == old:
                node.attributes[name] = ir.AttrTensor(name, _saturating_cast(attribute.value, new))


def _saturating_cast(tensor: ir.TensorProtocol, new: ir.DataType) -> ir.TensorProtocol:
    """Cast a tensor with saturation, so that a mask's fill value does not become infinity."""
    array, largest = tensor.numpy().astype(np.float32), np.finfo(new.numpy()).max
    limited = np.where(np.isfinite(array), np.clip(array, -largest, largest), array)
    return ir.tensor(limited.astype(new.numpy()))
