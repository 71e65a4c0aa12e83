"""Runs a float model and a quantized one on the same batches, for outputs that can be compared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.backends.base import Artifact
from eightfold.data import Batch, Dataset, InputSpec, Source
from eightfold.data.batch import joined_outputs
from eightfold.errors import ConfigError, DataError, ModelError, listing
from eightfold.evaluate.ends import Ends
from eightfold.graph.editing import name_of
from eightfold.graph.inputs import inputs_of
from eightfold.graph.qdq.reader import IntegerIO
from eightfold.graph.session import Run
from eightfold.graph.storage import output_names

Predict = Callable[[Batch], list[Array]]
Evaluate = Callable[[Callable[[Any], list[Array]]], float]
"""The user's own score, higher being better, as a function of `predict(batch)`."""


def predictor(model: ir.Model, session: Run, ends: Ends | None = None) -> Predict:
    """A function that runs a batch of floats, and returns float outputs without filler rows.

    With `ends`, it takes the float model's inputs, and gives the outputs in that model's order.
    """
    io = IntegerIO(model)

    def predict(batch: Batch) -> list[Array]:
        results = io.decode(session(io.encode(ends.feeds(batch.feeds) if ends else batch.feeds)))
        return batch.real_rows([results[at] for at in ends.outputs] if ends else results)

    return predict


def predict_given(run: Run, inputs: Sequence[InputSpec], batch: Any) -> list[Array]:
    """The outputs for one batch in any form that a user may give it."""
    alone = [batch] if len(inputs) == 1 else lambda: iter([batch])
    dataset = Dataset(batch if isinstance(batch, Source) else alone, inputs)
    return joined_outputs([(part, run(part.feeds)) for part in dataset])


def predict_as_stored(
    run: Run, inputs: Sequence[InputSpec], batch: Any, artifact: Artifact
) -> list[Array]:
    """Predict one batch in the file's layout. Inputs in the source's layout are taken too."""
    names, outputs = artifact.turned_ends()

    def run_nhwc(feeds: Mapping[str, Array]) -> list[Array]:
        return run({k: np.moveaxis(x, -1, 1) if k in names else x for k, x in feeds.items()})

    try:
        nhwc_inputs = [_channels_last_spec(spec) if spec.name in names else spec for spec in inputs]
        results = predict_given(run_nhwc, nhwc_inputs, batch)
    except DataError:
        if not names:
            raise
        results = predict_given(run, inputs, batch)
    named = zip(output_names(artifact.as_qdq()), results, strict=True)
    return [np.moveaxis(x, 1, -1) if name in outputs else x for name, x in named]


def _channels_last_spec(spec: InputSpec) -> InputSpec:
    shape, names = ((x[0], *x[2:], x[1]) for x in (spec.shape or (), spec.axis_names))
    return replace(spec, shape=shape, axis_names=names)  # type: ignore[arg-type]


def evaluated(
    evaluate: Evaluate,
    predict: Predict,
    inputs: Sequence[InputSpec],
    checkpoint: Callable[[], None] = lambda: None,
) -> float:
    """The user's score of a model. `checkpoint` is called before each batch."""

    def predict_any(batch: Any) -> list[Array]:
        checkpoint()
        parts = Dataset(lambda: iter([batch]), inputs)
        return joined_outputs([(part, predict(part)) for part in parts])

    score = evaluate(predict_any)
    try:
        return float(score)
    except (TypeError, ValueError):
        raise ConfigError(
            f"`evaluate` must return one number, higher being better, not {score!r}."
        ) from None


def require_tensor_output(model: ir.Model) -> None:
    outputs = model.graph.outputs
    if not any(isinstance(v.type, ir.TensorType | None) for v in outputs):
        raise ModelError(
            f"The model has no tensor to compare among {listing(map(name_of, outputs))}. Export it "
            "with a plain tensor as an output."
        )


def shared_inputs(float_model: ir.Model, quantized: ir.Model) -> list[InputSpec]:
    """The float model's inputs, with any size that only the quantized model fixes.

    Models that cannot be compared are refused.
    """
    require_tensor_output(float_model)
    names = Ends.of(float_model, quantized).inputs
    theirs, shared = {spec.name: spec for spec in inputs_of(quantized)}, []
    for spec in inputs_of(float_model):
        mine, other = spec.shape or (), theirs[names[spec.name]].shape or ()
        sizes = tuple(a or b for a, b in zip(mine, other, strict=False))
        shared.append(replace(spec, shape=sizes) if mine and len(mine) == len(other) else spec)
    return shared
