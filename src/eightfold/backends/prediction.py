"""Runs a float model and a quantized one on the same batches, for outputs that can be compared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.backends.engines import Runner
from eightfold.backends.integer_io import IntegerIO
from eightfold.data import Batch, InputSpec
from eightfold.errors import ModelError, listing
from eightfold.graph.editing import name_of
from eightfold.graph.session import Session
from eightfold.graph.storage import inputs_of

Predict = Callable[[Batch], list[Array]]


def predictor(model: ir.Model, session: Runner | None = None) -> Predict:
    """Runs batches of floats, and returns floats for the real samples only."""
    io, run = IntegerIO(model), (session or Session(model)).run
    return lambda batch: batch.real_rows(io.decode(run(io.encode(batch.feeds))))


def require_tensor_output(model: ir.Model) -> None:
    outputs = model.graph.outputs
    if not any(isinstance(v.type, ir.TensorType | None) for v in outputs):
        raise ModelError(
            f"The model has no tensor to compare among {listing(map(name_of, outputs))}. Export it "
            "with a plain tensor as an output."
        )


def with_outputs_of(float_model: ir.Model, quantized: ir.Model) -> ir.Model:
    """Outputs pair by name if the names are the same, and otherwise by position."""
    wanted, given = ([name_of(v) for v in m.graph.outputs] for m in (float_model, quantized))
    require_tensor_output(float_model)
    if len(wanted) != len(given):
        raise ModelError(
            f"These are not the same model: the float one has the outputs {listing(wanted)}, and "
            f"the quantized one {listing(given)}. Pass the model that was quantized."
        )
    if wanted == given or sorted(wanted) != sorted(given):
        return quantized
    ordered = quantized.clone()
    by_name = {value.name: value for value in ordered.graph.outputs}
    ordered.graph.outputs[:] = [by_name[name] for name in wanted]
    return ordered


def shared_inputs(float_model: ir.Model, quantized: ir.Model) -> list[InputSpec]:
    """The float model's inputs, with any size that only the quantized model fixes."""
    ours, theirs = inputs_of(float_model), {spec.name: spec for spec in inputs_of(quantized)}
    if {spec.name for spec in ours} != theirs.keys():
        raise ModelError(
            "These are not the same model: the float one has the inputs "
            f"{listing(spec.name for spec in ours)}, and the quantized one {listing(theirs)}. "
            "Pass the model that was quantized."
        )
    shared = []
    for spec in ours:
        mine, other = spec.shape or (), theirs[spec.name].shape or ()
        sizes = tuple(a or b for a, b in zip(mine, other, strict=False))
        shared.append(replace(spec, shape=sizes) if mine and len(mine) == len(other) else spec)
    return shared
