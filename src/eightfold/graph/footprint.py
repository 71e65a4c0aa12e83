"""Estimates the memory of a call's activations by shape inference, without running the model."""

import math
from collections.abc import Callable, Mapping
from functools import cache

import onnx
import onnx_ir as ir

from eightfold.data.spec import Footprint
from eightfold.graph.editing import name_of
from eightfold.graph.weights import WEIGHT_INPUTS

# Shape inference reads only constants such as shapes and axes, which have at most this many values.
_LARGEST_READ = 64
_FLOAT_BYTES = 4

_Shapes = tuple[tuple[str, tuple[int, ...]], ...]


def footprint_of(model: ir.Model) -> Callable[[Mapping[str, tuple[int, ...]]], Footprint]:
    """A lazy, cached function from input shapes to the model's estimated activation memory."""

    @cache
    def estimate(shapes: _Shapes) -> Footprint:
        sizes = _infer_activation_bytes(without_weights(model, dict(shapes)), set(dict(shapes)))
        layers = (node for node in model.graph if node.op_type in WEIGHT_INPUTS)
        around = {value.name for n in layers for value in (*n.inputs, *n.outputs) if value}
        total = sum(size for name, size in sizes.items() if name in around)
        return Footprint(max(sizes.values(), default=0), total)

    return lambda shapes: estimate(tuple(shapes.items()))


def without_weights(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> onnx.ModelProto:
    """A light proto for shape inference: weights become inputs, and inputs get `shapes`."""
    proto = onnx.ModelProto(ir_version=model.ir_version)
    proto.opset_import.extend(onnx.helper.make_opsetid(*x) for x in model.opset_imports.items())
    graph, declare = proto.graph, onnx.helper.make_tensor_value_info
    graph.node.extend(map(ir.serde.serialize_node, model.graph))
    for value in model.graph.inputs:
        if value.name in shapes:
            graph.input.append(declare(name_of(value), value.dtype or 0, shapes[name_of(value)]))
        else:
            graph.input.append(ir.serde.serialize_value(value))
    for name, value in model.graph.initializers.items():
        if (tensor := value.const_value) is None:
            continue
        if tensor.size > _LARGEST_READ or isinstance(tensor, ir.ExternalTensor):
            graph.input.append(declare(name, tensor.dtype, tensor.shape.numpy()))
        else:
            graph.initializer.append(ir.serde.serialize_tensor(tensor))
            graph.initializer[-1].name = name
    return proto


def _infer_activation_bytes(proto: onnx.ModelProto, inputs: set[str]) -> dict[str, int]:
    """The size of each tensor that depends on `inputs`. An axis of unknown length counts as 1."""
    varying = set(inputs)
    for node in proto.graph.node:
        if not varying.isdisjoint(node.input):
            varying.update(node.output)
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # The data's shapes are wrong; binding the data gives a clearer error later.
    return {
        value.name: _FLOAT_BYTES
        * math.prod(max(dim.dim_value, 1) for dim in value.type.tensor_type.shape.dim)
        for value in inferred.graph.value_info
        if value.name in varying
    }
