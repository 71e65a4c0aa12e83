"""Walks a program, and makes a model of the nodes that its outputs need."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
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


class CannotLower(ModelError):
    """Every operator of a program that has no ONNX form, each with how to change the layer's code.

    Attributes:
        reasons: The same list without those remedies, for the owner of a file who has no code.
        position: The position of the first of those operators.
    """

    reasons, position = "", 0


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
    """Lower the program to float ONNX. `where` names the layer at a position, for errors.

    An operator whose results are among the `inputs` is left out.
    """
    b = Builder([*inputs, *outputs, *parameters])
    feeds = [_make_graph_input(name, value) for name, value in inputs.items()]
    b.values.update({value.hash(): x for value, x in zip(inputs.values(), feeds, strict=True)})
    for op in program.global_block().ops:
        name = op.attrs()["parameter_name"] if op.name() == _PARAMETER else ""
        if name in parameters:
            b.values[op.result(0).hash()] = stored(name, parameters[name])
        elif name:  # Some parameters hold no values, such as an RNN's dropout state.
            b.values[op.result(0).hash()] = None
    given = {value.hash() for value in inputs.values()}
    b.absorbed.update(op.id() for op in operators_of(program) if given & _result_hashes(op))
    _lower_operators(b, program, where)
    results: list[ir.Value] = []
    for name, value in outputs.items():
        results.append(_make_graph_output(b, name, value, results))
    return _model(b.nodes, feeds, results)


def _result_hashes(op: Any) -> set[int]:
    return {value.hash() for value in op.results()}


def _lower_operators(b: Builder, program: Any, where: Callable[[int], str]) -> None:
    """Lower every operator, and go on after one that has no ONNX form, to name them all at once."""
    failures: dict[tuple[str, str], tuple[int, Unsupported]] = {}
    for b.position, b.op in enumerate(operators_of(program)):
        try:
            _lower_operator(b)
        except Unsupported as cause:
            failures.setdefault((b.kind, cause.reason), (b.position, cause))
            for kind in _unknown_operators_inside(b.op):
                failures.setdefault((kind, _UNKNOWN.reason), (b.position, _UNKNOWN))
            b.values.update({x.hash(): _stand_in(x) for x in b.op.results()})
        except Exception:  # A lowering may fail in any way on a stand-in.
            if not failures:
                raise
            b.values.update({x.hash(): _stand_in(x) for x in b.op.results()})
    if failures:
        found = [(f"\n- {kind!r} in {where(at)}: ", x) for (kind, _), (at, x) in failures.items()]
        lines = "".join(f"{place}{cause}" for place, cause in found)
        error = CannotLower(f"Cannot export these operators of Paddle's:{lines}")
        error.reasons = "".join(f"{place}{cause.reason}." for place, cause in found)
        # Paddle creates an old file's lists of tensors at the top, long before it fills them.
        real = [at for (kind, _), (at, _) in failures.items() if kind != "create_array"]
        error.position = min(real, default=0)
        raise error


def _unknown_operators_inside(op: Any) -> Iterator[str]:
    for inner in (each for block in op.blocks() for each in block.ops):
        kind = kind_of(inner)
        is_known = {kind, kind.removesuffix("_")} & {*LOWERINGS, *_WITHOUT_EFFECT}
        if not (is_known or inner.num_regions() or kind.startswith("cf.")):
            yield kind
        yield from _unknown_operators_inside(inner)


def _stand_in(value: Any) -> ir.Value | None:
    """A tensor of the same type and shape as a result that could not be lowered."""
    with suppress(Exception):  # It may be a list, or have a type that ONNX lacks.
        return ir.val("missing", onnx_type(value.dtype), _onnx_shape_of(value))
    return None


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
