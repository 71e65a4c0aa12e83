"""Turns a LiteRT model into ONNX: float as float, and quantized as Q/DQ.

Inputs and outputs stay as the file has them. Inside, images are NCHW, and layers that the converter
decomposed are fused again, so that the graph is what an export from PyTorch would be.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from eightfold.backends.litert.lifting import elementwise, indexing, layers, recurrent, shapes
from eightfold.backends.litert.lifting.assembly import assemble, declare_inputs
from eightfold.backends.litert.lifting.builder import Builder, real_type
from eightfold.backends.litert.lifting.layouts import View, held
from eightfold.backends.litert.lifting.loops import unrolled
from eightfold.backends.litert.lifting.operands import UnreadError, activation_of
from eightfold.backends.litert.lifting.patterns import Merger
from eightfold.backends.litert.lifting.sizes import Sizes
from eightfold.backends.litert.model import FUSED_LSTM, Model, Operator
from eightfold.errors import ModelError
from eightfold.graph.weights import WEIGHT_INPUTS

LITERT_FILE = "litert file"
"""A key of `model.meta`: the bytes that a model was read from, and their `Model`."""

OPERATORS = {
    **elementwise.LIFTS,
    **indexing.LIFTS,
    **layers.LIFTS,
    **recurrent.LIFTS,
    **shapes.LIFTS,
}
_LIFTS = {**OPERATORS, **elementwise.MERGED, **layers.MERGED}

_FROM_SOURCE = "Pass the Keras model, SavedModel or ONNX file that it was converted from."
_STATEFUL_OPS = "ASSIGN_VARIABLE CALL_ONCE READ_VARIABLE VAR_HANDLE"
_REFUSALS = {
    "IF": f"control flow, which Eightfold does not read. {_FROM_SOURCE}",
    **dict.fromkeys(
        _STATEFUL_OPS.split(),
        "part of a state that lasts between calls. Convert the model with its state as inputs "
        "and outputs.",
    ),
    "NumericVerify": "a probe of TFLite's debugger. Pass the file from "
    "`get_nondebug_quantized_model`, or give this one to `eightfold.compat.tf_lite`.",
}


def lift(model: Model) -> ir.Model:
    with _report_operator_errors(None):
        model = unrolled(model)
    _check_liftable(model)
    sizes = Sizes()
    for operator in model.operators:
        with _report_operator_errors(operator):
            sizes.follow(operator)
    merger = Merger(model, sizes)
    for operator in model.operators:
        with _report_operator_errors(operator):
            merger.merge(operator)
    b = Builder(sizes)
    with _report_operator_errors(None):
        inputs = declare_inputs(b, model)
    for operator in merger.operators():
        with _report_operator_errors(operator):
            _lift_operator(b, operator)
    with _report_operator_errors(None):
        return assemble(b, model, inputs)


def _check_liftable(model: Model) -> None:
    for operator in model.operators:
        if operator.kind not in OPERATORS:
            raise ModelError(f"{_describe_operator(operator)} is {_refusal(operator.kind)}")
    for tensor in model.tensors():
        if tensor.dtype.kind not in "biuf":
            kind = "complex numbers" if tensor.dtype.kind == "c" else "text or a resource"
            raise ModelError(
                f"The tensor {tensor.name!r} holds {kind}, which Eightfold does not read. Convert "
                "the part of the model that works on real numbers."
            )
    made = {x for x in model.tensors() if x.data is not None or x.is_variable}
    feeding = [Operator("input", [], [x]) for x in model.inputs.values()]
    for operator in [*feeding, *model.operators]:
        with _report_operator_errors(operator if operator.kind in OPERATORS else None):
            for x in operator.inputs:
                if x and x not in made:
                    raise ValueError(f"nothing before it makes the tensor {x.name!r}")
            if not operator.outputs or len({*operator.outputs} - made) < len(operator.outputs):
                raise ValueError("it has no tensor of its own to write to")
        made.update(operator.outputs)


def _refusal(kind: str) -> str:
    if kind in _REFUSALS:
        return _REFUSALS[kind]
    if kind.startswith("Flex"):
        return (
            "one of TensorFlow's own operators, which only the Flex delegate runs. Convert the "
            f"model without SELECT_TF_OPS, or else: {_FROM_SOURCE.lower()[0]}{_FROM_SOURCE[1:]}"
        )
    is_builtin = kind.isupper() or kind.startswith("builtin ")
    what = (
        "not among those that Eightfold reads"
        if is_builtin
        else "a custom operator, with no layer before it to quantize"
    )
    return f"{what}. {_FROM_SOURCE}"


def _describe_operator(operator: Operator) -> str:
    tensor = f" that makes the tensor {operator.outputs[0].name!r}" if operator.outputs else ""
    return f"The operator {operator.kind!r}{tensor}"


@contextmanager
def _report_operator_errors(operator: Operator | None) -> Iterator[None]:
    """Report errors in the block as a `ModelError` naming the damaged or unsupported operator."""
    what = _describe_operator(operator) if operator else "An input or an output of the .tflite file"
    try:
        yield
    except UnreadError as cause:
        raise ModelError(f"{what} {cause}, which Eightfold does not read. {_FROM_SOURCE}") from None
    except (ArithmeticError, LookupError, TypeError, ValueError) as cause:
        raise ModelError(
            f"{what} does not fit its tensors and options ({cause}), so the file is damaged. "
            "Convert or download it again."
        ) from cause


def _lift_operator(b: Builder, operator: Operator) -> None:
    b.scope, start = operator.name or operator.outputs[0].name, len(b.nodes)
    found = _LIFTS[operator.kind](b, operator)
    if operator.outputs[0] in b.stored:
        return
    views, new = [found] if isinstance(found, View) else found, b.nodes[start:]
    own = [x for x in new if x.name == f"{b.scope}/{x.op_type}"]
    has_weights = "CONV" in operator.kind or operator.kind in (
        "FULLY_CONNECTED",
        "GATHER",
        FUSED_LSTM,
    )
    heads = [node for node in own if has_weights and node.op_type in WEIGHT_INPUTS]
    heads = [x for x in heads if x.op_type != "Gather" or operator.kind == "GATHER"]
    for node in (heads or [x for x in own if x is views[0].value.producer()])[:1]:
        b.name(node, b.scope)
    for tensor, view in zip(operator.outputs, views, strict=True):
        value = view.value
        # An LSTM's activation is its cell's, and not applied to its result.
        if operator.kind != FUSED_LSTM and (activation := activation_of(operator)) != "NONE":
            value = elementwise.clamped(b, activation, value, real_type(tensor))
        if value.producer() in b.nodes[start:] and operator.kind != "QUANTIZE":
            b.name(value, tensor.name)
            b.declare(value, real_type(tensor), held(b.dims(tensor), view.order))
            value = b.rounded(value, tensor)
        elif operator.kind == "DEQUANTIZE":
            b.name(value, tensor.name)
        else:
            b.unmade[tensor] = b.scope
        b.views[tensor] = View(value, view.order)
