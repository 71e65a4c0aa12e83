"""Gives a lifted graph the .tflite file's inputs and outputs, and unique node and value names."""

import onnx_ir as ir

from eightfold.backends.litert.lifting.builder import Builder
from eightfold.backends.litert.lifting.layouts import View, plain
from eightfold.backends.litert.lifting.operands import is_coded
from eightfold.backends.litert.model import Model, Tensor
from eightfold.graph.editing import Names, name_of, operand, operator_of

# Opset 20 has Gelu. Only int16 needs 21, where ONNX Runtime's optimizer breaks some int8 Q/DQ.
_OPSET, _OPSET_FOR_INT16, _IR_VERSION = 20, 21, 10


def declare_inputs(b: Builder, model: Model) -> list[ir.Value]:
    inputs = []
    for name, tensor in model.inputs.items():
        for axis, size in enumerate(b.dims(tensor)):
            if not isinstance(size, int):
                b.axis_names[size] = f"{name}_{axis}" if axis else "batch"
        value = ir.Value(name=name)
        inputs.append(value)
        b.named.add(value)
        b.declare(value, tensor.dtype, b.dims(tensor))
        value = b.decoded(value, tensor) if is_coded(tensor) else value
        b.views[tensor] = View(value, plain(b.rank(tensor)))
    return inputs


def assemble(b: Builder, model: Model, inputs: list[ir.Value]) -> ir.Model:
    io_names = dict(zip(inputs, model.inputs, strict=True))
    for name, tensor in model.outputs.items():
        b.scope = name
        io_names[_make_graph_output(b, tensor, io_names)] = name
    outputs = list(io_names)[len(inputs) :]
    nodes = _without_dead_nodes(b.nodes, outputs)
    values = dict.fromkeys(x for node in nodes for x in (*node.inputs, *node.outputs) if x)
    names = Names()
    for value, name in io_names.items():
        value.name = names.fresh(name)
    for value in sorted(values, key=lambda x: x not in b.named):
        if value not in io_names:
            has_output_name = value.name in model.outputs and value.const_value is None
            value.name = names.fresh(f"{value.name}/float" if has_output_name else name_of(value))
    names = Names()
    for node in sorted(nodes, key=lambda x: x not in b.named):
        node.name = names.fresh(name_of(node))
    constants = [value for value in values if value.const_value is not None]
    has_int16 = any(value.dtype == ir.DataType.INT16 for value in constants)
    graph = ir.Graph(
        inputs,
        outputs,
        nodes=nodes,
        initializers=constants,
        opset_imports={"": _OPSET_FOR_INT16 if has_int16 else _OPSET},
        name="main",
    )
    return ir.Model(graph, ir_version=_IR_VERSION, producer_name="eightfold")


def _make_graph_output(b: Builder, tensor: Tensor, taken: dict[ir.Value, str]) -> ir.Value:
    if tensor not in b.views and not b.constant(tensor):
        raise ValueError(f"nothing makes the tensor {tensor.name!r}")
    value = b.get(tensor)
    if is_coded(tensor):
        decoder = value.producer()
        codes = operand(decoder) if decoder else value
        is_free = operator_of(codes.producer()) == "QuantizeLinear" and codes not in taken
        value = codes if is_free else b.encoded(value, tensor)
    elif value in taken or value.producer() is None:
        value = b.add("Identity", value)
    b.declare(value, tensor.dtype, b.dims(tensor))
    return value


def _without_dead_nodes(nodes: list[ir.Node], outputs: list[ir.Value]) -> list[ir.Node]:
    kept, graph_outputs = [], set(outputs)
    for node in reversed(nodes):
        if any(value.uses() or value in graph_outputs for value in node.outputs):
            kept.append(node)
        else:
            node.resize_inputs(0)
    return kept[::-1]
