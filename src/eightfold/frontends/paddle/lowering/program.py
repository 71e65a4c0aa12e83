"""Walks a program, and makes a model of the nodes that its outputs need."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.frontends.paddle.lowering.builder import (
    LOWERINGS,
    Builder,
    Unsupported,
    kind_of,
    onnx_type,
    stored,
)

OPSET, _IR_VERSION = 20, 9
_PARAMETER = "builtin.parameter"
_WITHOUT_EFFECT = {"data", "feed", "fetch", "assert", "builtin.shadow_output"}
_CONTROL_FLOW = Unsupported(
    "it branches or loops on a tensor's value", "Use paddle.where, or a loop of a fixed length"
)
_UNKNOWN = Unsupported(
    "Eightfold does not know that operator",
    "Write that step with other operations, move it out of the model, or pass an ONNX export",
)


def operators_of(program: Any) -> list[Any]:
    """The program's top-level operators, in order.

    Parameters do not count: Paddle inserts each at the top when it is first used.
    """
    return [op for op in program.global_block().ops if op.name() != _PARAMETER]


def lower(
    program: Any,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    parameters: Mapping[str, Array],
    where: Callable[[int], str],
) -> ir.Model:
    """Lower the program to float ONNX. `where` names the layer at a position, for errors."""
    b = Builder([*inputs, *outputs, *parameters])
    feeds = [_make_graph_input(name, value) for name, value in inputs.items()]
    b.values.update({value.hash(): x for value, x in zip(inputs.values(), feeds, strict=True)})
    for op in program.global_block().ops:
        name = op.attrs()["parameter_name"] if op.name() == _PARAMETER else ""
        if name in parameters:
            b.values[op.result(0).hash()] = stored(name, parameters[name])
        elif name:  # Some parameters hold no values, such as an RNN's dropout state.
            b.values[op.result(0).hash()] = None
    for b.position, b.op in enumerate(operators_of(program)):
        try:
            _lower_operator(b)
        except Unsupported as cause:
            raise ModelError(
                f"Cannot export Paddle's operator {b.kind!r} in {where(b.position)}: {cause}"
            ) from None
    results: list[ir.Value] = []
    for name, value in outputs.items():
        results.append(_make_graph_output(b, name, value, results))
    return _model(b.nodes, feeds, results)


def _lower_operator(b: Builder) -> None:
    if b.kind in _WITHOUT_EFFECT or b.op.id() in b.absorbed:
        return
    # Paddle's in-place operators have names that end in an underscore.
    if not (lowering := LOWERINGS.get(b.kind) or LOWERINGS.get(b.kind.removesuffix("_"))):
        raise _CONTROL_FLOW if b.op.num_regions() else _UNKNOWN
    operands = [_lowered_operand(b, value) for value in b.op.operands_source()]
    is_in_place = b.kind not in LOWERINGS
    made = lowering(b, b.op.attrs(), *operands)
    for value, x in zip(b.op.results(), made if isinstance(made, tuple) else (made,), strict=False):
        b.values[value.hash()] = x
        if isinstance(x, ir.Value) and x.producer():
            x.dtype, x.shape = onnx_type(value.dtype), _onnx_shape_of(value)
    if is_in_place:
        b.overwrite(0, b.values[b.op.result(0).hash()])


def _lowered_operand(b: Builder, value: Any) -> Any:
    if not value.initialized():
        return None
    if value.hash() not in b.values:
        raise Unsupported(f"it reads {_lacking(value)}")
    return b.values[value.hash()]


def _lacking(value: Any) -> str:
    return f"a result of {kind_of(value.get_defining_op())!r} that has no ONNX form"


def _onnx_shape_of(value: Any) -> ir.Shape:
    return ir.Shape([None if length < 0 else length for length in value.shape])


def _make_graph_input(name: str, value: Any) -> ir.Value:
    free = ["batch", *(f"{name}_{axis}" for axis in range(1, len(value.shape)))]
    shape = [free[axis] if length < 0 else length for axis, length in enumerate(value.shape)]
    try:
        return ir.val(name, onnx_type(value.dtype), shape)
    except Unsupported as cause:
        raise ModelError(f"Cannot export the input {name!r}: {cause}") from None


def _make_graph_output(b: Builder, name: str, value: Any, earlier: list[ir.Value]) -> ir.Value:
    x: ir.Value | None = b.values.get(value.hash())
    if x is None:
        raise ModelError(f"The output {name!r} is {_lacking(value)}. Do not return it.")
    if x.producer() is None or x in earlier:
        x = b.emit("Identity", x)
    x.name, x.dtype, x.shape = name, onnx_type(value.dtype), _onnx_shape_of(value)
    return x


def _model(nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": OPSET}, name="paddle")
    for x in (x for node in graph.all_nodes() for x in node.inputs):
        if x and x.const_value is not None:
            graph.register_initializer(x)
    model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="eightfold")
    passes.RemoveUnusedNodesPass()(model)
    # Paddle's shapes do not say which dynamic axes are the same, and ONNX's inference does.
    for node in graph:
        for x in node.outputs:
            if not x.is_graph_output():
                x.type = x.shape = None
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return model
